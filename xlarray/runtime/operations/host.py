"""Copying an array into the caller's memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.copies import PaddingFill, is_large
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import sliced
from xlarray.graph.sinks.targets import check_target
from xlarray.literal.interop.adoption import node_of
from xlarray.literal.interop.borrowing import bytes_of
from xlarray.literal.literal import Literal, asliteral, wrap
from xlarray.literal.moves import padding_of
from xlarray.literal.stored import Stored, check_array
from xlarray.runtime.execution.scheduler import JobStep
from xlarray.runtime.execution.tasks import Write
from xlarray.runtime.operations.state import ArrayState
from xlarray.shape.arguments import brief, integers
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType


def new_literal(source: ArrayState) -> Literal:
    if source.sizes != source.shape.dimensions:
        return wrap(Stored.zeros(source.shape, source.sizes))
    return wrap(Stored.uninitialised(source.shape))


def with_strides(source: ArrayState, buffer: Any, byte_strides: Any) -> NDArray[Any]:
    """View a buffer with these strides. An axis with a negative stride starts at its far end."""
    check_array(source.shape)
    if hasattr(buffer, "__dlpack__") and not isinstance(buffer, np.ndarray):
        buffer = np.asarray(asliteral(buffer, copy=False))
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
    offset = sum(-span for span in spans if span < 0)
    return np.ndarray(source.sizes, dtype, memory, offset, moving)


def writing_steps(source: ArrayState, out: Any) -> list[JobStep]:
    """Check a caller's `out`, and give the steps that fill it."""
    whole = Box.whole(source.sizes)
    if isinstance(out, Literal):
        stored = out._stored
        _check_fit(source, stored.shape.element_type, stored.sizes)
        stored.check_writable("out")
        if not stored.shape.is_array:
            return []
        return fetching_steps(source, whole, stored.node, padding_of(stored.shape))
    if not hasattr(out, "__dlpack__"):
        raise InvalidTypeError(
            f"out must be a writable array or, with byte_strides, a buffer; "
            f"got a {type(out).__name__}"
        )
    target = node_of(out)
    _check_fit(source, target.element_type, target.dimensions)
    check_target(target)
    return fetching_steps(source, whole, target) if target.size else []


def fetching_steps(
    source: ArrayState, box: Box, target: Node, padding: PaddingFill | None = None
) -> list[JobStep]:
    """Give the steps that copy a box of an array to a target of the box's dimensions."""
    parts, places = source.parts_of(box)
    streams = is_large(target.size * target.format.size)
    # Packed neighbours may share a byte, and the writes of a scatter have an order.
    is_divisible = isinstance(target, Source) and not target.view.packed_bits
    if source.scheduler.backend.shares_memory or not (parts and is_divisible):
        return [JobStep(None, Write(target, places, streams, padding), parts)]
    # Each part is written as it arrives.
    steps = []
    for part, place in zip(parts, places, strict=True):
        task = Write(sliced(target, place), (Box.whole(place.dimensions),), streams, padding)
        steps.append(JobStep(None, task, [part]))
        padding = None
    return steps


def _check_fit(source: ArrayState, element_type: PrimitiveType, sizes: tuple[int, ...]) -> None:
    if (element_type, sizes) != (source.shape.element_type, source.sizes):
        raise InvalidValueError(
            f"the array is {source.shape.element_type}{list(source.sizes)}, "
            f"but out is {element_type}{list(sizes)}"
        )
