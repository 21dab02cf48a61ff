"""Search for the scale of a group of values, so that their weighted error is small.

Each search tries some scales near the obvious one. For each it rounds the values to codes, and
then takes the scale that suits those codes best, by least squares. Every search writes its
codes and returns its scale. The steps and their order are ggml's, and so are the results.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from xlarray.kernels.codecs.lanes import (
    SAFE,
    Floats,
    Index,
    LaneArray,
    Mask,
    Number,
    each_of,
    roundings,
    until_settled,
    where,
)

NEGLIGIBLE = 1e-15
_REFINING_ROUNDS = 5


class SearchGroup(NamedTuple):
    values: LaneArray
    weights: LaneArray
    codes: LaneArray

    def part(self, index: Index, length: int) -> "SearchGroup":
        return SearchGroup(*(array.part(index, length) for array in self))


class Fit(NamedTuple):
    """A value is about `scale * code + minimum`."""

    scale: Floats
    minimum: Floats | None = None


Search = Callable[[SearchGroup, range], Fit]  # the range is that of the codes


def peak(values: LaneArray) -> Floats:
    """Return the first value of the largest magnitude, with its sign."""
    found, magnitude = values.variable(0), values.variable(0)
    for i in values.indices():
        found.set_where(abs(values[i]) > magnitude.value, values[i])
        magnitude.value = abs(values[i]).at_least(magnitude.value)
    return found.value


def extremes(values: LaneArray) -> tuple[Floats, Floats]:
    least, most = values.variable(math.inf), values.variable(-math.inf)
    for i in values.indices():
        least.value = values[i].at_most(least.value)
        most.value = values[i].at_least(most.value)
    return least.value, most.value


def largest(values: LaneArray) -> Floats:
    """Return the largest value, or 0 if none is positive."""
    most = values.variable(0)
    for i in values.indices():
        most.value = values[i].at_least(most.value)
    return most.value


class Moments(NamedTuple):
    """The moments are the weighted sums of value times code, and of the code squared."""

    cross: Floats
    square: Floats

    @classmethod
    def of(
        cls, group: SearchGroup, code: Callable[[Floats], Floats], products: LaneArray | None = None
    ) -> "Moments":
        """Sum over a group. `products` may hold each weight times its value.

        Without it, the weight is multiplied by the code first, which rounds differently.
        """
        values, weights, _ = group
        cross, square = values.variable(0), values.variable(0)
        for i in values.indices():
            x, w, q = values[i], weights[i], code(values[i])
            cross.value += w * q * x if products is None else products[i] * q
            square.value += w * q * q
        return cls(cross.value, square.value)

    @property
    def scale(self) -> Floats:
        return self.cross / self.square

    def plus(self, other: "Moments") -> "Moments":
        return Moments(self.cross + other.cross, self.square + other.square)


class Best:
    """Track the scale that explains the most of the values so far."""

    def __init__(self, values: LaneArray, scale: Floats, explained: Number) -> None:
        self.scale, self._explained = values.variable(scale), values.variable(explained)

    def consider(self, sums: Moments) -> Mask:
        """Adopt the scale of these sums where it is better, and return a mask of those lanes."""
        gain = sums.cross * sums.cross
        is_better = (sums.square > 0) & (gain > self._explained.value * sums.square)
        self.scale.set_where(is_better, sums.scale)
        self._explained.set_where(is_better, sums.scale * sums.cross)
        return is_better


def symmetric(group: SearchGroup, codes: range) -> Fit:
    """Try scales that map the peak to the lowest code, give or take 0.9."""
    values, top = group.values, peak(group.values)
    products = group.codes  # borrowed, since the codes are written last
    for i in values.indices():
        products[i] = group.weights[i] * values[i]

    def moments(multiplier: Floats) -> Moments:
        return Moments.of(group, lambda x: (multiplier * x).to_code(codes), products)

    first = moments(codes[0] / top)
    scale = where(first.square.differs(0), first.scale, 0)
    best, chosen = Best(values, scale, scale * first.cross), values.variable(codes[0] / top)
    for step in each_of(values.builder, [step for step in range(-9, 10) if step]):
        multiplier = -(step * 0.1 + -codes[0]) / top
        chosen.set_where(best.consider(moments(multiplier)), multiplier)

    is_zero = abs(top) < NEGLIGIBLE
    for i in values.indices():
        code = (chosen.value * values[i]).to_code(codes)
        group.codes[i] = where(is_zero, codes[0], code)
    return Fit(where(is_zero, 0, best.scale.value))


def symmetric_refined(group: SearchGroup, codes: range) -> Fit:
    """Map the peak to the lowest code, and then improve single codes."""
    values, top = group.values, peak(group.values)
    is_zero = abs(top) < NEGLIGIBLE
    multiplier = where(is_zero, 0, codes[0] / top)
    scale = _refined(group, codes, lambda x: (multiplier * x).to_code(codes))
    for i in values.indices():
        group.codes[i] = where(is_zero, codes[0], group.codes[i])
    return Fit(where(is_zero, 0, scale))


def positive(group: SearchGroup, codes: range) -> Fit:
    """Fit unsigned codes to the groups' scales or minima. A negative one wraps, as in ggml."""
    values, weights, most, top = group.values, group.weights, codes[-1], largest(group.values)

    def error(multiplier: Floats, fitted: Callable[[Floats], Floats]) -> Floats:
        def term(i: Index) -> Floats:
            difference = values[i] - (1 / multiplier) * fitted((multiplier * values[i]).nearest())
            return weights[i] * difference * difference

        return values.sum(term)

    best = values.variable(most / top)
    least_error = values.variable(error(best.value, Floats.as_byte))
    for step in each_of(values.builder, [step for step in range(-4, 5) if step]):
        multiplier = (step * 0.1 + most) / top
        found = error(multiplier, lambda code: code.at_most(most))
        best.set_where(found < least_error.value, multiplier)
        least_error.set_where(found < least_error.value, found)

    scale = _refined(group, codes, lambda x: (best.value * x).nearest().at_most(most))
    is_zero = top < NEGLIGIBLE
    for i in values.indices():
        group.codes[i] = where(is_zero, 0, group.codes[i])
    return Fit(where(is_zero, 0, scale))


