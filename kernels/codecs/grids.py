"""The grids of the small types, and the search for a grid's nearest point.

A *point* is four or eight values, each one of a few levels. Only some hundreds of all such points
are on a type's *grid*, and a code is an index among those. A point's *key* is the positions of its
levels, as the bits of one number.

For a point that is off the grid, ggml looks only at its *neighbours*: the grid's points at the
first few distances from it. Their lists are made as a kernel is compiled, and are part of its code.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.kernels.codecs.lanes import LANE_BYTES, Floats, LaneArray, Mask, each_lane
from xlarray.kernels.formats import float_bits
from xlarray.kernels.machine import HAS_AVX2
from xlarray.kernels.primitives.vectors import (
    INT64,
    Builder,
    Value,
    Vector,
    constant_bytes,
    counting,
    variable,
)

_CHUNK = 8  # neighbours that are tried at once, one in each lane
# A list's entry is a key, this flag, and above that its position, so that the first of equals wins.
_WAS_MOVED = 1 << 16
_COUNT_BITS = 8  # a key's span has its list's number of chunks, and above that where it starts


@dataclass(frozen=True)
class Grid:
    """A value is `unit * d * (2 * scale + 1)` times its level, with its sign or plus its shift."""

    name: str  # a type whose grid the gguf package has
    levels: tuple[int, ...]
    width: int  # values in a point
    unit: float
    distances: int  # how many of the nearest distances give a point its neighbours

    @property
    def level_bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @functools.cached_property
    def points(self) -> NDArray[Any]:
        """Return each point of the grid as the positions of its values in `levels`."""
        import gguf.quants

        kind = getattr(gguf.quants, self.name)
        kind.init_grid()
        return np.searchsorted(kind.grid_map, kind.grid.reshape(-1, self.width))  # type: ignore[no-any-return]

    @functools.cached_property
    def _tables(self) -> tuple[bytes, bytes]:
        """Build the table of spans by key, and the lists of neighbours that they point into.

        A key on the grid has an empty span, whose start is its code.
        """
        places = 1 << self.level_bits * np.arange(self.width)
        every = np.array([*itertools.product(range(len(self.levels)), repeat=self.width)])
        keys, own_keys, points = every @ places, self.points @ places, self.points.astype(np.int8)
        spans, lists, start = np.zeros(keys.max() + 1, "<u4"), [], 0
        for key, point in zip(keys, every.astype(np.int8), strict=True):
            squares = ((points - point) ** 2).sum(axis=1, dtype=np.int16)
            order = np.argsort(squares, kind="stable")
            if squares[order[0]] == 0:
                spans[key] = order[0] << _COUNT_BITS
                continue
            count = np.flatnonzero(np.diff(squares[order]))[self.distances - 1] + 1
            positions = np.minimum(np.arange(count + -count % _CHUNK), count - 1)
            lists.append(own_keys[order[positions]] | _WAS_MOVED | positions * 2 * _WAS_MOVED)
            spans[key] = start << _COUNT_BITS | len(positions) // _CHUNK
            start += len(positions) // _CHUNK
        return spans.tobytes(), np.concatenate(lists).astype("<u4").tobytes()

    def key_of(self, positions: list[Vector]) -> Floats:
        """Pack positions into a key, as the bits of a float, since `LaneArray` holds floats."""
        key = positions[0]
        for place in range(1, self.width):
            key |= positions[place] << (place * self.level_bits)
        return Floats.of_bits(key)

    def position_in(self, key: Vector, place: int) -> Vector:
        return (key >> (place * self.level_bits)) & ((1 << self.level_bits) - 1)

    def was_moved(self, key: Floats) -> Mask:
        """Return whether `move_onto` has replaced a point that was off the grid."""
        return Mask(key.builder, (key.bits & _WAS_MOVED).compare("!=", 0).value)

    def to_codes(self, keys: LaneArray) -> None:
        """Replace the keys of points on the grid by their codes, as integers."""
        for index in keys.indices():
            for (key,) in each_lane(keys.part(index, 1)):
                (self._span(keys.builder, key) >> _COUNT_BITS).store(key)

    def move_onto(
        self,
        keys: LaneArray,
        scales: LaneArray,
        values: LaneArray,
        weights: LaneArray,
        lowest: LaneArray,
        step: float,
    ) -> None:
        """Replace each key by that of its neighbour which, at its scale, is nearest to the values.

        The search takes the levels to be `lowest` and whole steps above it. Each record has
        other lists, so here the lanes take turns, and each has a vector for its neighbours.
        """
        builder = keys.builder
        lists = constant_bytes(builder, "lists", self._tables[1])

        def broadcast(address: Value, index: int = 0) -> Vector:
            return Vector.load(builder, address, 32, 1, index * LANE_BYTES).shuffle([0] * _CHUNK)

        for key, scale, x, w, first in each_lane(keys, scales, values, weights, lowest):
            point = [(broadcast(x, i), broadcast(w, i)) for i in range(self.width)]
            for index in keys.indices():
                offset = builder.mul(index, INT64(LANE_BYTES))
                span = self._span(builder, place := builder.add(key, offset)).resize(64)
                count = (span & ((1 << _COUNT_BITS) - 1)).lane(0)
                with builder.if_then(builder.icmp_unsigned("!=", count, INT64(0))):
                    start = builder.add(lists, ((span >> _COUNT_BITS) * (4 * _CHUNK)).lane(0))
                    own_scale = broadcast(builder.add(scale, offset))
                    errors = _Errors(self, point, own_scale, broadcast(first), step)
                    _least(builder, errors, start, count).store(place)

    def _span(self, builder: Builder, key_address: Value) -> Vector:
        key = Vector.load(builder, key_address, 16, 1).resize(64)
        spans = constant_bytes(builder, "spans", self._tables[0])
        return Vector.load(builder, builder.add(spans, (key * 4).lane(0)), 32, 1)


class _Errors:
    """Compute the weighted squared distance from one point, at one scale, to a list's entries."""

    def __init__(
        self,
        grid: Grid,
        point: list[tuple[Vector, Vector]],
        scale: Vector,
        lowest: Vector,
        step: float,
    ) -> None:
        self._grid, self._point = grid, point
        self._scale, self._lowest, self._step = scale, lowest, float_bits(step)
        # A value has only a few terms to choose from, and one instruction can pick among them.
        positions = scale.constant([lane % (1 << grid.level_bits) for lane in range(_CHUNK)])
        self._terms = [self._term(place, positions) for place in range(grid.width)]

    def of(self, entries: Vector) -> Vector:
        grid, terms = self._grid, []
        for place, known in enumerate(self._terms):
            if HAS_AVX2:
                positions = entries >> (place * grid.level_bits)
                terms.append(known.pick_words(positions, grid.level_bits))
            else:
                terms.append(self._term(place, grid.position_in(entries, place)))
        return functools.reduce(Vector.float_add, terms)

    def _term(self, place: int, positions: Vector) -> Vector:
        value, weight = self._point[place]
        steps = positions.integer_to_float(32, signed=True).float_multiply(self._step)
        difference = self._scale.float_multiply(steps.float_add(self._lowest)).float_subtract(value)
        return weight.float_multiply(difference).float_multiply(difference)


def _least(builder: Builder, errors: _Errors, start: Value, count: Value) -> Vector:
    """Return the entry with the least error.

    Each error goes in the upper half of an f64 and its entry in the lower, so one minimum finds
    both.
    """

    def least_in(chunk: Value) -> Vector:
        address = builder.add(start, builder.mul(chunk, INT64(4 * _CHUNK)))
        entries = Vector.load(builder, address, 32, _CHUNK)
        found = errors.of(entries)
        low, high = (
            entries.shuffle([lane + side for lane in lanes for side in (0, _CHUNK)], found)
            for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))
        )
        return low.regroup(64).float_at_most(high.regroup(64))

    best = variable(builder, least_in(INT64(0)).value)
    with counting(builder, builder.sub(count, INT64(1))) as chunk:
        so_far = Vector(builder, builder.load(best))
        builder.store(least_in(builder.add(chunk, INT64(1))).float_at_most(so_far).value, best)
    four = Vector(builder, builder.load(best))
    two = four.shuffle([0, 1]).float_at_most(four.shuffle([2, 3]))
    return two.float_at_most(two.shuffle([1, 0])).regroup(32).shuffle([0])
