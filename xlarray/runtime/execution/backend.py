"""The seam between arrays and where their bytes live.

A backend does one thing: it runs a task on a device, and hands it boxes of shards from any device.
Ownership, planning and the order of work are all decided before a backend is called.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from xlarray.engine.buffers import Buffer, allocate
from xlarray.engine.views import View
from xlarray.graph.nodes import Node, Source
from xlarray.literal.stored import live_view
from xlarray.runtime.execution.shards import Shard
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

Input: TypeAlias = Source  # a part, as a task gets it
Allocator: TypeAlias = Callable[[int], Buffer]


class ShardPart(NamedTuple):
    """A part is a box of a shard that is ready, or of a node in the caller's process.

    A backend that shares memory reads a part in place, so it is given no node but a `Source`.
    """

    source: Shard | Node
    box: Box


class Task:
    """A task is a value that says what to make of some inputs; see `tasks`."""

    @property
    def conversion(self) -> tuple[PrimitiveType, bool] | None:
        """Give the type and saturation with which an input may be converted before it is sent."""
        return None

    @property
    def may_wait(self) -> bool:
        """Tell whether it runs a user's code or asks a server. Others must not queue behind it."""
        return False

    def __call__(self, inputs: Sequence[Input], allocate: Allocator) -> Any:
        raise NotImplementedError


class Backend(Protocol):
    shares_memory: bool
    """Whether a buffer of the caller's can serve as a shard's data."""

    def run(self, device: int | None, task: Task, parts: Sequence[ShardPart], keeps: bool) -> Any:
        """Run a task on a device or, with None, in the caller's process. Never wait for others.

        Return the result or, if that is still to come, a promise of a function that returns it.
        With `keeps`, the result stays on the device and we get a handle; dropping the handle frees
        it.
        """

    def close(self) -> None: ...


class ThreadBackend:
    """Every device is this process, so a task reads its parts where they are."""

    shares_memory = True

    def run(self, device: int | None, task: Task, parts: Sequence[ShardPart], keeps: bool) -> Any:
        return task([in_place(part) for part in parts], allocate)

    def close(self) -> None:
        pass


def in_place(part: ShardPart) -> Input:
    source, box = part
    if isinstance(source, Shard):
        view = view_of_box(source.shape, source.sizes, box)
        return Source(source.shape.element_type, view, source.data)
    assert isinstance(source, Source)
    if box.dimensions == source.dimensions:
        return source
    return Source(source.element_type, source.view.sliced(box), source.buffer)


@functools.lru_cache(maxsize=1024)
def view_of_box(shape: Shape, sizes: tuple[int, ...], box: Box) -> View:
    return live_view(shape, sizes).sliced(box)
