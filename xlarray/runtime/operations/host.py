"""Copying an array into the caller's memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import PaddingFill, is_large
from xlarray.engine.views import View
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Source
from xlarray.graph.sinks.targets import assign
from xlarray.literal.interop.borrowing import bytes_of
from xlarray.literal.interop.ndarrays import node_of_ndarray
from xlarray.literal.literal import Literal, wrap
from xlarray.literal.stored import Stored, check_array
from xlarray.runtime.execution.backend import Allocator, Input, ShardPart
from xlarray.runtime.execution.scheduler import JobStep
from xlarray.runtime.execution.tasks import fill
from xlarray.runtime.operations.state import ArrayState, gathered
from xlarray.runtime.routing import HOST, Placement
from xlarray.shape.arguments import brief, integers
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import primitive_type
from xlarray.shape.shape import Shape


@dataclass(frozen=True)
class _Write:
    target: View
    buffer: Buffer
    places: Sequence[Box]
    padding: PaddingFill | None
    conversion = None

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> None:
        fill((self.target, self.buffer), self.places, inputs, streams=is_large(self.buffer.size))
        if self.padding:
            self.padding.clear(self.buffer)


@dataclass(frozen=True)
class _WriteBytes:
    """For a foreign byte order, or strides that split elements."""

    target: NDArray[Any]
    places: Sequence[Box]
    conversion = None

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> None:
        for place, (view, buffer) in zip(self.places, inputs, strict=True):
            key: Any = *place.slices, ...
            part = node_of_ndarray(self.target[key])
            assign(part, Source(part.element_type, view, buffer))


def new_literal(source: ArrayState) -> Literal:
    if source.sizes != source.shape.dimensions:
        return wrap(Stored.zeros(source.shape, source.sizes))
    return wrap(Stored.uninitialised(source.shape))


def with_strides(source: ArrayState, buffer: Any, byte_strides: Any) -> NDArray[Any]:
    """Negative strides count down from the end of what they span."""
    check_array(source.shape)
    strides, memory = integers(byte_strides, "byte_strides"), bytes_of(buffer)
    if len(strides) != len(source.sizes):
        raise InvalidValueError(
            f"{source.shape} needs {len(source.sizes)} strides; got {brief(strides)}"
        )
    dtype = source.shape.element_type.dtype
    if 0 in source.sizes:
        return np.empty(source.sizes, dtype)
    spans = [(size - 1) * stride for size, stride in zip(source.sizes, strides, strict=True)]
    if (needed := sum(map(abs, spans)) + dtype.itemsize) > memory.size:
        raise InvalidValueError(
            f"strides {brief(strides)} span {brief(needed)} bytes; the buffer has {memory.size:,}"
        )
    moving = [stride if span else 0 for stride, span in zip(strides, spans, strict=True)]
    return np.ndarray(source.sizes, dtype, memory, -sum(min(span, 0) for span in spans), moving)


def writing_steps(source: ArrayState, out: Any) -> list[JobStep]:
    """A step for each shard that must be fetched, unless neighbours may share a byte."""
    if isinstance(out, Literal):
        stored = out._stored
        _check_fit(source, stored.shape, stored.sizes, stored.buffer.writable)
        if not stored.shape.is_array:
            return []
        view, buffer, padding = stored.view, stored.buffer, PaddingFill(stored.shape)
    else:
        array = _as_target(source, out)
        found, padding = node_of_ndarray(array), None
        if not isinstance(found, Source):
            return [
                JobStep(None, _WriteBytes(array, [place]), [part])
                for part, place in zip(*_parts(source), strict=True)
            ]
        view, buffer = found.view, found.buffer
    parts, places = _parts(source)
    if view.packed_bits or not parts or source.scheduler.backend.shares_memory:
        return [JobStep(None, _Write(view, buffer, places, padding), parts)]
    return [
        JobStep(None, _Write(view, buffer, [place], None if index else padding), [part])
        for index, (part, place) in enumerate(zip(parts, places, strict=True))
    ]


def _parts(source: ArrayState) -> tuple[list[ShardPart], tuple[Box, ...]]:
    whole = Placement((HOST,), (Box.whole(source.sizes),))
    return gathered(source.shards, source.placement, whole)[0]


def _as_target(source: ArrayState, out: Any) -> NDArray[Any]:
    if not isinstance(out, np.ndarray):
        raise InvalidTypeError(
            f"out must be a Literal, a NumPy array or, with byte_strides, a buffer; "
            f"got a {type(out).__name__}"
        )
    array = np.asarray(out)
    _check_fit(
        source, Shape(primitive_type(array.dtype), array.shape), array.shape, array.flags.writeable
    )
    span = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and array.size and stride < span:
            raise InvalidValueError(f"the strides {array.strides} overlap or interleave elements")
        span += (size - 1) * stride
    return array


def _check_fit(source: ArrayState, shape: Shape, sizes: tuple[int, ...], writable: bool) -> None:
    if (shape.element_type, sizes) != (source.shape.element_type, source.sizes):
        raise InvalidValueError(
            f"the array is {source.shape.element_type}{list(source.sizes)}, "
            f"but out is {shape.element_type}{list(sizes)}"
        )
    if not writable:
        raise InvalidValueError("out is read-only")
