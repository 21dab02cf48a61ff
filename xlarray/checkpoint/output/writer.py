"""Filling files with tensors.

Each tensor is read once, band by band, however many files or names it goes to. Each band is
handed to every *sink* that holds part of it. So all ranks of a split are written side by side.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from xlarray.checkpoint.formats.files import format_named, lay_out
from xlarray.checkpoint.formats.files.base import Entry, FileFormat, FileLayout
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.formats.folders.ranks import Cut
from xlarray.checkpoint.output.files import OutputFile, start_file
from xlarray.checkpoint.progress import Meter
from xlarray.checkpoint.quantized import Blocks, listed_shape
from xlarray.engine import threads
from xlarray.graph.bands import in_threads
from xlarray.graph.codecs.planes import Plane
from xlarray.graph.nodes import Node, Source, plain_shape
from xlarray.graph.rewrites import sliced
from xlarray.graph.sinks.outputs import produce
from xlarray.graph.storing import held
from xlarray.naming import naming, naming_file
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.overlaps import Piece

_MOST_OPEN_FILES = 256


class Draft(NamedTuple):
    """A draft is a planned file. It holds each tensor whole, unless `cuts` has a cut for it."""

    path: Path
    layout: FileLayout
    tensors: Mapping[str, Node]
    cuts: Mapping[str, Cut]
    file_format: FileFormat

    @classmethod
    def plan(
        cls,
        path: Path,
        tensors: Mapping[str, Node],
        metadata: object,
        cuts: Mapping[str, Cut] | None = None,
        file_format: FileFormat | None = None,
    ) -> Draft:
        """Lay out a file in the given format, or that of its name, or else as safetensors."""
        cuts, file_format = cuts or {}, file_format or format_named(path.name) or SAFETENSORS
        # A cut that shifts values is no plain copy, so its shard becomes a tensor of its own.
        shifted = {name: cut.shard_of(tensors[name]) for name, cut in cuts.items() if cut.shifts}
        tensors = {**tensors, **shifted}
        cuts = {name: cut for name, cut in cuts.items() if name not in shifted}
        shapes = {name: listed_shape(tensor) for name, tensor in tensors.items()}
        for name, cut in cuts.items():
            if not isinstance(tensors[name], Blocks):
                shapes[name] = plain_shape(tensors[name].element_type, cut.shard_dimensions)
        stored = {name: t.records if isinstance(t, Blocks) else t for name, t in tensors.items()}
        with naming(path):
            layout = lay_out(path.name, shapes, metadata, file_format)
        return cls(path, layout, stored, cuts, file_format)


class Sink(NamedTuple):
    """A sink is the place in a file to which a piece of a tensor goes."""

    file: OutputFile
    entry: Entry
    piece: Piece


def _most_open_files() -> int:
    """Return how many drafts to open at a time, which is at most half of the process's limit."""
    if sys.platform != "win32":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
            return max(1, min(limit // 2, _MOST_OPEN_FILES))
    return _MOST_OPEN_FILES


def write_drafts(
    drafts: Mapping[Path, Draft], meter: Meter | None = None, *, cached: bool = False
) -> list[object]:
    """Write each draft to the empty file at its place, and give the run's findings."""
    pairs, count, findings = list(drafts.items()), _most_open_files(), list[object]()
    for first in range(0, len(pairs), count):
        with contextlib.ExitStack() as stack:
            sinks: dict[Node, list[Sink]] = defaultdict(list)
            for place, draft in pairs[first : first + count]:
                file = stack.enter_context(_opened(place, draft, meter, cached))
                for name, tensor in draft.tensors.items():
                    cut = draft.cuts.get(name) or Cut.whole(tensor.dimensions)
                    sinks[tensor] += [Sink(file, draft.layout.entries[name], p) for p in cut.pieces]
            findings += write_tensors(sinks)
    return findings


@contextlib.contextmanager
def _opened(place: Path, draft: Draft, meter: Meter | None, cached: bool) -> Iterator[OutputFile]:
    with naming_file(draft.path), place.open("r+b") as file:
        start_file(file, draft.layout)
        yield OutputFile(file, draft.path, meter, cached=cached)
        if draft.layout.rewrite:
            file.seek(0)
            contents = draft.layout.rewrite(file.read())
            file.seek(0)
            file.write(contents)
            file.truncate()


def write_tensors(sinks: Mapping[Node, Sequence[Sink]]) -> list[object]:
    wanted: dict[Node, list[Sink]] = defaultdict(list)
    for tensor, own in sinks.items():
        # Only the box that the sinks hold is read, but an encoder's planes are made whole.
        is_whole = isinstance(tensor, Plane)
        region = Box.whole(tensor.dimensions) if is_whole else Box.around(s.piece.box for s in own)
        if any(region.start):
            own = [
                sink._replace(piece=Piece(sink.piece.box.relative_to(region), sink.piece.offset))
                for sink in own
            ]
        wanted[sliced(tensor, region)] += own
    return produce({node: functools.partial(_hand_out, own) for node, own in wanted.items()})


def _hand_out(sinks: Sequence[Sink], box: Box, values: Source) -> None:
    def write(file: OutputFile, entry: Entry, piece: Piece) -> None:
        if (common := piece.box.intersection(box)) is not None:
            part = held(sliced(values, common.relative_to(box)))
            file.write(entry, piece.locate(common), part.memory)

    def write_next() -> None:
        # Only one thread can write to a file at a time, so a busy one is put off.
        with lock:
            if waiting[0].file.is_busy:
                waiting.rotate(-1)
            sink = waiting.popleft()
        write(*sink)

    if len(sinks) == 1:
        return write(*sinks[0])
    waiting, lock, calls = deque(sinks), threading.Lock(), [write_next] * len(sinks)
    in_threads(calls, threads.available(min(len(calls), threads.worthwhile(values.memory.size))))
