"""Conversions and transposes, checked against NumPy and timed beside it."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.commands.load import load
from xlarray.demo.model import Weights
from xlarray.engine import threads
from xlarray.errors import Error
from xlarray.literal.literal import Literal, asliteral
from xlarray.shape.element_types import PrimitiveType, format_of

# Each job: its title, the type that it converts to, and whether it transposes.
_JOBS = (
    ("f32 -> bf16", PrimitiveType.BF16, False),
    ("transpose + bf16", PrimitiveType.BF16, True),
)


class Timing(NamedTuple):
    """Seconds for all matrices."""

    job: str
    moved_bytes: int
    # Into memory that exists.
    ours: float
    numpy: float
    memcpy: float
    # Into new arrays, for which only we reuse memory.
    ours_anew: float
    numpy_anew: float


def check_converted(path: Path, weights: Weights) -> None:
    """The file must hold the weights in bf16, with the MLP transposed, bit for bit as NumPy."""
    results = load(path)
    for name, weight in weights.items():
        expected = weight.T if ".mlp." in name else weight
        _check(name, results[name], expected.astype(PrimitiveType.BF16.dtype))


def time_jobs(weights: Weights) -> Iterator[Timing]:
    matrices = [weight for weight in weights.values() if weight.ndim == 2]
    for job in _JOBS:
        yield _time_job(matrices, *job)


def _time_job(
    matrices: list[NDArray[Any]], job: str, element_type: PrimitiveType, transposes: bool
) -> Timing:
    axes = (1, 0) if transposes else (0, 1)
    literals = list(map(asliteral, matrices))

    def ours() -> list[Literal]:
        return [literal.transpose(axes, element_type=element_type) for literal in literals]

    def theirs() -> list[NDArray[Any]]:
        return [matrix.transpose(axes).astype(element_type.dtype, order="C") for matrix in matrices]

    def ours_into() -> None:
        for literal, result in zip(literals, results, strict=True):
            literal.transpose(axes, element_type=element_type, out=result)

    def theirs_into() -> None:
        for matrix, array in zip(matrices, expected, strict=True):
            np.copyto(array, matrix.transpose(axes), casting="unsafe")

    results, expected = ours(), theirs()
    for pair in zip(results, expected, strict=True):
        _check(job, *pair)
    moved = sum(matrix.size * (4 + format_of(element_type).size) for matrix in matrices)
    into = _best_time(ours_into), _best_time(theirs_into, 2), _memcpy_time(moved)
    return Timing(job, moved, *into, _best_time(ours), _best_time(theirs, 2))


def _memcpy_time(moved_bytes: int) -> float:
    """As many bytes read plus written, into memory that exists, on as many threads."""
    count = threads.available(threads.worthwhile(moved_bytes))
    parts = [np.array_split(np.ones(moved_bytes // 2, np.uint8), count) for _ in range(2)]
    with ThreadPoolExecutor(count) as pool:
        return _best_time(lambda: list(pool.map(np.copyto, *parts)))


def _best_time(call: Callable[[], object], rounds: int = 5) -> float:
    best = math.inf
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
    return best


def _check(name: str, result: Literal, expected: NDArray[Any]) -> None:
    if result.dimensions != expected.shape or bytes(result.data) != expected.tobytes():
        raise Error(f"{name}: the result differs from NumPy's")
