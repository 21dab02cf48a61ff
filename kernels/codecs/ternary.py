"""The recipe of IQ1, whose levels are -1, 0 and 1, all shifted a little up or down.

The best levels for a group follow the order of its values. So the search sorts those, and tries
every *split* of them in three, with each choice of shifts. The steps and their order are ggml's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from xlarray.kernels.codecs.codec import Block
from xlarray.kernels.codecs.lanes import Floats, Index, LaneArray, Variable, between, where
from xlarray.kernels.codecs.recipes import Weights
from xlarray.kernels.codecs.searches import Best, Moments, largest, peak
from xlarray.kernels.codecs.signed import scale_code
from xlarray.kernels.formats import FLOAT32
from xlarray.kernels.primitives.vectors import INT64, Value

_SHIFT = 0.125
_LEVELS = -1, 0, 1
_BASE = 64  # a split is kept as three digits in this base: its two ends and its choice of shifts


class _Sorted:
    """Sort a group by ascending value. The sort is stable."""

    def __init__(self, block: Block, values: LaneArray, weights: LaneArray) -> None:
        self.block, self.length = block, values.length
        self.ranks = block.computed(lambda i: _rank(values, i), values.length)
        self.values, self.weights = block.new_array(self.length), block.new_array(self.length)
        self.ranks.scatter((values, self.values), (weights, self.weights))


def _rank(values: LaneArray, index: Value) -> Floats:
    own, count = values[index], values.variable(values.number(index))
    for other in between(values.builder, 0, index):
        count.value -= where(values[other] > own, 1, 0)
    for other in between(values.builder, index, values.length):
        count.value += where(values[other] < own, 1, 0)
    return count.value


# This emits a loop over all splits. It yields where the middle level starts and ends, and the
# sums for each choice of shifts. Bit i of a choice, from the highest, says that shift i is down.
Splits: TypeAlias = Callable[[_Sorted], Iterator[tuple[Value, Value, list[Moments]]]]


def with_one_shift(group: _Sorted) -> Iterator[tuple[Value, Value, list[Moments]]]:
    """Try one shift for the whole group. Each part's sums are a difference of running sums."""
    block, count = group.block, group.length + 1
    products, weights = block.new_array(count), block.new_array(count)
    products[0] = weights[0] = 0
    for i in group.values.indices():
        products.after(1)[i] = products[i] + group.weights[i] * group.values[i]
        weights.after(1)[i] = weights[i] + group.weights[i]

    def part(first: Index, limit: Index, level: float) -> Moments:
        cross, square = products[limit] - products[first], weights[limit] - weights[first]
        return Moments(cross * level, square * level * level)

    shifts, highs = (_SHIFT, -_SHIFT), []
    for shift in shifts:
        highs.append(own := (block.new_array(count), block.new_array(count)))
        for end in products.indices():
            own[0][end], own[1][end] = part(end, group.length, 1 + shift)
    for start in products.indices():
        lows = [part(0, start, -1 + shift) for shift in shifts]
        for end in between(block.builder, start, count):
            sums = [
                low.plus(part(start, end, shift)).plus(Moments(high[0][end], high[1][end]))
                for low, shift, high in zip(lows, shifts, highs, strict=True)
            ]
            yield start, end, sums


def with_two_shifts(group: _Sorted) -> Iterator[tuple[Value, Value, list[Moments]]]:
    """Try a shift for each half of a group.

    Terms are added in order, so splits that begin alike share their first partial sums.
    """
    block, choices, places = group.block, range(4), group.block.new_array(group.length)
    group.ranks.scatter((block.computed(places.number, group.length), places))
    # For each level and value: the two terms of each choice. One more is read, and never used.
    terms = [block.new_array(2 * len(choices) * (group.length + 1)) for _ in _LEVELS]
    for i in group.values.indices():
        is_first = places[i] < group.length // 2
        for choice in choices:
            shift = where(is_first, *(-_SHIFT if choice & bit else _SHIFT for bit in (2, 1)))
            for level, array in zip(_LEVELS, terms, strict=True):
                own, weighted = array.part(i, 2 * len(choices)), group.weights[i] * (shift + level)
                own[2 * choice] = weighted * group.values[i]
                own[2 * choice + 1] = weighted * (shift + level)

    def add(sums: list[Variable], level: int, index: Value) -> None:
        for place, total in enumerate(sums):
            total.value += terms[level].part(index, len(sums))[place]

    lows = [group.values.variable(0) for _ in range(2 * len(choices))]
    for start in between(block.builder, 0, group.length + 1):
        middles = [group.values.variable(low.value) for low in lows]
        for end in between(block.builder, start, group.length + 1):
            found = []
            for half in 0, 1:  # more sums at once would not fit the registers
                sums = [
                    group.values.variable(one.value) for one in middles[4 * half : 4 * half + 4]
                ]
                for i in between(block.builder, end, group.length):
                    for place, total in enumerate(sums):
                        total.value += terms[2].part(i, len(middles))[4 * half + place]
                found += [Moments(sums[at].value, sums[at + 1].value) for at in (0, 2)]
            yield start, end, found
            add(middles, 1, end)
        add(lows, 0, start)


