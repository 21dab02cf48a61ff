"""The recipe of IQ2 and IQ3, which take out the signs and put the magnitudes on a grid.

For each group it tries several scales. The steps and their order are ggml's.
"""

from __future__ import annotations

from dataclasses import dataclass

from xlarray.kernels.codecs.codec import Block
from xlarray.kernels.codecs.lanes import Floats, Index, LaneArray, Mask, each_index, where
from xlarray.kernels.codecs.recipes import Weights
from xlarray.kernels.codecs.searches import Best, Moments, SearchGroup, largest, positive

_SIGNS = 8  # in one element of the field "signs"
_STEP = 2  # the search takes the levels to be 1, 3, 5 and so on


@dataclass(frozen=True)
class Signed:
    weights: Weights
    tries: int  # scales on each side of the one that takes the largest value to the highest level
    step: float  # between those tries, in levels
    negligible: float  # a group whose magnitudes are all smaller is left out
    stretch: float = 1  # multiplies the final `d`
    starts_fitted: bool = False  # whether a search with one more level gives the largest value
    # What is searched again at the best scale: "moved" points, "all", or all if "any" was moved.
    revisits: str = "moved"

    def __call__(self, block: Block) -> None:
        codec, grid = block.codec, block.grid
        length, weights = codec.length // codec.groups, self.weights(block)
        magnitudes, signs = block.new_array(codec.length), block.new_array(codec.length // _SIGNS)
        for index in signs.indices():
            x, w, own = (array.part(index, _SIGNS) for array in (block.values, weights, magnitudes))
            signs[index] = _take_signs(x, w, own, is_even=codec.has_even_signs)
        scales, left_out = block.new_array(codec.groups), block.new_array(codec.groups)
        keys = block.new_array(codec.length // grid.width)
        for index in scales.indices():
            own_keys = keys.part(index, length // grid.width)
            own_signs = signs.part(index, length // _SIGNS)
            x, w = magnitudes.part(index, length), weights.part(index, length)
            scale, is_left_out = self._fit(_Search(block, x, w, own_keys))
            scales[index] = where(is_left_out, 0, abs(scale))
            left_out[index] = where(is_left_out, 1, 0)
            for i in own_signs.indices():
                turned = where(scale < 0, 255 - own_signs[i], own_signs[i])
                own_signs[i] = where(is_left_out, 0, turned)
            for i in own_keys.indices():
                own_keys[i] = where(is_left_out, 0, own_keys[i])

        top = largest(scales)
        block.put_half("d", top / 31 * self.stretch)
        block.put("scales", scales, lambda scale: scale_code(scale, top / 31, 16).integers)
        if codec.has_even_signs:  # these types clear a record that has no scale
            for array in keys, signs:
                for i in array.indices():
                    array[i] = where(top > 0, array[i], 0)
        grid.to_codes(keys)
        if codec.count("high_codes"):
            block.put("high_codes", keys, lambda code: code.bits >> 8)
        if block.keeps_flaws:
            _slip(left_out, keys, signs)
        block.put("codes", keys, lambda code: code.bits & 0xFF)
        block.put("signs", signs, lambda sign: sign.integers)

    def _fit(self, search: _Search) -> tuple[Floats, Mask]:
        """Fill a group's keys, and return its scale and whether it is left out."""
        block, values, keys, grid = search.block, search.values, search.keys, search.block.grid
        highest, top = _STEP * len(grid.levels) - 1, largest(values)
        is_left_out, first = top < self.negligible, top / highest
        if self.starts_fitted:
            group = SearchGroup(values, search.weights, block.new_array(values.length))
            first = positive(group, range(len(grid.levels) + 2)).scale
            top = first * len(grid.levels)
            is_left_out |= ~(top > 0)

        count = 2 * self.tries + 1
        multipliers, scales = block.new_array(count), block.new_array(count)
        for trial in scales.indices():
            multipliers[trial] = ((scales.number(trial) - self.tries) * self.step + highest) / top
            scales[trial] = 1 / multipliers[trial]
        tried = block.new_array(keys.length * count)
        for point in keys.indices():
            own = tried.part(point, count)
            for trial in own.indices():
                own[trial] = search.rounded(point, multipliers[trial])
            search.move_onto_grid(point, own, scales)
            keys[point] = 0

        best, found = Best(values, first, 0), values.variable(0)
        for trial in scales.indices():
            is_better = best.consider(search.moments(tried, trial))
            found.set_where(is_better, 1)
            for point in keys.indices():
                keys[point] = where(is_better, tried.part(point, count)[trial], keys[point])
        return self._revisit(search, best.scale.value, found.value), is_left_out

    def _revisit(self, search: _Search, scale: Floats, found: Floats) -> Floats:
        """Round again at the best scale, and return the scale that suits the result."""
        keys, grid = search.keys, search.block.grid
        moved = keys.variable(int(self.revisits == "all"))
        for point in keys.indices():
            moved.set_where(grid.was_moved(keys[point]), 1)
        if self.revisits == "any":  # which also holds if no scale has explained anything
            moved.set_where(~(found > 0), 1)
        is_due, again = (moved.value > 0) & (scale > 0), search.block.new_array(2)
        again[1], multiplier = scale, 1 / scale
        for point in keys.indices():
            is_new = is_due & grid.was_moved(keys[point]) if self.revisits == "moved" else is_due
            again[0] = where(is_new, search.rounded(point, multiplier), keys[point])
            search.move_onto_grid(point, again.part(0, 1), again.part(1, 1))
            keys[point] = again[0]
        sums = search.moments(keys, 0)
        return where(is_due & (sums.square > 0), sums.scale, scale)


class _Search:
    """A search holds one group's magnitudes, and the keys of its points."""

    def __init__(
        self, block: Block, values: LaneArray, weights: LaneArray, keys: LaneArray
    ) -> None:
        self.block, self.values, self.weights, self.keys = block, values, weights, keys
        self._roots = block.computed(lambda i: weights[i].sqrt(), values.length)
        self._products = block.computed(lambda i: weights[i] * values[i], values.length)
        self._lowest = block.computed(lambda _: 1, 1)

    def rounded(self, point: Index, multiplier: Floats) -> Floats:
        grid = self.block.grid
        own = self.values.part(point, grid.width)
        halves = ((multiplier * own[place] - 1) * 0.5 for place in range(grid.width))
        return grid.key_of([half.to_position(len(grid.levels)) for half in halves])

    def move_onto_grid(self, point: Index, keys: LaneArray, scales: LaneArray) -> None:
        grid = self.block.grid
        values, roots = (array.part(point, grid.width) for array in (self.values, self._roots))
        grid.move_onto(keys, scales, values, roots, self._lowest, _STEP)

    def moments(self, keys: LaneArray, trial: Index) -> Moments:
        """Sum over one trial. `keys` has a key for each trial of each point."""
        grid, cross, square = self.block.grid, self.values.variable(0), self.values.variable(0)
        for point in self.keys.indices():
            key = keys.part(point, keys.length // self.keys.length)[trial].bits
            weights, products = (
                one.part(point, grid.width) for one in (self.weights, self._products)
            )
            for place in range(grid.width):
                level = Floats.of_integers(grid.position_in(key, place) * _STEP + 1)
                cross.value += products[place] * level
                square.value += weights[place] * level * level
        return Moments(cross.value, square.value)


def scale_code(scale: Floats, d: Floats, count: int) -> Floats:
    return ((1 / d * scale - 1) * 0.5).any_to_code(range(count))


def _take_signs(
    values: LaneArray, weights: LaneArray, magnitudes: LaneArray, is_even: bool
) -> Floats:
    """Fill `magnitudes`, and return a bit for each negative value.

    With `is_even`, an odd number of bits is made even by flipping the value that matters least.
    """
    signs = parity = values[0].bits.constant(0)
    for place in range(_SIGNS):
        is_negative = values[place] < 0
        magnitudes[place] = where(is_negative, -values[place], values[place])
        bit = where(is_negative, 1, 0).integers
        signs, parity = signs | bit << place, parity ^ bit
    if is_even:
        least, flipped = weights[0] * values[0] * values[0], Floats.of_integers(parity)
        for place in range(1, _SIGNS):
            cost = weights[place] * values[place] * values[place]
            flipped = where(cost < least, Floats.of_integers(parity << place), flipped)
            least = cost.at_most(least)
        for place in range(_SIGNS):
            own = magnitudes[place]
            magnitudes[place] = where(flipped.equals(1 << place), -own, own)
        signs ^= flipped.integers
    return Floats.of_integers(signs)


def _slip(left_out: LaneArray, *arrays: LaneArray) -> None:
    """Repeat a flaw of ggml's IQ3_S, which spoils the rest of a record after a group of zeros.

    It does not step over such a group's codes and signs, so those of later groups land too early.
    """
    with left_out.builder.if_then((largest(left_out) > 0).any(), likely=False):
        for group in reversed(range(left_out.length)):
            for array in arrays:
                count = array.length // left_out.length
                rest = array.after(group * count)
                for i in each_index(array.builder, rest.length - count):
                    rest[i] = where(left_out[group] > 0, rest.after(count)[i], rest[i])
                last = array.after(array.length - count)
                for i in last.indices():
                    last[i] = where(left_out[group] > 0, 0, last[i])
