"""Factorisations and solves on the last two axes: XLA's opcodes, and XLA:CPU's calls of LAPACK.

They are computed in f64 and rounded once, but for Cholesky's, whose failure in f32 is a NaN that
people look for. Like LAPACK they report a failure in `info`, which JAX turns into NaNs, and never
raise. NumPy has no LU and no triangular solve, so those are written out.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from xlarray.hlo.analysis.trees import arrays
from xlarray.hlo.evaluator.machine.arrays import Array, converted, type_of, working_type
from xlarray.hlo.evaluator.machine.values import Value
from xlarray.hlo.ir import Instruction
from xlarray.shape.element_types import PrimitiveType

Options: TypeAlias = dict[str, str]
Routine: TypeAlias = Callable[..., Sequence[Any]]
"""A routine takes the options and one matrix's operands. It gives None for a meaningless result."""

_OPTION = re.compile(r"(\w{1,30}+) = ([0-9]{2}) : ui8")


def lapack(op: Instruction, routine: Routine) -> Callable[..., Value]:
    config = op.attributes.get("backend_config", "")
    return _batched(op, routine, {key: chr(int(code)) for key, code in _OPTION.findall(config)})


def cholesky(op: Instruction) -> Callable[..., Value]:
    return _batched(op, _cholesky, {"uplo": "L" if op.flag("lower") else "U"})


def triangular_solve(op: Instruction) -> Callable[..., Value]:
    options = {
        "side": "L" if op.flag("left_side") else "R",
        "uplo": "L" if op.flag("lower") else "U",
        "diag": "U" if op.flag("unit_diagonal") else "N",
        "trans_x": {"TRANSPOSE": "T", "ADJOINT": "C"}.get(op.string("transpose_a", ""), "N"),
    }
    return _batched(op, _trsm, options)


def _batched(op: Instruction, routine: Routine, options: Options) -> Callable[..., Value]:
    shapes = list(arrays(op.shape))
    batch = max((operand.shape.dimensions[:-2] for operand in op.operands), key=len, default=())
    widened = working_type if routine in (_potrf, _cholesky) else _widest

    def run(*operands: Array) -> Value:
        wide = [converted(x, widened(type_of(x))) for x in operands]
        results = [np.zeros(each.dimensions, _widest(each.element_type).dtype) for each in shapes]
        try:
            for index in np.ndindex(batch):
                found = routine(options, *(x[index] for x in wide))
                for result, part in zip(results, found, strict=True):
                    if part is not None:
                        np.copyto(result[(*index, ...)], part)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise op._error(
                f"its shapes or options are not those of this routine: {error}"
            ) from None
        narrow = [converted(x, each.element_type) for x, each in zip(results, shapes, strict=True)]
        return tuple(narrow) if op.shape.is_tuple else narrow[0]

    return run


def _widest(element_type: PrimitiveType) -> PrimitiveType:
    if element_type.is_complex:
        return PrimitiveType.C128
    return PrimitiveType.F64 if element_type.is_floating else element_type


def _triangle(a: Array, uplo: str) -> Array:
    return np.tril(a) if uplo == "L" else np.triu(a)


def _potrf(options: Options, a: Array) -> tuple[Array, int]:
    """Compute a Cholesky factor in one triangle, and leave the other as it is."""
    is_lower = options["uplo"] == "L"
    factor = np.tril(a if is_lower else a.conj().T)
    for k in range(len(a)):
        factor[k:, k] -= factor[k:, :k] @ factor[k, :k].conj()
        if not (pivot := factor[k, k].real) > 0:
            return a * np.nan, k + 1
        factor[k:, k] /= np.sqrt(pivot)
        factor[k, k] = np.sqrt(pivot)
    written = _triangle(np.ones(a.shape, bool), options["uplo"])
    return np.where(written, factor if is_lower else factor.conj().T, a), 0


def _cholesky(options: Options, a: Array) -> tuple[Array]:
    factor, info = _potrf(options, a)
    return (factor if info else _triangle(factor, options["uplo"]),)


def _trsm(options: Options, a: Array, b: Array) -> tuple[Array]:
    is_right, is_lower = options["side"] == "R", options["uplo"] == "L"
    if options["trans_x"] == "C":
        a = a.conj()
    if (options["trans_x"] != "N") != is_right:
        a, is_lower = a.T, not is_lower
    x = np.array(b.T if is_right else b)
    for row in range(len(a)) if is_lower else reversed(range(len(a))):
        solved = slice(row) if is_lower else slice(row + 1, None)
        x[row] -= a[row, solved] @ x[solved]
        if options["diag"] != "U":
            x[row] /= a[row, row]
    return (x.T if is_right else x,)


