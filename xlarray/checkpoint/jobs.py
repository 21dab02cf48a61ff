"""The one runner of jobs: it cuts tensors into blocks, and deals those out to threads.

The blocks of all jobs form one queue, so no thread waits at the end of a tensor. A block follows
the order in which its tensor is stored, and holds whole granules. So each byte is mapped, fetched
or inflated once, and memory is bounded by the blocks that are in flight.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from xlarray.checkpoint.storage.files import File
from xlarray.checkpoint.tensors.base import Access, Tensor, common_granule
from xlarray.checkpoint.tensors.joined import Joined
from xlarray.checkpoint.tensors.strided import WINDOW_BYTES
from xlarray.engine import threads
from xlarray.engine.blocks import row_major_order
from xlarray.engine.grids import block_grid
from xlarray.engine.interrupts import passing_on_interrupts
from xlarray.engine.views import View
from xlarray.kernels.formats import BYTE
from xlarray.literal.stored import Stored
from xlarray.shape.boxes import Box, Grid

Item = TypeVar("Item")
Result = TypeVar("Result")

# Large enough to hide Python's share of a block, or the wait for a reply.
BLOCK_BYTES = 8 << 20
# A block that is not whole rows grows by this factor.
_SCATTERED_MAPPED, _SCATTERED_FETCHED = 8, 2
_IN_PLACE = 4  # and one that is read where it lies, by this
_RUN_ELEMENTS = 4096
# A job of less than this part of a block is mostly Python, and threads would only take turns.
_SMALL_FRACTION = 64
_BYTES_IN_FLIGHT = 240 << 20
_COMPRESSED_BYTES_IN_FLIGHT = 1 << 30  # chunks are often large, and inflating one is slow
# Threads that wait for a server need no core of their own.
_CONNECTIONS = 8


class Job(NamedTuple):
    """Calls `visit` with boxes that cover a region of tensors which have the same dimensions."""

    tensors: Sequence[Tensor]
    visit: Callable[[Box], object]
    granule: tuple[int, ...] | None = None  # boxes are made of whole ones
    region: Box | None = None  # if not the whole
    is_in_place: bool = False  # then a block takes no memory, and can be larger


class _JobPlan(NamedTuple):
    grid: Grid
    most_threads: int
    is_remote: bool
    byte_size: int


def run_jobs(jobs: Iterable[Job]) -> None:
    """If several blocks fail, the same one is reported whatever the threads do."""
    planned = [(_plan(job), job) for job in jobs]
    planned.sort(key=lambda pair: -pair[0].most_threads)
    for most, neighbours in itertools.groupby(planned, lambda pair: pair[0].most_threads):
        group = list(neighbours)
        count = min(most, sum(len(plan.grid) for plan, _ in group))
        if not any(plan.is_remote for plan, _ in group):
            worthwhile = threads.worthwhile(sum(plan.byte_size for plan, _ in group))
            count = threads.available(min(count, worthwhile))
        _in_threads(_visits(group), count)


class Survey(Generic[Result]):
    """A pass over all blocks of some tensors, which a job needs before it can go on.

    The job's threads come to it at about the same time. So each takes the blocks that no other
    has, and then waits for those.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        measure: Callable[[int, Box], Result],
        granule: tuple[int, ...] | None = None,
    ) -> None:
        """`measure` takes the position of a tensor, and a box of it."""
        grids = [_plan(Job([tensor], tensor.read, granule)).grid for tensor in tensors]
        self._blocks = [
            (at, grid.box(n)) for at, grid in enumerate(grids) for n in range(len(grid))
        ]
        self._locks = [threading.Lock() for _ in self._blocks]
        self._measure, self._found = measure, dict[int, Result]()

    def results(self) -> list[Result]:
        for waits in False, True:
            for index, lock in enumerate(self._locks):
                if index not in self._found and (waits or not lock.locked()):
                    with lock:
                        if index not in self._found:
                            self._found[index] = self._measure(*self._blocks[index])
        return [self._found[index] for index in range(len(self._blocks))]


def check_replicas(tensors: Iterable[Tensor]) -> None:
    """Read whatever is stored more than once, which refuses if the copies differ."""

    def replicated(tensor: Tensor) -> list[Tensor]:
        if isinstance(tensor, Joined):
            return [tensor] if tensor.has_replicas else []
        return [found for source in tensor.inputs for found in replicated(source)]

    run_jobs(Job([one], one.read) for tensor in tensors for one in replicated(tensor))


def copy_region(tensor: Tensor, region: Box, target: Stored) -> None:
    """Read a box of any size into an array with its dimensions."""

    def visit(box: Box) -> None:
        tensor.copy_to(box, target.view.sliced(box.relative_to(region)), target.buffer)

    run_jobs([Job([tensor], visit, region=region)])
    if not tensor.access.is_mapped:
        check_unchanged(tensor.files)


