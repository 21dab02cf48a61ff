"""Holds what the schemes share that pack 4- or 8-bit integers into words, in groups along rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xlarray.checkpoint.arrays import read_numbers
from xlarray.checkpoint.schemes.weights import SECTION, Weight
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs.decoded import Decoded
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import sliced
from xlarray.kernels.formats import Format, Kind
from xlarray.kernels.scaling.codecs import LOW_FIRST, Codes
from xlarray.shape.arguments import MAX_SIZE, brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

WORD_BITS = 32
WORD = PrimitiveType.S32


def integer_codes(bits: object, *, is_offset: bool = False) -> Codes:
    """Describe codes that are unsigned, or else signed and stored with an offset.

    The first code is in a word's lowest bits.
    """
    if bits not in (4, 8):
        raise InvalidValueError(f"its codes have {brief(bits)} bits, and only 4 or 8 are read")
    form = Format(Kind.SIGNED if is_offset else Kind.UNSIGNED, 4 if bits == 4 else 8)
    return Codes(form, LOW_FIRST if bits == 4 else (), is_offset)


def unpacked(words: Node, codes: Codes, length: int) -> Node:
    """Return the unsigned zero points that are packed along the last axis, without its padding."""
    plain = Codes(Format(Kind.UNSIGNED, codes.stored_bits), codes.nibbles)
    one = Source.of_numbers(np.ones((1,) * len(words.dimensions), np.float32))
    values = Decoded(words, plain, (None,) * len(words.dimensions), one)
    return sliced(values, Box.whole((*words.dimensions[:-1], length)))


class InputsFirst(Weight):
    """This weight is stored by GPTQ or AWQ.

    Its shapes tell how to cut it, but only a config what its bits mean.
    """

    REQUIRED = "qweight", "scales", "qzeros"
    TRANSPOSES_CONV1D = True

    def are_matrices(self) -> bool:
        """Tell whether the parts are matrices of the right types, and not empty."""
        words, scales, zeros = matrices = [self.parts[part] for part in self.REQUIRED]
        return (
            words.element_type is zeros.element_type is WORD
            and scales.element_type.is_floating
            and all(len(one.dimensions) == 2 and all(one.dimensions) for one in matrices)
        )

    def check_readable(self, key: str) -> None:
        if self.section is None:
            raise InvalidValueError(
                f"it is GPTQ or AWQ, which cannot be read without their {SECTION}; "
                f"give the whole folder"
            )
        super().check_readable(key)


class Grouping(NamedTuple):
    """A grouping says which columns share a scale."""

    width: int | None  # None for all of them, or if they are reordered
    reordered: Node | None = None  # then the number of each column's group

    @classmethod
    def of(cls, columns: int, count: int, declared: list[object], index: Node | None) -> Grouping:
        """Find how columns make `count` groups. `declared` has the widths that a config names."""
        widths = [*declared, columns // count if count > 1 and columns % count == 0 else None]
        known = (n for n in widths if isinstance(n, int) and 0 < n <= MAX_SIZE)
        width = next((n for n in known if -(-columns // n) == count), None)
        if index is not None:
            if index.dimensions != (columns,) or not index.element_type.is_integer:
                raise InvalidValueError(
                    f"it has {columns} columns, but their groups are {index.shape}"
                )
            numbers = read_numbers(index, PrimitiveType.S64)
            in_order = np.arange(columns) // (width or columns)
            # All -1 is what compressed-tensors stores before it has chosen an order.
            if not (np.array_equal(numbers, in_order) or (numbers == -1).all()):
                if numbers.min() < 0 or numbers.max() >= count:
                    raise InvalidValueError(
                        f"its columns are in groups {numbers.min()} to {numbers.max()}, "
                        f"but it has scales for {count}"
                    )
                return cls(None, index)
        if (width is None and count != 1) or (width and width % 2 and count > 1):
            raise InvalidValueError(f"its {columns} columns do not make {count} even groups")
        return cls(width)
