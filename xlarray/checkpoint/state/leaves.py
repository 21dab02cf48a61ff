"""The kinds of array that a tree may have: how each is saved, and how values get into one like it.

Nothing here imports torch or JAX, unless a file asks for its arrays.
"""

from __future__ import annotations

import copy
import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from xlarray.checkpoint.dealing import Dealing, dealt_pieces, is_dealt
from xlarray.checkpoint.joined import Joined
from xlarray.checkpoint.state.records import SavedArray, is_value
from xlarray.engine.buffers import ALIGNMENT, Buffer
from xlarray.errors import ExchangeError, InvalidValueError, OutOfMemoryError
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import empty, sliced
from xlarray.literal.interop import jax_shards, torch_tensors
from xlarray.literal.interop.adoption import node_of
from xlarray.literal.lazy import Lazy
from xlarray.literal.literal import Literal, wrap
from xlarray.literal.stored import Stored, check_array
from xlarray.runtime.array import Array, adopt
from xlarray.runtime.client import Device
from xlarray.runtime.operations.lazy import from_node
from xlarray.runtime.operations.state import ArraySpec
from xlarray.runtime.sharding.shardings import Sharding, as_sharding
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, primitive_type
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Piece

Fill: TypeAlias = tuple[Node, Node]  # values, and their target

NUMPY, NUMPY_SCALAR, TORCH, JAX, XLARRAY = "numpy", "numpy_scalar", "torch", "jax", "xlarray"
PYTHON = "python"  # which no file names


class Leaf:
    """This base class is an array in this process's memory, which is restored in place."""

    is_in_place = True

    def __init__(self, x: Any) -> None:
        self.x = x

    def saved_as(self, name: str) -> SavedArray:
        return SavedArray(name, XLARRAY if isinstance(self.x, Literal | Lazy) else NUMPY)

    @functools.cached_property
    def node(self) -> Node:
        """Return the values that this process has."""
        return node_of(self.x)

    @property
    def pieces(self) -> tuple[Piece, ...]:
        """Return the pieces of the whole array that `node` holds."""
        whole = Box.whole(self.node.dimensions)
        return (Piece(whole, whole.start),)

    @property
    def dimensions(self) -> tuple[int, ...] | None:
        """Return the dimensions of the whole array, or None if the leaf takes any."""
        return self.node.dimensions

    @property
    def element_type(self) -> PrimitiveType | None:
        return self.node.element_type

    @property
    def identity(self) -> Hashable:
        """Return a key that is equal for leaves which share memory, such as tied weights."""
        node = self.node
        if isinstance(node, Source) and node.size:
            return node.buffer.address, node.view
        return id(self.x)

    def check_kind(self, saved: SavedArray) -> None:
        """Refuse a tensor whose bits would mean something else here."""

    def fills(self, tensor: Node) -> Sequence[Fill]:
        """Begin to restore a tensor, and give the copies that the result needs."""
        return [(box_of(tensor, Box.whole(tensor.dimensions)), self.node)]

    def result(self) -> Any:
        return self.x


def box_of(tensor: Node, box: Box) -> Node:
    return tensor.cut(box) if isinstance(tensor, Joined) else sliced(tensor, box)


class _Tensor(Leaf):
    def saved_as(self, name: str) -> SavedArray:
        return SavedArray(name, TORCH)

    @property
    def identity(self) -> Hashable:
        # An empty shard has no address, so use the storage: all ranks must find the same ties.
        local = self._local
        self._storage = local.untyped_storage()  # which keeps its id while we hold it
        return id(self._storage), local.storage_offset(), local.shape, local.stride(), local.dtype

    @property
    def _local(self) -> Any:
        return self.x


