"""A tensor in another type, which notices the values that do not survive the cast.

Each converted block is scanned while it is in cache. Only if it holds something other than
finite numbers is its source read again, to see how many of those were so before. Zeros
are looked for in the same way, until the first value that is not one.
"""

import functools
import math
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from xlarray.checkpoint.tensors.base import Tensor, Window, gather
from xlarray.engine.buffers import Buffer
from xlarray.engine.operations.comparing import count_between
from xlarray.kernels.formats import FLOAT64, Format, Kind, Specials
from xlarray.shape.arguments import counted
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of

# Gives one box of the source in a type, saturated or not.
_Reader: TypeAlias = Callable[[PrimitiveType, bool], Buffer]


@dataclass
class _Findings:
    overflows: dict[Box, int] = field(default_factory=dict)
    has_only_zeros: bool = True
    had_values: bool = False


class Cast(Tensor):
    def __init__(self, source: Tensor, element_type: PrimitiveType, saturate: bool) -> None:
        self.element_type, self.dimensions = element_type, source.dimensions
        self.source, self.saturate = source, saturate
        self._findings = _Findings()

    @property
    def inputs(self) -> tuple[Tensor]:
        return (self.source,)

    def windows(self, box: Box) -> Iterator[Window]:
        yield Window.dense(box, self.element_type, self._convert(box))

    def read(
        self, box: Box, element_type: PrimitiveType | None = None, saturate: bool = False
    ) -> Buffer:
        if element_type or saturate:
            return super().read(box, element_type, saturate)
        return self._convert(box)

    def loss(self) -> str | None:
        findings, wanted = self._findings, self.element_type
        if count := sum(findings.overflows.values()):
            return _describe_overflow(count, wanted)
        if findings.has_only_zeros and findings.had_values:
            return f"every value is too small for {wanted} and became zero{_scaling_advice(wanted)}"
        return super().loss()

    def _convert(self, box: Box) -> Buffer:
        read, findings = _reader(self.source, box), self._findings
        own, form = self.source.element_type, format_of(self.element_type)
        block = read(self.element_type, self.saturate)
        if _may_overflow(format_of(own), form, self.saturate) and (
            count := _count_overflows(block, form.part, read, own)
        ):
            findings.overflows[box] = count
        if findings.has_only_zeros and form != format_of(own):
            if not _is_zero(block, form.part):
                findings.has_only_zeros = False
            elif not _is_zero(read(own, False), format_of(own)):
                findings.had_values = True
        return block


def _reader(source: Tensor, box: Box) -> _Reader:
    if source.access.is_mapped:
        return functools.partial(source.read, box)
    return functools.partial(gather, list(source.windows(box)), box)


def _may_overflow(own: Format, form: Format, saturate: bool) -> bool:
    if form.part == own or form.kind is Kind.BOOLEAN:
        return False
    if form.part.kind is not Kind.FLOAT:
        return not saturate
    # A type without a sign also has no code for zero or a negative number, even if it saturates.
    return (form.part.largest_value < own.largest_value and not saturate) or not form.sign_bit


def _count_overflows(block: Buffer, form: Format, read: _Reader, own: PrimitiveType) -> int:
    if form.specials is not Specials.NONE:
        found = _count_not_finite(block, form)
        return found and found - _count_not_finite(read(own, False), format_of(own))
    # Here overflow gives the largest value, as does everything just below it.
    largest = form.magnitude_mask, form.largest_code, form.largest_code
    if form.kind is Kind.FLOAT and not count_between(block, form.size, *largest):
        return 0
    wide = read(PrimitiveType.F64, False)
    count = 0
    for first in _first_to_overflow(form):
        last = math.copysign(sys.float_info.max, first)
        count += count_between(wide, FLOAT64.size, -1, _bits(first), _bits(last))
    return count


def _describe_overflow(count: int, wanted: PrimitiveType) -> str:
    form, values = format_of(wanted).part, counted(count, "finite value")
    if form.specials is Specials.NONE:
        limit = f"became ±{form.largest_value:g}" if wanted.is_floating else "were clamped"
        outcome = f"{limit}; a wider --type keeps them, and --saturate accepts this"
    elif form.specials is Specials.FNU:
        return (
            f"{values} overflowed {wanted} or lay below its range, and became NaN; "
            f"another --type keeps them"
        )
    else:
        special = "infinite" if form.specials is Specials.IEEE else "NaN"
        outcome = f"became {special}; --saturate makes them ±{form.largest_value:g}"
    return f"{values} overflowed {wanted} and {outcome}{_scaling_advice(wanted)}"


def _scaling_advice(wanted: PrimitiveType) -> str:
    return "; --quantize fp8 scales weights to fit" if wanted.bits <= 8 else ""


def _is_zero(block: Buffer, form: Format) -> bool:
    if form.specials is Specials.FNU:
        return False
    has_negative_zero = form.kind is Kind.FLOAT and form.specials is not Specials.FNUZ
    mask = form.magnitude_mask if has_negative_zero else -1
    return count_between(block, form.size, mask, 0, 0) * form.size == block.size


def _count_not_finite(block: Buffer, form: Format) -> int:
    if form.specials is Specials.NONE:
        return 0
    if form.specials is Specials.FNUZ:
        return count_between(block, form.size, -1, form.nan_code, form.nan_code)
    return count_between(
        block, form.size, form.magnitude_mask, form.largest_code + 1, form.magnitude_mask
    )


def _first_to_overflow(form: Format) -> tuple[float, float]:
    """On either side, for a format that has neither infinity nor NaN."""
    if form.kind is Kind.FLOAT:
        # Half a step beyond the largest value, whose odd code loses the tie.
        steps = (2 << form.mantissa_bits) - 1
        first = form.largest_value / steps * (steps + 0.5)
        return -first, first
    least = -(2.0 ** (form.bits - 1)) if form.kind is Kind.SIGNED else 0.0
    return min(least - 1, math.nextafter(least, -math.inf)), least + 2.0**form.bits


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)
