"""Reads AWQ, whose tensors have inputs first.

Codes and zero points are packed along the outputs.
"""

from collections.abc import Mapping

from xlarray.checkpoint.arrays import swapped
from xlarray.checkpoint.schemes.packed import Grouping, InputsFirst, integer_codes, unpacked
from xlarray.checkpoint.schemes.weights import Axes, Axis, Structure
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs.decoded import Decoded
from xlarray.graph.nodes import Node
from xlarray.kernels.scaling.codecs import EVENS_FIRST
from xlarray.shape.arguments import brief

_CODES = integer_codes(4)._replace(nibbles=EVENS_FIRST)
_PACKING = len(EVENS_FIRST)


class Awq(InputsFirst):
    @classmethod
    def is_one(cls, parts: Mapping[str, Node]) -> bool:
        """Tell AWQ from GPTQ, which has these names but as many columns of codes as of scales."""
        return parts["qweight"].dimensions[1:] != parts["scales"].dimensions[1:]

    def interpret(self) -> Structure:
        section = self.section or {}
        for key in "version", "format":
            if str(version := section.get(key) or "gemm").lower() != "gemm":
                raise InvalidValueError(
                    f"of AWQ's formats, only gemm is read; got {brief(version)}"
                )
        words, scales, zeros = (self.parts[part] for part in self.REQUIRED)
        self.require(
            self.are_matrices()
            and words.dimensions[1] * _PACKING == scales.dimensions[1]
            and zeros.dimensions == (scales.dimensions[0], words.dimensions[1]),
            "AWQ of 4 bits",
        )
        (count, rows), columns = scales.dimensions, words.dimensions[0]
        declared = [section.get("group_size"), section.get("q_group_size")]
        width = Grouping.of(columns, count, declared, None).width
        values = Decoded(words, _CODES, (width, 1), scales, unpacked(zeros, _CODES, rows))
        groups = Axis(0, width) if width else None
        axes: dict[str, Axes] = {
            "qweight": (Axis(1, _PACKING), Axis(0, 1)),
            "scales": (Axis(1, 1), groups),
            "qzeros": (Axis(1, _PACKING), groups),
        }
        return Structure(swapped(values), axes)
