"""Writes the folders of `save_with_torch.py` without torch. The same tests read both."""

import json
import math
from pathlib import Path

import numpy as np
import safetensors.numpy

from model_files import write
from torch_files import call, dense, dtensor, instance, name, pickled, torch_bytes, wrapper

RANKS = range(4)
# Each of the mesh's two axes cuts an axis of the tensor, or that axis's groups, or nothing.
CUTS = {
    "rows": [None, (0, 1)],
    "grid": [(1, 1), (0, 1)],
    "few": [(0, 1), (1, 1)],
    "twice": [(0, 1), (0, 1)],
    "same": [None, None],
    "strided": [(0, 2), (0, 1)],
    "submesh": [None, (1, 1)],
}


def chunks(indices, count):
    """Cut as `torch.chunk` does: seven go into four as 2, 2, 2 and 1."""
    return np.split(indices, math.ceil(len(indices) / count) * np.arange(1, count))


def shard_of(x, cuts, rank):
    """Return a rank's shard, and the index in `x` of its first element."""
    held = [np.arange(size) for size in x.shape]
    for cut, coordinate in zip(cuts, divmod(rank, 2), strict=True):
        if cut:
            axis, groups = cut
            shares = [chunks(group, 2)[coordinate] for group in chunks(held[axis], groups)]
            held[axis] = np.concatenate(shares)
    start = tuple(int(indices[0]) if indices.size else 0 for indices in held)
    return x[np.ix_(*held)], start


def placement(cut):
    if cut is None:
        return instance("Replicate")
    axis, groups = cut
    if groups == 1:
        return instance("Shard", dim=axis)
    return instance("_StridedShard", dim=axis, split_factor=groups)


class RankFile:
    """One rank's file of `torch.save` collects the storages of the tensors made for it."""

    def __init__(self, rank):
        self.rank, self.storages = rank, {}

    def plain(self, x):
        self.storages[key := str(len(self.storages))] = x
        return dense(key, x)

    def distributed(self, x, cuts, placements=None):
        layout = instance("_MeshLayout", axes=[instance("_FlatLayout", shape=(2,))] * 2)
        mesh = instance("DeviceMesh", _layout=layout, _coordinate_on_dim=divmod(self.rank, 2))
        shard = self.plain(shard_of(x, cuts, self.rank)[0])
        return dtensor(x, shard, mesh=mesh, placements=placements or [*map(placement, cuts)])

    def sharded(self, x):
        rows = chunks(np.arange(len(x)), 4)[self.rank]
        metadata = instance("ShardMetadata", shard_offsets=[int(rows[0]), 0])
        shard = instance("Shard", tensor=self.plain(x[rows]), metadata=metadata)
        return wrapper("ShardedTensor", x, ([shard],))

    def save(self, path, root):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(torch_bytes(root, self.storages))


def save_rank(folder, whole, rank):
    file, same = RankFile(rank), whole["same"]
    state = {key: file.distributed(whole[key], cuts) for key, cuts in CUTS.items()}
    state["step"] = file.plain(whole["step"])
    partial = file.distributed(same, [None, None], [instance("Partial"), placement(None)])
    own = {"seed": file.plain(np.array(rank)), "queue": file.plain(np.ones(rank + 1, np.float32))}
    strided = file.distributed(whole["rows"], [(1, 3), None])
    for path, root in {
        "fsdp/model": state,
        "trainer/model": state,
        "trainer/optim": {"moment": state["rows"]},
        "partial/model": {"w": partial},
        "own/model": {"w": state["same"]} | own,
        "older/model": {"grid": file.sharded(whole["grid"]), "rows": strided},
    }.items():
        file.save(folder / f"{path}_world_size_4_rank_{rank}.pt", root)


def save_dcp(folder, whole, ranks, values=None, file=".metadata", as_safetensors=False):
    """`ranks` has each rank's shards and their starts. `values` has other values' archives."""
    folder.mkdir(exist_ok=True)
    boxes, places = {}, {}

    def place(key, start, rank, offset, length):
        index = instance("MetadataIndex", fqn=key, offset=start)
        path = f"__{rank}_0.distcp"
        places[index] = instance("_StorageInfo", relative_path=path, offset=offset, length=length)

    for rank, shards in ranks.items():
        data = b""
        for key, archive in (values or {}).items() if rank == 0 else ():
            place(key, None, rank, len(data), len(archive))
            data += archive
        for key, (x, start) in shards.items():
            box = instance("ChunkStorageMetadata", offsets=start, sizes=call("torch.Size", x.shape))
            boxes.setdefault(key, []).append(box)
            archive = b"" if as_safetensors else torch_bytes(dense("0", x), {"0": x})
            place(key, start, rank, len(data), len(archive) or x.nbytes)
            data += archive
        if as_safetensors:
            data += safetensors.numpy.save({key: x.copy() for key, (x, _) in shards.items()})
        Path(folder, f"__{rank}_0.distcp").write_bytes(data)
    entries = dict.fromkeys(values or {}, instance("BytesStorageMetadata"))
    for key, own in boxes.items():
        x = whole[key]
        properties = call("torch.TensorProperties", state=(name(f"torch.{x.dtype.name}"), None))
        entries[key] = instance(
            "TensorStorageMetadata", properties=properties, size=x.shape, chunks=own
        )
    metadata = instance("Metadata", state_dict_metadata=entries, storage_data=places)
    Path(folder, file).write_bytes(pickled(metadata))


def save_shards(folder, ranks, files):
    """`files` has the names of the tensors in each file of the model."""
    for rank, shards in ranks.items():
        for number, keys in enumerate(files, 1):
            own = {key: shards[key] for key in keys if key in shards}
            starts = {key: {"saved_offsets": start} for key, (_, start) in own.items()}
            path = f"shard-{rank + 1:05}-model-{number:05}-of-{len(files):05}.safetensors"
            metadata = {"DCP_SHARDING_INFO": json.dumps(starts), "format": "pt"}
            write(folder / path, {key: x for key, (x, _) in own.items()}, metadata)


def imitate(folder, whole):
    same = whole["same"]
    unique, seen = {rank: {} for rank in RANKS}, set()  # one rank saves each replica
    for rank in RANKS:
        save_rank(folder, whole, rank)
        shards = {key: shard_of(whole[key], cuts, rank) for key, cuts in CUTS.items()}
        shards["step"] = whole["step"], ()
        for key, (x, start) in shards.items():
            if x.size and (key, start) not in seen:
                seen.add((key, start))
                unique[rank][key] = x, start
        file, stage = f"__{rank}.metadata", f"stage{rank}"
        save_dcp(folder / "apart", whole, {rank: shards}, file=file)
        save_dcp(folder / "stages", {stage: same}, {rank: {stage: (same, (0, 0))}}, file=file)
    epoch = {"epoch": torch_bytes(7, {})}
    save_dcp(folder / "dcp", whole, unique, epoch)
    save_dcp(folder / "inner", whole, unique, epoch, as_safetensors=True)
    pair = torch_bytes((dense("0", same), 1), {"0": same})
    odd = epoch | {"pair": pair, "array": pair}
    save_dcp(folder / "odd", {"w": same}, {0: {"w": (same, (0, 0))}}, odd)
    save_shards(folder / "shards", unique, [list(whole)])
    save_shards(folder / "files", unique, [["rows"], ["grid"]])
