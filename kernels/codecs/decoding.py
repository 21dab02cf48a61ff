"""The kernel that decodes records straight to any floating format. Products are rounded to f32."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.kernels.codecs.codec import Codec
from xlarray.kernels.codecs.direct import power_of_two
from xlarray.kernels.codecs.fields import Field, read_element, unpack
from xlarray.kernels.codecs.table import CODECS
from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.copying.convert import convert_lanes
from xlarray.kernels.formats import BFLOAT16, FLOAT32, Format, Rounding, float_bits
from xlarray.kernels.machine import HAS_BYTE_SHUFFLE
from xlarray.kernels.primitives.memory import emit_prefetch
from xlarray.kernels.primitives.rounding import pair_as_bfloat16, widen
from xlarray.kernels.primitives.vectors import Builder, Value, Vector, constant_bytes, join
from xlarray.kernels.program import LINE

_STEP = 32  # values at a time
_AHEAD_BYTES = 2048


class _RecordReader:
    def __init__(self, builder: Builder, codec: Codec, address: Value) -> None:
        self._builder, self._codec, self._address = builder, codec, address
        # Each group has a scale, and may have a minimum.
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
        return self._scaled(levels, list(map(self._group_of, elements)), target, rounding)

    def _levels(self, elements: range) -> Vector:
        codec, codes = self._codec, self._field("codes", elements)
        return codes.look_up(codec.levels) if codec.levels else codes - codec.zero

    def _group_of(self, element: int) -> int:
        return element * self._codec.groups // self._codec.length

    def _scaled(
        self, levels: Vector, groups: list[int], target: Format, rounding: Rounding
    ) -> Vector:
        if (target, rounding) != (BFLOAT16, Rounding.NEAREST):
            values = self._values(levels.resize(32, signed=True), groups)
            return convert_lanes(values, FLOAT32, target, rounding)
        # The commonest target takes half the shuffles if neighbours stay in one 32-bit lane.
        pairs = levels.resize(16, signed=True).regroup(32)
        even = self._values((pairs << 16).shift_signed(16), groups[::2])
        odd = self._values(pairs.shift_signed(16), groups[1::2])
        return pair_as_bfloat16(even, odd)

    def _values(self, levels: Vector, groups: list[int]) -> Vector:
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
            # Clear a NaN's payload here, so that no decoded value has one.
            is_nan = (bits & form.magnitude_mask).compare(">", form.largest_code + 1)
            one = widen(bits.where(is_nan, form.nan_code), form, FLOAT32)
        return one.shuffle([0] * codec.groups)


class _GridReader(_RecordReader):
    """Codes, signs and shifts are indices of tables, whose rows have an entry for each value."""

    def __init__(self, builder: Builder, codec: Codec, address: Value) -> None:
        super().__init__(builder, codec, address)
        assert codec.grid
        self._grid = codec.grid
        self._flags: Field = "shifts" if codec.count("shifts") else "signs"

    def converted(self, elements: range, target: Format, rounding: Rounding) -> Vector:
        if target.size != 2 or not HAS_BYTE_SHUFFLE:
            return super().converted(elements, target, rounding)
        # A group has at most eight magnitudes. Only those are converted, and its values pick one.
        picks = self._points((self._grid.points * 0x202 + 0x100).astype("<u2"), elements)
        levels = np.resize(self._grid.levels, 1 << self._grid.level_bits)
        if self._flags == "shifts":
            picks |= self._masks(np.uint16(0x808), elements)
            levels = np.concatenate([levels + 1, levels - 1])
        tables = [self._table(levels, start, target, rounding) for start in elements[::16]]
        values = join(tables).regroup(8).pick_bytes(picks.regroup(8)).regroup(16)
        if self._flags == "signs":
            values ^= self._masks(np.uint16(target.sign_bit), elements)
        return values

    def _table(
        self, levels: NDArray[Any], start: int, target: Format, rounding: Rounding
    ) -> Vector:
        """Convert all levels at the scale of the group of element `start`, as a 16-lane table.

        Neighbouring groups share the conversion.
        """
        together = 16 // len(levels)
        batch, place = divmod(self._group_of(start), together)
        groups = [batch * together + lane // len(levels) for lane in range(16)]
        repeated = self._scales.shuffle([0] * 16).resize(8).constant(np.resize(levels, 16).tolist())
        values = self._scaled(repeated, groups, target, rounding)
        return values.shuffle(place * len(levels) + lane % len(levels) for lane in range(16))

    def _levels(self, elements: range) -> Vector:
        levels = self._points(np.array(self._grid.levels, np.int8)[self._grid.points], elements)
        masks = self._masks(np.int8(-1), elements)
        return levels + (masks | 1) if self._flags == "shifts" else (levels ^ masks) - masks

    def _points(self, table: NDArray[Any], elements: range) -> Vector:
        points = (start // self._grid.width for start in elements[:: self._grid.width])
        codes = [self._element("codes", at) | self._element("high_codes", at) << 8 for at in points]
        return self._rows("points", table, codes)

    def _masks(self, mask: np.integer[Any], elements: range) -> Vector:
        """Return `mask` for each value that is negated or shifted down, and zero for the others."""
        flags = np.arange(len(self._codec.range_of(self._flags)), dtype=np.int16)
        table = flags[:, None] >> np.arange(8) * (self._flags == "signs") & 1
        if self._codec.has_even_signs:
            table[:, -1] = table.sum(axis=1) % 2
        each = self._codec.length // self._codec.count(self._flags)
        indices = [self._element(self._flags, start // each) for start in elements[::8]]
        return self._rows("masks", table.astype(mask.dtype) * mask, indices)

    def _element(self, field: Field, element: int) -> Vector:
        return read_element(self._builder, self._codec.sections, self._address, field, element)

    def _rows(self, name: str, table: NDArray[Any], indices: list[Vector]) -> Vector:
        builder, size = self._builder, table[0].nbytes
        start = constant_bytes(builder, name, table.tobytes())
        addresses = (builder.add(start, (index * size).lane(0)) for index in indices)
        bits = min(8 * size, 64)
        rows = [Vector.load(builder, address, bits, 8 * size // bits) for address in addresses]
        return join(rows).regroup(8 * table.itemsize)


@kernel
def decoder(name: str, target: Format, saturate: bool, streaming: bool) -> Callable[..., int]:
    """Build a codec's decoder. With `streaming`, the target must start on a cache line."""
    codec, rounding = CODECS[name], Rounding.SATURATE if saturate else Rounding.NEAREST
    source_size, target_size = codec.size, codec.length * target.size

    @primitive
    def decode(builder: Builder, origin: Value, destination: Value) -> None:
        for offset in range(0, source_size, LINE):
            emit_prefetch(builder, origin, _AHEAD_BYTES + offset)
        record = (_GridReader if codec.grid else _RecordReader)(builder, codec, origin)
        for start in range(0, codec.length, _STEP):
            values = record.converted(range(start, start + _STEP), target, rounding)
            (values.stream if streaming else values.store)(destination, start * target.size)

    def work(source: int, result: int, records: int) -> int:
        for index in range(records):
            decode(source + index * source_size, result + index * target_size)
        return 0

    return work
