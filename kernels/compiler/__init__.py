"""The three decorators that turn Python into machine code. Every value they pass is an int64.

A kernel is looked up in `cache` and linked by `loader`, which needs only llvmlite. Numba is
imported when one is missing: `lowering` has it write LLVM's IR, and `objects` makes object code.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, cast

from xlarray.kernels.compiler import cache, loader
from xlarray.kernels.compiler.functions import Primitive, Subroutine
from xlarray.kernels.compiler.loader import Kernel
from xlarray.kernels.llvm import check_room

Parameters = ParamSpec("Parameters")
Function = TypeVar("Function", bound=Callable[..., Any])

_COMPILER_BYTES = 64 << 20

_lock = threading.RLock()
_loaded: dict[str, Kernel] = {}
_runs_kernels = True
_DOES_NOTHING = Kernel(lambda *_: 0, 1, lambda *_: 0)

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would wait for this lock forever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def kernel(make: Callable[Parameters, Callable[..., int]]) -> Callable[Parameters, Kernel]:
    """Compile the function that `make` returns, on first use and once for each set of arguments.

    The arguments' `repr` names the kernel on disk, so it must tell all of them apart. Later
    processes load it from there. Python runs it without the GIL by `.call`, and other kernels pass
    its `.address` to `primitives.memory.call`.
    """

    @functools.cache
    def specialise(*arguments: Hashable) -> Kernel:
        digest = hashlib.sha256(repr((make.__module__, arguments)).encode()).hexdigest()[:20]
        name = f"{make.__name__}_{digest}"
        with _lock:
            if name not in _loaded:
                code = cache.read(name) or _compile(name, cast(Any, make)(*arguments))
                _loaded[name] = loader.load(name, code) if _runs_kernels else _DOES_NOTHING
            return _loaded[name]

    return cast(Callable[Parameters, Kernel], specialise)


def compile_only() -> None:
    """Make this process only fill the cache. Its kernels do nothing, so any processor will do.

    A kernel that cannot be stored is then an OSError.
    """
    global _runs_kernels
    _runs_kernels = False


def runs_kernels() -> bool:
    return _runs_kernels


def _compile(name: str, function: Callable[..., int]) -> bytes:
    check_room(_COMPILER_BYTES, "compile a kernel")
    from xlarray.kernels.compiler.lowering import lower_kernel
    from xlarray.kernels.compiler.objects import object_code

    code = object_code(name, function.__code__.co_argcount, lower_kernel(name, function))
    try:
        cache.write(name, code)
    except OSError:
        # That is only a cache miss for the next process, unless this one is to fill the cache.
        if not _runs_kernels:
            raise
    return code


def subroutine(function: Function) -> Function:
    """Mark a Python function that kernels may call. It is inlined."""
    return cast(Function, Subroutine(function))


def primitive(emit: Callable[..., Any]) -> Callable[..., int]:
    """Make a function for kernels, whose LLVM instructions `emit(builder, *values)` writes."""
    return cast(Callable[..., int], Primitive(emit))
