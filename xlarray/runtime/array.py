"""The Array class."""

from __future__ import annotations

import contextlib
import enum
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from xlarray.errors import InvalidTypeError, InvalidValueError, Naming
from xlarray.graph.nodes import Node
from xlarray.literal.habits import COMMON_ADVICE, NumpyHabits
from xlarray.literal.literal import Literal, wrap
from xlarray.literal.stored import check_array
from xlarray.pytrees import Keys, Tree, dotted, is_numbers
from xlarray.runtime.client import Client, Device
from xlarray.runtime.execution.futures import when_all
from xlarray.runtime.execution.scheduler import Work
from xlarray.runtime.execution.shards import Claim
from xlarray.runtime.interop import jax_arrays
from xlarray.runtime.operations import host, lazy, making
from xlarray.runtime.operations.hashing import hash_array
from xlarray.runtime.operations.shards import ArrayShard, shards_of
from xlarray.runtime.operations.state import (
    ArraySpec,
    ArrayState,
    ClaimedState,
    scheduler_of,
    tokens,
)
from xlarray.runtime.plans import array_shape
from xlarray.runtime.sharding.drawing import Drawing
from xlarray.runtime.sharding.shardings import Sharding, as_sharding, known_boxes
from xlarray.shape.arguments import Integers, brief, check_callable, printable
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import TypeLike, primitive_type
from xlarray.shape.layout import Layout, LayoutLike
from xlarray.shape.shape import Shape, ShapeLike, as_shape, layout_of


class CopySemantics(enum.Enum):
    """Copy semantics say what a call may do with its input's memory.

    >>> a = xl.device_put([1, 2], xl.Client().devices[0])
    >>> b = a.reshard(a.sharding, semantics=xl.CopySemantics.DONATE_INPUT)
    >>> a.is_deleted
    True
    """

    ALWAYS_COPY = 0
    """The result has memory of its own."""
    REUSE_INPUT = 1
    """The result shares the shards that are already as it wants them."""
    DONATE_INPUT = 2
    """The result may share shards. The input is deleted, and freed when the copies finish."""


class _ArrayHabits(NumpyHabits):
    __slots__ = ()
    _noun = "an Array"
    _advice = COMMON_ADVICE | {
        "T": "xl.lazy(x).T",
        "astype": "x.reshard(x.sharding, element_type=element_type)",
        "copy": "x.reshard(x.sharding, semantics=xl.CopySemantics.ALWAYS_COPY)",
        "flatten": "xl.lazy(x).reshape([-1])",
        "ravel": "xl.lazy(x).reshape([-1])",
        "to": "x.reshard(x.sharding, element_type=element_type)",
    }


