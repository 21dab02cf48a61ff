"""A cast that notices when it spoils a tensor.

A cast *overflows* if a value lies beyond the type's range. It *ruins* a tensor if the relative
error, as `diff --summary` gives it, is too large, or if most values become zero. One large value
can make that error look small, which is why both count.

Each converted block is counted while it is in cache. Most bands are *sound*: so few of their
results are near zero that they cannot be ruined. Only the others are measured against their source.
"""

from __future__ import annotations

import functools
import math
import struct
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xlarray.checkpoint.findings import Finding, Judge, sum_squares
from xlarray.checkpoint.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import Survey
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Derived, Node, Source
from xlarray.graph.rewrites import broadcast, computed, converted
from xlarray.graph.sinks.counting import Range, count, tallied
from xlarray.kernels.formats import Format, Kind, Specials
from xlarray.shape.arguments import counted
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of

_F32, _F64 = PrimitiveType.F32, PrimitiveType.F64
_LARGEST_ERROR = 0.15
_ROUNDING = 0.99  # so bf16 counts as having the range of f32
# An integer, or a float with two bits of mantissa, is off by at most a ninth if it is more than
# seven codes from zero. Nearer, an integer is off by at most one code, and a float by half of one.
# So the error of a band is below the largest if at most this share of it is that near zero.
_NEAR_ZERO, _LEAST_MANTISSA_BITS = 7, 2
_SOUND_SHARES = {Kind.SIGNED: 1 / 3, Kind.UNSIGNED: 1 / 3, Kind.FLOAT: 2 / 3}


def judged_cast(tensor: Node, element_type: PrimitiveType, saturate: bool) -> Node:
    values = tensor.values if isinstance(tensor, Quantized) else tensor
    form, own = format_of(element_type).part, values.format
    is_wider = form.exponent_bits >= own.exponent_bits and form.mantissa_bits >= own.mantissa_bits
    if form == own or (form.bits > own.bits and form.specials is Specials.IEEE and is_wider):
        return converted(values, element_type, saturate)
    return _JudgedCast(values, element_type, saturate)


def checked_cast(tensor: Node, element_type: PrimitiveType, subject: str) -> Node:
    """Wrap a tensor so that a run fails if any of its values does not fit the type.

    `subject` names the tensor in that error. If every value of the tensor's own type fits, it is
    returned unconverted, since the copy that follows converts it faster.
    """
    if tensor.element_type is element_type or tensor.element_type.is_complex:
        return tensor
    (low, high), (least, most) = _range_of(tensor.format), _range_of(format_of(element_type).part)
    if least <= low * _ROUNDING and high * _ROUNDING <= most:
        return tensor
    return _CheckedCast(tensor, element_type, False, subject)


class _Census(NamedTuple):
    not_finite: int
    zeros: int
    near_zero: int

    @staticmethod
    def ranges(form: Format) -> tuple[Range, ...]:
        return Range.not_finite(form), Range.near_zero(form, 0), Range.near_zero(form, _NEAR_ZERO)

    @classmethod
    def of(cls, form: Format, not_finite: int, zeros: int, near_zero: int) -> _Census:
        nans = not_finite if form.specials is Specials.FNUZ else 0  # which look like -0
        return cls(not_finite, zeros - nans, near_zero - nans)

    @classmethod
    def take(cls, node: Node) -> _Census:
        return cls.of(node.format, *count(node, *cls.ranges(node.format)))


class _Damage(NamedTuple):
    """These sums measure what a cast has spoilt, in one band or in several."""

    lost_nans: float = 0
    overflows: float = 0
    # The rest are measured only for bands that are not sound.
    squares: float = 0
    error_squares: float = 0
    nonzeros: float = 0  # in the source
    vanished: float = 0  # those that became zero

    @classmethod
    def total(cls, parts: Sequence[Sequence[float]]) -> _Damage:
        return cls(*map(math.fsum, zip(*parts, strict=True)))

    def ruin(self) -> str | None:
        if 2 * self.vanished > self.nonzeros:
            return (
                f"{self.vanished:,.0f} of its {self.nonzeros:,.0f} nonzero values would become zero"
            )
        if self.error_squares > _LARGEST_ERROR**2 * self.squares > 0:
            return f"its values would be off by {math.sqrt(self.error_squares / self.squares):.0%}"
        return None


