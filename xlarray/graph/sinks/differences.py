"""Measure how two nodes differ, within a tolerance or by their bits.

Bands are compared by their bits, and those that differ are measured stretch by stretch. For floats
that f32 holds a kernel does that, and NumPy only finds where the largest error is, or deals with a
stretch that is not finite.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine import budgets
from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import prepared_copy
from xlarray.engine.views import View, row_major_order
from xlarray.graph.bands import Job
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import reshaped
from xlarray.graph.sinks.comparing import equal
from xlarray.graph.storing import held
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of


class Tolerance(NamedTuple):
    """Values agree if `abs(a - b) <= absolute + relative * abs(b)`, or if both are NaN."""

    absolute: float
    relative: float


class Mismatch(NamedTuple):
    changed: int = 0  # how many elements differ by more than the tolerance
    largest_error: float = 0  # among those elements; infinite where only one side is NaN
    position: tuple[int, ...] | None = None  # of the first element with that error
    values: tuple[Any, Any] | None = None  # the two values at that position


class Comparison:
    """Compare two nodes of the same dimensions. Without a tolerance, their bits decide."""

    def __init__(
        self,
        pair: tuple[Node, Node],
        tolerance: Tolerance | None,
        needs_squares: bool = False,
        advance: Callable[[int], object] = lambda bits: None,
    ) -> None:
        """`advance` is told how many bits of the first node are done."""
        self.found = Mismatch()  # it is complete once `job` has run
        self._pair, self._tolerance, self._advance = pair, tolerance, advance
        self._types = [node.element_type for node in pair]
        self._needs_squares = needs_squares and all(kind.is_floating for kind in self._types)
        self._has_kernel = all(kind.is_floating and kind.bits <= 32 for kind in self._types)
        self._squares: list[tuple[float, float]] = []
        self._lock = threading.Lock()

    @property
    def squares(self) -> tuple[float, float]:
        """Return the sums of squares of the first node and of the errors, with `needs_squares`."""
        values, errors = zip((0, 0), *self._squares, strict=True)
        return sum(sorted(values)), sum(sorted(errors))

    @property
    def job(self) -> Job:
        copied = sum(node.format.size for node in self._pair if self._is_copied(node))
        return Job(self._pair, self._visit, held_bytes=copied)

    def _is_copied(self, node: Node) -> bool:
        """Return whether to copy a band to row-major memory before it is measured.

        NumPy needs that, and the kernel's row-major stretches would be slow to transpose.
        """
        is_in_rows = node.access.minor_to_major == row_major_order(len(node.dimensions))
        return not (self._has_kernel and is_in_rows)

    def _visit(self, box: Box, band: Band) -> None:
        parts = [band.fetch(node, box) for node in self._pair]
        self._advance(8 * box.size * parts[0].format.size)
        if not self._needs_squares and self._types[0] is self._types[1] and equal(*parts):
            return
        pairs = zip(self._pair, parts, strict=True)
        parts = [held(part) if self._is_copied(node) else part for node, part in pairs]
        if self._has_kernel:
            self._measure_by_kernel(parts, box)
            return
        blocks = [(held(part).memory, part.format.size) for part in parts]
        for start in range(0, box.size, budgets.MEASURED_ELEMENTS):
            count = min(budgets.MEASURED_ELEMENTS, box.size - start)
            self._measure([block.part(start * n, count * n) for block, n in blocks], box, start)

    def _measure_by_kernel(self, parts: list[Node], box: Box) -> None:
        from xlarray.graph.sinks.distances import measure_stretches

        found = measure_stretches(parts[0], parts[1], self._tolerance)
        is_settled = np.isfinite(found.squares + found.error_squares)
        counts = np.where(is_settled, found.changed, 0)
        worst = int(np.where(counts, found.largest_errors, -1).argmax())
        if counts[worst]:
            is_settled[worst] = False  # NumPy finds the position of its largest error
        vectors = [reshaped(part, (box.size,)) for part in parts]
        for index in np.flatnonzero(~is_settled):
            start, limit = found.starts[index : index + 2].tolist()
            stretch = Box.between((start,), (limit,))
            self._measure([held(Band().fetch(one, stretch)).memory for one in vectors], box, start)
        with self._lock:
            changed = self.found.changed + int(counts[is_settled].sum())
            self.found = self.found._replace(changed=changed)
            self._note_squares(found.squares[is_settled], found.error_squares[is_settled])

    def _note_squares(self, values: NDArray[Any], errors: NDArray[Any]) -> None:
        if self._needs_squares:
            self._squares.append((float(values.sum()), float(errors.sum())))

    def _measure(self, stretches: list[Buffer], box: Box, start: int) -> None:
        wide = _common_type(*self._types)
        a, b = map(_widened, stretches, self._types, (wide, wide))
        errors = _absolute_errors(a, b)
        if self._needs_squares:
            with np.errstate(over="ignore"):
                self._note_squares(np.square(a[np.isfinite(a)]), np.square(errors))
        if self._tolerance:
            differs = _beyond(errors, b, *self._tolerance)
        else:
            differs = _unequal(stretches[0], stretches[1], len(a))
        if not (changed := int(np.count_nonzero(differs))):
            return
        at = int(np.where(differs, errors, 0).argmax())
        if not differs[at]:  # every error is 0, as between 0 and -0
            at = int(differs.argmax())
        place = np.unravel_index(start + at, box.dimensions)
        index = tuple(int(low + within) for low, within in zip(box.start, place, strict=True))
        error = errors[at].item()
        with self._lock:
            found = self.found._replace(changed=self.found.changed + changed)
            if found.position is None or (-error, index) < (-found.largest_error, found.position):
                found = Mismatch(found.changed, error, index, (a[at].item(), b[at].item()))
            self.found = found


# Measuring with NumPy.


def _common_type(*types: PrimitiveType) -> PrimitiveType:
    """Return a type that holds both exactly, unless a 64-bit integer meets another kind."""
    if any(element_type.is_complex for element_type in types):
        return PrimitiveType.C128
    if any(element_type.is_floating for element_type in types):
        return PrimitiveType.F64
    if PrimitiveType.U64 not in types:
        return PrimitiveType.S64
    if any(element_type.is_signed for element_type in types):
        return PrimitiveType.F64
    return PrimitiveType.U64


def _widened(block: Buffer, element_type: PrimitiveType, wide: PrimitiveType) -> NDArray[Any]:
    result = np.empty(block.size // format_of(element_type).size, wide.dtype)
    views = (View(format_of(own), result.shape, (1,)) for own in (element_type, wide))
    prepared_copy(*views).run(block, Buffer.borrow(result))
    return result


def _absolute_errors(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Return `abs(a - b)`, exactly for integers.

    Two NaNs are 0 apart, and a NaN is infinitely far from a number.
    """
    if a.dtype.kind in "iu":
        return np.asarray(np.maximum(a, b) - np.minimum(a, b)).view(np.uint64)
    with np.errstate(all="ignore"):
        errors = np.asarray(np.abs(a - b))
    if not np.isfinite(errors.max()):
        errors[np.isnan(errors)] = np.inf
        errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return errors


def _beyond(errors: NDArray[Any], b: NDArray[Any], atol: float, rtol: float) -> NDArray[np.bool]:
    with np.errstate(all="ignore"):
        allowed = atol + rtol * np.abs(b * 1.0) if rtol else atol
        result: NDArray[np.bool] = (errors > allowed) | (errors == np.inf)
    return result


def _unequal(one: Buffer, other: Buffer, count: int) -> NDArray[np.bool]:
    word = f"u{min(one.size // count, 8)}"
    unequal: NDArray[np.bool] = np.asarray(one).view(word) != np.asarray(other).view(word)
    return unequal if len(unequal) == count else unequal[::2] | unequal[1::2]
