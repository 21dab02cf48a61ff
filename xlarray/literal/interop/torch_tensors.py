"""The memory of torch's tensors. One whose values are not in memory that we can read is refused.

torch exports any tensor through DLPack, also one whose storage is missing or too short. Its
consumer then reads whatever lies at that address.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError
from xlarray.literal.interop.placements import Strided
from xlarray.shape.element_types import primitive_type

_LOAD_FIRST = "it has a shape but no values; load them into host memory first"
# The keys are names, since importing these classes takes seconds.
_WRAPPERS = {
    "AsyncCollectiveTensor": "its values are still on the way; pass x.wait()",
    "DTensor": (
        "its values are spread over ranks; pass x.full_tensor(), which every rank must call, or "
        "x.to_local() for this rank's shard"
    ),
    "FakeTensor": _LOAD_FIRST,
    "MaskedTensor": "it would lose its mask; pass x.to_tensor(value)",
    "UninitializedTensorMixin": "its module is lazy; call that once first",
}


class TensorBuffer(Buffer):
    """The buffer tells autograd of each write, so that autograd refuses a gradient that needed the
    old values.
    """

    __slots__ = ("_tensor",)

    def __init__(self, buffer: Buffer, tensor: Any) -> None:
        super().__init__(buffer, buffer.address, buffer.size, buffer.writable)
        self._tensor = tensor.detach()  # this shares the version counter, but holds no graph

    def announce_write(self) -> None:
        announce_write(self._tensor)


def announce_write(tensor: Any) -> None:
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def locate(tensor: Any) -> tuple[Strided, Buffer] | None:
    """Return an ordinary tensor's placement and buffer. None means that it must go by DLPack."""
    try:
        if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            return None
        placement = _placement(tensor.dtype, tensor.shape, tensor.stride())
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        start = storage.data_ptr()
    except (RuntimeError, TypeError, ValueError):  # it has no storage, no strides or an odd type
        return None
    if placement is None or not 0 < start <= address <= start + storage.nbytes() - placement.size:
        return None
    return placement, Buffer(storage, address, placement.size)


@functools.lru_cache(maxsize=1024)
def _placement(dtype: Any, sizes: tuple[int, ...], strides: tuple[int, ...]) -> Strided | None:
    element_type = primitive_type(dtype)
    if element_type._dlpack_code is None:  # torch does not say how it stores those below a byte
        return None
    return Strided(element_type, tuple(map(int, sizes)), tuple(map(int, strides)))


def _is_plain(kind: type) -> bool:
    """Tell whether a class is torch's own. A subclass may misreport its storage."""
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter)


is_plain: Callable[[type], bool] = functools.lru_cache(maxsize=64)(_is_plain)


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def detached(tensor: Any) -> Any:
    """Detach a tensor from autograd. Refuse it unless its storage holds all of its elements."""
    try:
        if not _is_wrapper(tensor) and _is_within_storage(plain := tensor.detach()):
            return plain
    except (RuntimeError, TypeError, ValueError):  # it has no storage, or no strides
        pass
    raise InvalidValueError(f"cannot read this {type(tensor).__name__}: {_obstacle(tensor)}")


def _is_wrapper(tensor: Any) -> bool:
    """Tell whether the tensor's class computes its values, which makes its storage meaningless."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _is_within_storage(tensor: Any) -> bool:
    if not tensor.is_cpu or tensor.is_quantized:
        return False
    storage, sizes = tensor.untyped_storage(), tensor.shape
    if 0 in sizes:
        return True
    if not storage.data_ptr():
        return False
    last = tensor.storage_offset()
    for size, stride in zip(sizes, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return bool((last + 1) * tensor.element_size() <= storage.nbytes())


def _obstacle(tensor: Any) -> str:
    """Say why the tensor cannot be read, and what to do instead."""
    for kind in type(tensor).__mro__:
        if kind.__name__ in _WRAPPERS:
            return _WRAPPERS[kind.__name__]
    if tensor.is_nested:
        return "it is nested; pass x.to_padded_tensor(value), or each of x.unbind()"
    if tensor.layout != sys.modules["torch"].strided:
        return f"its layout is {tensor.layout}; pass x.to_dense()"
    if tensor.is_quantized:
        return "it is quantised; pass x.dequantize(), or x.int_repr() for its codes"
    if tensor.is_meta:
        return _LOAD_FIRST
    if not tensor.is_cpu:
        return f"it is on {tensor.device}, not in host memory; pass x.cpu()"
    if _is_wrapper(tensor):
        return (
            "its class computes its values; pass a plain torch.Tensor of them, such as "
            "x.dequantize() of a quantised weight"
        )
    return (
        "its storage is missing, freed or too short. If it is a parameter that FSDP or offloading "
        "has freed, gather it first; within vmap or grad, pass the result instead; for a "
        "ZeroTensor, pass x.clone()"
    )
