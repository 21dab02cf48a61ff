"""How two tensors differ. Blocks are compared by their bits, and those that differ are measured."""

from __future__ import annotations

import threading
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from xlarray.checkpoint.jobs import Job
from xlarray.checkpoint.measures import distances
from xlarray.checkpoint.progress import Meter
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.engine.buffers import Buffer
from xlarray.engine.comparing import same_bytes
from xlarray.shape.block_types import BlockShape
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape

_MEASURED_ELEMENTS = 1 << 15  # NumPy's temporaries for this many stay in cache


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
        self, name: str, pair: tuple[Tensor, Tensor], tolerance: Tolerance | None, meter: Meter
    ) -> None:
        # It is complete once `job` has run.
        self.found = Difference(name, pair[0].listed_shape, pair[1].listed_shape)
        self._pair, self._tolerance, self._meter = pair, tolerance, meter
        self._types = [tensor.element_type for tensor in pair]
        self._lock = threading.Lock()

    @property
    def job(self) -> Job:
        return Job(self._pair, self._visit)

    def _visit(self, box: Box) -> None:
        blocks = [tensor.read(box) for tensor in self._pair]
        self._meter.advance(8 * blocks[0].size)
        if self._types[0] is self._types[1] and same_bytes(*blocks):
            return
        sizes = [block.size // box.size for block in blocks]
        for start in range(0, box.size, _MEASURED_ELEMENTS):
            count = min(_MEASURED_ELEMENTS, box.size - start)
            parts = [b.part(start * n, count * n) for b, n in zip(blocks, sizes, strict=True)]
            self._measure(parts, box, range(start, start + count))

    def _measure(self, parts: list[Buffer], box: Box, elements: range) -> None:
        wide = distances.common_type(*self._types)
        a, b = map(distances.widened, parts, self._types, (wide, wide))
        errors = distances.absolute_errors(a, b)
        if self._tolerance:
            differs = distances.beyond(errors, b, *self._tolerance)
        else:
            differs = distances.unequal(parts[0], parts[1], len(elements))
        if not (changed := int(np.count_nonzero(differs))):
            return
        at = int(np.where(differs, errors, 0).argmax())
        at = at if differs[at] else int(differs.argmax())
        place = np.unravel_index(elements[at], box.dimensions)
        index = tuple(int(low + within) for low, within in zip(box.start, place, strict=True))
        error = errors[at].item()
        with self._lock:
            found = replace(self.found, changed=self.found.changed + changed)
            if found.index is None or (-error, index) < (-found.largest_error, found.index):
                values = a[at].item(), b[at].item()
                found = replace(found, largest_error=error, index=index, values=values)
            self.found = found
