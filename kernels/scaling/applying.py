"""The step that encodes or decodes rows.

It first spreads the scales out to one for each column, which makes a block's width irrelevant to
the vectors. Meanwhile it prefetches the next group, since measuring has too little arithmetic to
hide a wait. A row's last vector overlaps the one before it, and a row shorter than a vector passes
through scratch memory.
"""

from collections.abc import Callable
from typing import NamedTuple

from xlarray.kernels.compiler import kernel, primitive, subroutine
from xlarray.kernels.convert import convert_lanes
from xlarray.kernels.formats import FLOAT32, Format, Kind, Rounding, float_bits
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.memory import emit_prefetch, move, quotient, read, smaller
from xlarray.kernels.program import LINE
from xlarray.kernels.rounding import ROUNDER, widen
from xlarray.kernels.scaling.codecs import LOW_FIRST, Codes
from xlarray.kernels.scaling.sweeping import AREA, SCALE, STRIP, Group
from xlarray.kernels.vectors import Builder, Value, Vector, join

_SCALE_LANES = VECTOR_BYTES // SCALE
_LANES = max(VECTOR_BYTES // 2, 16)
_ONE = float_bits(1)
# In scratch memory, after the scales:
_ZERO_POINTS, _SHORT_SOURCE, _SHORT_TARGET = AREA, 2 * AREA, 3 * AREA


class _Operands(NamedTuple):
    """What one vector of a row is computed from."""

    builder: Builder
    origin: Value
    spread: Value
    levels: Value

    def scales(self) -> Vector:
        return Vector.load(self.builder, self.spread, 32, _LANES)

    def zero_points(self) -> Vector:
        return Vector.load(self.builder, self.spread, 32, _LANES, _ZERO_POINTS)


@primitive
def _repeat(builder: Builder, origin: Value, destination: Value, *factors: Value) -> None:
    multiplier, divisor = (Vector.repeat(builder, factor, 32, 1) for factor in factors)
    scale = Vector.load(builder, origin, 32, 1).float_multiply(multiplier).float_divide(divisor)
    scale.shuffle([0] * 2 * _SCALE_LANES).store(destination)


@subroutine
def _spread(
    group: Group, numbers: int, start: int, count: int, spread: int, multiplier: int, divisor: int
) -> None:
    """One number for each column. What a vector writes beyond its block, the next block repairs."""
    width, groups = group.width, group.parameters.groups
    if groups:
        for column in range(count):
            move(numbers + read(groups, start + column) * SCALE, spread + column * SCALE, SCALE)
        return
    block, column = quotient(start, width), 0
    while column < count:
        end = smaller((block + 1) * width - start, count)
        while column < end:
            _repeat(numbers + block * SCALE, spread + column * SCALE, multiplier, divisor)
            column += 2 * _SCALE_LANES
        block, column = block + 1, end


def _applier(
    source_bits: int, target_bits: int, codes: Codes, compute: Callable[[_Operands], Vector]
) -> Callable[..., int]:
    has_zero_points = codes.has_zero_points

    @primitive
    def apply_vector(builder: Builder, destination: Value, ahead: Value, *given: Value) -> None:
        operands = _Operands(builder, *given)
        for offset in range(0, _LANES * source_bits // 8, LINE):
            emit_prefetch(builder, builder.add(operands.origin, ahead), offset, level=2)
        compute(operands).store(destination)

    def apply(group: Group, scratch: int) -> int:
        start, limit, ahead, parameters = group.start, group.limit, group.ahead, group.parameters
        multiplier, divisor, levels = parameters.multiplier, parameters.divisor, parameters.levels
        while start < limit:
            count = smaller(limit - start, STRIP)
            _spread(group, group.scales, start, count, scratch, multiplier, divisor)
            if has_zero_points:
                zero_points = group.scales + parameters.zero_points
                _spread(group, zero_points, start, count, scratch + _ZERO_POINTS, _ONE, _ONE)
            for row in range(group.height):
                origin = group.source + read(group.source_rows, row) + (start * source_bits >> 3)
                place = group.target + read(group.target_rows, row) + (start * target_bits >> 3)
                destination, last = place, count - _LANES
                if last < 0:
                    move(origin, scratch + _SHORT_SOURCE, count * source_bits >> 3)
                    origin, destination, last = scratch + _SHORT_SOURCE, scratch + _SHORT_TARGET, 0
                at = 0
                while True:
                    apply_vector(
                        destination + (at * target_bits >> 3),
                        ahead,
                        origin + (at * source_bits >> 3),
                        scratch + at * SCALE,
                        levels,
                    )
                    if at == last:
                        break
                    at = smaller(at + _LANES, last)
                if destination != place:
                    move(destination, place, count * target_bits >> 3)
            start += count
        return 0

    return apply


@kernel
def encoder(source: Format, codes: Codes) -> Callable[..., int]:
    code = codes.format
    assert codes.nibbles in ((), LOW_FIRST)

    def encode(operands: _Operands) -> Vector:
        values = Vector.load(operands.builder, operands.origin, source.bits, _LANES)
        ratios = widen(values, source, FLOAT32).float_divide(operands.scales())
        ratios = ratios.constant(0).where(ratios.float_compare("==", ratios), ratios)
        if code.kind is Kind.FLOAT:
            found = convert_lanes(ratios, FLOAT32, code, Rounding.SATURATE)
        else:
            rounded, most = ratios.float_add(ROUNDER), int(code.largest_value)
            if codes.has_zero_points:
                rounded = rounded.float_add(operands.zero_points())
            found = rounded.at_most(ROUNDER + most).at_least(ROUNDER - most - 1).resize(8)
            found = (found + (most + 1 if codes.is_offset else 0)) & ((1 << code.bits) - 1)
        if not codes.nibbles:
            return found
        pairs = found.regroup(16)
        return (pairs | (pairs >> 4)).resize(8)

    return _applier(source.bits, codes.stored_bits, codes, encode)


def _unpacked(operands: _Operands, nibbles: tuple[int, ...]) -> Vector:
    """A byte for each code."""
    if not nibbles:
        return Vector.load(operands.builder, operands.origin, 8, _LANES)
    count, unit = _LANES // 2, len(nibbles)
    packed = Vector.load(operands.builder, operands.origin, 8, count)
    places = (lane - lane % unit + nibbles[lane % unit] for lane in range(_LANES))
    return (packed & 15).shuffle((place // 2 + place % 2 * count for place in places), packed >> 4)


def _levels(operands: _Operands, indices: Vector) -> Vector:
    tables = (Vector.load(operands.builder, operands.levels, 8, 16, 16 * at) for at in range(SCALE))
    planes = join([indices.look_up(table) for table in tables])
    return planes.shuffle(at // SCALE + at % SCALE * _LANES for at in range(planes.lanes)).regroup(
        32
    )


@kernel
def decoder(codes: Codes, target: Format, saturate: bool) -> Callable[..., int]:
    code = codes.format

    def decode(operands: _Operands) -> Vector:
        stored, scales = _unpacked(operands, codes.nibbles), operands.scales()
        if codes.has_levels:
            values = _levels(operands, stored)
        elif code.kind is Kind.FLOAT:
            values = widen(stored, code, FLOAT32)
        elif codes.is_offset:
            values = (stored.resize(32) - (1 << (code.bits - 1))).integer_to_float(32, signed=True)
        else:
            values = convert_lanes(stored, code, FLOAT32, Rounding.NEAREST)
        if codes.has_zero_points:
            values = values.float_add(operands.zero_points() ^ FLOAT32.sign_bit)
        products = values.float_multiply(scales)

        def with_signed_nans() -> Vector:
            # Processors disagree on the sign of a NaN product.
            nans = ((values ^ scales) & FLOAT32.sign_bit) | FLOAT32.nan_code
            return nans.where(products.float_compare("==", products), products)

        settled = products.unless_any(products.has_nan(), with_signed_nans)
        return convert_lanes(
            settled, FLOAT32, target, Rounding.SATURATE if saturate else Rounding.NEAREST
        )

    return _applier(codes.stored_bits, 8 * target.size, codes, decode)
