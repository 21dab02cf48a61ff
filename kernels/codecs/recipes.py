"""Recipes that search: weigh the values, fit each group, and store the scales in few bits.

In a type with groups, their scales are codes themselves, of the record's `d`. Rounding them changes
what each group's codes stand for, so the values are rounded again at the end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from xlarray.kernels.codecs import searches
from xlarray.kernels.codecs.codec import Block
from xlarray.kernels.codecs.lanes import Floats, LaneArray, each_index, where
from xlarray.kernels.codecs.searches import NEGLIGIBLE, Search, SearchGroup, largest, peak

# Weights say how much the error of each value counts.

Weights: TypeAlias = Callable[[Block], LaneArray]


def magnitudes(block: Block) -> LaneArray:
    return block.computed(lambda i: abs(block.values[i]), block.codec.length)


def squares(block: Block) -> LaneArray:
    return block.computed(lambda i: block.values[i] * block.values[i], block.codec.length)


def magnitudes_and_spread(block: Block) -> LaneArray:
    """Weigh each value by its magnitude plus the root mean square of its group."""
    weights, length = block.new_array(block.codec.length), block.codec.length // block.codec.groups
    for group in each_index(block.builder, block.codec.groups):
        values, own = block.values.part(group, length), weights.part(group, length)
        spread = _mean_square(values).sqrt()
        for i in values.indices():
            own[i] = spread + abs(values[i])
    return weights


def importance(block: Block) -> LaneArray:
    return block.importance


@dataclass(frozen=True)
class ScaledImportance:
    """Weigh each value x by `importance * sqrt(x**2 + multiple * mean square)`.

    The mean square is the record's, or the row's if the codec has `weighs_by_row`.
    """

    multiple: int

    def __call__(self, block: Block) -> LaneArray:
        values = block.values
        by_row = block.codec.weighs_by_row
        floor = (
            block.row_variance * self.multiple if by_row else _mean_square(values, self.multiple)
        )
        return block.computed(
            lambda i: block.importance[i] * (floor + values[i] * values[i]).sqrt(), values.length
        )


def squares_and_spread(block: Block) -> LaneArray:
    """Weigh each value by its square plus half the record's mean square."""
    values, floor = block.values, _mean_square(block.values, 2) * 0.25
    return block.computed(lambda i: floor + values[i] * values[i], values.length)


def _mean_square(values: LaneArray, multiple: int = 1) -> Floats:
    return values.sum(lambda i: values[i] * values[i]) * multiple / values.length


# Records with one scale.


@dataclass(frozen=True)
class Searched:
    weights: Weights
    search: Search

    def __call__(self, block: Block) -> None:
        codec = block.codec
        whole = SearchGroup(block.values, self.weights(block), block.new_array(codec.length))
        scale, minimum = self.search(whole, codec.codes)
        block.put_half("d", scale)
        if minimum is not None:
            block.put_half("min", minimum)
        if codec.levels:
            _round_to_levels(whole, codec.levels, scale)
        block.put("codes", whole.codes, lambda code: (code + codec.zero).integers)


def _round_to_levels(group: SearchGroup, levels: tuple[int, ...], scale: Floats) -> None:
    inverse = scale.reciprocal()
    for i in group.values.indices():
        group.codes[i] = searches.nearest_level(
            inverse * group.values[i], levels, range(len(levels))
        )


# Records with groups. A *rescaling* turns the groups' scales, or their minima, into codes and gives
# what one step of those is worth.

Rescaling: TypeAlias = Callable[[SearchGroup, range], Floats]


def by_largest(group: SearchGroup, codes: range) -> Floats:
    top = largest(group.values)
    multiplier = where(top > 0, codes[-1] / top, 0)
    for i in group.values.indices():
        group.codes[i] = (multiplier * group.values[i]).nearest().as_byte()
    return top / codes[-1]


def by_peak(group: SearchGroup, codes: range) -> Floats:
    top = peak(group.values)
    multiplier, is_zero = codes[0] / top, top.equals(0)
    for i in group.values.indices():
        code = (multiplier * group.values[i]).any_to_code(codes)
        group.codes[i] = where(is_zero, codes[0], code)
    return where(is_zero, 0, 1 / multiplier)


