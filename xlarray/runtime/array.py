"""The Array class."""

from __future__ import annotations

import contextlib
import enum
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.literal.literal import Literal, unwrap, wrap
from xlarray.literal.stored import check_array
from xlarray.runtime import host, jax_arrays, making
from xlarray.runtime.client import Client, Device
from xlarray.runtime.drawing import Drawing
from xlarray.runtime.futures import when_all
from xlarray.runtime.hashing import hash_spread
from xlarray.runtime.plans import array_shape
from xlarray.runtime.scheduler import Work
from xlarray.runtime.shardings import Integers, Sharding, as_sharding, known_boxes
from xlarray.runtime.shards import Claim
from xlarray.runtime.spread import Order, Owned, Spread, scheduler_of
from xlarray.shape.arguments import brief, check_callable, printable
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import TypeLike, primitive_type
from xlarray.shape.layout import Layout, LayoutLike
from xlarray.shape.shape import Shape, ShapeLike, as_shape, layout_of


class CopySemantics(enum.Enum):
    """What a call may do with its input's memory."""

    ALWAYS_COPY = 0
    """The result has memory of its own."""
    REUSE_INPUT = 1
    """The result shares the shards that are already as it wants them."""
    DONATE_INPUT = 2
    """The same, and the input is deleted: its memory is freed when the copies finish."""


