"""Many copies as one job: the parts of a concatenation, or all overlaps of a reshard.

Threads share out a *schedule*, which lists ranges of the copies' blocks, with no Python and no
waiting between one copy and the next. Direct copies from one source take turns, band by band. They
are often columns of it, and the processor reads past the end of each short run. So the neighbour
finds its start in cache, where it would otherwise be fetched twice.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import Copy
from xlarray.engine.views import View

_BAND_BYTES = 256 << 10  # read and written
# A copy that takes no turns is cut only to share it out, since each cut interrupts its prefetching.
_LONE_BANDS, _LONE_BAND_BYTES = 32, 8 << 20


class Link(NamedTuple):
    """A copy between views, and the positions of their buffers."""

    source_index: int
    source: View
    target_index: int
    target: View


class Join:
    """No two targets overlap. Packed neighbours may share a byte, which is changed atomically."""

    def __init__(self, links: Iterable[Link], saturate: bool, streams: bool) -> None:
        from xlarray.engine.schedules import SCRATCH, Place, ScheduleWriter

        copies = [(link, Copy(link.source, link.target, saturate, streams)) for link in links]
        self._others = [(link, made) for link, made in copies if made.needs_scratch]
        self._steps = [(link, *step) for link, made in copies for step in made.steps]
        self._first_target = 1 + max((link.source_index for link, _ in copies), default=-1)
        moved = sum(step.moved for _, step, _, _ in self._steps)
        lone_bytes = min(max(moved // _LONE_BANDS, _BAND_BYTES), _LONE_BAND_BYTES)

        groups, calls = collections.defaultdict(list), []
        for index, (link, step, source_offset, target_offset) in enumerate(self._steps):
            key = ~index if step.plan.gatherer else link.source_index
            groups[key].append((index, step.plan.blocks, step.moved))
            origin = Place.in_buffer(link.source_index, *step.source_at(source_offset))
            place = step.target_at(target_offset)
            destination = Place.in_buffer(self._first_target + link.target_index, *place)
            calls.append((step.program.worker, step.program, *origin, *destination))
        bands = [np.empty((0, 3), np.int64)]
        bands += [_bands(g, _BAND_BYTES if len(g) > 1 else lone_bytes) for g in groups.values()]
        indices, firsts, lasts = np.concatenate(bands).T
        workers, programs, *places = np.array(calls, np.int64).reshape(-1, 6)[indices].T
        sides = Place(*places[:2]), Place(*places[2:])
        writer = ScheduleWriter()
        writer.call(np.arange(len(indices)), workers, programs, *sides, SCRATCH, firsts, lasts)
        self._schedule = writer.finish(moved)._replace(owners=self._steps)

    def run(self, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        self._schedule.run([*sources[: self._first_target], *targets])
        for link, made in self._others:
            made.run(sources[link.source_index], targets[link.target_index])


def _bands(group: list[tuple[int, int, int]], band_bytes: int) -> NDArray[np.int64]:
    """Rows of a copy's index, its first block and the one past its last.

    The group has each copy's index, its number of blocks, and the bytes that it moves.
    """
    if (moved := sum(own for _, _, own in group)) <= band_bytes:
        return np.array([(index, 0, blocks) for index, blocks, _ in group], np.int64)
    indices, blocks, _ = np.array(group, np.int64).T
    count = min(-(-moved // band_bytes), blocks.max())
    cuts = np.arange(count + 1)[:, None] * blocks // count
    rows = np.stack(np.broadcast_arrays(indices, cuts[:-1], cuts[1:]), axis=-1)
    return np.asarray(rows[cuts[:-1] < cuts[1:]], np.int64)
