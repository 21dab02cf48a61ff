"""A tensor in another type, which notices when the cast spoils it.

A cast *overflows* if a value lies beyond the type's range. It *ruins* a tensor if the relative
error, as `diff --summary` gives it, is too large, or if most values become zero. One large value
can make that error look small, which is why both count.

Each converted block is scanned while it is in cache. Most blocks are *sound*: so few of their
results are near zero that they cannot be ruined. Only the others are measured against their source.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from xlarray.checkpoint.tensors import counting
from xlarray.checkpoint.tensors.base import Tensor, Window, gather
from xlarray.engine.buffers import Buffer
from xlarray.engine.operations.comparing import count_between
from xlarray.kernels.formats import Format, Kind, Specials
from xlarray.shape.arguments import counted
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of

# Gives one box of the source in a type, saturated or not.
_Reader: TypeAlias = Callable[[PrimitiveType, bool], Buffer]

_F32 = PrimitiveType.F32
_LARGEST_ERROR = 0.15
# An integer, or a float with two bits of mantissa, is off by at most a ninth if it is more than
# seven codes from zero. Nearer, an integer is off by at most one code, and a float by half of one.
# So the error of a block is below the largest if at most this share of it is that near zero.
_NEAR_ZERO, _LEAST_MANTISSA_BITS = 7, 2
_SOUND_SHARES = {Kind.SIGNED: 1 / 3, Kind.UNSIGNED: 1 / 3, Kind.FLOAT: 2 / 3}


class _Damage(NamedTuple):
    """These sums are of one block, or of several."""

    squares: float
    error_squares: float
    nonzeros: int  # in the source
    vanished: int  # those that became zero


class Cast(Tensor):
    def __init__(self, source: Tensor, element_type: PrimitiveType, saturate: bool) -> None:
        self.element_type, self.dimensions = element_type, source.dimensions
        self.source, self.saturate = source, saturate
        # A complex number is judged by its real part, since it is made of a real one.
        self._own, self._form = format_of(source.element_type), format_of(element_type).part
        self._overflows: dict[Box, int] = {}
        self._lost_nans: dict[Box, int] = {}
        self._damage: dict[Box, _Damage | None] = {}  # None for a sound block

    @property
    def inputs(self) -> tuple[Tensor]:
        return (self.source,)

    @property
    def overflows(self) -> int:
        """Count those in the blocks that have been read."""
        return sum(list(self._overflows.values()))  # other threads may be adding to it

    def windows(self, box: Box) -> Iterator[Window]:
        yield Window.dense(box, self.element_type, self._convert(box))

    def read(
        self, box: Box, element_type: PrimitiveType | None = None, saturate: bool = False
    ) -> Buffer:
        if element_type or saturate:
            return super().read(box, element_type, saturate)
        return self._convert(box)

    def loss(self) -> str | None:
        wanted, remedy = self.element_type, "--keep or a wider --type preserves them"
        if wanted.bits <= 8:
            remedy += "; --quantize fp8 scales weights to fit"
        if count := sum(self._lost_nans.values()):
            return f"{wanted} cannot hold its {counted(count, 'NaN')}; --keep spares it"
        if count := self.overflows:
            if self._form.specials is not Specials.FNU:  # which has no code for zero either
                remedy = f"--saturate clamps them to its range, and {remedy}"
            return f"{counted(count, 'value')} would overflow {wanted}; {remedy}"
        if self._ruin():
            # The sound blocks may outweigh the others, so now they are measured too.
            for box in [box for box, damage in self._damage.items() if damage is None]:
                self._damage[box] = self._measure(box, _reader(self.source, box))
            if ruin := self._ruin():
                return f"in {wanted}, {ruin}; {remedy}"
        return super().loss()

    def _convert(self, box: Box) -> Buffer:
        read = _reader(self.source, box)
        block = read(self.element_type, self.saturate)
        if _holds(self._form, self._own):
            return block
        real = read(self._real_type, self.saturate) if self.element_type.is_complex else block
        not_finite = counting.count_not_finite(real, self._form)
        self._count_spoilt(box, real, read, not_finite)
        is_sound = self._is_sound(real, read, box.size - not_finite)
        self._damage[box] = None if is_sound else self._measure(box, read)
        return block

    @property
    def _real_type(self) -> PrimitiveType:
        return _F32 if self.element_type.is_complex else self.element_type

    def _count_spoilt(self, box: Box, block: Buffer, read: _Reader, not_finite: int) -> None:
        """Note the values that overflow, and the NaNs that become numbers."""
        own, form = self._own, self._form
        if form.specials is Specials.NONE:
            source = read(self.source.element_type, False)
            nans = self._lost_nans[box] = counting.count_nans(source, own)
            if not self.saturate and form.kind is not Kind.BOOLEAN:
                infinite = counting.count_not_finite(source, own) - nans
                self._overflows[box] = infinite + _count_clamped(block, form, read)
        elif not_finite:
            # An infinity stays one only in a type that has it, and otherwise becomes a NaN.
            is_kept = form.specials is Specials.IEEE and not self.saturate
            count = counting.count_not_finite if is_kept else counting.count_nans
            self._overflows[box] = not_finite - count(read(self.source.element_type, False), own)

    def _is_sound(self, block: Buffer, read: _Reader, finite: int) -> bool:
        form, share = self._form, _SOUND_SHARES.get(self._form.kind)
        if share is None or (form.kind is Kind.FLOAT and form.mantissa_bits < _LEAST_MANTISSA_BITS):
            return False
        near = counting.count_near_zero(block, form, _NEAR_ZERO)
        zeros = near if 2 * near <= finite else counting.count_zeros(block, form)
        if near <= share * finite and 2 * zeros <= finite:
            return True
        # The source's own zeros are exact, and a pruned weight has many.
        exact = counting.count_zeros(read(self.source.element_type, False), self._own)
        return near - exact <= share * (finite - exact) and 2 * (zeros - exact) <= finite - exact

    def _measure(self, box: Box, read: _Reader) -> _Damage:
        block = read(self._real_type, self.saturate)
        zeros = counting.count_zeros(read(self.source.element_type, False), self._own)
        vanished = counting.count_zeros(block, self._form) - zeros
        result = gather([Window.dense(box, self._real_type, block)], box, _F32)
        before, after = (np.asarray(one).view(np.float32) for one in (read(_F32, False), result))
        if self.saturate:  # the user has accepted what that does
            before = before.clip(*_range_of(self._form))
        if not math.isfinite(sum(sums := counting.sum_squares(before, after))):
            is_finite = np.isfinite(before) & np.isfinite(after)
            sums = counting.sum_squares(
                np.where(is_finite, before, 0), np.where(is_finite, after, 0)
            )
        return _Damage(*sums, box.size - zeros, vanished)

    def _ruin(self) -> str | None:
        """Say how the blocks that were measured are ruined, if they are."""
        blocks = [damage for damage in self._damage.values() if damage]
        if not blocks:
            return None
        squares, error_squares, nonzeros, vanished = map(math.fsum, zip(*blocks, strict=True))
        if 2 * vanished > nonzeros:
            return f"{vanished:,.0f} of its {nonzeros:,.0f} nonzero values would become zero"
        if error_squares > _LARGEST_ERROR**2 * squares > 0:
            return f"its values would be off by {math.sqrt(error_squares / squares):.0%}"
        return None


def _reader(source: Tensor, box: Box) -> _Reader:
    """Give a reader that fetches the box once, and converts it once for each type."""
    if source.access.is_mapped:
        return functools.cache(functools.partial(source.read, box))
    return functools.cache(functools.partial(gather, list(source.windows(box)), box))


def _holds(form: Format, own: Format) -> bool:
    """Tell whether a format has every value of another."""
    is_wider = form.exponent_bits >= own.exponent_bits and form.mantissa_bits >= own.mantissa_bits
    return form == own or (form.bits > own.bits and form.specials is Specials.IEEE and is_wider)


def _count_clamped(block: Buffer, form: Format, read: _Reader) -> int:
    """Without infinity or NaN, overflow gives the largest value, as does all just below that."""
    largest = form.magnitude_mask, form.largest_code, form.largest_code
    if form.kind is Kind.FLOAT and not count_between(block, form.size, *largest):
        return 0
    return counting.count_beyond(read(PrimitiveType.F64, False), form)


def _range_of(form: Format) -> tuple[float, float]:
    if form.kind in (Kind.UNSIGNED, Kind.BOOLEAN):
        return 0, 1 if form.kind is Kind.BOOLEAN else 2.0**form.bits - 1
    return -form.largest_value - (form.kind is Kind.SIGNED), form.largest_value
