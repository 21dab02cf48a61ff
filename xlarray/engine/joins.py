"""Many copies as one job: the parts of a concatenation, or all overlaps of a reshard.

Threads share out a *schedule*, which lists ranges of the copies' blocks, with no Python and no
waiting between one copy and the next. Direct copies from one source take turns, band by band. They
are often columns of it, and the processor reads past the end of each short run. So the neighbour
finds its start in cache, where it would otherwise be fetched twice.
"""

from __future__ import annotations

import collections
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import Copy
from xlarray.engine.views import View
from xlarray.kernels.program import Program

if TYPE_CHECKING:
    from xlarray.engine.executor import Executable

_BAND_BYTES = 256 << 10  # read and written


class Link(NamedTuple):
    """A copy between views, and the positions of their buffers."""

    source_index: int
    source: View
    target_index: int
    target: View


class Join:
    """No two targets overlap. Packed neighbours may share a byte, which is changed atomically."""

    def __init__(self, links: Iterable[Link], saturate: bool, streams: bool) -> None:
        from xlarray.engine.executor import drive, most_threads
        from xlarray.kernels.copy import scheduled

        self._drive = drive
        copies = [(link, Copy(link.source, link.target, saturate, streams)) for link in links]
        self._others = [(link, made) for link, made in copies if made.needs_scratch]
        self._steps = [(link, *step) for link, made in copies for step in made.steps]
        groups = collections.defaultdict(list)
        for index, (link, step, _, _) in enumerate(self._steps):
            groups[~index if step.plan.gatherer else link.source_index].append((index, step))
        self._schedule = np.concatenate([np.empty((0, 3), np.int64), *map(_bands, groups.values())])

        blocks, moved = len(self._schedule), sum(step.moved for _, step, _, _ in self._steps)
        self._most_threads = most_threads(blocks, moved)
        self._program = array("q", Program(scheduled().address, blocks))
        self._addresses = self._program.buffer_info()[0], self._schedule.ctypes.data

    def run(self, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        table = array("q")
        for link, step, source_offset, target_offset in self._steps:
            source, target = sources[link.source_index], targets[link.target_index]
            table.extend(step.arguments(source, source_offset, target, target_offset))
        owners = self, table, sources, targets
        self._drive(*self._addresses, table.buffer_info()[0], self._most_threads, owners)
        for link, made in self._others:
            made.run(sources[link.source_index], targets[link.target_index])


def _bands(group: list[tuple[int, Executable]]) -> NDArray[np.int64]:
    """Rows of a copy's index, its first block and the one past its last."""
    whole = np.array([(index, 0, step.plan.blocks) for index, step in group], np.int64)
    if (moved := sum(step.moved for _, step in group)) <= _BAND_BYTES:
        return whole  # cutting would take longer than the copy
    indices, _, blocks = whole.T
    count = min(-(-moved // _BAND_BYTES), blocks.max())
    cuts = np.arange(count + 1)[:, None] * blocks // count
    rows = np.stack(np.broadcast_arrays(indices, cuts[:-1], cuts[1:]), axis=-1)
    return np.asarray(rows[cuts[:-1] < cuts[1:]], np.int64)
