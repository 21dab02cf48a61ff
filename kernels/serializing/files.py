"""Write many runs of bytes to a file, with no Python between the system calls."""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel
from xlarray.kernels.primitives.memory import call, read


@kernel
def run_writer() -> Callable[..., int]:
    def write_runs(
        pwrite: int, descriptor: int, source: int, size: int, offsets: int, count: int
    ) -> int:
        """Return how many runs were written in full. `pwrite` is the C function's address."""
        for index in range(count):
            if call(pwrite, descriptor, source + index * size, size, read(offsets, index)) != size:
                return index
        return count

    return write_runs
