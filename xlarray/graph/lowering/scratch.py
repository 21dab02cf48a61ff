"""Write steps whose blocks lie in a thread's scratch memory."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import numpy as np

from xlarray.engine.execution.schedules import SCRATCH, Place, ScheduleWriter
from xlarray.engine.views import View, row_major_order
from xlarray.errors import InvalidValueError
from xlarray.graph.lowering.blocks import IN_SCRATCH, Blocks, Located
from xlarray.kernels.formats import Format
from xlarray.kernels.program import LINE, SCRATCH_BYTES, WORKER_BYTES


class OutOfScratchError(InvalidValueError):
    """The stages of one block do not fit. Smaller blocks are tried before a user sees this."""


class ScratchWriter(ScheduleWriter):
    """Hand out slots of scratch memory, and remember which blocks they hold."""

    def __init__(self) -> None:
        super().__init__()
        self._used = WORKER_BYTES
        self.held: dict[Hashable, tuple[object, Located]] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Free the slots taken within the `with` block, so that later steps can reuse them."""
        used, held = self._used, self.held
        self.held = dict(held)
        yield
        self._used, self.held = used, held

    def room(self, size: int) -> Place:
        place, self._used = SCRATCH.moved_by(self._used), self._used + size + -size % LINE
        if self._used > SCRATCH_BYTES:
            raise OutOfScratchError("this lazy array has too many steps; compute() a part first")
        return place

    def slot(
        self,
        blocks: Blocks,
        form: Format,
        dimensions: tuple[int, ...] | None = None,
        *,
        minor_to_major: tuple[int, ...] | None = None,
        least: int = 0,
    ) -> Located:
        """Take room for a dense block, of the family's dimensions unless others are given."""
        sizes = blocks.dimensions if dimensions is None else dimensions
        view = View.dense(form, sizes, minor_to_major or row_major_order(len(sizes)))
        start = self.room(max(view.count, least) * form.size).offset
        return Located(view, IN_SCRATCH, np.full(len(blocks.numbers), start // form.size))