def by_peak_step(group: SearchGroup, codes: range) -> Floats:
    """Rescale like `by_peak`, but compute the step first and multiply by its reciprocal."""
    step = -peak(group.values) / -codes[0]
    multiplier = step.reciprocal()
    for i in group.values.indices():
        group.codes[i] = (multiplier * group.values[i]).any_to_code(codes)
    return step


def by_search(group: SearchGroup, codes: range) -> Floats:
    search = searches.symmetric if codes[0] < 0 else searches.positive
    return search(group, codes).scale


# A scale that is negative by accident has wrapped around to a byte that is too large for its
# bits. ggml then either clamps it, or lets its high bits fall into another field.

Overflow: TypeAlias = Callable[[LaneArray, range], None]


def clamping(codes: LaneArray, allowed: range) -> None:
    for i in codes.indices():
        codes[i] = codes[i].at_most(allowed[-1])


@dataclass(frozen=True)
class Spilling:
    """OR the high bits of each of `sources`, shifted by `shift`, into the code `distance` later."""

    sources: tuple[int, ...]
    distance: int
    shift: int

    def __call__(self, codes: LaneArray, allowed: range) -> None:
        for source in self.sources:
            high = (codes[source].integers >> allowed[-1].bit_length()) << self.shift
            target = source + self.distance
            codes[target] = Floats.of_integers(codes[target].integers | high)
        for i in codes.indices():
            codes[i] = Floats.of_integers(codes[i].integers & allowed[-1])


@dataclass(frozen=True)
class Grouped:
    weights: Weights
    search: Search
    rescaling: Rescaling
    overflow: Overflow | None = None
    clears_negligible: bool = False  # whether a record whose scales are tiny is all zero bytes

    def __call__(self, block: Block) -> None:
        codec, count = block.codec, block.codec.groups
        whole = SearchGroup(block.values, self.weights(block), block.new_array(codec.length))
        # The field "scales": those of the groups and then, if there are any, their negated minima.
        fitted, stored = (block.new_array(codec.count("scales")) for _ in range(2))
        totals = block.new_array(count)
        scales = SearchGroup(fitted.part(0, count), totals, stored.part(0, count))
        minima = SearchGroup(fitted.part(1, count), totals, stored.part(1, count))
        self._fit_groups(whole, codec.codes, scales, minima)

        is_cleared = abs(peak(scales.values)) < NEGLIGIBLE

        def kept(number: Floats) -> Floats:
            return where(is_cleared, 0, number) if self.clears_negligible else number

        exact = self.rescaling(scales, codec.scales)
        d, d_min = block.put_half("d", kept(exact)), None
        if codec.count("min"):
            d_min = block.put_half("min", self.rescaling(minima, codec.scales))
        if self.overflow:
            self.overflow(stored, codec.scales)

        for index in totals.indices():
            group = whole.part(index, codec.length // count)
            if codec.levels:
                _round_to_levels(group, codec.levels, exact * scales.codes[index])
            else:
                offset = None if d_min is None else d_min * minima.codes[index]
                _round_again(group, codec.codes, d * scales.codes[index], offset)
        block.put("scales", stored, lambda code: kept(code + codec.scale_zero).integers & 0xFF)
        block.put("codes", whole.codes, lambda code: kept(code + codec.zero).integers)

    def _fit_groups(
        self, whole: SearchGroup, codes: range, scales: SearchGroup, minima: SearchGroup
    ) -> None:
        """Fit each group's scale and minimum. For `by_search`, each weighs as much as its group."""
        for index in scales.values.indices():
            group = whole.part(index, whole.values.length // scales.values.length)
            scales.values[index], minimum = self.search(group, codes)
            if minimum is not None:
                minima.values[index] = -minimum
            if self.rescaling is by_search:
                scales.weights[index] = group.weights.sum(group.weights.__getitem__)


def _round_again(group: SearchGroup, codes: range, scale: Floats, offset: Floats | None) -> None:
    """Round the values at the stored scale. Where that is zero, keep the search's codes."""
    for i in group.values.indices():
        x = group.values[i] if offset is None else group.values[i] + offset
        group.codes[i] = where(scale.differs(0), (x / scale).any_to_code(codes), group.codes[i])
