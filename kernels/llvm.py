"""Load LLVM's large library. Other modules import `binding` from here.

When memory runs out within LLVM it ends the process, so callers first ask for the room it needs.
"""

import mmap

__all__ = ["binding", "check_room"]

_LIBRARY_BYTES = 192 << 20


def check_room(size: int, purpose: str) -> None:
    """Raise a MemoryError unless the process may have this many more bytes. None is touched."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError(
            f"there is not enough memory to {purpose}, which takes about {size >> 20} MiB more; "
            f"free some, or raise the process's limit (ulimit -v)"
        ) from None


try:
    from llvmlite import binding
except OSError as error:
    # As an OSError, this would be taken for trouble with the file that is being read or written.
    check_room(_LIBRARY_BYTES, "load LLVM")
    raise ImportError(f"cannot load LLVM: {error.__context__ or error}") from error
