"""A `Codec` is one row of the table of block types. Its recipes work on a `Block`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from xlarray.kernels.codecs.fields import Field, Section, size_of
from xlarray.kernels.codecs.grids import Grid
from xlarray.kernels.codecs.lanes import LANE_BYTES, Floats, LaneArray, Number, Variable, where
from xlarray.kernels.formats import FLOAT16, FLOAT32, Format
from xlarray.kernels.primitives.rounding import convert_float, widen
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector

WORD_BYTES = 4  # elements of a field that a lane holds at once
LONGEST_RECORD = 256
# In scratch memory: the values, the mean square of their row, and then a block's arrays.
VARIANCE = LONGEST_RECORD * LANE_BYTES
_ARRAYS = VARIANCE + LANE_BYTES


@dataclass(frozen=True)
class Codec:
    """A value is `d * scale * level + minimum`.

    The level is the code less `zero`, as a signed byte, or else the code's entry in `levels`.
    Without groups the scale is 1, and the minimum is the field "min", if there is one. With
    groups, the scale is the group's less `scale_zero`, and the minimum is `-min` times the group's.
    With a grid, a code stands for several values; see `Grid`.
    """

    length: int  # values in a record
    sections: tuple[Section, ...]
    groups: int = 1
    zero: int = 0
    scale_zero: int = 0
    levels: tuple[int, ...] = ()
    grid: Grid | None = None
    d_format: Format | None = FLOAT16  # None for a byte e that stands for 2**(e - 128)
    plain: Recipe | None = None
    weighted: Recipe | None = None  # the recipe with importance, if that makes a difference
    weighs_by_row: bool = False  # whether `weighted` needs the mean square of the whole row
    has_flaw: bool = False  # whether ggml spoils some records, which a recipe need not do

    @functools.cached_property
    def size(self) -> int:
        return sum(map(size_of, self.sections))

    def count(self, field: Field) -> int:
        """Count the field's elements."""
        every = (bits for section in self.sections for bits in section if bits.field == field)
        return max((bits.element + 1 for bits in every), default=0)

    def range_of(self, field: Field, zero: int = 0) -> range:
        """Return the range of numbers that an element of the field can stand for."""
        every = (bits for section in self.sections for bits in section if bits.field == field)
        width = max(bits.low + bits.width for bits in every)
        lowest = -128 if width == 8 else -zero
        return range(lowest, lowest + (1 << width))

    @property
    def codes(self) -> range:
        return self.range_of("codes", self.zero)

    @property
    def scales(self) -> range:
        return self.range_of("scales", self.scale_zero)

    @property
    def has_even_signs(self) -> bool:
        """Return whether the last of eight signs is implied, since an even number are negative."""
        return self.count("signs") > 0 and len(self.range_of("signs")) == 128

    @functools.cached_property
    def reach(self) -> float:
        """Return an upper bound on the magnitude of any value in a record."""
        if self.d_format is None:
            return FLOAT32.largest_value
        if grid := self.grid:
            largest = (2 * self.scales[-1] + 1) * (grid.levels[-1] + bool(self.count("shifts")))
            return self.d_format.largest_value * grid.unit * largest
        level = max(map(abs, self.levels or self.codes)) + bool(self.count("min"))
        scale = max(map(abs, self.scales)) if self.groups > 1 else 1
        return self.d_format.largest_value * scale * level


class Block:
    """A block has one record in each lane. A recipe reads `values`, and must put every field."""

    def __init__(
        self, builder: Builder, codec: Codec, scratch: Value, importance: Value, keeps_flaws: bool
    ) -> None:
        self.builder, self.codec, self._scratch, self._used = builder, codec, scratch, _ARRAYS
        self.keeps_flaws = keeps_flaws  # whether to repeat ggml's bugs that spoil values
        self.values = LaneArray(builder, scratch, codec.length)
        self.importance = LaneArray(builder, importance, codec.length, is_shared=True)
        self.overflows = Variable(builder, 0)
        # The fields lie end to end, each padded to whole words.
        self.starts: dict[Field, int] = {}
        end = 0
        for field in dict.fromkeys(bits.field for section in codec.sections for bits in section):
            self.starts[field], end = end, end + -(-codec.count(field) // WORD_BYTES)
        self.words = self.new_array(end + -end % WORD_BYTES)

    @property
    def grid(self) -> Grid:
        assert self.codec.grid
        return self.codec.grid

    @property
    def row_variance(self) -> Floats:
        return LaneArray(self.builder, self.builder.add(self._scratch, INT64(VARIANCE)), 1)[0]

    def new_array(self, length: int) -> LaneArray:
        start, self._used = self._used, self._used + length * LANE_BYTES
        return LaneArray(self.builder, self.builder.add(self._scratch, INT64(start)), length)

    def computed(self, element: Callable[[Value], Number], length: int) -> LaneArray:
        array = self.new_array(length)
        for index in array.indices():
            array[index] = element(index)
        return array

    def put(self, field: Field, source: LaneArray, element: Callable[[Floats], Vector]) -> None:
        """Fill a field with the byte that `element` returns for each of the source's numbers."""
        address = self.words.part(self.starts[field], 1).address
        words = LaneArray(self.builder, address, source.length // WORD_BYTES)
        for index in words.indices():
            numbers = source.part(index, WORD_BYTES)
            word = element(numbers[0])
            for place in range(1, WORD_BYTES):
                word |= element(numbers[place]) << (8 * place)
            words[index] = Floats.of_bits(word)

    def put_word(self, field: Field, word: Vector) -> None:
        self.words[self.starts[field]] = Floats.of_bits(word)

    def put_half(self, field: Field, number: Floats) -> Floats:
        """Store a number as f16, and return the rounded value that a decoder will see."""
        half = convert_float(number.bits, FLOAT32, FLOAT16, saturate=False)
        self.put_word(field, half.resize(32))
        kept = Floats.of_bits(widen(half, FLOAT16, FLOAT32))
        self.overflows.value = where(abs(kept) < math.inf, self.overflows.value, 1)
        return kept


Recipe: TypeAlias = Callable[[Block], None]
