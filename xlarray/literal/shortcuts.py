"""Calls that are repeated in native code, since Python would take much of their time.

`call(function, source, target, index, *constants)` calls the function with the other arguments. A
function that has checked them, and has then run one copy, says so with `learn`. Later calls
that are alike go straight to that copy. `kernels.shortcuts` says which those are.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from xlarray.engine.buffers import Buffer, allocate
from xlarray.engine.copies import Copy
from xlarray.kernels.primitives.records import WORD, WordTable
from xlarray.literal.interop.placements import numpy_placement
from xlarray.literal.stored import Form, Placement, Stored
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout

if TYPE_CHECKING:
    from xlarray.engine.execution.executor import Executable

Result = TypeVar("Result")

# Only one call in so many is learned, so that arguments which never come again cost little.
# It is a prime, so that each call of a loop gets its turn.
PERIOD = 37
_MOST_SHORTCUTS = 4096
# A key knows most constants by their identity, so they must be of kinds that cannot change.
_IMMUTABLE = (
    bool,
    str,
    tuple,
    type,
    np.dtype,
    PrimitiveType,
    Layout,
    types.NoneType,
    types.FunctionType,
)


class _Caller(Protocol):
    def __call__(self, function: Callable[..., Result], /, *arguments: Any) -> Result: ...


call: _Caller = operator.call
_table: dict[bytes, int] = {}
_lessons = itertools.count(1)


class _BlockBuffer(Buffer):
    """A kernel's result starts `skipped` bytes into a bytearray that NumPy wraps fast."""

    __slots__ = ("skipped",)
    owner: bytearray
    skipped: int

    def as_array(
        self, dimensions: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> Any:
        if not self.writable:
            return super().as_array(dimensions, dtype, strides)
        return np.ndarray(dimensions, dtype, self.owner, self.skipped, strides)


def learn(
    arguments: tuple[Any, ...], copy: Copy | None, source: Placement, result: Placement | Stored
) -> None:
    """Tell what `call(*arguments)` has done.

    Args:
        arguments: the function, the source, the target, the index and the constants. Lists are
            given as the tuples that were read from them.
        copy: what it ran from the first element of the index on, or None if it shared the memory.
        source: how the source lies.
        result: how the target lies, or else what the Literal holds that it returned.
    """
    if copy is None and call is operator.call:  # sharing memory is no reason to load LLVM
        return
    if next(_lessons) % PERIOD or sys.is_finalizing():
        return
    if copy is None or (len(copy.steps) == 1 and not any(copy.steps[0][0].plan.packing)):
        with contextlib.suppress(MemoryError):  # the call itself has succeeded
            _learn(arguments, copy, source, result)


def _learn(
    arguments: tuple[Any, ...], copy: Copy | None, source: Placement, result: Placement | Stored
) -> None:
    from xlarray.engine.execution.driving import BRIEF_BYTES
    from xlarray.kernels.compiler import runs_kernels
    from xlarray.kernels.shortcuts import Operand, Shortcut

    function, given, target, index, *constants = arguments
    if not (BRIEF_BYTES and runs_kernels() and all(map(_is_constant, constants))):
        return
    # Another thread may have changed an array since it was planned, or may do so now.
    if isinstance(result, Stored):
        given = _stand_in(given, source, None if copy else result.buffer.writable)
    else:
        given, target = _stand_in(given, source, None), _stand_in(target, result, True)
    if isinstance(source, Form) and source.byte_strides is not None and source.axes is None:
        axes = zip(source.sizes, source.byte_strides, strict=True)
        source.axes = WordTable([len(source.sizes), *itertools.chain(*axes)])
    if (key := _install()(function, given, target, index, *constants)) is None:
        return

    def operand(placement: Placement, offset: int) -> Operand:
        start, first = offset * placement.view.format.size, placement.first
        return Operand(start=start - first, low=-first, high=placement.size - first)

    objects: dict[str, object] = {}
    step, origin, destination = copy.steps[0] if copy else (None, 0, 0)
    if step and not step.is_brief:
        objects["function"] = _longer_copy(step, result)
    if isinstance(result, Stored):
        buffer, result = result.buffer, result.form
        objects |= {"form": result, "size": buffer.size, "writable": buffer.writable}
        objects["buffer_type"] = _BlockBuffer if step else Buffer
    shortcut = Shortcut(
        program=step.program if step and step.is_brief else 0,
        source=operand(source, origin),
        target=operand(result, destination),
        **{name: id(value) for name, value in objects.items()},
    )
    # No other object may take the address of one that the key or the shortcut names.
    dtypes = [array.dtype for array in (given, target) if type(array) is np.ndarray]
    vars(shortcut)["kept"] = function, constants, dtypes, source, result, objects
    if len(_table) >= _MOST_SHORTCUTS:
        _table.clear()
    _table[key] = shortcut


def _stand_in(array: Any, placement: Placement, writable: bool | None) -> object:
    """Return a private view of an array, or an object without a key if the array has changed."""
    from xlarray.literal.literal import Literal, wrap

    if type(array) is Literal and isinstance(placement, Form):
        return wrap(Stored.of(placement, array._stored.buffer))
    if type(array) is np.ndarray:
        view = array.view()
        is_alike = numpy_placement(view.dtype, view.shape, view.strides) is placement
        if is_alike and writable in (None, view.flags.writeable):
            return view
    return object()


def _longer_copy(step: Executable, result: Placement | Stored) -> Callable[..., object]:
    from xlarray.engine.execution.driving import drive

    program, most = step.program, step.most_threads

    def into_target(origin: int, destination: int, source: object, target: object) -> object:
        drive(program, origin, destination, most, (source, target))
        return target

    if not isinstance(result, Stored):
        return into_target
    size, writable = result.buffer.size, result.buffer.writable

    def into_new(origin: int, _: int, source: object, __: None) -> Buffer:
        buffer = allocate(size)
        drive(program, origin, buffer.address, most, (source, buffer))
        buffer.writable = writable
        return buffer

    return into_new


def _is_constant(value: object) -> bool:
    is_torch_type = type(value).__module__ == "torch" and type(value).__name__ == "dtype"
    return isinstance(value, _IMMUTABLE) or is_torch_type


@functools.cache
def _install() -> Callable[..., bytes | None]:
    """Replace `call`, and give the function that finds the key of the same arguments."""
    from xlarray.engine.execution.driving import GIL_SCRATCH
    from xlarray.kernels import driver, shortcuts
    from xlarray.kernels.compiler.loader import built_in
    from xlarray.literal.literal import Literal

    kinds = np.ndarray, int, np.int64, tuple, list, slice, Literal, Stored
    fields = {
        "key": WordTable([0] * shortcuts.KEY_WORDS),
        "types": shortcuts.Types(**dict(zip(shortcuts.Types.fields, map(id, kinds), strict=True))),
        "slots": shortcuts.Slots(
            stored=_word_of(Literal, "_stored"),
            axes=_word_of(Form, "axes"),
            **{name: _word_of(Stored, name) for name in Stored.__slots__},
            **{name: _word_of(_BlockBuffer, name) for name in (*Buffer.__slots__, "skipped")},
        ),
        "none": id(None),
        "ellipsis": id(...),
        "no_members": id(()),
        "driver": driver.driver().address,
        "scratch": GIL_SCRATCH.address,
    }
    context = shortcuts.Context(table=id(_table), **fields)
    vars(context)["kept"] = _table, GIL_SCRATCH
    global call
    call = built_in("call", shortcuts.caller().address, context)
    return built_in("key", shortcuts.caller().address, shortcuts.Context(**fields))


def _word_of(kind: type, slot: str) -> int:
    """Find where in an object a slot is, by looking for what was put there."""
    probe: object = object.__new__(kind)
    setattr(probe, slot, marker := object())
    words = (ctypes.c_size_t * (kind.__basicsize__ // WORD)).from_address(id(probe))
    return list(words).index(id(marker))
