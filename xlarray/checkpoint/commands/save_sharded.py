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
from xlarray.checkpoint.formats.folders.ranks import MAX_WAYS, RECORD, Cut, Record, rank_name
from xlarray.checkpoint.naming import naming, naming_file, naming_tensor
from xlarray.checkpoint.output.files import OutputFile, start_file
from xlarray.checkpoint.output.writer import Sink, write_tensors
from xlarray.checkpoint.storage import PathLike, as_path
from xlarray.checkpoint.storage.atomic import check_vacant, creating_folder, replacing, sync
from xlarray.checkpoint.tensors.base import InMemory, Tensor
from xlarray.checkpoint.tensors.joined import Joined, Part
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.literal.stored import check_array
from xlarray.runtime.array import Array
from xlarray.runtime.backend import Allocator, Input
from xlarray.runtime.devices import check_client
from xlarray.runtime.hashing import hash_spread
from xlarray.runtime.routing import HOST, Placement
from xlarray.runtime.scheduler import Step
from xlarray.runtime.shards import Shard
from xlarray.runtime.spread import Spread, gathered
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.overlaps import Piece
from xlarray.shape.shape import Shape

_BAND_BYTES = 16 << 20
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
            output, sinks = OutputFile(file, label), dict[Tensor, list[Sink]]()
            for box, places in self.boxes:
                zeros = (0,) * len(box.start)
                parts = tuple(
                    Part(Piece(place, zeros), InMemory(element_type, *next(remaining)), "")
                    for place in places
                )
                piece = Piece(Box.whole(box.dimensions), box.start)
                sinks[Joined(element_type, box.dimensions, parts)] = [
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

    With `split` the result is a new split folder, with a file for each device, in the order of
    their ids. Every device must be able to write at this path. Nothing appears unless all succeed.
    """
    path = as_path(path).absolute()
    if not isinstance(arrays, Mapping) or not arrays:
        raise InvalidTypeError(f"expected a mapping of names to xl.Array; got {brief(arrays)}")
    with contextlib.ExitStack() as stack:
        spreads: dict[str, Spread] = {}
        for name, array in arrays.items():
            with naming_tensor(name):
                if not isinstance(array, Array):
                    raise InvalidTypeError(f"expected an xl.Array; got {brief(array)}")
                check_array(array.shape)
                spreads[name] = stack.enter_context(array._held())
                client = next(iter(spreads.values())).sharding.devices[0].client
                check_client(client, array.sharding.devices[0])
                spreads[name].ready.result()
        (_save_folder if split else _save_file)(path, spreads, checked_metadata(metadata))


def _save_file(path: Path, spreads: dict[str, Spread], metadata: dict[str, str]) -> None:
    with naming(path):
        if format_named(path.name) is not SAFETENSORS:
            raise InvalidValueError("the name must end in .safetensors, unless split=True")
        shapes = {name: Shape(one.shape.element_type, one.sizes) for name, one in spreads.items()}
        layout = lay_out(path.name, shapes, metadata)
    with naming_file(path), replacing(path) as file:
        start_file(file, layout)
        steps: list[Step] = []
        for name, spread in spreads.items():
            with naming_tensor(name):
                steps += _steps(
                    Path(file.name), layout.entries[name], spread.shards, spread.placement
                )
        _run(spreads, steps)


def _save_folder(path: Path, spreads: dict[str, Spread], metadata: dict[str, str]) -> None:
    held: dict[int, dict[str, tuple[Shard, Box]]] = {}
    for name, spread in spreads.items():
        with naming_tensor(name):
            for shard, box in zip(spread.shards, spread.placement.boxes, strict=True):
                held.setdefault(shard.account.device, {})[name] = shard, box
    with naming(path):
        check_vacant(path)
        if (ways := len(held)) > MAX_WAYS:
            raise InvalidValueError(f"a split has at most {MAX_WAYS:,} ways; got {ways:,} devices")
    mark, steps = _fingerprint(spreads), list[Step]()
    with naming_file(path), creating_folder(path) as draft:
        for rank, device in enumerate(sorted(held)):
            cuts, shapes = {}, {}
            for name, spread in spreads.items():
                boxes = [held[device][name][1]] if name in held[device] else []
                pieces = tuple(Piece(box, (0,) * len(box.start)) for box in boxes)
                cuts[name] = Cut(spread.sizes, pieces)
                shapes[name] = Shape(
                    spread.shape.element_type, boxes[0].dimensions if boxes else [0]
                )
            record, file_path = Record(rank, ways, mark, cuts), draft / rank_name(rank, ways)
            with naming(path / file_path.name):
                layout = lay_out(file_path.name, shapes, metadata | {RECORD: record.to_text()})
            with file_path.open("xb") as file:
                start_file(file, layout)
            for name, (shard, _) in held[device].items():
                own = Placement((device,), (Box.whole(shard.sizes),))
                steps += _steps(file_path, layout.entries[name], [shard], own)
        _run(spreads, steps)
        for file_path in draft.iterdir():
            with file_path.open("r+b") as file:
                sync(file)


def _fingerprint(spreads: Mapping[str, Spread]) -> str:
    """Hashing also refuses a sharding that leaves some elements on no device."""
    digest = hashlib.sha256()
    for name in sorted(spreads, key=str):
        with naming_tensor(name):
            digest.update(ascii((name, hash_spread(spreads[name]))).encode())
    return digest.hexdigest()[:16]


def _steps(path: Path, entry: Entry, shards: Sequence[Shard], held: Placement) -> Iterator[Step]:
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
        yield Step(device, Save(path, entry, tuple(zip(band, places, strict=True)), device), parts)


def _bands(shape: Shape) -> Iterator[list[Box]]:
    """Runs of elements that start on a byte, and on as major an axis as their size allows."""
    sizes, budget = shape.dimensions, _BAND_BYTES // shape.element_type._format.size
    if not sizes:
        yield [Box((), ())]
        return
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    unit = _WHOLE_BYTES * next(stride for stride in strides if 0 < _WHOLE_BYTES * stride <= budget)
    length = budget - budget % unit
    for start in range(0, shape.element_count, length):
        limit, band = min(start + length, shape.element_count), []
        while start < limit:
            corner = tuple(
                start // stride % size for stride, size in zip(strides, sizes, strict=True)
            )
            axis = next(i for i, s in enumerate(strides) if start % s == 0 and start + s <= limit)
            count = min(sizes[axis] - corner[axis], (limit - start) // strides[axis])
            band.append(Box(corner, (*[1] * axis, count, *sizes[axis + 1 :])))
            start += band[-1].size
        yield band


def _run(spreads: Mapping[str, Spread], steps: Sequence[Step]) -> None:
    next(iter(spreads.values())).scheduler.run_in_rounds(steps)
