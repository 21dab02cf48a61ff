"""Kernels that convert a contiguous run of elements from one format to another."""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.formats import BFLOAT16, FLOAT32, FLOAT64, Format, Kind, Rounding, Specials
from xlarray.kernels.machine import IS_ARM
from xlarray.kernels.primitives.memory import emit_prefetch
from xlarray.kernels.primitives.rounding import convert_float, round_to_odd, widen
from xlarray.kernels.primitives.vectors import Builder, Value, Vector
from xlarray.kernels.program import GRANULE, LINE


@kernel
def converter(
    source: Format, target: Format, rounding: Rounding, vector_bytes: int, streaming: bool
) -> Callable[..., int]:
    count = (LINE if source == target else vector_bytes) // min(source.size, target.size)
    if IS_ARM:
        # It streams only pairs of registers, and has enough of them to make a line at a time.
        count = max(count, LINE // target.size)
    count = min(count, GRANULE)

    def convert(builder: Builder, origin: Value) -> Vector:
        return load_converted(builder, origin, count, source, target, rounding)

    return along_a_run(convert, count, source.size, target.size, streaming)


def along_a_run(
    make: Callable[[Builder, Value], Vector], count: int, stride: int, size: int, streaming: bool
) -> Callable[..., int]:
    """Build a kernel that steps along a run, with `make` computing `count` elements at a time.

    They take `size` bytes in the target, and lie `stride` apart in the source. With each line that
    it reads, the kernel prefetches the one that lies `ahead` bytes further. A streaming kernel
    writes past the caches, and needs a target aligned to a line.
    """

    @primitive
    def step(builder: Builder, origin: Value, destination: Value, ahead: Value) -> None:
        result = make(builder, origin)
        for offset in range(0, count * stride, LINE):
            emit_prefetch(builder, builder.add(origin, ahead), offset)
        (result.stream if streaming else result.store)(destination)

    def run(origin: int, destination: int, elements: int, ahead: int) -> int:
        done = 0
        while done < elements:
            step(origin + done * stride, destination + done * size, ahead)
            done += count
        return 0

    return run


def load_converted(
    builder: Builder, origin: Value, count: int, source: Format, target: Format, rounding: Rounding
) -> Vector:
    parts = source.size // source.part.size
    bits = Vector.load(builder, origin, 8 * source.part.size, count * parts)
    return convert_lanes(bits, source, target, rounding)


def convert_lanes(bits: Vector, source: Format, target: Format, rounding: Rounding) -> Vector:
    if target.kind is Kind.COMPLEX:
        parts = convert_lanes(bits, source.part, target.part, rounding)
        if source.kind is Kind.COMPLEX:
            return parts
        picks = (pick for lane in range(parts.lanes) for pick in (lane, parts.lanes))
        return parts.shuffle(picks, parts.constant(0))

    bits = _without_spare_bits(bits, source)
    if source == target and rounding is not Rounding.SATURATE:
        return bits
    if target.kind is Kind.BOOLEAN:
        return _is_nonzero(bits, source).resize(8)
    if target.kind is Kind.FLOAT:
        if source.kind is not Kind.FLOAT:
            bits, source = _integer_to_carrier(bits, source, target, rounding)
            if source == target:
                return bits
        return convert_float(bits, source, target, saturate=rounding is Rounding.SATURATE)
    if source.kind is Kind.FLOAT:
        bits = _float_to_integer(bits, source, target).resize(8 * target.size)
    else:
        bits = _extend(bits, source, 8 * target.size)
    return _without_spare_bits(bits, target)


def _without_spare_bits(bits: Vector, form: Format) -> Vector:
    if form.kind is Kind.BOOLEAN:
        return bits.compare("!=", 0).resize(8)
    return bits & ((1 << form.bits) - 1) if form.has_spare_bits else bits


def _is_nonzero(bits: Vector, source: Format) -> Vector:
    if source.kind is Kind.FLOAT and source.specials is Specials.FNU:
        return bits.compare("==", bits)
    if source.kind is Kind.FLOAT and source.specials is not Specials.FNUZ:
        bits &= source.magnitude_mask
    return bits.compare("!=", 0)


def _extend(bits: Vector, source: Format, width: int) -> Vector:
    """Resize integers to lanes of `width` bits, and wrap if those are too narrow."""
    signed = source.kind is Kind.SIGNED
    if signed and source.has_spare_bits:
        sign = 1 << (source.bits - 1)
        bits = (bits ^ sign) - sign
    return bits.resize(width, signed=signed)


def _integer_to_carrier(
    bits: Vector, source: Format, target: Format, rounding: Rounding
) -> tuple[Vector, Format]:
    """Convert integers to the target, or to a float from which one rounding gives the target."""
    if source.bits < 32:
        exact = _extend(bits, source, 32).integer_to_float(32, signed=True)
        if source.size == 1 and target == BFLOAT16:
            return (exact >> 16).resize(16), BFLOAT16
        return exact, FLOAT32

    signed = source.kind is Kind.SIGNED
    carrier = FLOAT32 if target == FLOAT32 else FLOAT64
    if source.bits == 64 and (carrier != target or rounding is Rounding.ODD):
        precision = FLOAT64.mantissa_bits + 1
        distance = bits ^ bits.shift_signed(63) if signed else bits
        inexact = (distance >> precision).compare("!=", 0)
        bits = bits.where(inexact, round_to_odd(bits, 64 - precision))
    return bits.integer_to_float(carrier.bits, signed=signed), carrier


def _float_to_integer(bits: Vector, source: Format, target: Format) -> Vector:
    """Truncate and clamp; NaN gives 0."""
    carrier = FLOAT64 if source == FLOAT64 else FLOAT32
    value = widen(bits, source, carrier)
    signed = target.kind is Kind.SIGNED
    digits = target.bits - signed
    limit = carrier.power_of_two(digits)
    lowest = limit | carrier.sign_bit if signed else 0

    number = value.constant(0).where(value.float_compare("==", value), value)
    number = value.constant(lowest).where(number.float_compare(">", lowest), number)
    result = number.float_to_integer(max(32, target.bits), signed=signed or target.bits < 32)
    return result.where(value.float_compare(">=", limit), (1 << digits) - 1)
