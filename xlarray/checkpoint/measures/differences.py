"""How two tensors differ.

Blocks are compared by their bits, and those that differ are measured stretch by stretch. For floats
that f32 holds a kernel does that, and NumPy only finds where the largest error is, or deals with a
stretch that is not finite.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.jobs import Job
from xlarray.checkpoint.progress import Meter
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.engine import budgets
from xlarray.engine.blocks import Source, read_box
from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import prepared_copy
from xlarray.engine.operations.comparing import same_bytes
from xlarray.engine.operations.scaling import working_format
from xlarray.engine.views import View
from xlarray.shape.block_types import BlockShape
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of
from xlarray.shape.shape import Shape

if TYPE_CHECKING:
    from xlarray.engine.operations.distances import Stretches


@dataclass(frozen=True)
class Difference:
    """A tensor that is missing on one side, or differs in type, dimensions or values."""

    name: str
    first: Shape | BlockShape | None
    second: Shape | BlockShape | None
    changed: int = 0  # how many elements differ by more than the tolerance
    largest_error: float = 0  # among those; infinite where only one side is NaN
    index: tuple[int, ...] | None = None  # of the first element with that error
    values: tuple[Any, Any] | None = None  # there


class Tolerance(NamedTuple):
    absolute: float
    relative: float


class Comparison:
    """Of tensors with the same dimensions. Without a tolerance, bits decide."""

    def __init__(
        self,
        name: str,
        pair: tuple[Tensor, Tensor],
        tolerance: Tolerance | None,
        meter: Meter,
        needs_squares: bool = False,
    ) -> None:
        # It is complete once `job` has run.
        self.found = Difference(name, pair[0].listed_shape, pair[1].listed_shape)
        self._pair, self._tolerance, self._meter = pair, tolerance, meter
        self._types = [tensor.element_type for tensor in pair]
        self._needs_squares = needs_squares and all(kind.is_floating for kind in self._types)
        self._squares: list[tuple[float, float]] = []
        self._lock = threading.Lock()

    @property
    def squares(self) -> tuple[float, float]:
        """For floats, if they were asked for: the sums of the first's, and of the errors'."""
        values, errors = zip((0, 0), *self._squares, strict=True)
        return sum(sorted(values)), sum(sorted(errors))

    @property
    def job(self) -> Job:
        return Job(self._pair, self._visit)

    def _visit(self, box: Box) -> None:
        blocks = [tensor.read(box) for tensor in self._pair]
        self._meter.advance(8 * blocks[0].size)
        if not self._needs_squares and self._types[0] is self._types[1] and same_bytes(*blocks):
            return
        stretches = range(0, box.size, budgets.MEASURED_ELEMENTS)
        if not all(kind.is_floating and kind.bits <= 32 for kind in self._types):
            for start in stretches:
                self._measure(blocks, box, start)
            return

        found = self._measure_by_kernel(blocks, box.size)
        is_finite = np.isfinite(found.squares + found.error_squares)
        for index in np.flatnonzero(~is_finite):
            self._measure(blocks, box, stretches[index])
        counts = np.where(is_finite, found.changed, 0)
        worst = int(np.where(counts, found.largest_errors, -1).argmax())
        if counts[worst]:
            self._measure(blocks, box, stretches[worst])
            is_finite[worst] = False
        with self._lock:
            changed = self.found.changed + int(counts[is_finite].sum())
            self.found = replace(self.found, changed=changed)
            self._note_squares(found.squares[is_finite], found.error_squares[is_finite])

    def _measure_by_kernel(self, blocks: list[Buffer], count: int) -> Stretches:
        from xlarray.engine.operations.distances import measure_stretches

        sources = []
        for block, kind in zip(blocks, self._types, strict=True):
            form = working_format(format_of(kind))
            dense = read_box(
                Source(View(format_of(kind), (count,), (1,)), block, form), Box.whole((count,))
            )
            sources.append(Source(View(form, (count,), (1,)), dense, form))
        return measure_stretches(sources[0], sources[1], budgets.MEASURED_ELEMENTS, self._tolerance)

    def _note_squares(self, values: NDArray[Any], errors: NDArray[Any]) -> None:
        if self._needs_squares:
            self._squares.append((float(values.sum()), float(errors.sum())))

    def _measure(self, blocks: list[Buffer], box: Box, start: int) -> None:
        count, wide = (
            min(budgets.MEASURED_ELEMENTS, box.size - start),
            _common_type(*self._types),
        )
        sizes = [block.size // box.size for block in blocks]
        parts = [block.part(start * n, count * n) for block, n in zip(blocks, sizes, strict=True)]
        a, b = map(_widened, parts, self._types, (wide, wide))
        errors = _absolute_errors(a, b)
        if self._needs_squares:
            with np.errstate(over="ignore"):
                self._note_squares(np.square(a[np.isfinite(a)]), np.square(errors))
        if self._tolerance:
            differs = _beyond(errors, b, *self._tolerance)
        else:
            differs = _unequal(parts[0], parts[1], count)
        if not (changed := int(np.count_nonzero(differs))):
            return
        at = int(np.where(differs, errors, 0).argmax())
        at = at if differs[at] else int(differs.argmax())
        place = np.unravel_index(start + at, box.dimensions)
        index = tuple(int(low + within) for low, within in zip(box.start, place, strict=True))
        error = errors[at].item()
        with self._lock:
            found = replace(self.found, changed=self.found.changed + changed)
            if found.index is None or (-error, index) < (-found.largest_error, found.index):
                values = a[at].item(), b[at].item()
                found = replace(found, largest_error=error, index=index, values=values)
            self.found = found


# Measuring with NumPy.


def _common_type(*types: PrimitiveType) -> PrimitiveType:
    """One that holds both exactly, unless a 64-bit integer meets another kind of number."""
    if any(element_type.is_complex for element_type in types):
        return PrimitiveType.C128
    if any(element_type.is_floating for element_type in types):
        return PrimitiveType.F64
    if PrimitiveType.U64 not in types:
        return PrimitiveType.S64
    return (
        PrimitiveType.F64
        if any(element_type.is_signed for element_type in types)
        else PrimitiveType.U64
    )


def _widened(block: Buffer, element_type: PrimitiveType, wide: PrimitiveType) -> NDArray[Any]:
    result = np.empty(block.size // format_of(element_type).size, wide.dtype)
    views = (View(format_of(own), result.shape, (1,)) for own in (element_type, wide))
    prepared_copy(*views).run(block, Buffer.borrow(result))
    return result


def _absolute_errors(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Exact for integers. Two NaNs are 0 apart, and a NaN is infinitely far from a number."""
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
