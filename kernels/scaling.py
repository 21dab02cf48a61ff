"""Kernels that quantise and dequantise rows in which every `width` columns share a scale.

Neighbouring rows with the same scales are a *band*. `sweeper` cuts each band into groups of whole
blocks, and takes a group through up to three steps while it is in cache:

- *measure* finds each block's largest magnitude: first down the columns, then across them.
  Magnitudes are compared as integers, so a NaN beats everything.
- *choose* turns those into f32 scales, in place.
- *apply* spreads the scales out to one for each column, and encodes or decodes the rows. Meanwhile
  it prefetches the next group, since measuring has too little arithmetic to hide a wait.

Working by columns makes the block's width irrelevant to the vectors. A row's last vector overlaps
the one before it, and a row shorter than a vector passes through scratch memory.
"""

import struct
from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive, subroutine
from xlarray.kernels.convert import convert_lanes
from xlarray.kernels.environment import IEEE_MODE, swap_float_mode
from xlarray.kernels.formats import FLOAT32, Format, Kind, Rounding
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.memory import call, emit_prefetch, move, quotient, read, smaller
from xlarray.kernels.program import LINE
from xlarray.kernels.records import WORD, Record
from xlarray.kernels.rounding import widen
from xlarray.kernels.vectors import (
    INT32,
    INT64,
    Builder,
    Value,
    Vector,
    counting,
    pointer,
    variable,
)

_SCALE = 4  # bytes
_STRIP = 4096  # the most columns at a time: their scales stay in the first-level cache
_SPARE = _SCALE * _STRIP + 16 * LINE  # where scratch memory is free for short rows
_GROUP = 3 * _SPARE  # and for the record of a group
_SCALE_LANES = VECTOR_BYTES // _SCALE
_INFINITY = FLOAT32.largest_code + 1
_LEAST_AHEAD = 4096


