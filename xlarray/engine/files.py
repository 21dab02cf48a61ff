"""Write many runs of bytes to a file in one call. Importing this module loads LLVM."""

import ctypes
import functools

import numpy as np
from numpy.typing import NDArray

from xlarray.kernels.serializing.files import run_writer


def write_runs(descriptor: int, offsets: NDArray[np.int64], runs: NDArray[np.uint8]) -> int:
    """Write each row of `runs` at its offset, and return how many were written in full."""
    source, table = runs.ctypes.data, offsets.ctypes.data
    return run_writer().call(_pwrite_address(), descriptor, source, runs.shape[1], table, len(runs))


@functools.cache
def _pwrite_address() -> int | None:
    return ctypes.cast(ctypes.CDLL(None).pwrite, ctypes.c_void_p).value
