"""Writing a save's contents as one file, or as a split folder with a file for each device."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS, checked_metadata, stored_shape
from xlarray.checkpoint.formats.folders.ranks import MAX_WAYS, RECORD, Cut, RankRecord, rank_name
from xlarray.checkpoint.output.writer import Draft, write_drafts
from xlarray.checkpoint.state.contents import Contents
from xlarray.checkpoint.state.devices import saving_steps
from xlarray.checkpoint.storage.atomic import (
    check_target,
    check_vacant,
    creating_folder,
    drafting,
)
from xlarray.checkpoint.storage.permissions import PUBLIC
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import empty
from xlarray.graph.sinks.hashing import hash_nodes
from xlarray.naming import naming, naming_file, naming_tensor
from xlarray.runtime.array import Array
from xlarray.runtime.client import check_client
from xlarray.runtime.execution.scheduler import JobStep
from xlarray.runtime.execution.shards import Shard
from xlarray.runtime.routing import Placement
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.sharding.overlaps import Piece

_Whole: TypeAlias = tuple[PrimitiveType, tuple[int, ...]]  # a tensor's type and dimensions
_Share: TypeAlias = tuple[Node, tuple[Piece, ...]]  # what one file has of it

_RANK_FILE = re.compile(r"rank-[0-9]{5}-of-[0-9]{5}\.safetensors")


def check_file(path: Path, contents: Contents) -> None:
    if format_named(path.name) in (None, SAFETENSORS):
        _check_storable(path, contents)
    check_target(path, overwrite=True)


def _check_storable(path: Path, contents: Contents) -> None:
    """Refuse at once what safetensors cannot hold. Laying out the file would take longer."""
    with naming(path):
        checked_metadata(contents.metadata)
        for name, node in contents.nodes.items():
            with naming_tensor(name):
                stored_shape(node.element_type, node.dimensions)


def write_file(path: Path, contents: Contents, by_devices: bool = False) -> None:
    """Write one file. With `by_devices`, devices write their own Arrays, and must see the path."""
    draft = Draft.plan(path, contents.nodes, contents.metadata)
    arrays = contents.arrays if by_devices else {}
    nodes = {name: node for name, node in draft.tensors.items() if name not in arrays}
    _await(arrays)
    # The sources are checked before the new file takes the place of the old.
    with (
        naming_file(draft.path),
        drafting([path], True, PUBLIC) as [place],
        reading(*nodes.values()),
    ):
        fill(place, draft._replace(tensors=nodes))
        steps: list[JobStep] = []
        for name, array in arrays.items():
            entry, state = draft.layout.entries[name], array._state
            steps += saving_steps(place, entry, state.shards, state.placement)
        _run(arrays, steps)


def fill(place: Path, draft: Draft) -> None:
    place.touch()
    write_drafts({place: draft}, cached=True)


def check_folder(path: Path, contents: Contents) -> None:
    """Refuse what cannot be stored, or a folder that holds anything but the files of ranks."""
    _check_storable(path, contents)
    with naming(path):
        check_vacant(path, is_rank_file)


def is_rank_file(name: str) -> bool:
    return bool(_RANK_FILE.fullmatch(name))


def write_folder(path: Path, contents: Contents) -> None:
    """Write a file for each device that has a shard. The first also gets all other arrays."""
    arrays = contents.arrays
    _await(arrays)
    nodes = {name: node for name, node in contents.nodes.items() if name not in arrays}
    held: dict[int, dict[str, tuple[Shard, Box]]] = {}
    for name, array in arrays.items():
        for shard, box in zip(array._state.shards, array._state.placement.boxes, strict=True):
            held.setdefault(shard.account.device, {})[name] = shard, box
    wholes = {name: (node.element_type, node.dimensions) for name, node in contents.nodes.items()}
    with naming_file(path), creating_folder(path, is_replaced=is_rank_file) as folder:
        with reading(*nodes.values()):
            hashes = dict(zip(nodes, hash_nodes(list(nodes.values())), strict=True))
            hashes |= {name: array.hash() for name, array in arrays.items()}
            source, steps = fingerprint(sorted(hashes.items())), list[JobStep]()
            for rank, device in enumerate(sorted(held) or [0]):
                own = {} if rank else nodes
                shares = {
                    name: (one, Cut.whole(one.dimensions).pieces) for name, one in own.items()
                }
                for name, (shard, box) in held.get(device, {}).items():
                    stand_in = empty(shard.shape.element_type, box.dimensions)
                    shares[name] = stand_in, (Piece(box, (0,) * len(box.start)),)
                record = RankRecord(rank, max(len(held), 1), source, {})
                draft = plan_rank(path, record, wholes, shares, contents.metadata)
                fill(place := folder / draft.path.name, draft._replace(tensors=own))
                for name, (shard, _) in held.get(device, {}).items():
                    whole = Placement((device,), (Box.whole(shard.sizes),))
                    steps += saving_steps(place, draft.layout.entries[name], [shard], whole)
        _run(arrays, steps)


def plan_rank(
    folder: Path,
    record: RankRecord,
    wholes: Mapping[str, _Whole],
    shares: Mapping[str, _Share],
    metadata: object,
) -> Draft:
    """Plan a rank's file. It lists every tensor, as an empty one if the rank has no share."""
    if record.ways > MAX_WAYS:
        raise InvalidValueError(f"a split has at most {MAX_WAYS:,} ways; got {record.ways:,}")
    nodes, cuts = {}, {}
    for name, (element_type, dimensions) in wholes.items():
        nodes[name], pieces = shares.get(name) or (empty(element_type, (0,)), ())
        cuts[name] = Cut(dimensions, pieces)
    metadata = checked_metadata(metadata) | {RECORD: record._replace(cuts=cuts).to_text()}
    return Draft.plan(folder / rank_name(record.rank, record.ways), nodes, metadata)


def fingerprint(hashes: Sequence[object]) -> str:
    digest = hashlib.sha256()
    for one in hashes:
        digest.update(ascii(one).encode())
    return digest.hexdigest()[:16]


def _await(arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        with naming_tensor(name):
            first = next(iter(arrays.values())).sharding.devices[0]
            check_client(first.client, array.sharding.devices[0])
            array.block_until_ready()


def _run(arrays: Mapping[str, Array], steps: Sequence[JobStep]) -> None:
    if steps:
        next(iter(arrays.values()))._state.scheduler.run_in_rounds(steps)
