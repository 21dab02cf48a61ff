"""Joins the files of a torch program's ranks, in which the shards say where they belong.

- FSDP trainers save each rank's DTensors with `torch.save`.
- The safetensors writer of torch.distributed.checkpoint puts each shard's offsets in the file's
  metadata. It stores a replica once, and records neither the whole sizes nor the number of ranks.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats.folders.filenames import numbered_count
from xlarray.checkpoint.formats.folders.ranks import Cut, Joiner, joined_origin
from xlarray.checkpoint.joined import Joined, RankPart, Unreadable
from xlarray.checkpoint.storage.files import Location
from xlarray.checkpoint.storage.json_files import json_object
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node, plain_shape
from xlarray.naming import naming, naming_tensor
from xlarray.shape.arguments import brief, printable
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.overlaps import Piece

OFFSETS = "DCP_SHARDING_INFO"  # the key in a file's metadata
_WRITER_KEYS = OFFSETS, "DCP_VERSION"
_SHARD = re.compile(r"shard-([0-9]{1,9})-model-([0-9]{1,9})-")  # a rank and its file, from 1
_RANK = re.compile(r"rank[-_]?([0-9]{1,9})")
_WORLD_SIZE = re.compile(r"world_size[-_]?([0-9]{1,9})")
_ADVICE = "; if each rank has its own, leave it out with --except"


def model_ranks(names: list[str]) -> list[str]:
    """Keep only the model's files, if a trainer saved each rank's other state beside them."""
    models = [name for name in names if name.startswith("model") and _RANK.search(name)]
    return models or names


def open_ranks(folder: Location, files: Sequence[Origin]) -> Origin | None:
    """Join the ranks' files, or return None if they do not say how they belong together."""
    if all(OFFSETS in file.metadata and _SHARD.match(file.location.name) for file in files):
        return _open_offsets(folder, files)
    if any(isinstance(tensor, Joined) for file in files for tensor in file.tensors.values()):
        return _open_pickles(folder, files)
    return None


def _open_pickles(folder: Location, files: Sequence[Origin]) -> Origin:
    names = [file.location.name for file in files]
    ranks = {int(match[1]) for name in names if (match := _RANK.search(name))}
    size = _WORLD_SIZE.search(names[0])
    declared = int(size[1]) if size else numbered_count(names[0]) or 0
    missing = ""
    if ranks and len(names) != declared:
        missing = missing_rank(ranks, declared)
    elif len(names) < declared:
        missing = f"there are {len(names)} of {declared} ranks"
    joiner = Joiner(folder, _ADVICE)

    def join(name: str, shards: Mapping[str, Node]) -> Node:
        try:
            shape = joiner.common_shape({file: shard.shape for file, shard in shards.items()})
        except InvalidValueError as error:
            # It may be the state of each rank's data loader, which the user can still leave out.
            shape = next(iter(shards.values())).shape
            return Unreadable(shape, f"{printable(str(folder))}: tensor {brief(name)}: {error}")
        parts = [part for file, shard in shards.items() for part in _parts(shard, file)]
        return joiner.join(name, shape, parts, missing and f"; {missing}")

    return _join_all(folder, files, join, missing)


def _join_all(
    folder: Location,
    files: Sequence[Origin],
    join: Callable[[str, Mapping[str, Node]], Node],
    missing: str,
) -> Origin:
    """Join every tensor, and refuse a folder with a `missing` file.

    The error names a hole if there is one. There may be none, since the file may have held only
    whole tensors.
    """
    shards: dict[str, dict[str, Node]] = defaultdict(dict)
    for file in files:  # the stages of a pipeline have different tensors
        for name, tensor in file.tensors.items():
            shards[name][file.location.name] = tensor
    tensors = {}
    with naming(folder):
        for name in sorted(shards):
            with naming_tensor(name):
                tensors[name] = join(name, shards[name])
        if missing:
            raise InvalidValueError(missing)
    return joined_origin(folder, files, tensors)


def _parts(shard: Node, file: str) -> Sequence[RankPart]:
    """Return the parts that a rank holds. A plain tensor among DTensors is a replica."""
    if isinstance(shard, Joined):
        return shard.parts
    return [RankPart(piece, shard, file) for piece in Cut.whole(shard.dimensions).pieces]


def _open_offsets(folder: Location, files: Sequence[Origin]) -> Origin:
    records, ranks, numbers = {}, set(), set()
    for file in files:
        with naming(file.location):
            records[file.location.name] = json_object(file.metadata[OFFSETS], OFFSETS)
        if match := _SHARD.match(file.location.name):
            ranks.add(int(match[1]) - 1)
            numbers.add(int(match[2]))
    missing, count = missing_rank(ranks, 0), numbered_count(files[0].location.name) or 0
    if not missing and len(numbers) < count:
        missing = f"the ranks have only {len(numbers)} of the {count} files that a model has"
    joiner = Joiner(folder)

    def join(name: str, shards: Mapping[str, Node]) -> Node:
        parts = [_part(records[file].get(name), shard, file) for file, shard in shards.items()]
        sizes = tuple(map(max, zip(*(part.piece.box.limit for part in parts), strict=False)))
        shape = joiner.common_shape(
            {file: plain_shape(one.element_type, sizes) for file, one in shards.items()}
        )
        return joiner.join(name, shape, parts, missing and f"; {missing}")

    found = _join_all(folder, files, join, missing)
    metadata = {key: value for key, value in found.metadata.items() if key not in _WRITER_KEYS}
    return replace(found, metadata=metadata, ways=len(ranks), may_lack_ranks=True)


def _part(record: object, shard: Node, file: str) -> RankPart:
    from xlarray.checkpoint.formats.files.torch import pickles

    try:
        start = pickles.sizes(record.get("saved_offsets") if isinstance(record, dict) else None)
    except InvalidValueError:
        start = None
    if start is None or len(start) != len(shard.dimensions):
        raise InvalidValueError(f"{OFFSETS} in {file} does not give an offset for each axis")
    return RankPart(Piece(Box(start, shard.dimensions), (0,) * len(start)), shard, file)


def missing_rank(ranks: Collection[int], declared: int) -> str:
    """Describe the first missing rank for a message, or return "" if none is missing."""
    count = max(declared, max(ranks, default=-1) + 1)
    missing = next((rank for rank in range(count) if rank not in ranks), None)
    return "" if missing is None else f"the file of rank {missing} is missing"