def _refined(group: SearchGroup, codes: range, first_code: Callable[[Floats], Floats]) -> Floats:
    """Give each value in turn the code that suits the scale of the others, if that helps."""
    values, weights, current = group
    is_signed = codes[0] < 0

    def stored(code: Floats) -> Floats:
        return code if is_signed else code.as_byte()

    cross, square = values.variable(0), values.variable(0)
    for i in values.indices():
        x, w, code = values[i], weights[i], first_code(values[i])
        current[i] = stored(code)
        cross.value += w * x * code
        square.value += w * code * code
    for changed in until_settled(values.builder, _REFINING_ROUNDS):
        for i in values.indices():
            x, w, old = values[i], weights[i], current[i]
            rest = Moments(cross.value - w * x * old, square.value - w * old * old)
            ratio = x * rest.square / rest.cross
            code = ratio.any_to_code(codes) if is_signed else ratio.nearest().at_most(codes[-1])
            is_new = (rest.cross > 0) & code.differs(old)
            # A code seldom changes. With a branch, the next value need not wait for these sums.
            with values.builder.if_then(is_new.any(), likely=False):
                new = Moments(rest.cross + w * x * code, rest.square + w * code * code)
                gain = new.cross * new.cross * square.value
                helps = gain > cross.value * cross.value * new.square
                takes = is_new & ((new.square if is_signed else rest.square) > 0) & helps
                current[i] = where(takes, stored(code), old)
                cross.set_where(takes, new.cross)
                square.set_where(takes, new.square)
                changed.set_where(takes, 1)
    return where(square.value > 0, cross.value / square.value, 0)


class _Regression(NamedTuple):
    """A regression keeps weighted sums over a group, from which the line through its codes and
    values follows.
    """

    total: Floats
    x: Floats
    q: Floats
    qq: Floats
    qx: Floats

    @property
    def determinant(self) -> Floats:
        return self.total * self.qq - self.q * self.q

    def solve(self) -> tuple[Floats, Floats]:
        """Return the least-squares scale and minimum, with the minimum at most 0."""
        scale = (self.total * self.qx - self.x * self.q) / self.determinant
        minimum = (self.qq * self.x - self.q * self.qx) / self.determinant
        return where(minimum > 0, self.qx / self.qq, scale), where(minimum > 0, 0, minimum)


