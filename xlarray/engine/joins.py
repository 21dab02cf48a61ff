"""Many copies as one job: the parts of a concatenation, or all overlaps of a reshard.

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
_KEPT_BYTES = 112  # of a schedule's step


class Link(NamedTuple):
    """A copy between views, and the positions of their buffers.

    With arrays it is many copies that differ only in their buffers, and in how many elements
    further on they begin. Views that are tiled cannot be moved so.
    """

    source_index: int | Indices
    source: View
    target_index: int | Indices
    target: View
    source_shift: int | Indices = 0
    target_shift: int | Indices = 0


class _Calls(NamedTuple):
    """Calls of programs, with a row for each."""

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
    """No two targets overlap. Packed neighbours may share a byte, which is changed atomically."""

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
    """In the order of running: a call's row, its first block and the one past its last."""
    # The direct copies from one source are a group. A staged copy is a group of its own.
    keys = np.where(calls.is_staged, ~np.arange(len(calls.blocks))[::-1], calls.source_index)
    _, group, members = np.unique(keys, return_inverse=True, return_counts=True)
    moved, most_blocks = np.zeros_like(members), np.zeros_like(members)
    np.add.at(moved, group, calls.moved)
    np.maximum.at(most_blocks, group, calls.blocks)
    lone_bytes = min(max(moved.sum() // _LONE_BANDS, _BAND_BYTES), _LONE_BAND_BYTES)
    band_bytes = np.where(members > 1, _BAND_BYTES, lone_bytes)
    counts = np.minimum(-(-moved // band_bytes), most_blocks)[group]

    # A call with fewer blocks than its group has bands takes part in only some of them.
    shares = np.minimum(counts, calls.blocks)
    rows, share = expand(np.zeros_like(shares), shares)
    firsts, lasts = (at * calls.blocks[rows] // shares[rows] for at in (share, share + 1))
    order = np.lexsort((share * counts[rows] // shares[rows], group[rows]))
    return rows[order], firsts[order], lasts[order]