def _bits_of(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


class Sweep(Record):
    """A tile of rows, and the steps to take. One whose address is 0 is left out."""

    measure: int
    choose: int
    apply: int
    rows: int
    # Each row's offset in the source, in the target and among the scales, band after band.
    source_rows: int
    target_rows: int
    scale_rows: int
    columns: int
    width: int  # of a block
    phase: int  # how far into its block the first column is
    source_size: int  # bytes of one element
    target_size: int


class _Group(Record):
    """Some columns of a band. They count from the start of its first block."""

    source: int
    source_rows: int
    target: int
    target_rows: int
    height: int
    start: int
    limit: int
    width: int
    scales: int
    ahead: int  # how far to prefetch


@kernel
def sweeper() -> Callable[..., int]:
    def sweep(tile: Sweep, source: int, target: int, scales: int, scratch: int) -> int:
        mode, group = swap_float_mode(IEEE_MODE), _Group(scratch + _GROUP)
        width, phase, size = tile.width, tile.phase, tile.source_size
        group.source, group.target = source - phase * size, target - phase * tile.target_size
        group.width, end = width, phase + tile.columns
        step = width if width > _STRIP else quotient(_STRIP, width) * width
        row = 0
        while row < tile.rows:
            offset, height = read(tile.scale_rows, row), 1
            while row + height < tile.rows and read(tile.scale_rows, row + height) == offset:
                height += 1
            group.source_rows = tile.source_rows + row * WORD
            group.target_rows = tile.target_rows + row * WORD
            group.height, group.scales = height, scales + offset
            start, limit = phase, step
            while start < end:
                group.start, group.limit = start, smaller(limit, end)
                ahead = (limit - start) * size
                if limit >= end:
                    ahead = (height * tile.columns - (start - phase)) * size
                group.ahead = ahead if tile.measure and ahead > _LEAST_AHEAD else _LEAST_AHEAD
                if tile.measure:
                    call(tile.measure, group, scratch)
                if tile.choose:
                    first = quotient(start, width)
                    count = quotient(group.limit - 1, width) + 1 - first
                    call(tile.choose, group.scales + first * _SCALE, count, scratch)
                if tile.apply:
                    call(tile.apply, group, scratch)
                start, limit = limit, limit + step
            row += height
        swap_float_mode(mode)
        return 0

    return sweep


@kernel
def measurer(source: Format, is_shared: bool) -> Callable[..., int]:
    """Raises each block's entry, a 32-bit integer, to the bits of its largest magnitude.

    With `is_shared`, other threads may be measuring the same block.
    """
    size, bits, lanes = source.size, source.bits, LINE // source.size

    @primitive
    def raise_to(builder: Builder, address: Value, number: Value) -> None:
        place, new = pointer(builder, address, INT32), builder.trunc(number, INT32)
        old = builder.load_atomic(place, "monotonic", _SCALE) if is_shared else builder.load(place)
        is_larger = builder.icmp_unsigned(">", new, old)
        if is_shared:
            with builder.if_then(is_larger):
                builder.atomic_rmw("umax", place, new, "monotonic")
        else:
            builder.store(builder.select(is_larger, new, old), place)

    @primitive
    def descend(builder: Builder, origin: Value, peaks: Value, mask: Value) -> None:
        known = Vector.load(builder, peaks, bits, lanes) & Vector.repeat(builder, mask, bits, lanes)
        emit_prefetch(builder, origin, 16 * LINE)
        magnitudes = Vector.load(builder, origin, bits, lanes) & source.magnitude_mask
        magnitudes.at_least(known).store(peaks)

    @primitive
    def largest(builder: Builder, peaks: Value, count: Value) -> Value:
        whole = builder.udiv(builder.sub(count, INT64(1)), INT64(lanes))
        live = Vector.repeat(
            builder, builder.sub(count, builder.mul(whole, INT64(lanes))), bits, lanes
        )

        def line(index: Value) -> Vector:
            return Vector.load(
                builder, builder.add(peaks, builder.mul(index, INT64(LINE))), bits, lanes
            )

        last = line(whole).where(live.compare("<=", live.constant(range(lanes))), 0)
        found = variable(builder, last.value)
        with counting(builder, whole) as index:
            builder.store(line(index).at_least(Vector(builder, builder.load(found))).value, found)
        return Vector(builder, builder.load(found)).largest()

    def measure(group: _Group, scratch: int) -> int:
        start, limit, width, maxima = group.start, group.limit, group.width, group.scales
        while start < limit:
            count = smaller(limit - start, _STRIP)
            last = (count - lanes) * size
            for row in range(group.height):
                origin = group.source + read(group.source_rows, row) + start * size
                mask = -1 if row else 0
                if last < 0:
                    move(origin, scratch + _SPARE, count * size)
                    descend(scratch + _SPARE, scratch, mask)
                    continue
                at = 0
                while at < last:
                    descend(origin + at, scratch + at, mask)
                    at += LINE
                descend(origin + last, scratch + last, mask)

            block, column = quotient(start, width), 0
            while column < count:
                end = smaller((block + 1) * width - start, count)
                raise_to(maxima + block * _SCALE, largest(scratch + column * size, end - column))
                block, column = block + 1, end
            start += count
        return 0

    return measure


@kernel
def chooser(source: Format, code: Format, rounding: str | None) -> Callable[..., int]:
    """Replaces what `measurer` found by scales: quotients or, with a rounding, powers of two."""
    top, shift, step = _bits_of(code.largest_value), FLOAT32.mantissa_bits, _SCALE * _SCALE_LANES
    fraction = (1 << shift) - 1

    @primitive
    def choose_vector(builder: Builder, address: Value) -> None:
        found = Vector.load(builder, address, 32, _SCALE_LANES)
        peak = widen(found.resize(source.bits), source, FLOAT32)
        if rounding is None:
            scale = peak.float_divide(top)
            scale = scale.where(scale.compare("==", 0), _bits_of(1))
        else:
            # A fraction beyond that of the largest code carries into the exponent.
            carry = fraction - (top & fraction) if rounding == "ceil" else 0
            field = (peak + carry >> shift) - ((top >> shift) - FLOAT32.bias)
            scale = (field << shift).at_least(FLOAT32.power_of_two(-127))
        scale.where(peak.compare(">=", _INFINITY), FLOAT32.nan_code).store(address)

    def choose(address: int, count: int, scratch: int) -> int:
        mode, end = swap_float_mode(IEEE_MODE), address + count * _SCALE
        while address + step <= end:
            choose_vector(address)
            address += step
        if address < end:
            move(address, scratch, end - address)
            choose_vector(scratch)
            move(scratch, address, end - address)
        swap_float_mode(mode)
        return 0

    return choose


@primitive
def _repeat_scale(builder: Builder, origin: Value, destination: Value) -> None:
    Vector.load(builder, origin, 32, 1).shuffle([0] * _SCALE_LANES).store(destination)


@subroutine
def _spread(scales: int, start: int, count: int, width: int, spread: int) -> None:
    """One scale for each column. What a vector writes beyond its block, the next block repairs."""
    block, column = quotient(start, width), 0
    while column < count:
        end = smaller((block + 1) * width - start, count)
        while column < end:
            _repeat_scale(scales + block * _SCALE, spread + column * _SCALE)
            column += _SCALE_LANES
        block, column = block + 1, end


def _applier(
    source: Format, target: Format, compute: Callable[[Vector, Vector], Vector]
) -> Callable[..., int]:
    source_size, target_size, lanes = source.size, target.size, VECTOR_BYTES // 2

    @primitive
    def apply_vector(
        builder: Builder, origin: Value, spread: Value, destination: Value, ahead: Value
    ) -> None:
        elements = Vector.load(builder, origin, 8 * source_size, lanes)
        for offset in range(0, elements.size, LINE):
            emit_prefetch(builder, builder.add(origin, ahead), offset, level=2)
        compute(elements, Vector.load(builder, spread, 32, lanes)).store(destination)

    def apply(group: _Group, scratch: int) -> int:
        start, limit, ahead = group.start, group.limit, group.ahead
        while start < limit:
            count = smaller(limit - start, _STRIP)
            _spread(group.scales, start, count, group.width, scratch)
            for row in range(group.height):
                origin = group.source + read(group.source_rows, row) + start * source_size
                place = group.target + read(group.target_rows, row) + start * target_size
                destination, last = place, count - lanes
                if last < 0:
                    move(origin, scratch + _SPARE, count * source_size)
                    origin, destination, last = scratch + _SPARE, scratch + 2 * _SPARE, 0
                at = 0
                while True:
                    apply_vector(
                        origin + at * source_size,
                        scratch + at * _SCALE,
                        destination + at * target_size,
                        ahead,
                    )
                    if at == last:
                        break
                    at = smaller(at + lanes, last)
                if destination != place:
                    move(destination, place, count * target_size)
            start += count
        return 0

    return apply


@kernel
def encoder(source: Format, code: Format) -> Callable[..., int]:
    def encode(values: Vector, scales: Vector) -> Vector:
        ratios = widen(values, source, FLOAT32).float_divide(scales)
        ratios = ratios.constant(0).where(ratios.float_compare("==", ratios), ratios)
        if code.kind is Kind.FLOAT:
            return convert_lanes(ratios, FLOAT32, code, Rounding.SATURATE)
        # Adding this rounds to the nearest even integer, and leaves that in the low bits.
        rounder, most = _bits_of(1.5 * 2**23), int(code.largest_value)
        integers = ratios.float_add(rounder).at_most(rounder + most).at_least(rounder - most - 1)
        return integers.resize(8) & (1 << code.bits) - 1

    return _applier(source, code, encode)


@kernel
def decoder(code: Format, target: Format, saturate: bool) -> Callable[..., int]:
    def decode(codes: Vector, scales: Vector) -> Vector:
        if code.kind is Kind.FLOAT:
            values = widen(codes, code, FLOAT32)
        else:
            values = convert_lanes(codes, code, FLOAT32, Rounding.NEAREST)
        products = values.float_multiply(scales)

        def with_signed_nans() -> Vector:
            # Processors disagree on the sign of a NaN product.
            nans = (values ^ scales) & FLOAT32.sign_bit | FLOAT32.nan_code
            return nans.where(products.float_compare("==", products), products)

        settled = products.unless_any(products.has_nan(), with_signed_nans)
        return convert_lanes(
            settled, FLOAT32, target, Rounding.SATURATE if saturate else Rounding.NEAREST
        )

    return _applier(code, target, decode)
