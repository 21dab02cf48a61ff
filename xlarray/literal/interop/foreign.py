"""Viewing any library's array as an ndarray, after checking that its memory can be read."""

import itertools
import sys
from collections import UserList, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.errors import Error, InvalidTypeError, InvalidValueError
from xlarray.literal.interop import jax_shards, torch_tensors
from xlarray.literal.interop.dlpack import from_dlpack
from xlarray.literal.interop.exporting import packed_in_pairs
from xlarray.literal.stored import Stored
from xlarray.shape.arguments import MAX_RANK

_NUMBERS = frozenset({bool, int, float, complex})
_NESTING = list, tuple, deque, UserList


def take(x: Any, must_share: bool) -> tuple[NDArray[Any] | Stored, str | None]:
    """Return `x` as an ndarray and, if that is known to be a copy, the reason why.

    Packed elements, which NumPy lacks, come as a `Stored`. With `must_share`, every copy is
    detected.
    """
    masked = sys.modules.get("numpy.ma")
    if masked and masked.is_masked(x):
        raise InvalidValueError("a masked array would lose its mask; pass x.filled(value)")
    if isinstance(x, np.ndarray):
        return np.asarray(x), None
    if torch_tensors.is_tensor(x):
        tensor = torch_tensors.detached(x)
        # torch marks conjugation and negation with a flag, which DLPack cannot carry.
        if tensor.is_conj() or tensor.is_neg():
            return _from_dlpack(tensor.resolve_conj().resolve_neg())[0], "it is computed lazily"
        return _from_dlpack(tensor)
    if jax_shards.is_jax(x):
        array, is_view = jax_shards.whole(x)
        return array, None if is_view else "it is sharded, packed or not in host memory"
    if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
        return _from_dlpack(x)
    if isinstance(x, _NESTING):
        check_members(x)
    array = _as_array(x, must_share)
    # Some ignore NumPy's request to make no copy. Two views would start at the same address.
    if must_share and array.size and array.ctypes.data != _as_array(x, True).ctypes.data:
        return array, "it is computed for each reader"
    return array, None


def check_members(sequence: Sequence[Any]) -> None:
    """Refuse arrays in nested lists as they would be refused alone. NumPy would just read them."""
    rows = [sequence]
    for _ in range(MAX_RANK):
        if _NUMBERS.issuperset(map(type, itertools.chain.from_iterable(rows))):
            return
        members = {id(member): member for row in rows for member in row}.values()
        rows = [member for member in members if isinstance(member, _NESTING)]
        if len(rows) == len(members):
            continue
        for member in members:
            if torch_tensors.is_tensor(member):
                torch_tensors.detached(member)
            elif not isinstance(member, np.generic) and hasattr(member, "__array_interface__"):
                take(member, must_share=False)


def _from_dlpack(producer: Any) -> tuple[NDArray[Any] | Stored, str | None]:
    array, is_paired, is_copy = from_dlpack(producer)
    reason = "its library exports a copy" if is_copy else None
    if not is_paired:
        return array, reason
    dense = np.ascontiguousarray(array)
    shape = packed_in_pairs((*dense.shape[:-1], 2 * dense.shape[-1]))
    stored = Stored(shape, Buffer.borrow(dense))
    if not array.flags.c_contiguous:
        reason = "its pairs of fp4 are not in row-major order"
    return stored.read_only() if reason else stored, reason


def _as_array(x: Any, must_share: bool) -> NDArray[Any]:
    try:
        array = np.asarray(x, copy=False if must_share else None)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        if must_share and isinstance(error, ValueError):
            raise needs_copy(f"a {type(x).__name__} gives no view of its values") from error
        raise InvalidTypeError(f"cannot read this {type(x).__name__}: {error}") from error
    if array.dtype.kind in "OSU":
        raise InvalidTypeError(f"expected an array or numbers; got a {type(x).__name__}")
    if array.size and (obstacle := _flaw_in_interface(x, array)):
        raise InvalidValueError(f"cannot read this {type(x).__name__}: {obstacle}")
    return array


def _flaw_in_interface(x: Any, array: NDArray[Any]) -> str | None:
    """NumPy takes an `__array_interface__` on trust, and gives fresh memory for a null pointer."""
    if (interface := getattr(x, "__array_interface__", None)) is None:
        return None
    if interface.get("mask") is not None:
        return "it would lose its mask; fill the masked elements first"
    if isinstance(data := interface.get("data"), tuple):
        return None if data[0] else "its pointer is null; pass it while it has its memory"
    if data is None or isinstance(array.base, memoryview):  # then NumPy used the buffer protocol
        return None
    low, high = (bound - array.ctypes.data for bound in byte_bounds(array))
    offset = interface.get("offset", 0)
    if offset + low < 0 or offset + high > memoryview(data).nbytes:
        return "its shape, strides and offset reach beyond its buffer"
    return None


def needs_copy(reason: str) -> InvalidValueError:
    return InvalidValueError(
        f"copy=False, but this array cannot be shared: {reason}; leave out copy=False"
    )
