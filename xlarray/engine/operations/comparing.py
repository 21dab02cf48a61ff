"""Comparing the values of views, bit for bit."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from xlarray.engine.blocks import is_ready
from xlarray.engine.buffers import Buffer, thread_scratch
from xlarray.engine.views import View
from xlarray.kernels.formats import BYTE, INT64
from xlarray.kernels.program import LINE

if TYPE_CHECKING:
    from xlarray.engine.execution.schedules import Schedule

_SMALL_BYTES = 256 << 10  # not worth a schedule
_PROGRESSION_ELEMENTS = 32 << 10  # at a time


def same_bytes(first: Buffer, second: Buffer) -> bool:
    """The buffers have one size."""
    from xlarray.kernels.scanning.compare import comparer

    return not comparer().call(first.address, second.address, first.size)


def count_between(block: Buffer, size: int, mask: int, low: int, high: int) -> int:
    """How many elements of `size` bytes have bits under the mask from `low` to `high`."""
    from xlarray.kernels.scanning.compare import counter

    elements = block.size // size
    return counter(size).call(block.address, elements, mask, low, high, thread_scratch.address)


def equal(first: View, first_buffer: Buffer, second: View, second_buffer: Buffer) -> bool:
    """The views have one format and the same dimensions. Stops at the first block that differs."""
    if not first.count:
        return True
    order, size, own_size = first.minor_to_major, first_buffer.size, first.count * first.format.size
    if is_ready(first, first.format, order):
        if own_size <= _SMALL_BYTES and is_ready(second, first.format, order):
            ours = first_buffer.part(first.offset * first.format.size, own_size)
            return same_bytes(ours, second_buffer.part(second.offset * first.format.size, own_size))
    elif first == second and size == second_buffer.size <= 2 * own_size:
        # Equal storage means equal values, and is far quicker to read than tiles or packed bits.
        stored = View(BYTE, (size,), (1,))
        if equal(stored, first_buffer, stored, second_buffer):
            return True
    return not _differing(first, second).run([first_buffer, second_buffer])


@functools.lru_cache(maxsize=64)
def _differing(first: View, second: View) -> Schedule:
    from xlarray.engine.execution.schedules import ScheduleWriter
    from xlarray.engine.scans import Reading, scan
    from xlarray.kernels.scanning.compare import comparer

    writer, form = ScheduleWriter(), first.format
    readings = Reading(first, form), Reading(second, form)
    for family, blocks in scan(writer, readings, first.minor_to_major):
        writer.call(family.numbers, comparer().address, *blocks, family.first.size * form.size)
    return writer.finish(2 * first.count * form.size, stops_early=True)


def all_match(view: View, buffer: Buffer, element: bytes, mask: bytes | None = None) -> bool:
    """Whether every element has these bits, or those of them that are under the mask."""
    lines = b"".join(pattern * (LINE // len(pattern)) for pattern in (element, mask or b"\xff"))
    patterns = Buffer.borrow(np.frombuffer(lines, np.uint8))
    return not (view.count and _mismatching(view).run([buffer, patterns]))


@functools.lru_cache(maxsize=64)
def _mismatching(view: View) -> Schedule:
    from xlarray.engine.execution.schedules import SCRATCH, Place, ScheduleWriter
    from xlarray.engine.scans import Reading, scan
    from xlarray.kernels.scanning.compare import matcher

    writer, size = ScheduleWriter(), view.format.size
    patterns = Place.in_buffer(1), Place.in_buffer(1, LINE)
    for family, (block,) in scan(writer, [Reading(view, view.format)], view.minor_to_major):
        arguments = block, family.first.size * size, *patterns, SCRATCH
        writer.call(family.numbers, matcher().address, *arguments)
    return writer.finish(view.count * size, stops_early=True)


def is_progression(view: View, buffer: Buffer, step: int) -> bool:
    """Whether element i of a vector is the 64-bit integer i * step, converted."""
    return not (view.count and _straying(view, (step + 2**63) % 2**64 - 2**63).run([buffer]))


@functools.lru_cache(maxsize=64)
def _straying(view: View, step: int) -> Schedule:
    from xlarray.engine.execution.schedules import Place, ScheduleWriter
    from xlarray.engine.scans import Reading, copy_between, scan
    from xlarray.kernels.scanning.compare import comparer, progression

    writer, form, numbers, expected = ScheduleWriter(), view.format, Place.slot(1), Place.slot(2)
    most_bytes = _PROGRESSION_ELEMENTS * form.size
    for family, (block,) in scan(writer, [Reading(view, form)], (0,), block_bytes=most_bytes):
        count = family.first.size
        firsts = family.offsets([step])
        writer.call(family.numbers, progression().address, numbers, count, firsts, step)
        wide, own = View(INT64, (count,), (1,)), View(form, (count,), (1,))
        copy_between(writer, family, wide, numbers, own, expected)
        writer.call(family.numbers, comparer().address, block, expected, count * form.size)
    return writer.finish(view.count * (form.size + INT64.size), stops_early=True)
