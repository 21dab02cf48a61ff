"""Filling files with tensors.

Each tensor is read once, block by block, however many files or names it goes to. Each block is
handed to every *sink* that holds part of it. So all ranks of a split are written side by side.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from xlarray.checkpoint.formats.files import format_named, lay_out
from xlarray.checkpoint.formats.files.base import Entry, FileFormat, FileLayout
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.formats.folders.ranks import Cut
from xlarray.checkpoint.jobs import Job, run_jobs
from xlarray.checkpoint.naming import naming, naming_file
from xlarray.checkpoint.output.files import OutputFile, start_file
from xlarray.checkpoint.progress import Meter
from xlarray.checkpoint.storage.atomic import replacing
from xlarray.checkpoint.tensors.base import InMemory, Tensor, Window, gather
from xlarray.checkpoint.tensors.blocks import Blocks
from xlarray.checkpoint.tensors.encoded import Encoder, Plane
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.overlaps import Piece

_Creator: TypeAlias = Callable[[Path], contextlib.AbstractContextManager[BinaryIO]]

_MOST_OPEN_FILES = 256


class Draft(NamedTuple):
    """A file as planned. It holds each tensor whole, unless that has a cut."""

    path: Path
    layout: FileLayout
    tensors: Mapping[str, Tensor]
    cuts: Mapping[str, Cut]
    file_format: FileFormat

    @classmethod
    def plan(
        cls,
        path: Path,
        tensors: Mapping[str, Tensor],
        metadata: object,
        cuts: Mapping[str, Cut] | None = None,
        file_format: FileFormat | None = None,
    ) -> Draft:
        """Its format is the given one, or the one that its name asks for, or else safetensors."""
        cuts, file_format = cuts or {}, file_format or format_named(path.name) or SAFETENSORS
        own = {name: cut.shard_of(tensors[name]) for name, cut in cuts.items() if cut.shifts}
        tensors, cuts = {**tensors, **own}, {n: cut for n, cut in cuts.items() if n not in own}
        shapes = {name: tensor.listed_shape for name, tensor in tensors.items()}
        for name, cut in cuts.items():
            if not isinstance(tensors[name], Blocks):
                shapes[name] = tensors[name].shape_with(cut.shard_dimensions)
        stored = {name: t.records if isinstance(t, Blocks) else t for name, t in tensors.items()}
        with naming(path):
            layout = lay_out(path.name, shapes, metadata, file_format)
        return cls(path, layout, stored, cuts, file_format)


class Sink(NamedTuple):
    """Where a piece of a tensor goes."""

    file: OutputFile
    entry: Entry
    piece: Piece


def most_open_files() -> int:
    """How many drafts to write at a time. The process keeps half of its limit for itself."""
    if sys.platform != "win32":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
            return max(1, min(limit // 2, _MOST_OPEN_FILES))
    return _MOST_OPEN_FILES


@contextlib.contextmanager
def writing(
    drafts: Mapping[Path, Draft],
    meter: Meter | None = None,
    *,
    create: _Creator = replacing,
    cached: bool = False,
) -> Iterator[None]:
    """Write each draft to a file that `create` makes at its place, and closes after the block."""
    with contextlib.ExitStack() as stack:
        sinks: dict[Tensor, list[Sink]] = defaultdict(list)
        for place, draft in drafts.items():
            file = stack.enter_context(_opened(create, place, draft, meter, cached))
            for name, tensor in draft.tensors.items():
                cut = draft.cuts.get(name) or Cut.whole(tensor.dimensions)
                sinks[tensor] += [Sink(file, draft.layout.entries[name], p) for p in cut.pieces]
        write_tensors(sinks)
        yield


@contextlib.contextmanager
def _opened(
    create: _Creator, place: Path, draft: Draft, meter: Meter | None, cached: bool
) -> Iterator[OutputFile]:
    with naming_file(draft.path), create(place) as file:
        start_file(file, draft.layout)
        yield OutputFile(file, draft.path, meter, cached=cached)
        if draft.layout.rewrite:
            file.seek(0)
            contents = draft.layout.rewrite(file.read())
            file.seek(0)
            file.write(contents)
            file.truncate()


def write_tensors(sinks: Mapping[Tensor, Sequence[Sink]]) -> None:
    jobs = []
    planes: dict[Encoder, list[tuple[Plane, Sequence[Sink]]]] = {}
    for tensor, own in sinks.items():
        if not isinstance(tensor, Plane):
            visit = functools.partial(_write_block, tensor, own)
            is_in_place = isinstance(tensor, InMemory) and tensor.is_row_major
            jobs.append(Job([tensor], visit, region=_region(own), is_in_place=is_in_place))
            continue
        if (encoder := tensor.encoder) not in planes:
            visit = functools.partial(_write_planes, encoder, planes.setdefault(encoder, []))
            jobs.append(Job([encoder.source], visit, granule=encoder.block))
        planes[encoder].append((tensor, own))
    run_jobs(jobs)


def _region(sinks: Sequence[Sink]) -> Box:
    """The least box around their pieces."""
    if len(sinks) == 1:
        return sinks[0].piece.box
    starts = zip(*(sink.piece.box.start for sink in sinks), strict=True)
    limits = zip(*(sink.piece.box.limit for sink in sinks), strict=True)
    return Box.between(tuple(map(min, starts)), tuple(map(max, limits)))


def _write_block(tensor: Tensor, sinks: Sequence[Sink], box: Box) -> None:
    _hand_out(Window.dense(box, tensor.element_type, tensor.read(box)), sinks)


def _write_planes(encoder: Encoder, planes: list[tuple[Plane, Sequence[Sink]]], box: Box) -> None:
    blocks = encoder.encode(box)
    for plane, sinks in planes:
        _hand_out(blocks[plane.index], sinks)


def _hand_out(block: Window, sinks: Sequence[Sink]) -> None:
    # Threads start at different files, since the system lets only one write to a file at a time.
    first = hash(block.box) % len(sinks)
    for file, entry, piece in [*sinks[first:], *sinks[:first]]:
        if (common := piece.box.intersection(block.box)) == block.box:
            file.write(entry, piece.locate(common), block.buffer)
        elif common is not None:
            part = gather([block.within(common)], common, entry.shape.element_type)
            file.write(entry, piece.locate(common), part)
