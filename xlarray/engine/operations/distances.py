"""How far apart two dense blocks of floats are. Importing this module loads LLVM."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.blocks import Source
from xlarray.engine.execution.driving import drive, most_threads
from xlarray.kernels.scanning.distances import LANES, RESULTS, Distances, distance_measurer


class Stretches(NamedTuple):
    """For each. Where a sum is not finite, the other figures mean nothing."""

    squares: NDArray[np.float64]  # the sum of the first block's
    error_squares: NDArray[np.float64]
    largest_errors: NDArray[np.float64]  # among the elements that differ
    changed: NDArray[np.int64]


def measure_stretches(
    first: Source, second: Source, length: int, tolerance: tuple[float, float] | None
) -> Stretches:
    """Without an absolute and a relative tolerance, bits decide what differs."""
    count = first.view.count
    results = np.zeros((-(-count // length), RESULTS, LANES))
    absolute, relative = np.array(tolerance or (0, 0), np.float64).view(np.int64).tolist()
    program = Distances(
        worker=distance_measurer(first.format, second.format, tolerance is None).address,
        blocks=len(results),
        count=count,
        length=length,
        results=results.ctypes.data,
        absolute_tolerance=absolute,
        relative_tolerance=relative,
    )
    most = most_threads(program.blocks, first.buffer.size + second.buffer.size)
    drive(program, first.buffer.address, second.buffer.address, most, (first, second, results))
    with np.errstate(invalid="ignore"):
        squares, error_squares = functools.reduce(np.add, results[:, :2].T)
        largest = results[:, 2].max(1)
    return Stretches(squares, error_squares, largest, results[:, 3].view(np.int64).sum(1))
