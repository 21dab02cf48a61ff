"""Run jobs whose nodes are not ready: cut them into bands, and deal those out to threads.

The bands of all jobs form one queue, so no thread waits at the end of a tensor. A band follows the
order in which its nodes are stored, and holds whole granules. So each byte is mapped, fetched or
inflated once, and memory is bounded by the bands that are in flight. Only a few are, and the
kernels of each share out its blocks among the other threads.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from xlarray.engine import budgets, threads
from xlarray.engine.grids import block_grid
from xlarray.engine.interrupts import passing_on_interrupts
from xlarray.engine.views import View, row_major_order
from xlarray.graph.access import Access, common_granule
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import File, Node
from xlarray.kernels.formats import BYTE
from xlarray.shape.boxes import Box, Grid
from xlarray.shape.element_types import PrimitiveType

Item = TypeVar("Item")
Result = TypeVar("Result")

_FETCHED_FRACTION = 4  # a band that is fetched is this much smaller, since more are in flight
_READY_FACTOR = 2  # a band that holds no memory is this much larger, and only bounds its schedule
_RUN_ELEMENTS = 4096
_PIECE_ELEMENTS = 1 << 20
# A job of less than this part of a band is mostly Python, and threads would only take turns.
_SMALL_FRACTION = 512
_BYTES_IN_FLIGHT = 240 << 20
_COMPRESSED_BYTES_IN_FLIGHT = 1 << 30  # chunks are often large, and inflating one is slow
CONNECTIONS = 8  # threads that wait for a server need no core of their own


class Job(NamedTuple):
    """A job calls `visit` for each box of a grid over its nodes, which have equal dimensions."""

    nodes: Sequence[Node]
    visit: Callable[[Box, Band], object]
    granule: tuple[int, ...] | None = None  # each box is made of whole granules
    held_bytes: float = 0  # what `visit` allocates for each element, beyond what it fetches
    shared: Container[Node] = ()  # see `Band`


class _JobPlan(NamedTuple):
    grid: Grid
    most_threads: int
    is_remote: bool
    byte_size: int


def is_one_band(node: Node) -> bool:
    """Return whether the node is ready, and small enough for a sink to take it whole."""
    return node.is_ready and node.size <= budgets.BAND_BYTES * _READY_FACTOR


def run_jobs(jobs: Iterable[Job]) -> list[object]:
    """Run the jobs, and return the findings of their bands' reviews.

    If several bands fail, the same one is reported whatever the threads do.
    """
    planned, findings = [(_plan(job), job) for job in jobs], list[object]()

    def visit(job: Job, box: Box) -> None:
        band = Band(job.shared)
        job.visit(box, band)
        findings.extend(band.findings())

    def visits(group: list[tuple[_JobPlan, Job]]) -> Iterator[Callable[[], object]]:
        for plan, job in group:
            for index in range(len(plan.grid)):
                yield functools.partial(visit, job, plan.grid.box(index))

    planned.sort(key=lambda pair: -pair[0].most_threads)
    for most, neighbours in itertools.groupby(planned, lambda pair: pair[0].most_threads):
        group = list(neighbours)
        count = min(most, sum(len(plan.grid) for plan, _ in group))
        if not any(plan.is_remote for plan, _ in group):
            worthwhile = threads.worthwhile(sum(plan.byte_size for plan, _ in group))
            count = threads.available(min(count, worthwhile))
        in_threads(visits(group), count)
    return findings


def pieces_of(node: Node, element_type: PrimitiveType) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Yield a node's values as small NumPy arrays, in row-major order, each with its box."""
    rows = row_major_order(len(node.dimensions))
    grid = block_grid(View.dense(BYTE, node.dimensions, rows), rows, _PIECE_ELEMENTS)
    for box in map(grid.box, range(len(grid))):
        yield box, Band().numbers(node, box, element_type)


class Survey(Generic[Result]):
    """A survey measures all bands of some nodes, for a job that needs the results first.

    The job's threads come to it at about the same time. So each takes the bands that no other
    has, and then waits for those.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        measure: Callable[[int, Box, Node], Result],
        granule: tuple[int, ...] | None = None,
        held_bytes: float = 0,
    ) -> None:
        """`measure` takes a node's position in `nodes`, a box, and the ready node for that box."""
        self._nodes, self._measure = nodes, measure
        self._bands: list[tuple[int, Box]] = []
        for position, node in enumerate(nodes):
            access = _access([node], granule, held_bytes)
            grid = _plan_bands(node.dimensions, access, budgets.BAND_BYTES).grid
            self._bands += [(position, grid.box(index)) for index in range(len(grid))]
        self._locks = [threading.Lock() for _ in self._bands]
        self._found: dict[int, Result] = {}

    def results(self) -> list[Result]:
        for waits in False, True:
            for index, (lock, (at, box)) in enumerate(zip(self._locks, self._bands, strict=True)):
                if index not in self._found and (waits or not lock.locked()):
                    with lock:
                        if index not in self._found:
                            part = Band().fetch(self._nodes[at], box)
                            self._found[index] = self._measure(at, box, part)
                            del part  # or its memory would be held beside the next one's
        return [self._found[index] for index in range(len(self._bands))]


