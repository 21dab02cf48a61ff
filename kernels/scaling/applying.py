"""The step that encodes or decodes rows.

It first spreads the scales out to one for each `grain` columns, which makes a block's width
irrelevant to the vectors. Meanwhile it prefetches the next group, since measuring has too little
arithmetic to hide a wait. A row's last vector overlaps the one before it, and a row shorter than a
vector passes through scratch memory.

Arithmetic is in f32. Two neighbours in bf16 share a 32-bit lane, from which a shift and a mask make
an f32 of each. So there the even columns come first and then the odd ones, and nothing is shuffled.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xlarray.kernels.compiler import kernel, primitive, subroutine
from xlarray.kernels.copying.convert import convert_lanes
from xlarray.kernels.formats import BFLOAT16, FLOAT32, Format, Kind, Rounding, Specials, float_bits
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.primitives.memory import emit_prefetch, move, quotient, read, smaller
from xlarray.kernels.primitives.rounding import ROUNDER, pair_as_bfloat16, widen
from xlarray.kernels.primitives.vectors import Builder, Value, Vector, join
from xlarray.kernels.program import LINE
from xlarray.kernels.scaling.codecs import LOW_FIRST, Codes
from xlarray.kernels.scaling.sweeping import AREA, SCALE, STRIP, Group

_SCALE_LANES = VECTOR_BYTES // SCALE
_LANES = max(VECTOR_BYTES, 16)
_IN_ORDER, _EVEN_THEN_ODD = range(_LANES), (*range(0, _LANES, 2), *range(1, _LANES, 2))
_ONE = float_bits(1)
# In scratch memory, after the scales:
_ZERO_POINTS, _SHORT_SOURCE, _SHORT_TARGET = AREA, 2 * AREA, 3 * AREA


class _Operands(NamedTuple):
    """The operands are the addresses from which one vector of a row is computed."""

    builder: Builder
    grain: int
    origin: Value
    spread: Value
    levels: Value

    def scales(self, columns: Sequence[int], offset: int = 0) -> Vector:
        numbers = Vector.load(self.builder, self.spread, 32, _LANES // self.grain, offset)
        return numbers.shuffle(column // self.grain for column in columns)

    def zero_points(self, columns: Sequence[int]) -> Vector:
        return self.scales(columns, _ZERO_POINTS)


def _even_then_odd(halves: Vector) -> Vector:
    """Move each 16-bit lane to the upper half of a 32-bit one, even lanes first."""
    pairs = halves.regroup(32)
    return join([pairs << 16, pairs & 0xFFFF0000])


def _lower_halves(lanes: Vector, columns: Sequence[int]) -> Vector:
    """Narrow 32-bit lanes to their lower halves, and put those back in column order."""
    if columns is _IN_ORDER:
        return lanes.resize(16)
    even, odd = (lanes.shuffle(_IN_ORDER[at : at + _LANES // 2]) for at in (0, _LANES // 2))
    picks = (lane + lane % 2 * _LANES for lane in range(_LANES))
    return even.regroup(16).shuffle(picks, (odd << 16).regroup(16))


@primitive
def _repeat(builder: Builder, origin: Value, destination: Value) -> None:
    Vector.load(builder, origin, 32, 1).shuffle([0] * _SCALE_LANES).store(destination)


@primitive
def _rescale(builder: Builder, address: Value, *factors: Value) -> None:
    multiplier, divisor = (Vector.repeat(builder, factor, 32, _SCALE_LANES) for factor in factors)
    scales = Vector.load(builder, address, 32, _SCALE_LANES)
    scales.float_multiply(multiplier).float_divide(divisor).store(address)


@subroutine
def _spread(group: Group, numbers: int, start: int, count: int, grain: int, spread: int) -> None:
    """Write the scale or zero point of each `grain` columns to `spread`.

    A vector may write beyond its block, but the next block overwrites that.
    """
    width, groups = group.width, group.parameters.groups
    if groups:
        for column in range(count):
            move(numbers + read(groups, start + column) * SCALE, spread + column * SCALE, SCALE)
        return
    block, at = quotient(start, width), 0
    if width == grain:
        move(numbers + block * SCALE, spread, quotient(count + grain - 1, grain) * SCALE)
        return
    edge = (block + 1) * width - start
    while at * grain < count:
        end = quotient(smaller(edge, count) + grain - 1, grain)
        while at < end:
            _repeat(numbers + block * SCALE, spread + at * SCALE)
            at += _SCALE_LANES
        block, at, edge = block + 1, end, edge + width


def _applier(
    bits: tuple[int, int], codes: Codes, grain: int, compute: Callable[[_Operands], Vector]
) -> Callable[..., int]:
    """Build the kernel around `compute`. `bits` has an element's source and target widths."""
    (source_bits, target_bits), has_zero_points = bits, codes.has_zero_points
    grain = min(grain, _LANES)

    @primitive
    def apply_vector(builder: Builder, destination: Value, ahead: Value, *given: Value) -> None:
        operands = _Operands(builder, grain, *given)
        for offset in range(0, _LANES * source_bits // 8, LINE):
            emit_prefetch(builder, builder.add(operands.origin, ahead), offset, level=2)
        compute(operands).store(destination)

    def apply(group: Group, scratch: int) -> int:
        start, limit, ahead, parameters = group.start, group.limit, group.ahead, group.parameters
        multiplier, divisor, levels = parameters.multiplier, parameters.divisor, parameters.levels
        while start < limit:
            count = smaller(limit - start, STRIP)
            _spread(group, group.scales, start, count, grain, scratch)
            if multiplier != _ONE or divisor != _ONE:
                for at in range(0, quotient(count + grain - 1, grain), _SCALE_LANES):
                    _rescale(scratch + at * SCALE, multiplier, divisor)
            if has_zero_points:
                zero_points = group.scales + parameters.zero_points
                _spread(group, zero_points, start, count, grain, scratch + _ZERO_POINTS)
            for row in range(group.height):
                origin = group.source + read(group.source_rows, row) + ((start * source_bits) >> 3)
                place = group.target + read(group.target_rows, row) + ((start * target_bits) >> 3)
                destination, last = place, count - _LANES
                if last < 0:
                    move(origin, scratch + _SHORT_SOURCE, (count * source_bits) >> 3)
                    origin, destination, last = scratch + _SHORT_SOURCE, scratch + _SHORT_TARGET, 0
                at = 0
                while True:
                    apply_vector(
                        destination + ((at * target_bits) >> 3),
                        ahead,
                        origin + ((at * source_bits) >> 3),
                        scratch + quotient(at, grain) * SCALE,
                        levels,
                    )
                    if at == last:
                        break
                    at = smaller(at + _LANES, last)
                if destination != place:
                    move(destination, place, (count * target_bits) >> 3)
            start += count
        return 0

    return apply


def _nearest_code(magnitudes: Vector, code: Format) -> Vector:
    """Round magnitudes to codes, in the low bits of each lane. Overflow gives the largest code.

    One float addition rounds, of a number whose last place is worth one step of the codes there.
    That number's own low bits hold how many codes lie below its power of two.
    """
    dropped, least = FLOAT32.mantissa_bits - code.mantissa_bits, FLOAT32.power_of_two(1 - code.bias)
    clamped = magnitudes.at_most(float_bits(code.largest_value))
    power = (clamped & (FLOAT32.largest_code + 1)).at_least(least)
    offset = (dropped << FLOAT32.mantissa_bits) - (least >> dropped)
    return clamped.float_add(power + (power >> dropped) + offset)


@kernel
def encoder(source: Format, codes: Codes, grain: int) -> Callable[..., int]:
    """Build the encoding step. Scales must be positive or NaN, and a NaN gives codes of zero."""
    code, columns = codes.format, _EVEN_THEN_ODD if source == BFLOAT16 else _IN_ORDER
    offset = 1 << (code.bits - 1) if codes.is_offset else 0
    assert codes.nibbles in ((), LOW_FIRST)

    def divided(stored: Vector, operands: _Operands) -> Vector:
        values = _even_then_odd(stored) if source == BFLOAT16 else widen(stored, source, FLOAT32)
        return values.float_divide(operands.scales(columns))

    def to_floats(stored: Vector, operands: _Operands) -> Vector:
        ratios = divided(stored & source.magnitude_mask, operands)
        found = _lower_halves(_nearest_code(ratios, code), columns)
        signs = (stored >> (source.bits - code.bits)).resize(16) & code.sign_bit
        if code.specials is Specials.FNUZ:
            signs = signs.where(found.compare("==", 0), 0)
        return found | signs

    def to_integers(stored: Vector, operands: _Operands) -> Vector:
        rounded, most = divided(stored, operands).float_add(ROUNDER), int(code.largest_value)
        if codes.has_zero_points:
            rounded = rounded.float_add(operands.zero_points(columns))
        # A scale is at least half of what it should be, so 16 bits hold every ratio.
        found = _lower_halves(rounded, columns).at_most(most).at_least(-most - 1)
        return (found + offset) & ((1 << code.bits) - 1)

    def encode(operands: _Operands) -> Vector:
        stored = Vector.load(operands.builder, operands.origin, source.bits, _LANES)
        found = (to_floats if code.kind is Kind.FLOAT else to_integers)(stored, operands)

        def without_spoilt() -> Vector:
            return found.where(_is_nan(operands.scales(_IN_ORDER)), offset)

        is_spoilt = _is_nan(operands.scales(range(0, _LANES, operands.grain)))
        narrow = found.unless_any(is_spoilt, without_spoilt).resize(8)
        if not codes.nibbles:
            return narrow
        pairs = narrow.regroup(16)
        return (pairs | (pairs >> 4)).resize(8)

    return _applier((source.bits, codes.stored_bits), codes, grain, encode)


def _is_nan(floats: Vector) -> Vector:
    return floats.float_compare("==", floats) ^ 1


def _unpacked(operands: _Operands, nibbles: tuple[int, ...]) -> Vector:
    """Load the codes, one in each byte."""
    if not nibbles:
        return Vector.load(operands.builder, operands.origin, 8, _LANES)
    packed = Vector.load(operands.builder, operands.origin, 8, _LANES // 2).resize(16)
    stored, unit = ((packed | (packed << 4)) & 0x0F0F).regroup(8), len(nibbles)
    return stored.shuffle(lane - lane % unit + nibbles[lane % unit] for lane in range(_LANES))


def _looked_up(indices: Vector, planes: Sequence[Vector]) -> Vector:
    """Look up entries of several bytes, in a table that has one plane for each byte."""
    found, size = join([indices.look_up(plane) for plane in planes]), len(planes)
    places = (at // size + at % size * _LANES for at in range(found.lanes))
    return found.shuffle(places).regroup(8 * size)


def _unscaled(operands: _Operands, codes: Codes, columns: Sequence[int]) -> Vector:
    """Return the values of the codes as f32, before scales and zero points."""
    stored, code = _unpacked(operands, codes.nibbles), codes.format
    if codes.has_levels:
        planes = [
            Vector.load(operands.builder, operands.levels, 8, 16, 16 * n) for n in range(SCALE)
        ]
        return _looked_up(stored.shuffle(columns), planes)
    if code.kind is Kind.FLOAT and code.bits <= 4:
        table = widen(stored.shuffle(range(16)).constant(range(16)), code, BFLOAT16)
        halves = _looked_up(stored, [table.resize(8), (table >> 8).resize(8)])
    elif code.kind is Kind.FLOAT:
        halves = widen(stored, code, BFLOAT16)
    elif codes.is_offset or code.kind is Kind.UNSIGNED:
        halves = stored.resize(16) - (1 << (code.bits - 1) if codes.is_offset else 0)
    else:
        halves = (stored.resize(16) << (16 - code.bits)).shift_signed(16 - code.bits)
    upper = halves.resize(32) << 16 if columns is _IN_ORDER else _even_then_odd(halves)
    if code.kind is Kind.FLOAT:
        return upper
    return upper.shift_signed(16).integer_to_float(32, signed=True)


@kernel
def decoder(codes: Codes, target: Format, saturate: bool, grain: int) -> Callable[..., int]:
    columns = _EVEN_THEN_ODD if target == BFLOAT16 and not saturate else _IN_ORDER

    def decode(operands: _Operands) -> Vector:
        values, scales = _unscaled(operands, codes, columns), operands.scales(columns)
        if codes.has_zero_points:
            values = values.float_add(operands.zero_points(columns) ^ FLOAT32.sign_bit)
        products = values.float_multiply(scales)

        def with_signed_nans() -> Vector:
            # Processors disagree on the sign of a NaN product.
            nans = ((values ^ scales) & FLOAT32.sign_bit) | FLOAT32.nan_code
            return nans.where(products.float_compare("==", products), products)

        settled = products.unless_any(products.has_nan(), with_signed_nans)
        if columns is _IN_ORDER:
            rounding = Rounding.SATURATE if saturate else Rounding.NEAREST
            return convert_lanes(settled, FLOAT32, target, rounding)
        half = _LANES // 2
        return pair_as_bfloat16(settled.shuffle(range(half)), settled.shuffle(range(half, _LANES)))

    return _applier((codes.stored_bits, 8 * target.size), codes, grain, decode)
