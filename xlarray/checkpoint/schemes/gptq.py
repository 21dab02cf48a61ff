"""Reads GPTQ, whose tensors have inputs first. Codes are packed along those, zero points across."""

from xlarray.checkpoint.arrays import swapped
from xlarray.checkpoint.schemes.packed import (
    WORD_BITS,
    Grouping,
    InputsFirst,
    integer_codes,
    unpacked,
)
from xlarray.checkpoint.schemes.weights import Axes, Axis, Structure
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs.decoded import Decoded
from xlarray.graph.codecs.functions import shifted
from xlarray.shape.arguments import brief

# Whether each format stores a zero point less one.
_FORMATS = {"gptq": True, "gptq_v2": False}


class Gptq(InputsFirst):
    OPTIONAL = ("g_idx",)
    ADDS_BIAS = True

    def interpret(self) -> Structure:
        section = self.section or {}
        form = section.get("checkpoint_format") or section.get("format") or "gptq"
        if str(form) not in _FORMATS:
            raise InvalidValueError(
                f"GPTQ's formats {' and '.join(_FORMATS)} are read; got {brief(form)}"
            )
        words, scales, zeros = (self.parts[part] for part in self.REQUIRED)
        self.require(
            self.are_matrices()
            and words.dimensions[1] == scales.dimensions[1]
            and zeros.dimensions[0] == scales.dimensions[0],
            "GPTQ",
        )
        # A config may give some modules other bits, so the shapes decide.
        count, rows = scales.dimensions
        codes = integer_codes(WORD_BITS * zeros.dimensions[1] // rows)
        packing = WORD_BITS // codes.stored_bits
        self.require(zeros.dimensions[1] * packing == rows, "GPTQ")
        columns, index = words.dimensions[0] * packing, self.parts.get("g_idx")
        if index is None and section.get("desc_act") and count > 1:
            raise InvalidValueError(
                "desc_act says that its columns are reordered, but g_idx is missing"
            )
        width, reordered = Grouping.of(columns, count, [section.get("group_size")], index)

        # Whole words are added to, since a zero point of 0 has borrowed from its neighbour.
        ones = sum(1 << shift for shift in range(0, WORD_BITS, codes.stored_bits))
        zero_points = unpacked(shifted(zeros, ones if _FORMATS[form] else 0), codes, rows)
        values = Decoded(
            swapped(words),
            codes,
            (1, width),
            swapped(scales),
            swapped(zero_points),
            groups=reordered,
        )
        groups = Axis(0, width) if width else None
        axes: dict[str, Axes] = {
            "qweight": (Axis(1, 1), Axis(0, packing)),
            "scales": (Axis(1, 1), groups),
            "qzeros": (Axis(1, packing), groups),
            "g_idx": (None, Axis(0, 1)),
        }
        return Structure(values, axes, numbering=("g_idx", width) if index and width else None)

    def can_spare(self, part: str) -> bool:
        if part == "g_idx":
            return not (self.section or {}).get("desc_act")
        return super().can_spare(part)