def reading(*nodes: Node) -> contextlib.AbstractContextManager[None]:
    """Raise if a file of these nodes has changed since it was opened, or changes in the block."""
    files = [
        file for node in nodes if not node.is_ready for one in node.walk() for file in one.files
    ]
    return _unchanged(files) if files else contextlib.nullcontext()


@contextlib.contextmanager
def _unchanged(files: Sequence[File]) -> Iterator[None]:
    # A mapped file that was cut short must not be touched.
    check_unchanged(file for file in files if not file.is_remote)
    yield
    check_unchanged(files)


def check_unchanged(files: Iterable[File]) -> None:
    distinct = list(dict.fromkeys(file.whole for file in files))
    map_files(lambda file: file.check_unchanged(), distinct, any(f.is_remote for f in distinct))


def map_files(
    function: Callable[[Item], Result], items: Sequence[Item], is_remote: bool
) -> list[Result]:
    """Call a function, such as an open or a check, on each item. Remote ones run in parallel."""
    results: dict[int, Result] = {}

    def call(index: int) -> None:
        results[index] = function(items[index])

    calls = (functools.partial(call, index) for index in range(len(items)))
    in_threads(calls, min(len(items), CONNECTIONS) if is_remote else 1)
    return [results[index] for index in range(len(items))]


def in_threads(calls: Iterable[Callable[[], object]], count: int) -> None:
    """Make the calls in order. Once one fails no more begin, and the first failure is raised."""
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
    access = _access(job.nodes, job.granule, job.held_bytes)
    return _plan_bands(job.nodes[0].dimensions, access, budgets.BAND_BYTES)


def _access(nodes: Sequence[Node], granule: tuple[int, ...] | None, held_bytes: float) -> Access:
    access = nodes[0].access if len(nodes) == 1 else Access.of_all(node.access for node in nodes)
    if granule:
        access = access._replace(granule=common_granule(access.granule, granule))
    return access.holding(held_bytes) if held_bytes else access


@functools.lru_cache(maxsize=1024)
def _plan_bands(dimensions: tuple[int, ...], access: Access, budget: int) -> _JobPlan:
    element_bytes, smallest = access.held_bytes, budget // _SMALL_FRACTION
    if not element_bytes:
        element_bytes, budget = 1, budget * _READY_FACTOR
    elif not access.is_mapped:
        budget //= _FETCHED_FRACTION
    grid = _grid(dimensions, access, max(int(budget / element_bytes), 1))
    band_bytes = max(math.prod(grid.extents) * element_bytes, budget)
    if not access.is_mapped:
        band_bytes *= 2  # what is fetched is held twice for a moment
    in_flight = _COMPRESSED_BYTES_IN_FLIGHT if access.is_compressed else _BYTES_IN_FLIGHT
    most_threads = max(int(in_flight / band_bytes), 1)
    byte_size = int(math.prod(dimensions) * element_bytes)
    if access.is_remote:
        most_threads = min(most_threads, CONNECTIONS)
    elif byte_size < smallest:
        most_threads = 1
    return _JobPlan(grid, most_threads, access.is_remote, byte_size)


def _grid(dimensions: tuple[int, ...], access: Access, budget: int) -> Grid:
    """Make bands of about `budget` elements."""
    pairs = zip(access.granule, dimensions, strict=True)
    granule = tuple(min(extent, max(length, 1)) for extent, length in pairs)
    order = access.minor_to_major
    if access.is_remote and not access.is_compressed:
        granule = _without_gaps(granule, dimensions, order)
    stored = View.dense(BYTE, dimensions, order)
    grid = block_grid(stored, order, budget, granule)
    if Box.whole(grid.extents).is_stretch_of(dimensions) or not access.is_mapped:
        return grid
    # Such a band is written to a file in runs, each with a system call. So we make those longer.
    run = granule[-1] * max(min(_RUN_ELEMENTS, budget) // granule[-1], 1)
    return block_grid(stored, order, budget, (*granule[:-1], min(run, max(dimensions[-1], 1))))


def _without_gaps(
    granule: tuple[int, ...], dimensions: tuple[int, ...], minor_to_major: tuple[int, ...]
) -> tuple[int, ...]:
    """Widen a granule to one contiguous range of a file.

    With gaps, neighbouring bands would fetch the same bytes again.
    """
    last = max((at for at, axis in enumerate(minor_to_major) if granule[axis] > 1), default=0)
    extents = list(granule)
    for axis in minor_to_major[:last]:
        extents[axis] = max(dimensions[axis], 1)
    return tuple(extents)
