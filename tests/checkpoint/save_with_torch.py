"""Four torch ranks save the tensors of the file `whole` in several ways."""

import os

import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.placement_types import _StridedShard


def save(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=4)
    mesh, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")), load_file("whole")
    cuts = {
        "rows": [Replicate(), Shard(0)],
        "grid": [Shard(1), Shard(0)],
        "few": [Shard(0), Shard(1)],
        "twice": [Shard(0), Shard(0)],
        "same": [Replicate(), Replicate()],
        "strided": [_StridedShard(0, split_factor=2), Shard(0)],
    }
    state = {k: distribute_tensor(whole[k], mesh, v, src_data_rank=None) for k, v in cuts.items()}
    state["submesh"] = distribute_tensor(
        whole["submesh"], mesh["b"], [Shard(1)], src_data_rank=None
    )
    state["step"] = whole["step"]
    dcp.save(state | {"epoch": 7}, checkpoint_id="dcp")
    dcp.save({f"stage{rank}": whole["same"]}, checkpoint_id="stages", use_collectives=False)
    odd = {
        "w": whole["same"],
        "pair": (whole["same"], 1),
        "rate": 0.1,
        "array": whole["same"].numpy(),
    }
    dcp.save(odd, checkpoint_id="odd")
    files = {"rows": 1, "grid": 2}
    writer = dcp.HuggingFaceStorageWriter(
        "files", fqn_to_index_mapping=files, save_distributed=True
    )
    dcp.save({name: state[name] for name in files}, storage_writer=writer)
    dcp.save(state, checkpoint_id="apart", use_collectives=False)
    dcp.save(
        state | {"epoch": 7},
        storage_writer=dcp.FileSystemWriter(
            "inner", serialization_format=SerializationFormat.SAFETENSORS
        ),
    )
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("shards", save_distributed=True))

    def each(folder, value, name="model"):
        os.makedirs(folder, exist_ok=True)
        torch.save(value, f"{folder}/{name}_world_size_4_rank_{rank}.pt")

    each("fsdp", state)
    each("trainer", state)
    each("trainer", {"moment": state["rows"]}, "optim")
    each("partial", {"w": DTensor.from_local(whole["same"], mesh, [Partial(), Replicate()])})
    each("own", {"w": state["same"], "seed": torch.tensor(rank), "queue": torch.ones(rank + 1)})
    spec = ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in range(4)])
    each(
        "older",
        {
            "grid": spec.shard(whole["grid"], process_group=distributed.group.WORLD),
            "rows": distribute_tensor(
                whole["rows"],
                mesh,
                [_StridedShard(1, split_factor=3), Replicate()],
                src_data_rank=None,
            ),
        },
    )
    distributed.destroy_process_group()


torch.multiprocessing.start_processes(save, nprocs=4, start_method="fork")
