"""Comparing the values of views, bit for bit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.blocks import Source, for_each_block
from xlarray.engine.buffers import Buffer, allocate, thread_scratch
from xlarray.engine.copies import Copy
from xlarray.engine.views import View
from xlarray.kernels.formats import BYTE, INT64
from xlarray.kernels.program import LINE
from xlarray.shape.boxes import Box


def same_bytes(first: Buffer, second: Buffer) -> bool:
    """The buffers have one size."""
    from xlarray.kernels.compare import comparer

    return not comparer().call(first.address, second.address, first.size)


def count_between(block: Buffer, size: int, mask: int, low: int, high: int) -> int:
    """How many elements of `size` bytes have bits under the mask from `low` to `high`."""
    from xlarray.kernels.compare import counter

    elements = block.size // size
    return counter(size).call(block.address, elements, mask, low, high, thread_scratch.address)


def equal(first: View, first_buffer: Buffer, second: View, second_buffer: Buffer) -> bool:
    """The views have one format and the same dimensions. Stops at the first block that differs."""

    def consume(box: Box, ours: Buffer, theirs: Buffer) -> bool:
        return not same_bytes(ours, theirs)

    sources = Source(first, first_buffer, first.format), Source(second, second_buffer, first.format)
    order, size = first.minor_to_major, first_buffer.size
    # Equal storage means equal values, and is far quicker to read than tiles or packed elements.
    is_alike = first == second and size == second_buffer.size <= 2 * first.count * first.format.size
    if is_alike and not sources[0].is_ready(first, order):
        stored = View(BYTE, (size,), (1,))
        if equal(stored, first_buffer, stored, second_buffer):
            return True
    return not for_each_block(sources, order, consume)


def all_match(view: View, buffer: Buffer, element: bytes, mask: bytes | None = None) -> bool:
    """Whether every element has these bits, or those of them that are under the mask."""
    from xlarray.kernels.compare import matcher

    def line(pattern: bytes) -> NDArray[Any]:
        return np.frombuffer(pattern * (LINE // len(pattern)), np.uint8)

    differ, lines = matcher().call, (line(element), line(mask or b"\xff"))

    def consume(box: Box, block: Buffer) -> bool:
        patterns = (pattern.ctypes.data for pattern in lines)
        return bool(differ(block.address, block.size, *patterns, thread_scratch.address))

    return not for_each_block([Source(view, buffer, view.format)], view.minor_to_major, consume)


def is_progression(view: View, buffer: Buffer, step: int) -> bool:
    """Whether element i of a vector is the 64-bit integer i * step, converted."""
    from xlarray.kernels.compare import progression

    def wrapped(number: int) -> int:
        return (number + 2**63) % 2**64 - 2**63

    def consume(box: Box, block: Buffer) -> bool:
        (start,), (count,) = box
        numbers, expected = allocate(count * INT64.size), allocate(block.size)
        progression().call(numbers.address, count, wrapped(start * step), wrapped(step))
        Copy(View(INT64, (count,), (1,)), View(view.format, (count,), (1,))).run(numbers, expected)
        return not same_bytes(block, expected)

    return not for_each_block([Source(view, buffer, view.format)], (0,), consume)