def check_unchanged(files: Iterable[File]) -> None:
    distinct = list(dict.fromkeys(file.whole for file in files))
    map_files(lambda file: file.check_unchanged(), distinct, any(f.is_remote for f in distinct))


def map_files(
    function: Callable[[Item], Result], items: Sequence[Item], is_remote: bool
) -> list[Result]:
    """For opening or checking many files. Those behind a URL are asked for side by side."""
    results: dict[int, Result] = {}

    def call(index: int) -> None:
        results[index] = function(items[index])

    calls = (functools.partial(call, index) for index in range(len(items)))
    _in_threads(calls, min(len(items), _CONNECTIONS) if is_remote else 1)
    return [results[index] for index in range(len(items))]


def _visits(group: list[tuple[_JobPlan, Job]]) -> Iterator[Callable[[], object]]:
    for plan, job in group:
        for box in map(plan.grid.box, range(len(plan.grid))):
            place = box.moved_by(job.region.start) if job.region else box
            yield functools.partial(job.visit, place)


def _in_threads(calls: Iterable[Callable[[], object]], count: int) -> None:
    errors: dict[int, Exception] = {}

    def fails(numbered: tuple[int, Callable[[], object]]) -> bool:
        number, call = numbered
        try:
            with passing_on_interrupts():
                call()
        except Exception as error:
            errors[number] = error
        return bool(errors)

    threads.for_each(enumerate(calls), fails, max(count, 1))
    if errors:
        raise errors[min(errors)]


def _plan(job: Job) -> _JobPlan:
    access = Access.of_all(tensor.access for tensor in job.tensors)
    if job.granule:
        access = access._replace(granule=common_granule(access.granule, job.granule))
    dimensions = job.region.dimensions if job.region else job.tensors[0].dimensions
    budget = BLOCK_BYTES * _IN_PLACE if job.is_in_place else BLOCK_BYTES
    return _plan_blocks(dimensions, access, len(job.tensors), budget)


@functools.lru_cache(maxsize=1024)
def _plan_blocks(dimensions: tuple[int, ...], access: Access, inputs: int, budget: int) -> _JobPlan:
    grid, size = _grid(dimensions, access, budget // access.element_bytes), access.element_bytes
    block = max(math.prod(grid.extents) * size, budget)
    # Beside its converted block, a thread holds a mapped window, or else the stored block twice.
    stored_bytes = min(block, WINDOW_BYTES) if access.is_mapped else 2 * block
    in_flight = _COMPRESSED_BYTES_IN_FLIGHT if access.is_compressed else _BYTES_IN_FLIGHT
    most = max(in_flight // (inputs * (block + stored_bytes)), 1)
    byte_size = math.prod(dimensions) * size * inputs
    if access.is_remote:
        most = min(most, _CONNECTIONS)
    elif byte_size < budget // _SMALL_FRACTION:
        most = 1
    return _JobPlan(grid, most, access.is_remote, byte_size)


def _grid(dimensions: tuple[int, ...], access: Access, budget: int) -> Grid:
    """Blocks of about `budget` elements."""
    pairs = zip(access.granule, dimensions, strict=True)
    granule = tuple(min(extent, max(length, 1)) for extent, length in pairs)
    order, rows = access.minor_to_major, row_major_order(len(dimensions))
    if access.is_remote and not access.is_compressed:
        granule = _without_gaps(granule, dimensions, order)
    stored = View.dense(BYTE, dimensions, order)
    grid = block_grid(stored, order, budget, granule)
    if View.dense(BYTE, dimensions, rows)._replace(dimensions=grid.extents).is_dense(rows):
        return grid

    # Such a block is written in runs, each with a system call. So we make those longer.
    if not access.is_mapped:
        return block_grid(stored, order, _SCATTERED_FETCHED * budget, granule)
    run = granule[-1] * max(min(_RUN_ELEMENTS, budget) // granule[-1], 1)
    granule = *granule[:-1], min(run, max(dimensions[-1], 1))
    return block_grid(stored, order, _SCATTERED_MAPPED * budget, granule)


def _without_gaps(
    granule: tuple[int, ...], dimensions: tuple[int, ...], minor_to_major: tuple[int, ...]
) -> tuple[int, ...]:
    """One range of a file. With gaps, the granules beside it would fetch the same bytes again."""
    last = max((at for at, axis in enumerate(minor_to_major) if granule[axis] > 1), default=0)
    extents = list(granule)
    for axis in minor_to_major[:last]:
        extents[axis] = max(dimensions[axis], 1)
    return tuple(extents)
