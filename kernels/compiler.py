"""The three decorators that turn Python into machine code. Every value they pass is an int64."""

import functools
import hashlib
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from llvmlite import ir
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from xlarray.kernels.cache import CacheEntry

Parameters = ParamSpec("Parameters")
Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nopython": True, "error_model": "numpy", "boundscheck": False, "_nrt": False}

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would wait for this lock forever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class Kernel(NamedTuple):
    call: Callable[..., int]  # for Python; it releases the GIL
    address: int  # for other kernels, through `memory.call`
    dispatcher: Any  # keeps the code alive


def kernel(make: Callable[Parameters, Callable[..., int]]) -> Callable[Parameters, Kernel]:
    """Compile the function that `make` returns, on first use and once for each set of arguments.

    The arguments' `repr` names the kernel on disk, so it must tell all of them apart.
    """

    @functools.cache
    def specialise(*arguments: Hashable) -> Kernel:
        digest = hashlib.sha256(repr((make.__module__, arguments)).encode()).hexdigest()[:20]
        function = cast(Any, make)(*arguments)
        # Numba derives symbols from this name, and a shared symbol would run the wrong code.
        function.__qualname__ = name = f"{make.__name__}_{digest}"
        signature = types.int64(*[types.int64] * function.__code__.co_argcount)
        dispatcher = CPUDispatcher(function, targetoptions=_OPTIONS | {"nogil": True})
        dispatcher._cache = CacheEntry(name)
        with global_compiler_lock:
            call = dispatcher.compile(signature)
            result = dispatcher.overloads[signature.args]
            address = result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
        return Kernel(call, address, dispatcher)

    return cast(Callable[Parameters, Kernel], specialise)


class _Subroutine(CPUDispatcher):  # type: ignore[misc]
    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        # Otherwise Numba compiles it again for each constant that it is called with.
        return super().get_call_template((types.int64,) * len(arguments), keywords)


def subroutine(function: Function) -> Function:
    """A Python function that kernels may call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, _Subroutine(function, targetoptions=_OPTIONS | options))


def primitive(emit: Callable[..., Any]) -> Callable[..., int]:
    """A function that kernels may call, whose LLVM instructions `emit(builder, *values)` writes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = [
            context.cast(builder, builder.extract_value(arguments[0], position), kind, types.int64)
            for position, kind in enumerate(signature.args[0])
        ]
        result = emit(builder, *values)
        return ir.IntType(64)(0) if result is None else result

    def resolve(context: Any, *arguments: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(arguments)), generate

    return cast(Callable[..., int], intrinsic(resolve))