@dataclass(frozen=True)
class Affine:
    """Fit a scale and a minimum.

    Try k maps the values' range onto that of the codes, widened by `first + step * k`.
    """

    first: float
    step: float
    tries: int
    is_absolute: bool = False  # or else the error is squared

    def __call__(self, group: SearchGroup, codes: range) -> Fit:
        values, weights, _ = group
        least, most = extremes(values)
        least = where(least > 0, 0, least)
        is_flat = most.equals(least)
        total = values.sum(lambda i: weights[i])
        total_x = values.sum(lambda i: weights[i] * values[i])

        def round_all(multiplier: Floats, origin: Floats) -> None:
            for i in values.indices():
                group.codes[i] = (multiplier * (values[i] - origin)).any_to_code(codes)

        # The best so far. `multiplier` and `origin` gave its codes.
        multiplier, origin = values.variable(codes[-1] / (most - least)), values.variable(least)
        scale, minimum = values.variable(1 / multiplier.value), values.variable(least)
        round_all(multiplier.value, least)
        least_error = values.variable(self._error(group, scale.value, least))

        for k in each_of(values.builder, range(self.tries)):
            low = minimum.value
            tried = (k * self.step + self.first + codes[-1]) / (most - low)
            # The highest value gives a little over the highest code, so only the lowest can wrap.
            is_unsafe = ~is_flat & ~(abs(tried * (least - low)) < SAFE)
            sums = total_q, total_qq, total_qx = [values.variable(0) for _ in range(3)]
            for to_code in roundings(is_unsafe):
                for i in values.indices():
                    x, w = values[i], weights[i]
                    group.codes[i] = q = to_code(tried * (x - low), codes)
                    total_q.value += w * q
                    total_qq.value += w * q * q
                    total_qx.value += w * q * x
            line = _Regression(total, total_x, *(one.value for one in sums))
            slope, intercept = line.solve()
            error = self._error(group, slope, intercept)
            is_better = (line.determinant > 0) & (error < least_error.value)
            found = (multiplier, tried), (origin, low), (scale, slope), (minimum, intercept)
            for best, value in *found, (least_error, error):
                best.set_where(is_better, value)

        round_all(where(is_flat, 0, multiplier.value), where(is_flat, 0, origin.value))
        return Fit(where(is_flat, 0, scale.value), where(is_flat, least, minimum.value))

    def _error(self, group: SearchGroup, scale: Floats, minimum: Floats) -> Floats:
        def term(i: Index) -> Floats:
            difference = scale * group.codes[i] + minimum - group.values[i]
            size = abs(difference) if self.is_absolute else difference * difference
            return group.weights[i] * size

        return group.values.sum(term)


def nearest_level(x: Floats, levels: Sequence[int], results: Sequence[int]) -> Floats:
    """Return the entry of `results` for the nearest of the ascending levels. Ties go up."""
    found: Floats | float = results[-1]
    for (low, high), result in reversed(list(zip(pairwise(levels), results, strict=False))):
        found = where(x < (low + high) / 2, result, found)
    assert isinstance(found, Floats)
    return found


@dataclass(frozen=True)
class Uneven:
    """Try scales that map the peak near the lowest level. The caller chooses the codes."""

    levels: tuple[int, ...]

    def __call__(self, group: SearchGroup, codes: range) -> Fit:
        values, levels, top = group.values, self.levels, peak(group.values)

        def moments(multiplier: Floats) -> Moments:
            return Moments.of(group, lambda x: nearest_level(multiplier * x, levels, levels))

        first = moments(1 / (-top / levels[0]))
        scale = where(first.square > 0, first.scale, 0)
        best = Best(values, scale, scale * first.cross)
        for level in each_of(values.builder, range(levels[0] - 7, levels[0] + 8)):
            best.consider(moments(level / top))
        return Fit(where(abs(top) < NEGLIGIBLE, 0, best.scale.value))