class Array(_ArrayHabits):
    """An `Array` is an immutable array, or a token, spread over devices. Its values may still be on
    the way.

    Make one with `device_put`, or with one of the `from_...` methods.

    >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
    >>> np.asarray(xl.device_put([1, 2, 3, 4], sharding))
    array([1, 2, 3, 4])
    """

    __slots__ = ("__weakref__", "_claim", "_ending", "_state")
    _state: ArrayState
    _claim: Claim
    _ending: str  # how and where it was deleted, for messages

    def __init__(self, *arguments: object, **options: object) -> None:
        raise InvalidTypeError("make an Array with xl.device_put, or one of Array.from_...")

    @classmethod
    def from_callback(
        cls, shape: ShapeLike, sharding: Sharding | Device, fill: Callable[[tuple[slice, ...]], Any]
    ) -> Array:
        """Make an array whose devices each compute their own shard.

        Args:
            shape: the whole array's.
            sharding: where it is to be.
            fill: takes the slices of a device's box, and returns its values. It is called later, on
                the client's threads.

        >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
        >>> xl.Array.from_callback("s64[4]", sharding, lambda box: np.arange(4)[box]).to_literal()
        s64[4]{0} {0, 1, 2, 3}
        """
        check_callable(fill, "fill")
        return adopt(making.from_callback(array_shape(shape), as_sharding(sharding), fill))

    @classmethod
    def from_buffer(
        cls, buffer: Any, shape: ShapeLike, sharding: Sharding | Device, *, borrow: bool = False
    ) -> Array:
        """Make an array from stored bytes.

        Args:
            buffer: exactly `shape.byte_size` bytes.
            shape: the whole array's, whose layout says how the bytes are stored.
            sharding: where it is to be.
            borrow: as for `device_put`.

        >>> xl.Array.from_buffer(bytes([1, 2]), "u8[2]", xl.Client().devices[0]).to_literal()
        u8[2]{0} {1, 2}
        """
        literal = Literal.from_buffer(buffer, array_shape(shape))
        return _put(literal, as_sharding(sharding), borrow=bool(borrow))

    @classmethod
    def from_single_device_arrays(
        cls,
        shape: ShapeLike,
        sharding: Sharding | None,
        arrays: Iterable[Array],
        *,
        semantics: CopySemantics = CopySemantics.REUSE_INPUT,
    ) -> Array:
        """Assemble an array from its shards.

        Args:
            shape: the whole array's.
            sharding: where the shards lie in it. With None, their places stay unknown.
            arrays: one for each device, in order.
            semantics: whether the result may share the input's memory, and whether that is deleted.

        >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
        >>> shards = [xl.device_put([device.id], device) for device in sharding.devices]
        >>> xl.Array.from_single_device_arrays("s64[2]", sharding, shards).to_literal()
        s64[2]{0} {0, 1}
        """
        given = list(arrays) if isinstance(arrays, Iterable) else None
        if given is None or not all(isinstance(array, Array) for array in given):
            raise InvalidTypeError(f"expected a sequence of xl.Array; got {brief(arrays)}")
        whole, shares = as_shape(shape), _shares(semantics)
        array_shape(whole)
        chosen = None if sharding is None else as_sharding(sharding)
        with contextlib.ExitStack() as stack:
            pieces = [stack.enter_context(array._held()) for array in given]
            result = adopt(making.assembled(whole, chosen, pieces, shares))
        for array in given:
            array._consume(semantics, "from_single_device_arrays")
        return result

    @classmethod
    def from_jax(cls, array: Any, devices: Iterable[Device]) -> Array:
        """Copy a `jax.Array`, sharded as it is. JAX's device with id i becomes `devices[i]`.

        >>> import jax.numpy as jnp
        >>> xl.Array.from_jax(jnp.zeros(2), xl.Client().devices).dimensions
        (2,)
        """
        return _put(array, jax_arrays.sharding_like(array, devices))

    @classmethod
    def from_dask(cls, array: Any, sharding: Sharding | Device | Client) -> Array:
        """Make an array from a `dask.array.Array`.

        Args:
            array: the Dask array.
            sharding: where it is to be. Given a client, chunk i goes to its device i.

        >>> import dask.array as da
        >>> np.asarray(xl.Array.from_dask(da.arange(4, chunks=2), xl.Client(2)))
        array([0, 1, 2, 3])
        """
        from xlarray.runtime.interop import dask_arrays

        return adopt(dask_arrays.from_dask(array, sharding))

    @property
    def shape(self) -> Shape:
        """Return the shape of the whole array. Each shard has the same layout."""
        return self._state.shape

    @property
    def dimensions(self) -> tuple[int, ...]:
        """Return the live sizes, which on dynamic axes may be less than the shape's."""
        return self._state.sizes

    @property
    def dtype(self) -> np.dtype[Any]:
        """Return the NumPy dtype of an array's elements. XLA's type is `shape.element_type`."""
        return self.shape.element_type.dtype

    @property
    def sharding(self) -> Sharding:
        """Return the sharding, which says which devices hold the array, and which box of it each
        one has.
        """
        return self._state.sharding

    @property
    def shards(self) -> tuple[ArrayShard, ...]:
        """Return what each device holds, in the order of the sharding's devices. Nothing is copied.

        >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
        >>> shard = xl.device_put([1, 2, 3, 4], sharding).shards[1]
        >>> shard.device, shard.index, shard.data
        (Device(1), (slice(2, 4, None),), s64[2]{0} {3, 4})
        """
        with self._held() as state:
            return shards_of(state)

    # Waiting.

    @property
    def ready(self) -> Future[None]:
        """Return a future that is done when all shards are, or has the error that stopped one.

        It cannot be cancelled.
        """
        self._check_alive()
        return self._state.ready

    def block_until_ready(self) -> Array:
        """Wait for every shard and return this array, or raise the error that stopped one.

        >>> a = xl.device_put([1, 2], xl.Client().devices[0])
        >>> a.block_until_ready().ready.done()
        True
        """
        self.ready.result()
        return self

    def __await__(self) -> Generator[Any, None, Array]:
        self._check_alive()
        yield from self._state.ready.__await__()
        return self

    # New arrays. Each of these returns at once.

    def reshard(
        self,
        sharding: Sharding | Device,
        *,
        element_type: TypeLike | None = None,
        saturate: bool = False,
        layout: LayoutLike | None = None,
        semantics: CopySemantics = CopySemantics.REUSE_INPUT,
    ) -> Array:
        """Move the values to other devices or boxes. It returns at once.

        Args:
            sharding: where they are to be, among the same client's devices.
            element_type: the type to convert to on the way.
            saturate: whether overflow gives the largest finite value of that type.
            layout: that of each new shard.
            semantics: whether the result may share the input's memory, and whether that is deleted.

        >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
        >>> a = xl.device_put([1, 2], sharding.devices[0])
        >>> a.reshard(sharding, element_type="f32").to_literal()
        f32[2]{0} {1, 2}
        """
        shape = making.changed_shape(self.shape, element_type, layout)
        options = as_sharding(sharding), bool(saturate), _shares(semantics)
        with self._held() as state:
            result = adopt(making.resharded(state, shape, *options))
        self._consume(semantics, "reshard")
        return result

    def disassemble(
        self, *, semantics: CopySemantics = CopySemantics.REUSE_INPUT
    ) -> tuple[Array, ...]:
        """Return a single-device array for each shard, in the order of the sharding's devices.

        >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
        >>> [shard.to_literal() for shard in xl.device_put([1, 2], sharding).disassemble()]
        [s64[1]{0} {1}, s64[1]{0} {2}]
        """
        return self._take(range(len(self.sharding.devices)), semantics, "disassemble")

    def fully_replicated_shard(
        self, *, semantics: CopySemantics = CopySemantics.REUSE_INPUT
    ) -> Array:
        """Return the first device's shard, if every device has the whole array.

        >>> a = xl.device_put([1, 2], xl.GspmdSharding(xl.Client(2).devices, "{replicated}"))
        >>> a.fully_replicated_shard().sharding
        SingleDeviceSharding(Device(0))
        """
        dimensions = self.shape.dimensions
        if set(known_boxes(self.sharding, dimensions)) != {Box.whole(dimensions)}:
            raise InvalidValueError(f"{self.sharding} does not replicate {self.shape}")
        return self._take([0], semantics, "fully_replicated_shard")[0]

    def _take(
        self, positions: Iterable[int], semantics: CopySemantics, name: str
    ) -> tuple[Array, ...]:
        shares, taken = _shares(semantics), []
        with self._held() as state, contextlib.ExitStack() as on_failure:
            for position in positions:
                taken.append(adopt(making.single_shard(state, position, shares)))
                on_failure.callback(taken[-1].delete)
            on_failure.pop_all()
        self._consume(semantics, name)
        return tuple(taken)

    # Reading.

    def copy_to_host(
        self,
        out: Any = None,
        *,
        byte_strides: Integers | None = None,
        semantics: CopySemantics = CopySemantics.ALWAYS_COPY,
    ) -> Future[Any]:
        """Start a copy to the host, and return a future of `out` filled, or of a new Literal.

        Args:
            out: a Literal in any layout, an ndarray or a tensor with any strides or, with
                `byte_strides`, a buffer of bytes.
            byte_strides: each axis's stride in that buffer.
            semantics: with DONATE_INPUT, this array is deleted.

        >>> a = xl.device_put([1, 2], xl.Client().devices[0])
        >>> a.copy_to_host(np.empty(2, np.int64)).result()
        array([1, 2])
        """
        _shares(semantics)
        with self._held() as state:
            target = out if byte_strides is None else host.with_strides(state, out, byte_strides)
            if out is None:
                target = out = host.new_literal(state)
            work = Work.of(host.writing_steps(state, target))
            written = state.scheduler.start(work, state.ready)
        self._consume(semantics, "copy_to_host")
        return when_all([written], out)

    def to_literal(self) -> Literal:
        """Wait for the whole array, and copy it to a Literal in its layout.

        >>> xl.device_put([1, 2], xl.Client().devices[0]).to_literal()
        s64[2]{0} {1, 2}
        """
        return self._read(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """Copy the live values. The result is read-only, unless a copy was asked for."""
        if copy is False:
            raise InvalidValueError("an Array cannot be read without a copy; leave out copy=False")
        check_array(self.shape)
        plain = Shape(
            self.shape.element_type, self.dimensions, Layout(layout_of(self.shape).minor_to_major)
        )
        literal = self._read(plain)
        return np.asarray(literal if copy else wrap(literal._stored.read_only()))

    def _read(self, shape: Shape) -> Literal:
        with self._held() as state:
            out = host.new_literal(state._replace(shape=shape))
            steps = host.writing_steps(state, out)
            state.ready.result()
            state.scheduler.run(Work.of(steps))
        return out

    def _as_node(self) -> Node:
        return lazy.as_node(self._share(self._state.claim()))

    def hash(self) -> int:
        """Have the devices compute what `to_literal().hash()` would return.

        >>> a = xl.device_put([1, 2], xl.Client().devices[0])
        >>> a.hash() == a.to_literal().hash()
        True
        """
        with self._held() as state:
            state.ready.result()
            return hash_array(state)

    def to_jax(self, devices: Iterable[Any] | None = None) -> Any:
        """Make a `jax.Array`, sharded alike. Device i becomes `devices[i]`, or JAX's own i-th.

        >>> xl.device_put(np.float32([1, 2]), xl.Client().devices[0]).to_jax().tolist()
        [1.0, 2.0]
        """
        return jax_arrays.to_jax(self._state, self.disassemble(), devices)

    def to_dask(self) -> Any:
        """Make a `dask.array.Array` with a chunk for each box. On workers, the chunks stay there.

        >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
        >>> xl.device_put([1, 2, 3, 4], sharding).to_dask().chunks
        ((2, 2),)
        """
        from xlarray.runtime.interop import dask_arrays

        with self._held() as state:
            return dask_arrays.to_dask(state)

    def draw(self, axes: Integers | None = None) -> Drawing:
        """Draw which device holds which part of this array, as `Sharding.draw` does.

        >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
        >>> xl.device_put([1, 2, 3, 4], sharding).draw()
        ┌──────────┬───────┬───────┐
        │  axis 0  │  0:2  │  2:4  │
        ├──────────┼───────┼───────┤
        │          │   0   │   1   │
        └──────────┴───────┴───────┘
        """
        return self.sharding.draw(self.shape.dimensions, axes)

    # Ownership.

    def delete(self) -> None:
        """Give up the memory. Other arrays and copies in flight keep what they need of it.

        >>> a = xl.device_put([1, 2], xl.Client().devices[0])
        >>> a.delete()
        >>> a.is_deleted
        True
        """
        self._end(f"deleted by delete() at {_call_site()}")

    @property
    def is_deleted(self) -> bool:
        """Tell whether the array was deleted or donated, so that its values cannot be used."""
        return not self._claim.is_open

    def _consume(self, semantics: CopySemantics, name: str) -> None:
        if semantics is CopySemantics.DONATE_INPUT:
            self._end(f"donated to {name}() at {_call_site()}")

    def _end(self, ending: str) -> None:
        with self._claim.ledger.lock:
            if not self.is_deleted:
                self._ending = ending
            self._claim.end()

    def _check_alive(self) -> None:
        if self.is_deleted:
            raise InvalidValueError(f"this {self.shape.without_layout()} array was {self._ending}")

    @contextlib.contextmanager
    def _held(self) -> Iterator[ArrayState]:
        """Claim the shards for a block, so that they survive a `delete` on another thread."""
        claim = self._state.claim()
        try:
            yield self._share(claim).state
        finally:
            claim.end()

    def _share(self, claim: Claim) -> ClaimedState:
        with claim.ledger.lock:
            self._check_alive()
            return ClaimedState(self._state, claim.open())

    def __copy__(self) -> Array:
        return adopt(self._share(self._state.claim()))

    def __deepcopy__(self, memo: object) -> Array:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(
            "an Array cannot be pickled, since its devices cannot; pickle x.to_literal(), and "
            "device_put that"
        )

    def __repr__(self) -> str:
        ready = self._state.ready
        if self.is_deleted:
            status = self._ending
        elif not ready.done():
            status = "pending"
        else:
            status = "failed" if ready.exception() else "ready"
        is_full = self.dimensions == self.shape.dimensions
        live = "" if is_full else f" of live sizes {self.dimensions}"
        return f"<Array {self.shape}{live}, {status}, {self.sharding}>"


def device_put(
    x: Any,
    sharding: Any,
    *,
    element_type: TypeLike | None = None,
    saturate: bool = False,
    layout: LayoutLike | None = None,
    borrow: bool = False,
) -> Any:
    """Put values on devices, as an Array or a tree of them.

    Args:
        x: anything that `asliteral` takes, an Array of any client, or a tree of those. Of a Lazy,
            only each device's box is computed. A list of nothing but numbers is one array.
        sharding: where they are to be, or one device. For a tree it may be a tree too, each of
            whose shardings serves all that `x` has below that place.
        element_type: the type to convert to on the way.
        saturate: whether overflow gives the largest finite value of that type.
        layout: that of each shard.
        borrow: return at once, and perhaps keep using the memory of `x`. That must not change as
            long as this array or any made from it lives.

    Without `borrow`, it returns once `x` has been read. A tree's text and None stay as they are.

    >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
    >>> xl.device_put([1, 2, 3, 4], sharding, element_type="bf16").to_literal()
    bf16[4]{0} {1, 2, 3, 4}
    >>> xl.device_put({"images": np.zeros(8), "labels": [3, 1]}, sharding)["labels"].dimensions
    (2,)
    """
    options = element_type, bool(saturate), layout, bool(borrow)
    tree = None if hasattr(x, "__dlpack__") else Tree.of(x, is_numbers)
    if tree is None or () in tree.leaves:  # the root is itself a leaf
        return _put(x, as_sharding(sharding), *options)
    shardings, placed = _by_leaf(tree, sharding), []
    with contextlib.ExitStack() as on_failure:
        for keys, leaf in tree.leaves.items():
            if keys in shardings:
                with Naming(dotted(keys), brief):
                    leaf = _put(leaf, as_sharding(shardings[keys]), *options)
                on_failure.callback(leaf.delete)
            placed.append(leaf)
        result = tree.holding(placed)
        on_failure.pop_all()
    return result


def _by_leaf(tree: Tree, shardings: Any) -> dict[Keys, Any]:
    """Find the sharding of each leaf that is an array."""
    given, found = Tree.of(shardings).leaves, {}
    for keys, leaf in tree.leaves.items():
        if leaf is None or isinstance(leaf, str):
            continue
        above = [keys[:depth] for depth in range(len(keys) + 1) if keys[:depth] in given]
        if not above:
            raise InvalidValueError(f"the tree of shardings has none for {brief(dotted(keys))}")
        found[keys] = given[above[0]]
    return found


def _put(
    x: Any,
    sharding: Sharding,
    element_type: TypeLike | None = None,
    saturate: bool = False,
    layout: LayoutLike | None = None,
    borrow: bool = False,
) -> Array:
    if isinstance(x, Array):
        if x._state.scheduler is scheduler_of(sharding):
            return x.reshard(sharding, element_type=element_type, saturate=saturate, layout=layout)
        x, borrow = x.to_literal(), True
    chosen_type = None if element_type is None or saturate else primitive_type(element_type)
    whole, node = making.host_values(x, chosen_type)
    shape = making.changed_shape(whole, element_type, layout)
    sizes = node.dimensions if node else ()
    spec = ArraySpec(shape, sizes, sharding, borrow, saturate, waits=not borrow)
    return adopt(making.from_host(node, spec) if node else tokens(spec))


def adopt(owned: ClaimedState) -> Array:
    """Wrap a state as an Array. Only that keeps the claim, so dropping it frees its memory."""
    array = object.__new__(Array)
    array._state, array._claim, array._ending = *owned, ""
    return array


def _shares(semantics: CopySemantics) -> bool:
    if not isinstance(semantics, CopySemantics):
        raise InvalidTypeError(f"semantics must be one of xl.CopySemantics; got {brief(semantics)}")
    return semantics is not CopySemantics.ALWAYS_COPY


def _call_site() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    return printable(f"{frame.f_code.co_filename}:{frame.f_lineno}")
