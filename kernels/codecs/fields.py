"""Describe where the bits of a record's fields lie. Packing and unpacking follow from that.

A *field* is a row of bytes: a code for each value, a small scale for each group of values, or the
bytes of a float. A record is some *sections* in a row, and a section lists the bits that it holds.
Bits that take the same way are moved together, by one shuffle, one shift and one mask.
"""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector

# "scales" has the groups' scales and then, if there are any, their minima.
# With a grid, "high_codes" has what does not fit a code's byte, and "signs" a bit for each value.
Field: TypeAlias = Literal["codes", "high_codes", "signs", "shifts", "scales", "d", "min", "sums"]


class Bits(NamedTuple):
    """`width` bits of a field's element, from bit `low` on, are in `byte`, from bit `shift` on."""

    field: Field
    element: int
    low: int
    width: int
    byte: int
    shift: int


Section: TypeAlias = tuple[Bits, ...]


def plane(field: Field, count: int, width: int = 8, *, low: int = 0, run: int = 1) -> Section:
    """Lay out `width` bits, from bit `low` on, of each of `count` elements.

    Consecutive runs of `run` elements share bytes, with the first run in the lowest bits.
    """
    bits = []
    for element in range(count):
        index, place = divmod(element, run)
        chunk, slot = divmod(index, 8 // width)
        bits.append(Bits(field, element, low, width, chunk * run + place, slot * width))
    return tuple(bits)


def woven(repeats: int, *pattern: tuple[Field, int, int]) -> Section:
    """Lay out a bit string that repeats a pattern of (field, count, width).

    Each entry takes the field's next `count` elements, of `width` bits each.
    """
    bits, counts, position = [], Counter[Field](), 0
    elements = [(field, width) for field, count, width in pattern for _ in range(count)]
    for field, width in elements * repeats:
        low = 0
        while low < width:  # an element may reach into the next byte
            byte, shift = divmod(position, 8)
            part = min(width - low, 8 - shift)
            bits.append(Bits(field, counts[field], low, part, byte, shift))
            low, position = low + part, position + part
        counts[field] += 1
    return tuple(bits)


def size_of(section: Section) -> int:
    return max((bits.byte for bits in section), default=-1) + 1


def _placed(sections: tuple[Section, ...]) -> Iterator[tuple[int, Section]]:
    offset = 0
    for section in sections:
        yield offset, section
        offset += size_of(section)


class _BitMove(NamedTuple):
    """Move `width` bits from bit `start` of one byte to bit `end` of another."""

    width: int
    start: int
    end: int

    def move(self, source: Vector, picks: dict[int, int], lanes: int) -> Vector:
        """Apply the move. `picks` maps result lanes to source lanes, and other lanes are zero."""
        order = (picks.get(lane, source.lanes) for lane in range(lanes))
        picked = source.shuffle(order, source.constant(0))
        return ((picked >> self.start) & ((1 << self.width) - 1)) << self.end


def pack(sections: tuple[Section, ...], load: Callable[[Field], Vector], record: Value) -> None:
    for offset, section in _placed(sections):
        ways: dict[tuple[Field, _BitMove], dict[int, int]] = defaultdict(dict)
        for bits in section:
            ways[bits.field, _BitMove(bits.width, bits.low, bits.shift)][bits.byte] = bits.element
        if _is_bit_string(section):
            packed = (load(section[0].field) & (1 << section[0].low)).compare("!=", 0).regroup(8)
        else:
            size = size_of(section)
            parts = (way.move(load(field), picks, size) for (field, way), picks in ways.items())
            packed = functools.reduce(operator.or_, parts)
        packed.store(record, offset)


def unpack(
    builder: Builder, sections: tuple[Section, ...], record: Value, field: Field, elements: range
) -> Vector:
    parts, lanes = [], len(elements)
    for offset, section in _placed(sections):
        wanted = [bits for bits in section if bits.field == field and bits.element in elements]
        if not wanted:
            continue
        first = min(bits.byte for bits in wanted)
        size = max(bits.byte for bits in wanted) + 1 - first
        stored = Vector.load(builder, record, 8, size, offset + first)
        if _is_bit_string(section):
            spread = stored.shuffle(bits.byte - first for bits in wanted)
            is_set = (spread & spread.constant([1 << bits.shift for bits in wanted])).compare(
                "!=", 0
            )
            parts.append(spread.constant(0).where(is_set, 1 << section[0].low))
            continue
        ways: dict[_BitMove, dict[int, int]] = defaultdict(dict)
        for bits in wanted:
            way = _BitMove(bits.width, bits.shift, bits.low)
            ways[way][bits.element - elements.start] = bits.byte - first
        parts += [way.move(stored, picks, lanes) for way, picks in ways.items()]
    return functools.reduce(operator.or_, parts)


def read_element(
    builder: Builder, sections: tuple[Section, ...], record: Value, field: Field, element: int
) -> Vector:
    """Return one element in a lane of 64 bits, as an index into a table."""
    runs: list[Bits] = []  # each joins the element's bits that continue into the next byte
    for offset, section in _placed(sections):
        for bits in (one for one in section if (one.field, one.element) == (field, element)):
            start = 8 * (offset + bits.byte) + bits.shift
            if runs and 8 * runs[-1].byte + runs[-1].shift + runs[-1].width == start:
                runs[-1] = runs[-1]._replace(width=runs[-1].width + bits.width)
            else:
                runs.append(bits._replace(byte=offset + bits.byte))
    value = Vector.repeat(builder, INT64(0), 64, 1)
    for run in runs:
        stored = Vector.load(builder, record, 8 if run.shift + run.width <= 8 else 16, 1, run.byte)
        value |= ((stored.resize(64) >> run.shift) & ((1 << run.width) - 1)) << run.low
    return value


def _is_bit_string(section: Section) -> bool:
    """Return whether a section has one bit of each element, in order.

    One comparison then does the work of eight moves.
    """
    return all(8 * bits.byte + bits.shift == bits.element for bits in section[:2]) and (
        section[0].width == 1
    )
