"""`save_sharded`: the caller lays out the files, and the devices fill them.

A tensor of a file is written in *bands*: runs of whole bytes, each by the device that holds most of
it. So no two devices share a byte of packed elements, and a file system never sees the short
interleaved writes that column shards would make. In a split folder every band is a device's own.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from xlarray.checkpoint.formats.files import format_named, lay_out
from xlarray.checkpoint.formats.files.base import Entry
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS, checked_metadata
from xlarray.checkpoint.formats.folders.ranks import MAX_WAYS, RECORD, Cut, RankRecord, rank_name
from xlarray.checkpoint.naming import naming, naming_file, naming_tensor
from xlarray.checkpoint.output.files import OutputFile, start_file
from xlarray.checkpoint.output.writer import Sink, write_tensors
from xlarray.checkpoint.storage import PathLike, as_path
from xlarray.checkpoint.storage.atomic import check_vacant, creating_folder, replacing
from xlarray.engine import budgets
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import assembled
from xlarray.literal.stored import check_array
from xlarray.runtime.array import Array
from xlarray.runtime.client import check_client
from xlarray.runtime.execution.backend import Allocator, Input
from xlarray.runtime.execution.scheduler import JobStep
from xlarray.runtime.execution.shards import Shard
from xlarray.runtime.operations.hashing import hash_array
from xlarray.runtime.operations.state import ArrayState, gathered
from xlarray.runtime.routing import HOST, Placement
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box, flat_range
from xlarray.shape.element_types import format_of
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Piece

_WHOLE_BYTES = 4  # so many elements fill whole bytes, in every type of the format


@dataclass(frozen=True)
class Save:
    """Write boxes of a tensor, each of which is made up of the next few inputs."""

    path: Path
    entry: Entry
    boxes: tuple[tuple[Box, tuple[Box, ...]], ...]
    device: int
    conversion = None

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> None:
        element_type, remaining = self.entry.shape.element_type, iter(inputs)
        label = f"{self.path} on device {self.device}"
        with naming_file(label), self.path.open("r+b") as file:
            output, sinks = OutputFile(file, label), dict[Node, list[Sink]]()
            for box, places in self.boxes:
                parts = [(place, next(remaining)) for place in places]
                piece = Piece(Box.whole(box.dimensions), box.start)
                sinks[assembled(element_type, box.dimensions, parts)] = [
                    Sink(output, self.entry, piece)
                ]
            write_tensors(sinks)


def save_sharded(
    path: PathLike,
    arrays: Mapping[str, Array],
    metadata: Mapping[str, str] | None = None,
    *,
    split: bool = False,
) -> None:
    """Write one client's arrays as a safetensors file, with the bytes that `xl.save` would write.

    Args:
        path: where to write. Every device must be able to write there.
        arrays: maps names to Arrays.
        metadata: text by key.
        split: make a new split folder instead, with a file for each device in the order of their
            ids.

    Nothing appears unless all devices succeed.

    >>> a = xl.device_put([1, 2], xl.Client().devices[0])
    >>> xl.checkpoint.save_sharded("a.safetensors", {"w": a})
    >>> xl.load("a.safetensors")["w"]
    s64[2]{0} {1, 2}
    """
    path = as_path(path).absolute()
    if not isinstance(arrays, Mapping) or not arrays:
        raise InvalidTypeError(f"expected a mapping of names to xl.Array; got {brief(arrays)}")
    with contextlib.ExitStack() as stack:
        states: dict[str, ArrayState] = {}
        for name, array in arrays.items():
            with naming_tensor(name):
                if not isinstance(array, Array):
                    raise InvalidTypeError(f"expected an xl.Array; got {brief(array)}")
                check_array(array.shape)
                states[name] = stack.enter_context(array._held())
                client = next(iter(states.values())).sharding.devices[0].client
                check_client(client, array.sharding.devices[0])
                states[name].ready.result()
        (_save_folder if split else _save_file)(path, states, checked_metadata(metadata))


def _save_file(path: Path, states: dict[str, ArrayState], metadata: dict[str, str]) -> None:
    with naming(path):
        if format_named(path.name) is not SAFETENSORS:
            raise InvalidValueError("the name must end in .safetensors, unless split=True")
        shapes = {name: Shape(one.shape.element_type, one.sizes) for name, one in states.items()}
        layout = lay_out(path.name, shapes, metadata)
    with naming_file(path), replacing(path) as file:
        start_file(file, layout)
        steps: list[JobStep] = []
        for name, state in states.items():
            with naming_tensor(name):
                steps += _steps(
                    Path(file.name), layout.entries[name], state.shards, state.placement
                )
        _run(states, steps)


def _save_folder(path: Path, states: dict[str, ArrayState], metadata: dict[str, str]) -> None:
    held: dict[int, dict[str, tuple[Shard, Box]]] = {}
    for name, state in states.items():
        with naming_tensor(name):
            for shard, box in zip(state.shards, state.placement.boxes, strict=True):
                held.setdefault(shard.account.device, {})[name] = shard, box
    with naming(path):
        check_vacant(path)
        if (ways := len(held)) > MAX_WAYS:
            raise InvalidValueError(f"a split has at most {MAX_WAYS:,} ways; got {ways:,} devices")
    mark, steps = _fingerprint(states), list[JobStep]()
    with naming_file(path), creating_folder(path) as draft:
        for rank, device in enumerate(sorted(held)):
            cuts, shapes = {}, {}
            for name, state in states.items():
                boxes = [held[device][name][1]] if name in held[device] else []
                pieces = tuple(Piece(box, (0,) * len(box.start)) for box in boxes)
                cuts[name] = Cut(state.sizes, pieces)
                shapes[name] = Shape(
                    state.shape.element_type, boxes[0].dimensions if boxes else [0]
                )
            record, file_path = RankRecord(rank, ways, mark, cuts), draft / rank_name(rank, ways)
            with naming(path / file_path.name):
                layout = lay_out(file_path.name, shapes, metadata | {RECORD: record.to_text()})
            with file_path.open("xb") as file:
                start_file(file, layout)
            for name, (shard, _) in held[device].items():
                own = Placement((device,), (Box.whole(shard.sizes),))
                steps += _steps(file_path, layout.entries[name], [shard], own)
        _run(states, steps)


def _fingerprint(states: Mapping[str, ArrayState]) -> str:
    """Hashing also refuses a sharding that leaves some elements on no device."""
    digest = hashlib.sha256()
    for name in sorted(states, key=str):
        with naming_tensor(name):
            digest.update(ascii((name, hash_array(states[name]))).encode())
    return digest.hexdigest()[:16]


def _steps(path: Path, entry: Entry, shards: Sequence[Shard], held: Placement) -> Iterator[JobStep]:
    bands = list(_bands(entry.shape))
    boxes = tuple(box for band in bands for box in band)
    found = iter(gathered(shards, held, Placement((HOST,) * len(boxes), boxes)))
    written: Counter[int] = Counter()
    for band in bands:
        lists, places = zip(*itertools.islice(found, len(band)), strict=True)
        parts = [part for some in lists for part in some]
        shares: Counter[int] = Counter()
        for source, box in parts:
            shares[source.account.device] += box.size
        device = max(shares, key=lambda device: (shares[device], -written[device]))
        written[device] += 1
        yield JobStep(
            device, Save(path, entry, tuple(zip(band, places, strict=True)), device), parts
        )


def _bands(shape: Shape) -> Iterator[list[Box]]:
    """Runs of elements that start on a byte, and on as major an axis as their size allows."""
    sizes, budget = shape.dimensions, budgets.SAVED_BAND_BYTES // format_of(shape.element_type).size
    if not sizes:
        yield [Box((), ())]
        return
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    unit = _WHOLE_BYTES * next(stride for stride in strides if 0 < _WHOLE_BYTES * stride <= budget)
    length = budget - budget % unit
    for start in range(0, shape.element_count, length):
        yield list(flat_range(sizes, start, min(start + length, shape.element_count)))


def _run(states: Mapping[str, ArrayState], steps: Sequence[JobStep]) -> None:
    next(iter(states.values())).scheduler.run_in_rounds(steps)