def _getrf(options: Options, a: Array) -> tuple[Array, Array, int]:
    lu, pivots, info = np.array(a), np.zeros(min(a.shape), np.int32), 0
    for k in range(len(pivots)):
        pivot = k + int(np.argmax(np.abs(lu[k:, k].real) + np.abs(lu[k:, k].imag)))
        pivots[k] = pivot + 1  # LAPACK counts from 1.
        lu[[k, pivot]] = lu[[pivot, k]]
        if lu[k, k] == 0:
            info = info or k + 1
        else:
            lu[k + 1 :, k] /= lu[k, k]
            lu[k + 1 :, k + 1 :] -= np.outer(lu[k + 1 :, k], lu[k, k + 1 :])
    return lu, pivots, info


def _geqrf(options: Options, a: Array) -> tuple[Array, Array]:
    transposed, scales = np.linalg.qr(a, "raw")
    return transposed.T, scales


def _orgqr(options: Options, a: Array, scales: Array) -> tuple[Array]:
    q = np.eye(*a.shape, dtype=a.dtype)
    for k in reversed(range(len(scales))):
        reflector = np.concatenate([[1], a[k + 1 :, k]])
        q[k:] -= scales[k] * np.outer(reflector, reflector.conj() @ q[k:])
    return (q,)


def _syevd(options: Options, a: Array) -> Sequence[Any]:
    if not np.isfinite(_triangle(a, options["uplo"])).all():
        return np.nan, np.nan, 1
    values, vectors = np.linalg.eigh(a, "L" if options["uplo"] == "L" else "U")
    return vectors, values, 0


def _gesdd(options: Options, a: Array) -> Sequence[Any]:
    if not np.isfinite(a).all():
        return None, np.nan, np.nan, np.nan, -4
    if options["mode"] == "N":
        return None, np.linalg.svd(a, compute_uv=False), None, None, 0
    u, values, vh = np.linalg.svd(a, full_matrices=options["mode"] == "A")
    return None, values, u, vh, 0


def _geev(options: Options, a: Array) -> Sequence[Any]:
    """Compute eigenvalues and vectors. A real matrix gives the values' two parts separately."""
    is_complex = a.dtype.kind == "c"
    if not np.isfinite(a).all():
        return *[np.nan] * (3 if is_complex else 4), -4
    values, right = np.linalg.eig(a)
    left = None
    if options["compute_left"] == "V":
        left = np.linalg.pinv(right).conj().T
        largest = left[np.abs(left).argmax(0), np.arange(len(a))]
        left = left / (np.linalg.norm(left, axis=0) * np.sign(largest))
    parts = [values] if is_complex else [values.real, values.imag]
    return *parts, left, right, 0


def _gtsv(options: Options, below: Array, diagonal: Array, above: Array, b: Array) -> Sequence[Any]:
    """Solve a tridiagonal system. `rows[k]` has the diagonal and two more, as pivoting needs."""
    count = len(diagonal)
    rows, x = np.zeros((count, 3), b.dtype), np.zeros((count + 2, *b.shape[1:]), b.dtype)
    rows[:, 0] = diagonal
    rows[:-1, 1] = above[:-1]
    x[:count] = b
    for k in range(count - 1):
        following = np.array([below[k + 1], *rows[k + 1, :2]])
        if abs(following[0]) > abs(rows[k, 0]):
            following, rows[k] = rows[k].copy(), following
            x[[k, k + 1]] = x[[k + 1, k]]
        scale = following[0] / rows[k, 0]
        rows[k + 1, :2] = (following - scale * rows[k])[1:]
        x[k + 1] -= scale * x[k]
    for k in reversed(range(count)):
        x[k] = (x[k] - rows[k, 1:] @ x[k + 1 : k + 3]) / rows[k, 0]
    singular = np.flatnonzero(rows[:, 0] == 0)
    return None, None, None, x[:count], singular[0] + 1 if singular.size else 0


_ROUTINES: dict[str, Routine] = {
    **dict.fromkeys(("orgqr", "ungqr"), _orgqr),
    **dict.fromkeys(("syevd", "heevd"), _syevd),
    "geev": _geev,
    "geqrf": _geqrf,
    "gesdd": _gesdd,
    "getrf": _getrf,
    "gtsv": _gtsv,
    "potrf": _potrf,
    "trsm": _trsm,
}
LAPACK = {f"lapack_{t}{name}_ffi": routine for name, routine in _ROUTINES.items() for t in "sdcz"}