@dataclass(frozen=True, eq=False)
class _JudgedCast(Derived, Judge):
    element_type: PrimitiveType
    saturate: bool

    def part(self, box: Box, band: Band) -> Node:
        source = band.fetch(self.source, box)
        result = converted(source, self.element_type, self.saturate)
        review = functools.partial(self._review, source)
        if not self.element_type.is_complex:
            return tallied(result, _Census.ranges(self.format), band, review)
        band.review(lambda: review(*count(self._real(source), *_Census.ranges(self.format.part))))
        return result

    def loss(self, figures: Sequence[Sequence[float]]) -> str | None:
        wanted, remedy = self.element_type, "--keep or a wider --type preserves them"
        damage = _Damage.total(figures)
        if wanted.bits <= 8:
            remedy += "; --quantize fp8 scales weights to fit"
        if damage.lost_nans:
            nans = counted(int(damage.lost_nans), "NaN")
            return f"{wanted} cannot hold its {nans}; --keep spares it"
        if damage.overflows:
            if self.format.specials is not Specials.FNU:  # which has no code for zero either
                remedy = f"--saturate clamps them to its range, and {remedy}"
            return f"{counted(int(damage.overflows), 'value')} would overflow {wanted}; {remedy}"
        if damage.ruin() and damage.nonzeros < self.size:
            # The sound bands may outweigh the others, so now they are measured too.
            survey = Survey([self.source], lambda at, box, source: self._measure(source))
            damage = _Damage.total(survey.results())
        ruin = damage.ruin()
        return f"in {wanted}, {ruin}; {remedy}" if ruin else None

    def _real(self, source: Node) -> Node:
        """A complex number is judged by its real part, since it is made of a real one."""
        return converted(source, self.element_type.real_type, self.saturate)

    def _review(self, source: Node, *counts: int) -> Finding | None:
        result = _Census.of(self.format.part, *counts)
        damage = _Damage() if self._is_sound(source, result) else self._measure(source)
        lost_nans, overflows = self._count_spoilt(source, result.not_finite)
        damage = damage._replace(lost_nans=lost_nans, overflows=overflows)
        return Finding(self, damage) if any(damage) else None

    def _count_spoilt(self, source: Node, not_finite: int) -> tuple[int, int]:
        """Count the NaNs that become numbers, and the values that overflow."""
        own, form = source.format, self.format.part
        if form.specials is not Specials.NONE and not not_finite:
            return 0, 0
        nans, were_not_finite = count(source, Range.of_nans(own), Range.not_finite(own))
        if form.specials is not Specials.NONE:
            # An infinity stays one only in a type that has it, and otherwise becomes a NaN.
            is_kept = form.specials is Specials.IEEE and not self.saturate
            return 0, not_finite - (were_not_finite if is_kept else nans)
        if self.saturate or form.kind is Kind.BOOLEAN:
            return nans, 0
        return nans, were_not_finite - nans + sum(count(converted(source, _F64), *_beyond(form)))

    def _is_sound(self, source: Node, result: _Census) -> bool:
        form, share = self.format.part, _SOUND_SHARES.get(self.format.part.kind)
        if share is None or (form.kind is Kind.FLOAT and form.mantissa_bits < _LEAST_MANTISSA_BITS):
            return False
        finite, zeros, near = source.size - result.not_finite, result.zeros, result.near_zero
        if near <= share * finite and 2 * zeros <= finite:
            return True
        exact = _Census.take(source).zeros  # zeros convert exactly, and a pruned weight has many
        return near - exact <= share * (finite - exact) and 2 * (zeros - exact) <= finite - exact

    def _measure(self, source: Node) -> _Damage:
        before, after = converted(source, _F32), self._real(source)
        zeros = _Census.take(source).zeros
        vanished = _Census.take(after).zeros - zeros
        if self.saturate:  # the user has accepted clamping, so it counts as no error
            low, high = _range_of(after.format)
            for operation, end in ("at least", low), ("at most", high):
                bound = broadcast(Source.of_numbers(np.array(end, np.float32)), source.dimensions)
                before = computed(operation, _F32, before, bound)
        return _Damage(0, 0, *sum_squares(before, after), source.size - zeros, vanished)


@dataclass(frozen=True, eq=False)
class _CheckedCast(_JudgedCast):
    subject: str

    def _review(self, source: Node, *counts: int) -> None:
        values = source if source.element_type.is_floating else converted(source, _F64)
        if any(self._count_spoilt(values, _Census.of(self.format.part, *counts).not_finite)):
            raise InvalidValueError(
                f"{self.subject}: some of its {self.source.element_type} values do not fit "
                f"{self.element_type}; give its target a wider type"
            )


def _range_of(form: Format) -> tuple[float, float]:
    if form.kind is Kind.BOOLEAN:
        return 0, 1
    if form.kind is Kind.UNSIGNED:
        return 0, 2.0**form.bits - 1
    if form.kind is Kind.SIGNED:
        return -form.largest_value - 1, form.largest_value
    return -form.largest_value, form.largest_value


def _beyond(form: Format) -> list[Range]:
    """Return the ranges of finite f64 that overflow a format without infinity or NaN."""
    if form.kind is Kind.FLOAT:
        # Half a step beyond the largest value, whose odd code loses the tie.
        steps = (2 << form.mantissa_bits) - 1
        above = form.largest_value / steps * (steps + 0.5)
        below = -above
    else:
        least = -(2.0 ** (form.bits - 1)) if form.kind is Kind.SIGNED else 0.0
        below, above = min(least - 1, math.nextafter(least, -math.inf)), least + 2.0**form.bits
    ends = (struct.pack("<2d", n, math.copysign(sys.float_info.max, n)) for n in (below, above))
    return [Range(-1, *struct.unpack("<2q", pair)) for pair in ends]


def has_overflowed(findings: Iterable[object]) -> bool:
    figures = (one.figures for one in findings if isinstance(one, Finding))
    return any(isinstance(one, _Damage) and one.overflows for one in figures)
