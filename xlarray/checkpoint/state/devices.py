"""Saving Arrays: the caller lays out the files, and the devices fill them.

A tensor of a file is written in *bands*: runs of whole bytes, each by the device that holds most of
it. So no two devices share a byte of packed elements, and a file system never sees the short
interleaved writes that column shards would make. In a split folder every band is a device's own.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from xlarray.checkpoint.formats.files.base import Entry
from xlarray.checkpoint.output.files import OutputFile
from xlarray.checkpoint.output.writer import Sink, write_tensors
from xlarray.engine import budgets
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import assembled
from xlarray.naming import naming_file
from xlarray.runtime.execution.backend import Allocator, Input, Task
from xlarray.runtime.execution.scheduler import JobStep
from xlarray.runtime.execution.shards import Shard
from xlarray.runtime.operations.state import gathered
from xlarray.runtime.routing import HOST, Placement
from xlarray.shape.boxes import Box, flat_range
from xlarray.shape.element_types import format_of
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Piece

_WHOLE_BYTES = 4  # this many elements fill whole bytes, in every type of safetensors


@dataclass(frozen=True)
class Save(Task):
    """This task writes boxes of a tensor. Each box is assembled from the next few inputs."""

    path: Path
    entry: Entry
    boxes: tuple[tuple[Box, tuple[Box, ...]], ...]
    device: int

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> None:
        element_type, remaining = self.entry.shape.element_type, iter(inputs)
        label = f"{self.path} on device {self.device}"
        with naming_file(label), self.path.open("r+b") as file:
            output, sinks = OutputFile(file, label), dict[Node, list[Sink]]()
            for box, places in self.boxes:
                parts = [(place, next(remaining)) for place in places]
                piece = Piece(Box.whole(box.dimensions), box.start)
                values = assembled(element_type, box.dimensions, parts)
                sinks[values] = [Sink(output, self.entry, piece)]
            write_tensors(sinks)


def saving_steps(
    path: Path, entry: Entry, shards: Sequence[Shard], held: Placement
) -> Iterator[JobStep]:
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
    """Yield runs of elements that start on a byte, and on as major an axis as their size allows."""
    sizes, budget = shape.dimensions, budgets.SAVED_BAND_BYTES // format_of(shape.element_type).size
    if not sizes:
        yield [Box((), ())]
        return
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    unit = _WHOLE_BYTES * next(stride for stride in strides if 0 < _WHOLE_BYTES * stride <= budget)
    length = budget - budget % unit
    for start in range(0, shape.element_count, length):
        yield list(flat_range(sizes, start, min(start + length, shape.element_count)))
