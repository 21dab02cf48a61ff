"""A join runs many copies as one job: the parts of a concatenation, or a reshard's overlaps.

Threads share out a *schedule*, which lists ranges of the copies' blocks, with no Python and no
waiting between one copy and the next. Direct copies from one source take turns, band by band. They
are often columns of it, and the processor reads past the end of each short run. So the neighbour
finds its start in cache, where it would otherwise be fetched twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import Copy
from xlarray.engine.views import View
from xlarray.shape.sharding.overlaps import Indices, expand

_BAND_BYTES = 256 << 10  # read and written
# A copy that takes no turns is cut only to share it out, since each cut interrupts its prefetching.
_LONE_BANDS, _LONE_BAND_BYTES = 32, 8 << 20
_KEPT_BYTES = 112  # the memory that one step of a schedule takes


class Link(NamedTuple):
    """A link is a copy between two views, with the indices of their buffers.

    If the indices and shifts are arrays, the link stands for many copies that differ only in those.
    A shift moves a view's start by that many elements, and must be 0 for a tiled view.
    """

    source_index: int | Indices
    source: View
    target_index: int | Indices
    target: View
    source_shift: int | Indices = 0
    target_shift: int | Indices = 0


class _Calls(NamedTuple):
    """The table has one row for each call of a copy program."""

    source_index: Indices
    source_offset: Indices
    source_in_bits: Indices
    target_index: Indices
    target_offset: Indices
    target_in_bits: Indices
    worker: Indices
    program: Indices
    blocks: Indices
    moved: Indices  # bytes
    is_staged: Indices


class Join:
    """Run many copies as one job.

    No two targets may overlap. Packed neighbours may share a byte, which is changed atomically.
    """

    def __init__(self, links: Iterable[Link], saturate: bool, streams: bool) -> None:
        from xlarray.engine.execution.schedules import SCRATCH, Place, ScheduleWriter

        self._others: list[tuple[Link, Copy]] = []
        steps, tables = [], [np.empty((len(_Calls._fields), 0), np.int64)]
        for link in links:
            made = Copy(link.source, link.target, saturate, streams)
            if made.needs_scratch:
                self._others += [
                    (one, Copy(one.source, one.target, saturate)) for one in _one_by_one(link)
                ]
            for step, source_offset, target_offset in made.steps:
                source = link.source_index, *step.source_at(source_offset + link.source_shift)
                target = link.target_index, *step.target_at(target_offset + link.target_shift)
                work = step.plan.blocks, step.moved, step.plan.gatherer is not None
                tables.append(_table(*source, *target, step.program.worker, step.program, *work))
                steps.append(step)

        calls = _Calls(*np.concatenate(tables, axis=1))
        self._first_target = 1 + int(calls.source_index.max(initial=-1))
        rows, firsts, lasts = _bands(calls)
        own = _Calls(*(column[rows] for column in calls))
        origin = Place.in_buffer(own.source_index, own.source_offset, own.source_in_bits)
        target_index = self._first_target + own.target_index
        destination = Place.in_buffer(target_index, own.target_offset, own.target_in_bits)
        writer, arguments = ScheduleWriter(), (own.program, origin, destination, SCRATCH)
        writer.call(np.arange(len(rows)), own.worker, *arguments, firsts, lasts)
        self._schedule = writer.finish(int(calls.moved.sum()))._replace(owners=steps)
        self.byte_size = _KEPT_BYTES * (len(rows) + len(self._others))

    def run(self, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        self._schedule.run([*sources[: self._first_target], *targets])
        for link, made in self._others:
            made.run(sources[int(link.source_index)], targets[int(link.target_index)])


def _table(*columns: int | Indices) -> Indices:
    table = np.empty((len(columns), np.size(columns[0])), np.int64)
    for row, column in zip(table, columns, strict=True):
        row[:] = column
    return table


def _one_by_one(link: Link) -> Iterable[Link]:
    numbers = _table(link.source_index, link.source_shift, link.target_index, link.target_shift)
    for source_index, source_shift, target_index, target_shift in numbers.T.tolist():
        source = link.source._replace(offset=link.source.offset + source_shift)
        target = link.target._replace(offset=link.target.offset + target_shift)
        yield Link(source_index, source, target_index, target)


def _bands(calls: _Calls) -> tuple[Indices, Indices, Indices]:
    """Cut the calls into ranges of blocks, and put those in the order in which they run.

    Return each range's row in `calls`, its first block, and the block past its last.
    """
    # The direct copies from one source are a group. A staged copy is a group of its own, under a
    # negative key that no source has.
    staged_keys = np.arange(-len(calls.blocks), 0)
    keys = np.where(calls.is_staged, staged_keys, calls.source_index)
    _, group_of_call, calls_in_group = np.unique(keys, return_inverse=True, return_counts=True)
    group_bytes, most_blocks = np.zeros_like(calls_in_group), np.zeros_like(calls_in_group)
    np.add.at(group_bytes, group_of_call, calls.moved)
    np.maximum.at(most_blocks, group_of_call, calls.blocks)

    lone_bytes = min(max(group_bytes.sum() // _LONE_BANDS, _BAND_BYTES), _LONE_BAND_BYTES)
    band_bytes = np.where(calls_in_group > 1, _BAND_BYTES, lone_bytes)
    bands_in_group = np.minimum(-(-group_bytes // band_bytes), most_blocks)

    # A call with fewer blocks than its group has bands takes part in only some of them.
    ranges_in_call = np.minimum(bands_in_group[group_of_call], calls.blocks)
    rows, position = expand(np.zeros_like(ranges_in_call), ranges_in_call)
    group, blocks, range_count = group_of_call[rows], calls.blocks[rows], ranges_in_call[rows]
    firsts = position * blocks // range_count
    lasts = (position + 1) * blocks // range_count
    band = position * bands_in_group[group] // range_count
    order = np.lexsort((band, group))  # by group, and within it by band
    return rows[order], firsts[order], lasts[order]