@dataclass(frozen=True)
class Ternary:
    weights: Weights
    splits: Splits
    negligible: float  # a group whose magnitudes are all smaller is left out
    stretch: float  # multiplies the final `d`
    refits: bool = False  # whether `d` is fitted to the rounded scales

    def __call__(self, block: Block) -> None:
        codec, grid = block.codec, block.grid
        length, weights = codec.length // codec.groups, self.weights(block)
        points = length // grid.width
        scales, keys = block.new_array(codec.groups), block.new_array(codec.groups * points)
        lowest = block.new_array(keys.length)  # each point's lowest level, which has its shift
        for index in scales.indices():
            group = _Group(
                block,
                *(array.part(index, length) for array in (block.values, weights)),
                *(array.part(index, points) for array in (keys, lowest)),
            )
            scales[index] = self._fit(group)

        top = largest(scales)
        d = top / 15
        codes = block.computed(lambda i: scale_code(scales[i], d, 8), codec.groups)
        if self.refits:
            whole = _Group(block, block.values, weights, keys, lowest)
            sums = whole.moments(
                lambda point: codes[block.builder.udiv(point, INT64(points))] * 2 + 1
            )
            d = where((top > 0) & (sums.square > 0), sums.scale, d)
        block.put_half("d", d * self.stretch)
        block.put("scales", codes, lambda code: code.integers)
        each = keys.length // codec.count("shifts")
        shifts = block.computed(lambda i: lowest.part(i, each)[0], codec.count("shifts"))
        block.put("shifts", shifts, lambda low: where((low < -1) & (top > 0), 1, 0).integers)
        grid.to_codes(keys)
        block.put("codes", keys, lambda code: code.bits & 0xFF)
        block.put("high_codes", keys, lambda code: code.bits >> 8)

    def _fit(self, group: _Group) -> Floats:
        """Fill a group's keys and shifts, and return its scale."""
        block, values, keys, grid = group.block, group.values, group.keys, group.block.grid
        ordered, top = _Sorted(block, values, group.weights), abs(peak(values))
        best, chosen = Best(values, top, -FLOAT32.largest_value), values.variable(-1)
        for start, end, choices in self.splits(ordered):
            split = (values.number(start) * _BASE + values.number(end)) * _BASE
            for choice, sums in enumerate(choices):
                chosen.set_where(best.consider(sums), split + choice)

        is_left_out, is_turned = (top < self.negligible) | (chosen.value < 0), best.scale.value < 0
        digits, bits = chosen.value.integers, _BASE.bit_length() - 1
        start, end = (Floats.of_integers(digits >> at & (_BASE - 1)) for at in (2 * bits, bits))
        scale = block.computed(lambda _: abs(best.scale.value), 1)
        moved, shifts = values.variable(0), len(choices).bit_length() - 1
        for point in range(keys.length):
            bit = shifts - 1 - point * shifts // keys.length
            is_down = Floats.of_integers(digits >> bit & 1).differs(where(is_turned, 1, 0))
            group.lowest[point] = where(is_down & ~is_left_out, -1 - _SHIFT, -1 + _SHIFT)
        for point in keys.indices():
            ranks, positions = ordered.ranks.part(point, grid.width), []
            for place in range(grid.width):
                position = where(ranks[place] < start, 0, where(ranks[place] < end, 1, 2))
                positions.append(where(is_turned, 2 - position, position).integers)
            keys[point] = where(is_left_out, 0, grid.key_of(positions))
            own, weights = (array.part(point, grid.width) for array in (values, group.weights))
            grid.move_onto(keys.part(point, 1), scale, own, weights, group.lowest.part(point, 1), 1)
            moved.set_where(grid.was_moved(keys[point]), 1)
        sums = group.moments()
        is_refitted = (moved.value > 0) & (sums.cross > 0) & (sums.square > 0)
        return where(is_left_out, 0, where(is_refitted, sums.scale, scale[0]))


@dataclass(frozen=True)
class _Group:
    block: Block
    values: LaneArray
    weights: LaneArray
    keys: LaneArray
    lowest: LaneArray

    def moments(self, factor: Callable[[Value], Floats] | None = None) -> Moments:
        """Sum over the group. `factor(point)`, if given, multiplies that point's levels."""
        grid, cross, square = self.block.grid, self.values.variable(0), self.values.variable(0)
        for point in self.keys.indices():
            values, weights = (one.part(point, grid.width) for one in (self.values, self.weights))
            for place in range(grid.width):
                position = Floats.of_integers(grid.position_in(self.keys[point].bits, place))
                level = position + self.lowest[point]
                level = level * factor(point) if factor else level
                cross.value += weights[place] * level * values[place]
                square.value += weights[place] * level * level
        return Moments(cross.value, square.value)
