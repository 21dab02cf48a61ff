"""Make the graph of one band ready: files are mapped or fetched, and the rest is computed ahead.

What no schedule can do, such as a reshape that is not a view, goes through memory of the band's
size. Where the elements that are wanted lie far apart, they are collected window by window, so the
memory that a band holds never grows much beyond its own size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from xlarray.engine import budgets
from xlarray.graph.maps import IndexMap
from xlarray.graph.nodes import (
    Arithmetic,
    Assemble,
    Cast,
    FileSource,
    Merged,
    Node,
    Source,
    Take,
    Viewed,
)
from xlarray.graph.rewrites import assembled, can_gather, converted, sliced, taken, viewed
from xlarray.graph.storing import held, write
from xlarray.shape.boxes import Box, flat_range
from xlarray.shape.element_types import PrimitiveType

Value = TypeVar("Value")

_MOST_OPEN_PARTS = 16  # touching a byte of a file may map megabytes around it
WORTH_SKIPPING_BYTES = 256 << 10  # computing or fetching fewer costs less than another call


class Band:
    """A band fetches each box of a node once, and keeps it for as long as the band lives."""

    def __init__(self, shared: Container[Node] = (), whole: Band | None = None) -> None:
        """The nodes in `shared` have several sinks, and are computed once for all of them."""
        self._shared, self._known = shared, dict[Hashable, Any]()
        self._reviews: list[Callable[[], object]] = whole._reviews if whole else []
        self.found: list[object] = whole.found if whole else []

    def fetch(self, node: Node, box: Box | None = None) -> Node:
        """Return a ready node for a box, or for the whole."""
        box = box or Box.whole(node.dimensions)
        if (found := self._known.get((node, box))) is None:
            may_share = self._shared and isinstance(node, Cast | Arithmetic)
            is_done = not box.size or (node.is_ready and not may_share)
            found = sliced(node, box) if is_done else self._part(node, box)
            if node in self._shared and not isinstance(found, Source):
                found = held(found)
            self._known[node, box] = found
        return found

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._known:
            self._known[key] = make()
        value: Value = self._known[key]
        return value

    def numbers(
        self, node: Node, box: Box | None = None, element_type: PrimitiveType | None = None
    ) -> NDArray[Any]:
        """Read a box as a row-major array, which may be the source's own memory."""
        return held(converted(self.fetch(node, box), element_type or node.element_type)).numbers

    def review(self, judge: Callable[[], object]) -> None:
        """Call `judge` once the band is done. It may raise, or return a finding."""
        self._reviews.append(judge)

    def findings(self) -> list[object]:
        """Call the reviews in order. Each may look at what those before it have `found`."""
        while self._reviews:
            if (finding := self._reviews.pop(0)()) is not None:
                self.found.append(finding)
        return self.found

    def window(self) -> Band:
        """Return a band for a part of this one, whose memory is freed sooner."""
        return Band((), self)

    def assemble(
        self, node: Node, box: Box, parts: Sequence[tuple[Box, Callable[[Band], Node]]]
    ) -> Node:
        """Make a box of a node from parts, each with its place in the node and its fetcher."""
        places = [place.relative_to(box) for place, _ in parts]
        if len(parts) <= _MOST_OPEN_PARTS:
            fetched = [fetch(self) for _, fetch in parts]
            return assembled(node.element_type, box.dimensions, zip(places, fetched, strict=True))
        result = Source.dense(node.element_type, box.dimensions)
        for place, (_, fetch) in zip(places, parts, strict=True):
            write(fetch(self.window()), sliced(result, place))
        return result

    def _part(self, node: Node, box: Box) -> Node:
        if isinstance(node, Cast | Arithmetic):
            operands = tuple([self.fetch(operand, box) for operand in node.operands])
            return replace(node, dimensions=box.dimensions, operands=operands)
        if kind := _KINDS.get(type(node)):
            return kind(self, node, box)
        return node.part(box, self)

    def _of_assembly(self, node: Assemble, box: Box) -> Node:
        def fetcher(position: int, common: Box) -> Callable[[Band], Node]:
            inner = common.relative_to(node.boxes[position])
            return lambda band: band.fetch(node.operands[position], inner)

        parts = []
        for position in node.meeting(box):
            if common := box.intersection(node.boxes[position]):
                parts.append((common, fetcher(position, common)))
        return self.assemble(node, box, parts)

    def _of_file(self, node: FileSource, box: Box) -> Node:
        def fetch(band: Band, part: Box) -> Node:
            own = FileSource(node.element_type, node.view.sliced(part), node.file, node.start)
            wanted = own.byte_range
            return own.over(node.file.read(wanted.start, wanted.stop))

        if node.file.is_compressed or len(node.view.byte_span) <= budgets.WINDOW_BYTES:
            return fetch(self, box)

        def cost(part: Box) -> float:
            return len(node.view.sliced(part).byte_span)

        return self._by_windows(node, box, node.view.strides, cost, node.access.held_bytes, fetch)

    def _of_view(self, node: Viewed, box: Box) -> Node:
        (operand,), mapping = node.operands, node.mapping
        each = max(operand.access.held_bytes, operand.format.size)

        def fetch(band: Band, part: Box) -> Node:
            part_map = mapping.then(IndexMap.slicing(part))
            inner = band.fetch(operand, part_map.bounds)
            inner_map = part_map.relative_to(part_map.bounds)
            found = viewed(inner, inner_map)
            return found if found.is_ready else viewed(held(inner), inner_map)

        def cost(part: Box) -> float:
            return each * mapping.then(IndexMap.slicing(part)).bounds.size

        # Halving an axis helps if it skips elements of the operand.
        steps = tuple(step if abs(step) > 1 else 0 for _, _, step in mapping.axes)
        return self._by_windows(node, box, steps, cost, each, fetch)

    def _by_windows(
        self,
        node: Node,
        box: Box,
        steps: tuple[int, ...],
        cost: Callable[[Box], float],
        usual_bytes: float,
        fetch: Callable[[Band, Box], Node],
    ) -> Node:
        """Fetch a box at once unless that holds far more than is usual for its elements.

        `cost` gives the bytes that fetching a box holds, and `steps` how fast they grow by axis.
        """
        allowed = 2 * min(box.size * usual_bytes, budgets.BAND_BYTES)
        if cost(box) <= max(allowed, budgets.WINDOW_BYTES):
            return fetch(self, box)
        parts = list(windows(box, steps, cost, budgets.WINDOW_BYTES))
        if len(parts) == 1:
            return fetch(self, box)
        result = Source.dense(node.element_type, box.dimensions)
        for part in parts:
            write(fetch(self.window(), part), sliced(result, part.relative_to(box)))
        return result

    def _of_merged(self, node: Merged, box: Box) -> Node:
        """Fetch a range of the merged axis as a few consecutive boxes of the operand."""
        axis, result, done = node.axis, Source.dense(node.element_type, box.dimensions), 0
        for inner in flat_range(node.inner, box.start[axis], box.limit[axis]):
            wanted = box.with_axes(axis, 1, inner)
            place = Box.whole(box.dimensions).with_axes(axis, 1, Box((done,), (inner.size,)))
            splitting = IndexMap.splitting(place.dimensions, wanted.dimensions)
            target = viewed(result, IndexMap.slicing(place).then(splitting))
            write(self.window().fetch(node.operands[0], wanted), target)
            done += inner.size
        return result

    def _of_take(self, node: Take, box: Box) -> Node:
        """Fetch the operand in slabs, each of which serves indices that are near each other."""
        (operand,), axis = node.operands, node.axis
        wanted = node.indices[box.slices[axis]]

        def fetch(band: Band, indices: NDArray[np.int64]) -> Node:
            low, high = int(indices.min()), int(indices.max()) + 1
            slab = band.fetch(operand, box.with_axes(axis, 1, Box.between((low,), (high,))))
            return taken(slab if can_gather(slab) else held(slab), axis, indices - low)

        # A slab ends where it would outgrow a window, or before a gap that is worth skipping.
        distinct, inverse = np.unique(wanted, return_inverse=True)
        each = box.size // len(wanted) * max(operand.access.held_bytes, operand.format.size)
        reach = max(budgets.WINDOW_BYTES // math.ceil(each), 2 * len(wanted))
        is_cut = np.diff((distinct - distinct[0]) // reach) > 0
        if not (isinstance(operand, FileSource) and operand.access.is_mapped):
            gap = max(WORTH_SKIPPING_BYTES / each, operand.access.granule[axis])
            is_cut |= np.diff(distinct) > gap
        if not is_cut.any() or operand.access.granule[axis] >= operand.dimensions[axis]:
            return fetch(self, wanted)
        whole = Box.whole(box.dimensions).with_axes(axis, 1, Box.whole(distinct.shape))
        result, done = Source.dense(node.element_type, whole.dimensions), 0
        for near in np.split(distinct, np.flatnonzero(is_cut) + 1):
            place = whole.with_axes(axis, 1, Box((done,), near.shape))
            write(fetch(self.window(), near), sliced(result, place))
            done += len(near)
        return taken(result, axis, inverse)


def windows(
    box: Box, steps: tuple[int, ...], cost: Callable[[Box], float], budget: int
) -> Iterator[Box]:
    """Halve a box along the axis that reaches furthest, until each part costs little enough."""
    reaches = [(size - 1) * abs(step) for size, step in zip(box.dimensions, steps, strict=True)]
    if not any(reaches) or cost(box) <= budget:
        yield box
        return
    for half in box.halves(reaches.index(max(reaches))):
        yield from windows(half, steps, cost, budget)


_KINDS: dict[type, Callable[[Band, Any, Box], Node]] = {
    Assemble: Band._of_assembly,
    FileSource: Band._of_file,
    Merged: Band._of_merged,
    Take: Band._of_take,
    Viewed: Band._of_view,
}
