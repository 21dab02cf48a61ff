"""Cut a copy between tiled views into pieces that are plain loop nests.

A *nest* is a set of loops and some coordinates that are affine in the loops' indices. It starts
with two: the untiled offsets in source and target. Tiling an offset takes only multiplications,
which keep a coordinate affine, and divisions with remainder, which do so as long as the remainder
never carries. Where it would carry, the nest is refined: a loop is split into whole periods and
the rest, or cut at the carry. An aligned tile thus splits a loop in two, and a ragged edge is one
more piece. The number of pieces depends on the tiles, never on how many of them there are.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.planning.loops import Loop
from xlarray.engine.views import View
from xlarray.shape.storage.tiling import TileStep, row_major_strides


class CopyPiece(NamedTuple):
    source_offset: int
    target_offset: int
    loops: tuple[Loop, ...]


class _Nest(NamedTuple):
    counts: tuple[int, ...]
    # Each is its value at the first iteration, followed by its stride along each loop.
    coordinates: tuple[tuple[int, ...], ...]

    def part(self, loop: int, start: int, count: int, step: int = 1) -> _Nest:
        """Keep only `count` iterations of a loop, `step` apart from `start` on."""
        at = loop + 1
        return _Nest(
            (*self.counts[:loop], count, *self.counts[at:]),
            tuple(
                (c[0] + start * c[at], *c[1:at], c[at] * step, *c[at + 1 :])
                for c in self.coordinates
            ),
        )

    def in_periods(self, loop: int, period: int) -> _Nest:
        """Split a loop in two: one within a period, and one over the whole periods."""
        inner = self.part(loop, 0, period)
        return _Nest(
            (*inner.counts, self.counts[loop] // period),
            tuple((*c, c[loop + 1] * period) for c in inner.coordinates),
        )

    def ascending(self) -> _Nest:
        """Reverse each loop along which the last coordinate falls."""
        nest = self
        for loop, count in enumerate(self.counts):
            if self.coordinates[-1][loop + 1] < 0:
                nest = nest.part(loop, count - 1, count, -1)
        return nest


def pieces(source: View, target: View) -> Iterator[CopyPiece]:
    """Yield loop nests over stored elements that together copy one view to the other."""
    if 0 in source.dimensions:
        return
    coordinates = (target.offset, *target.strides), (source.offset, *source.strides)
    for read in _tile(_Nest(source.dimensions, coordinates), source.tiling):
        for nest in _tile(_Nest(read.counts, read.coordinates[::-1]), target.tiling):
            counts, (origin, destination) = nest.ascending()
            loops = tuple(map(Loop, counts, origin[1:], destination[1:]))
            yield CopyPiece(origin[0], destination[0], loops)


def stored_offsets(
    offsets: NDArray[np.int64], tiling: tuple[TileStep, ...]
) -> tuple[NDArray[np.int64], list[NDArray[np.int64]]]:
    """Return where each untiled offset is stored, and its index along each axis of each tile."""
    phases = []
    for step in tiling:
        rank, stored = len(step.tile), np.zeros_like(offsets)
        leading, *strides = row_major_strides((step.leading, *step.tile_counts, *step.tile))
        for axis in reversed(range(rank)):
            offsets, index = np.divmod(offsets, step.sizes[axis])
            tile, within = np.divmod(index, step.tile[axis])
            stored += tile * strides[axis] + within * strides[rank + axis]
            phases.append(within)
        offsets = stored + offsets * leading
    return offsets, phases


def padding(view: View) -> Iterator[View]:
    """Yield views of the padding that tiles add to a whole array."""
    for index, step in enumerate(view.tiling):
        padded = tuple(map(math.prod, zip(step.tile_counts, step.tile, strict=True)))
        tiling = step._replace(sizes=padded), *view.tiling[index + 1 :]
        strides = row_major_strides((step.leading, *padded))
        for axis, size in enumerate(step.sizes):
            if size < padded[axis]:
                sizes = step.leading, *step.sizes[:axis], padded[axis] - size, *padded[axis + 1 :]
                offset = size * strides[axis + 1]
                yield View(view.format, sizes, strides, offset, tiling, view.packed_bits)


def _tile(nest: _Nest, tiling: tuple[TileStep, ...]) -> Iterable[_Nest]:
    """Turn the last of two coordinates from an untiled offset into a stored one."""
    nests: Iterable[_Nest] = [nest]
    for step in tiling:
        rank = len(step.tile)
        leading, *strides = row_major_strides((step.leading, *step.tile_counts, *step.tile))
        # The coordinates are now: the other side, the new offset so far, what is left of the old.
        nests = map(_with_empty_sum, nests)
        for axis in reversed(range(rank)):
            nests = _divide(_divide(nests, step.sizes[axis]), step.tile[axis])
            nests = _collect(nests, (strides[axis], strides[rank + axis]))
        nests = _collect(nests, (leading,))
    return nests


def _with_empty_sum(nest: _Nest) -> _Nest:
    other, offset = nest.ascending().coordinates
    return _Nest(nest.counts, (other, (0,) * len(offset), offset))


def _collect(nests: Iterable[_Nest], weights: tuple[int, ...]) -> Iterator[_Nest]:
    """Add the last coordinates, weighted, to the second, and drop them."""
    for counts, (other, total, *rest) in nests:
        for weight, term in zip(weights, rest[-len(weights) :], strict=True):
            total = tuple(old + weight * new for old, new in zip(total, term, strict=True))
        yield _Nest(counts, (other, total, *rest[: -len(weights)]))


def _divide(nests: Iterable[_Nest], divisor: int) -> Iterator[_Nest]:
    """Replace the last coordinate by its quotient and remainder."""
    for whole in nests:
        pending = [whole]
        while pending:
            nest = pending.pop()
            *others, dividend = nest.coordinates
            remainder = tuple(term % divisor for term in dividend)
            if refined := _cut_at_carry(nest, remainder, divisor):
                pending += reversed(refined)
            else:
                quotient = tuple(term // divisor for term in dividend)
                yield _Nest(nest.counts, (*others, quotient, remainder))


def _cut_at_carry(nest: _Nest, remainder: tuple[int, ...], divisor: int) -> list[_Nest]:
    """Split a nest into simpler ones. Return an empty list if the remainder does not carry."""
    start, *strides = remainder
    reaches = [stride * (count - 1) for stride, count in zip(strides, nest.counts, strict=True)]
    if start + sum(reaches) < divisor:
        return []
    loop = max((loop for loop, reach in enumerate(reaches) if reach), key=strides.__getitem__)
    count, stride = nest.counts[loop], strides[loop]
    period = divisor // math.gcd(stride, divisor)
    room = divisor - 1 - start - (sum(reaches) - reaches[loop])

    if count <= period:
        cut = max(room // stride + 1, 1)
    elif divisor % stride == 0 and start >= stride:
        cut = -((start - divisor) // stride)  # up to the next tile, so that periods are aligned
    else:
        cut = count - count % period
        rest = [nest.part(loop, cut, count - cut)] if cut < count else []
        return [nest.in_periods(loop, period), *rest]
    return [nest.part(loop, 0, cut), nest.part(loop, cut, count - cut)]