class DTensor(_Tensor):
    @functools.cached_property
    def _local(self) -> Any:
        with sys.modules["torch"].no_grad():
            local = self.x.to_local()
        return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local

    @functools.cached_property
    def node(self) -> Node:
        if self.x.device_mesh.get_coordinate() is None:  # this rank is outside the mesh
            return empty(primitive_type(self.x.dtype), (0,))
        return node_of(self._local)

    @functools.cached_property
    def pieces(self) -> tuple[Piece, ...]:
        mesh, placements = self.x.device_mesh, self.x.placements
        if (coordinates := mesh.get_coordinate()) is None:
            return ()
        entries = getattr(self.x._spec, "shard_order", None) or ()
        order = [*(along for entry in entries for along in entry.mesh_dims), *range(mesh.ndim)]
        dealings = []
        for along in dict.fromkeys(order):
            if is_dealt(type(placement := placements[along]).__name__):
                groups = int(getattr(placement, "split_factor", 1))
                dealings.append(
                    Dealing(placement.dim, mesh.size(along), coordinates[along], groups)
                )
        return dealt_pieces(self.dimensions, dealings, self.node)

    @property
    def dimensions(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    def fills(self, tensor: Node) -> Sequence[Fill]:
        return [
            (box_of(tensor, piece.box), sliced(self.node, piece.locate(piece.box)))
            for piece in self.pieces
        ]

    def result(self) -> Any:
        torch_tensors.announce_write(self.x)  # it counts writes apart from its shard
        return self.x


class New(Leaf):
    """This leaf is a whole array that is made in new memory, and then handed to a library."""

    is_in_place = False

    def __init__(self, saved: SavedArray, like: Any = None) -> None:
        super().__init__(like)
        self._saved = saved

    def saved_as(self, name: str) -> SavedArray:
        return self._saved._replace(name=name)

    @property
    def dimensions(self) -> tuple[int, ...] | None:
        return None if self.x is None else np.shape(self.x)

    @property
    def element_type(self) -> PrimitiveType | None:
        return primitive_type(self.x.dtype) if isinstance(self.x, np.generic) else None

    @property
    def identity(self) -> Hashable:
        return id(self)

    def fills(self, tensor: Node) -> Sequence[Fill]:
        self._values = _fresh(self.element_type or tensor.element_type, tensor.dimensions)
        return [(box_of(tensor, Box.whole(tensor.dimensions)), self._values.node)]

    def result(self) -> Any:
        make, values = _MAKERS.get(self._saved.library, np.asarray), wrap(self._values)
        del self._values
        if self._saved.library in (TORCH, JAX) and not _is_installed(self._saved.library):
            return np.asarray(values)
        if self._saved.generator:
            return _as_key(_as_jax(values), self._saved.generator)
        return make(values)


def _fresh(element_type: PrimitiveType, dimensions: tuple[int, ...]) -> Stored:
    """Take memory from malloc, as the libraries do. JAX shares it only if it is aligned."""
    shape = Shape(element_type, dimensions)
    try:
        memory = Buffer.borrow(np.empty(shape.byte_size + ALIGNMENT, np.uint8))
    except MemoryError:
        raise OutOfMemoryError(f"cannot allocate {shape.byte_size:,} bytes") from None
    return Stored(shape, memory.part(-memory.address % ALIGNMENT, shape.byte_size))


def _is_installed(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def _as_jax(values: Literal) -> Any:
    jax = importlib.import_module("jax")
    jax_shards.check_held(values.dtype)
    return jax.device_put(np.asarray(values))


def _as_key(data: Any, generator: str) -> Any:
    try:
        return sys.modules["jax"].random.wrap_key_data(data, impl=generator)
    except (TypeError, ValueError):
        raise ExchangeError(f"JAX cannot make it a random key of {brief(generator)}") from None


_MAKERS: dict[str, Callable[[Literal], Any]] = {
    NUMPY_SCALAR: lambda values: np.asarray(values)[()],
    PYTHON: lambda values: np.asarray(values).tolist(),
    TORCH: lambda values: sys.modules["torch"].from_dlpack(values),
    JAX: _as_jax,
    XLARRAY: lambda values: values,
}


class _JaxArray(Leaf):
    """This leaf is a `jax.Array` or, as a target, a `jax.ShapeDtypeStruct`."""

    is_in_place = False

    def saved_as(self, name: str) -> SavedArray:
        return SavedArray(name, JAX)

    @property
    def dimensions(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    @property
    def element_type(self) -> PrimitiveType:
        jax_shards.check_held(self.x.dtype)
        return primitive_type(self.x.dtype)

    @property
    def identity(self) -> Hashable:
        return id(self)  # one array often stands for many in a tree, such as zeros for two moments

    @property
    def _sharding(self) -> Any:
        """Return the sharding, or None for an uncommitted array, which must stay free to move."""
        if isinstance(self.x, sys.modules["jax"].core.Tracer):
            jax_shards.check_present(self.x)
        return self.x.sharding if getattr(self.x, "committed", True) else None

    def fills(self, tensor: Node) -> Sequence[Fill]:
        boxes = [Box.whole(self.dimensions)]
        if self._sharding is not None:
            try:
                indices = self._sharding.addressable_devices_indices_map(self.dimensions)
            except ValueError as error:
                raise ExchangeError(f"JAX cannot place it: {error}") from None
            boxes = list(dict.fromkeys(map(self._box, indices.values())))
        self._values = {box: _fresh(self.element_type, box.dimensions) for box in boxes}
        return [(box_of(tensor, box), values.node) for box, values in self._values.items()]

    def result(self) -> Any:
        jax, values = sys.modules["jax"], {b: np.asarray(wrap(v)) for b, v in self._values.items()}
        del self._values
        if self.x.weak_type and not self.dimensions:  # which only a Python number gives
            return jax.device_put(values.popitem()[1].item(), self._sharding)
        if self._sharding is None:
            return jax.device_put(*values.values())
        return jax.make_array_from_callback(
            self.dimensions, self._sharding, lambda index: values[self._box(index)], self.x.dtype
        )

    def _box(self, index: tuple[slice, ...]) -> Box:
        ranges = [range(size)[part] for size, part in zip(self.dimensions, index, strict=True)]
        return Box(tuple(one.start for one in ranges), tuple(map(len, ranges)))


class _JaxKey(_JaxArray):
    """Random keys are stored as their bits, which have one more axis."""

    def saved_as(self, name: str) -> SavedArray:
        jax_shards.check_present(self.x)
        return SavedArray(name, JAX, str(sys.modules["jax"].random.key_impl(self.x)))

    @functools.cached_property
    def node(self) -> Node:
        jax_shards.check_present(self.x)
        return node_of(sys.modules["jax"].random.key_data(self.x))

    @functools.cached_property
    def dimensions(self) -> tuple[int, ...]:
        jax = sys.modules["jax"]
        abstract = jax.ShapeDtypeStruct(self.x.shape, self.x.dtype)
        return tuple(jax.eval_shape(jax.random.key_data, abstract).shape)

    @property
    def element_type(self) -> PrimitiveType:
        return PrimitiveType.U32

    def check_kind(self, saved: SavedArray) -> None:
        example = self._wrapped(np.zeros(self.dimensions, "u4"))
        ours = str(sys.modules["jax"].random.key_impl(example))
        if saved.generator not in (None, ours):
            raise InvalidValueError(
                f"it is a key of {brief(saved.generator)}, not of {brief(ours)}"
            )

    def _wrapped(self, bits: Any) -> Any:
        return sys.modules["jax"].random.wrap_key_data(bits, dtype=self.x.dtype)

    def fills(self, tensor: Node) -> Sequence[Fill]:
        self._bits = _fresh(self.element_type, self.dimensions)
        return [(tensor, self._bits.node)]

    def result(self) -> Any:
        jax = sys.modules["jax"]
        keys = self._wrapped(np.asarray(wrap(self._bits)))
        return keys if self._sharding is None else jax.device_put(keys, self._sharding)


class OnDevices(Leaf):
    """This leaf is an Array or, as a target, a sharding. Each device handles its own box."""

    is_in_place = False

    def saved_as(self, name: str) -> SavedArray:
        return SavedArray(name, XLARRAY)

    @functools.cached_property
    def array(self) -> Array:
        """Return a new handle to the Array, which keeps its values if the caller deletes theirs."""
        return copy.copy(self.x)  # type: ignore[no-any-return]

    @property
    def dimensions(self) -> tuple[int, ...] | None:
        return self.x.dimensions if isinstance(self.x, Array) else None

    @property
    def element_type(self) -> PrimitiveType | None:
        if not isinstance(self.x, Array):
            return None
        check_array(self.x.shape)
        return self.x.shape.element_type

    @property
    def identity(self) -> Hashable:
        return id(self)

    def fills(self, tensor: Node) -> Sequence[Fill]:
        shape = Shape(tensor.element_type, tensor.dimensions)
        if isinstance(self.x, Array):
            shape = Shape(self.x.shape.element_type, tensor.dimensions, self.x.shape.layout)
        sharding = self.x.sharding if isinstance(self.x, Array) else as_sharding(self.x)
        self.array = adopt(from_node(tensor, ArraySpec(shape, tensor.dimensions, sharding)))
        return []

    def result(self) -> Array:
        return self.array


def leaf_of(x: Any) -> Leaf:
    if type(x) is np.ndarray:
        return Leaf(x)
    if torch_tensors.is_tensor(x):
        return DTensor(x) if is_dtensor(x) else _Tensor(x)
    if isinstance(x, Array | Sharding | Device):
        return OnDevices(x)
    if isinstance(x, np.generic):
        return New(SavedArray("", NUMPY_SCALAR), x)
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        return _JaxKey(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else _JaxArray(x)
    return Leaf(x)


def needs_record(x: Any) -> bool:
    """Tell whether a leaf is more than the values that a file has for an array."""
    return is_value(x) or isinstance(leaf_of(x), DTensor | _JaxKey)


def is_dtensor(x: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)
