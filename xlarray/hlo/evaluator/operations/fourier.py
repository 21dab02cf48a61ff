"""Compute Fourier transforms over the last axes, in f64, and round once."""

from collections.abc import Callable

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array, converted, filled
from xlarray.hlo.ir import Instruction
from xlarray.hlo.shape_rules.check import Check
from xlarray.shape.element_types import PrimitiveType

_KINDS = "FFT", "IFFT", "RFFT", "IRFFT"


def transform(op: Instruction) -> Callable[[Array], Array]:
    kind, lengths = op.string("fft_type"), op.integers("fft_length")
    _check(op, kind, lengths)
    function, axes = getattr(np.fft, f"{kind.lower()}n"), range(-len(lengths), 0)
    working = PrimitiveType.F64 if kind == "RFFT" else PrimitiveType.C128
    element_type = op.shape.element_type
    if 0 in op.shape.dimensions:
        return lambda x: filled(np.zeros((), element_type.dtype), op.shape.dimensions)
    return lambda x: converted(function(converted(x, working), lengths, axes), element_type)


def _check(op: Instruction, kind: str, lengths: tuple[int, ...]) -> None:
    check = Check(op)
    check.that(kind in _KINDS, f"fft_type must be one of {', '.join(_KINDS)}")
    check.count("the list of operands", op.operands, 1)
    (operand,), result = check.arrays(), check.array_result()
    check.that(0 < len(lengths) <= operand.rank, f"fft_length does not fit {operand}")
    signal, spectrum = (result, operand) if kind.startswith("I") else (operand, result)
    element_type, is_real = spectrum.element_type, "R" in kind
    check.that(element_type.is_complex, f"the spectrum must be complex; got {element_type}")
    sizes = (*operand.dimensions[: -len(lengths)], *lengths)
    check.array("the signal", signal, element_type.real_type if is_real else element_type, sizes)
    # The other half of a real signal's spectrum is this one's mirror image.
    last = sizes[-1] // 2 + 1 if is_real and sizes[-1] else sizes[-1]
    check.array("the spectrum", spectrum, element_type, (*sizes[:-1], last))