class Array:
    """An immutable array, or a token, spread over devices. Its values may still be on the way."""

    __slots__ = ("__weakref__", "_claim", "_ending", "_spread")
    _spread: Spread
    _claim: Claim
    _ending: str  # once the claim has ended

    def __init__(self, *arguments: object, **options: object) -> None:
        raise InvalidTypeError("make an Array with xl.device_put, or one of Array.from_...")

    @classmethod
    def from_callback(
        cls, shape: ShapeLike, sharding: Sharding | Device, fill: Callable[[tuple[slice, ...]], Any]
    ) -> Array:
        """Each device calls `fill(slices)` for its own box, later and on the client's threads."""
        check_callable(fill, "fill")
        return adopt(making.from_callback(array_shape(shape), as_sharding(sharding), fill))

    @classmethod
    def from_buffer(
        cls, buffer: Any, shape: ShapeLike, sharding: Sharding | Device, *, borrow: bool = False
    ) -> Array:
        """From exactly `shape.byte_size` stored bytes. `borrow` is as in `device_put`."""
        return device_put(Literal.from_buffer(buffer, array_shape(shape)), sharding, borrow=borrow)

    @classmethod
    def from_single_device_arrays(
        cls,
        shape: ShapeLike,
        sharding: Sharding | None,
        arrays: Iterable[Array],
        *,
        semantics: CopySemantics = CopySemantics.REUSE_INPUT,
    ) -> Array:
        """One array for each device, in order. With no sharding, their places stay unknown."""
        listed = list(arrays) if isinstance(arrays, Iterable) else [None]
        given = [array for array in listed if isinstance(array, Array)]
        if len(given) < len(listed):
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
        """A `jax.Array`, sharded as it is. JAX's device with id i becomes `devices[i]`."""
        return device_put(array, jax_arrays.sharding_like(array, devices))

    @classmethod
    def from_dask(cls, array: Any, sharding: Sharding | Device | Client) -> Array:
        """A `dask.array.Array`. Given a client, chunk i goes to its device i."""
        from xlarray.runtime import dask_arrays

        return adopt(dask_arrays.from_dask(array, sharding))

    @property
    def shape(self) -> Shape:
        """That of the whole array. Each shard has its layout."""
        return self._spread.shape

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The live sizes, which on dynamic axes may be less than the shape's."""
        return self._spread.sizes

    @property
    def sharding(self) -> Sharding:
        return self._spread.sharding

    # Waiting.

    @property
    def ready(self) -> Future[None]:
        """Done when every shard is, or with the error that stopped one. It cannot be cancelled."""
        self._check_alive()
        return self._spread.ready

    def block_until_ready(self) -> Array:
        self.ready.result()
        return self

    def __await__(self) -> Generator[Any, None, Array]:
        import asyncio

        yield from asyncio.wrap_future(self.ready).__await__()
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
        """The values on other devices or in other boxes, converted and laid out on the way."""
        shape = making.changed_shape(self.shape, element_type, layout)
        options = as_sharding(sharding), bool(saturate), _shares(semantics)
        with self._held() as spread:
            result = adopt(making.resharded(spread, shape, *options))
        self._consume(semantics, "reshard")
        return result

    def disassemble(
        self, *, semantics: CopySemantics = CopySemantics.REUSE_INPUT
    ) -> tuple[Array, ...]:
        """A single-device array for each shard, in the order of the sharding's devices."""
        return self._take(range(len(self.sharding.devices)), semantics, "disassemble")

    def fully_replicated_shard(
        self, *, semantics: CopySemantics = CopySemantics.REUSE_INPUT
    ) -> Array:
        """The first device's shard, if every device has the whole array."""
        dimensions = self.shape.dimensions
        if set(known_boxes(self.sharding, dimensions)) != {Box.whole(dimensions)}:
            raise InvalidValueError(f"{self.sharding} does not replicate {self.shape}")
        return self._take([0], semantics, "fully_replicated_shard")[0]

    def _take(
        self, positions: Iterable[int], semantics: CopySemantics, name: str
    ) -> tuple[Array, ...]:
        shares, taken = _shares(semantics), []
        with self._held() as spread, contextlib.ExitStack() as on_failure:
            for position in positions:
                taken.append(adopt(making.single_shard(spread, position, shares)))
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
        """Return at once, with a future of `out` filled, or of a new Literal.

        `out` is a Literal in any layout, a NumPy array with any strides or, with `byte_strides`,
        a buffer of bytes.
        """
        _shares(semantics)
        with self._held() as spread:
            target = out if byte_strides is None else host.with_strides(spread, out, byte_strides)
            if out is None:
                target = out = host.new_literal(spread)
            work = Work.of(host.writing_steps(spread, target))
            written = spread.scheduler.start(work, spread.ready)
        self._consume(semantics, "copy_to_host")
        return when_all([written], out)

    def to_literal(self) -> Literal:
        """A copy of the whole array, in its layout."""
        return self._read(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """A copy of the live values. It is read-only, unless a copy was asked for."""
        if copy is False:
            raise InvalidValueError("NumPy cannot view an Array without a copy")
        check_array(self.shape)
        plain = Shape(
            self.shape.element_type, self.dimensions, Layout(layout_of(self.shape).minor_to_major)
        )
        literal = self._read(plain)
        return np.asarray(literal if copy else wrap(literal._stored.read_only()))

    def _read(self, shape: Shape) -> Literal:
        with self._held() as spread:
            out = host.new_literal(spread._replace(shape=shape))
            steps = host.writing_steps(spread, out)
            spread.ready.result()
            spread.scheduler.run(Work.of(steps))
        return out

    def hash(self) -> int:
        """The same as `to_literal().hash()`, computed by the devices."""
        with self._held() as spread:
            spread.ready.result()
            return hash_spread(spread)

    def to_jax(self, devices: Iterable[Any] | None = None) -> Any:
        """A `jax.Array`, sharded alike. Our device i becomes `devices[i]`, or JAX's own i-th."""
        return jax_arrays.to_jax(self._spread, self.disassemble(), devices)

    def to_dask(self) -> Any:
        """A `dask.array.Array` with a chunk for each box. On workers, the chunks stay there."""
        from xlarray.runtime import dask_arrays

        with self._held() as spread:
            return dask_arrays.to_dask(spread)

    def draw(self, axes: Integers | None = None) -> Drawing:
        """See `Sharding.draw`."""
        return self.sharding.draw(self.shape.dimensions, axes)

    # Ownership.

    def delete(self) -> None:
        """Give up the memory. Other arrays and copies in flight keep what they need of it."""
        self._end(f"deleted by delete() at {_call_site()}")

    @property
    def is_deleted(self) -> bool:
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
    def _held(self) -> Iterator[Spread]:
        """The shards, which stay whole even if another thread deletes the array meanwhile."""
        claim = self._spread.claim()
        try:
            yield self._share(claim).spread
        finally:
            claim.end()

    def _share(self, claim: Claim) -> Owned:
        with claim.ledger.lock:
            self._check_alive()
            return Owned(self._spread, claim.open())

    def __copy__(self) -> Array:
        return adopt(self._share(self._spread.claim()))

    def __deepcopy__(self, memo: object) -> Array:
        return self.__copy__()

    def __repr__(self) -> str:
        ready = self._spread.ready
        state = "pending" if not ready.done() else "failed" if ready.exception() else "ready"
        state = self._ending if self.is_deleted else state
        live = f" of live sizes {self.dimensions}" * (self.dimensions != self.shape.dimensions)
        return f"<Array {self.shape}{live}, {state}, {self.sharding}>"


def device_put(
    x: Any,
    sharding: Sharding | Device,
    *,
    element_type: TypeLike | None = None,
    saturate: bool = False,
    layout: LayoutLike | None = None,
    borrow: bool = False,
) -> Array:
    """An Array with the values of anything that `asliteral` takes, or of an Array of any client.

    It returns once `x` has been read. With `borrow` it returns at once and may keep using the
    memory of `x`, which must not change as long as this array or any made from it lives.
    """
    sharding = as_sharding(sharding)
    if isinstance(x, Array):
        if x._spread.scheduler is scheduler_of(sharding):
            return x.reshard(sharding, element_type=element_type, saturate=saturate, layout=layout)
        x, borrow = x.to_literal(), True
    if jax_arrays.is_jax(x):
        sources, boxes = jax_arrays.shards_of(x)
        whole, sizes = Shape(sources[0].shape.element_type, x.shape), x.shape
    else:
        row = None if element_type is None or saturate else primitive_type(element_type)
        stored = unwrap(x, row if isinstance(x, list | tuple | range | int) else None)
        sources, boxes, whole, sizes = (
            [stored],
            [Box.whole(stored.sizes)],
            stored.shape,
            stored.sizes,
        )
    shape = making.changed_shape(whole, element_type, layout)
    order = Order(shape, sizes, sharding, bool(borrow), bool(saturate), waits=not borrow)
    return adopt(making.from_host(sources, boxes, order))


def adopt(owned: Owned) -> Array:
    """Only the array keeps the claim, so that dropping it frees its memory."""
    array = object.__new__(Array)
    array._spread, array._claim, array._ending = *owned, ""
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
