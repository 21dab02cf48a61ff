"""The kernel that decodes records straight to any floating format. Products are rounded to f32."""

from collections.abc import Callable

import numpy as np

from xlarray.kernels.codecs.codec import Codec
from xlarray.kernels.codecs.direct import power_of_two
from xlarray.kernels.codecs.fields import Field, read_element, unpack
from xlarray.kernels.codecs.table import CODECS
from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.copying.convert import convert_lanes
from xlarray.kernels.formats import BFLOAT16, FLOAT32, Format, Rounding, float_bits
from xlarray.kernels.primitives.memory import emit_prefetch
from xlarray.kernels.primitives.rounding import pair_as_bfloat16, widen
from xlarray.kernels.primitives.vectors import Builder, Value, Vector, constant_bytes, join
from xlarray.kernels.program import LINE

_STEP = 32  # values at a time
_AHEAD_BYTES = 2048
_SHIFTS = bytes([1] * 8 + [255] * 8)  # up or down


class _RecordReader:
    def __init__(self, builder: Builder, codec: Codec, address: Value) -> None:
        self._builder, self._codec, self._address = builder, codec, address
        # One of each for each group.
        self._scales = self._float("d")
        self._minima = self._float("min") if codec.count("min") else None
        if codec.groups > 1:
            small = self._field("scales", range(codec.count("scales"))) - codec.scale_zero
            if codec.grid:
                small = small + small + 1
                self._scales = self._scales.float_multiply(float_bits(codec.grid.unit))
            factors = small.resize(32, signed=True).integer_to_float(32, signed=True)
            self._scales = self._scales.float_multiply(factors.shuffle(range(codec.groups)))
            if self._minima:
                minima = factors.shuffle(range(codec.groups, 2 * codec.groups))
                self._minima = self._minima.float_multiply(minima) ^ FLOAT32.sign_bit

    def converted(self, elements: range, target: Format, rounding: Rounding) -> Vector:
        levels = self._levels(elements)
        if (target, rounding) != (BFLOAT16, Rounding.NEAREST):
            values = self._values(levels.resize(32, signed=True), elements)
            return convert_lanes(values, FLOAT32, target, rounding)
        # The commonest target takes half the shuffles if neighbours stay in one 32-bit lane.
        pairs = levels.resize(16, signed=True).regroup(32)
        even = self._values((pairs << 16).shift_signed(16), elements[::2])
        odd = self._values(pairs.shift_signed(16), elements[1::2])
        return pair_as_bfloat16(even, odd)

    def _levels(self, elements: range) -> Vector:
        codec = self._codec
        if (grid := codec.grid) is None:
            codes = self._field("codes", elements)
            return codes.look_up(codec.levels) if codec.levels else codes - codec.zero
        table, points = np.int8(grid.levels)[grid.points].tobytes(), []
        for point in range(elements.start // grid.width, elements.stop // grid.width):
            code = self._element("codes", point) | self._element("high_codes", point) << 8
            points.append(self._entry("points", table, code, grid.width))
        levels = join(points).regroup(8)
        if codec.count("shifts"):
            each = codec.length // codec.count("shifts")
            shifts = (self._element("shifts", start // each) for start in elements[::8])
            return levels + join(
                [self._entry("shifts", _SHIFTS, one, 8) for one in shifts]
            ).regroup(8)
        masks = _sign_masks(codec.has_even_signs)
        signs = (self._element("signs", start // 8) for start in elements[::8])
        mask = join([self._entry("signs", masks, one, 8) for one in signs]).regroup(8)
        return (levels ^ mask) - mask

    def _element(self, field: Field, element: int) -> Vector:
        return read_element(self._builder, self._codec.sections, self._address, field, element)

    def _entry(self, name: str, table: bytes, index: Vector, size: int) -> Vector:
        start = constant_bytes(self._builder, name, table)
        address = self._builder.add(start, (index * size).lane(0))
        return Vector.load(self._builder, address, 8 * size, 1)

    def _values(self, levels: Vector, elements: range) -> Vector:
        groups = [element * self._codec.groups // self._codec.length for element in elements]
        floats = levels.integer_to_float(32, signed=True)
        values = floats.float_multiply(self._scales.shuffle(groups))
        return values.float_add(self._minima.shuffle(groups)) if self._minima else values

    def _field(self, field: Field, elements: range) -> Vector:
        return unpack(self._builder, self._codec.sections, self._address, field, elements)

    def _float(self, field: Field) -> Vector:
        codec, stored = self._codec, self._field(field, range(self._codec.count(field)))
        if codec.d_format is None:
            one = power_of_two(stored.resize(32))
        else:
            bits, form = stored.regroup(codec.d_format.bits), codec.d_format
            # Without a payload here, no value has one.
            is_nan = (bits & form.magnitude_mask).compare(">", form.largest_code + 1)
            one = widen(bits.where(is_nan, form.nan_code), form, FLOAT32)
        return one.shuffle([0] * codec.groups)


def _sign_masks(is_even: bool) -> bytes:
    """Give eight bytes for each element of the field "signs", which are -1 where it negates."""
    signs = [one | one.bit_count() % 2 << 7 for one in range(128)] if is_even else range(256)
    return bytes(255 * (one >> place & 1) for one in signs for place in range(8))


@kernel
def decoder(name: str, target: Format, saturate: bool, streaming: bool) -> Callable[..., int]:
    """A streaming one needs a target that starts on a line."""
    codec, rounding = CODECS[name], Rounding.SATURATE if saturate else Rounding.NEAREST
    source_size, target_size = codec.size, codec.length * target.size

    @primitive
    def decode(builder: Builder, origin: Value, destination: Value) -> None:
        for offset in range(0, source_size, LINE):
            emit_prefetch(builder, origin, _AHEAD_BYTES + offset)
        record = _RecordReader(builder, codec, origin)
        for start in range(0, codec.length, _STEP):
            values = record.converted(range(start, start + _STEP), target, rounding)
            (values.stream if streaming else values.store)(destination, start * target.size)

    def work(source: int, result: int, records: int) -> int:
        for index in range(records):
            decode(source + index * source_size, result + index * target_size)
        return 0

    return work
