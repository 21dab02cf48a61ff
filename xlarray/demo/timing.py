"""A lazy chain and two single steps, checked against NumPy and timed beside it."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine import threads
from xlarray.errors import Error
from xlarray.literal.functions import copyto
from xlarray.literal.lazy import lazy
from xlarray.shape.element_types import PrimitiveType

# The same steps take an ndarray, which computes each at once, or a lazy array.
Steps = Callable[[Any], Any]

_DRAWN = np.random.default_rng(0).permutation(128)[:64]
_MEAN, _SCALE = np.array([[124, 116, 104], [1 / 58, 1 / 57, 1 / 57]], np.float32)


class Timing(NamedTuple):
    """A timing has a job's bytes, read plus written, and each contender's best time in seconds."""

    job: str
    moved_bytes: int
    ours: float
    numpy: float
    memcpy: float


def make_batch(images: Any) -> Any:
    crops = images[_DRAWN, 16:240, 16:240][:, :, ::-1]
    return ((crops - _MEAN) * _SCALE).transpose((0, 3, 1, 2))


def time_jobs() -> Iterator[Timing]:
    random = np.random.default_rng(0)
    images = random.integers(256, size=(128, 256, 256, 3), dtype=np.uint8)
    yield time_job("that chain, to bf16", make_batch, images)
    matrix = random.standard_normal((6000, 4000), np.float32)
    yield time_job("f32 to bf16", lambda x: x, matrix)
    yield time_job("transpose, to bf16", lambda x: x.transpose((1, 0)), matrix)


def time_job(job: str, steps: Steps, source: NDArray[Any]) -> Timing:
    """Have both libraries write the steps' result to bf16 memory, and refuse unequal bits."""
    ours, theirs = (np.empty(steps(source).shape, PrimitiveType.BF16.dtype) for _ in range(2))
    our_time = _best_time(lambda: copyto(ours, steps(lazy(source))))
    their_time = _best_time(lambda: np.copyto(theirs, steps(source), casting="unsafe"), rounds=3)
    if ours.tobytes() != theirs.tobytes():
        raise Error(f"{job}: the result differs from NumPy's")
    moved_bytes = ours.size * source.itemsize + ours.nbytes
    return Timing(job, moved_bytes, our_time, their_time, _memcpy_time(moved_bytes))


def _memcpy_time(moved_bytes: int) -> float:
    """Time a copy that reads and writes as many bytes, on as many threads as xlarray would use."""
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
