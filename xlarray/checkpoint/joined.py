"""A tensor whose shards lie in the files of several ranks, some of them more than once."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.graph.access import Access
from xlarray.graph.bands import Job, run_jobs
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import assembled, sliced
from xlarray.graph.sinks.comparing import equal
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Boxes, Piece, cover, overlaps


class RankPart(NamedTuple):
    """A part is a piece of the whole, with the shard that holds it and that shard's file."""

    piece: Piece
    shard: Node
    file: str

    def fetch(self, box: Box, band: Band) -> Node:
        """Fetch a box from the shard. The box is in the coordinates of the whole."""
        return band.fetch(self.shard, self.piece.locate(box))


@dataclass(frozen=True, eq=False)
class Joined(Node):
    """This node assembles a tensor from shards. Overlaps are replicas, and must be equal.

    `subject` names the tensor in a refusal, and `advice` ends it.
    """

    element_type: PrimitiveType
    dimensions: tuple[int, ...]
    parts: tuple[RankPart, ...]
    subject: str = ""
    advice: str = ""

    @property
    def inputs(self) -> list[Node]:
        return [part.shard for part in self.parts]

    def find_access(self) -> Access:
        distinct = dict.fromkeys(part.shard.access for part in self.parts)
        access = Access.of_all(distinct, max) if distinct else super().find_access()
        return access.holding(access.held_bytes) if self.has_replicas else access

    @property
    def stored_bits(self) -> int:
        return self.parts[0].shard.stored_bits if self.parts else super().stored_bits

    @property
    def has_replicas(self) -> bool:
        return sum(part.piece.box.size for part in self.parts) > self.size

    @property
    def is_replicated(self) -> bool:
        """Tell whether every part is the whole."""
        return all(part.piece.box.dimensions == self.dimensions for part in self.parts)

    def find_hole(self) -> Box | None:
        """Return a box that no part holds, or None if the parts cover the whole."""
        # In this order the boxes of a grid leave few gaps behind at any time.
        boxes = sorted({part.piece.box for part in self.parts})
        _, holes = cover(Box.whole(self.dimensions), boxes)
        return next(iter(holes), None)

    def part(self, box: Box, band: Band) -> Node:
        parts = self._meeting(box)
        boxes = [part.piece.box for part in parts]
        chosen, _ = cover(box, boxes)
        holders: list[list[tuple[RankPart, Box]]] = [[] for _ in chosen]
        if sum(common.size for common in map(box.intersection, boxes) if common) > box.size:
            rank = len(box.start)
            chosen_boxes = Boxes.of([own for _, own in chosen], rank)
            for at, index, common in overlaps(chosen_boxes, Boxes.of(boxes, rank)).listed():
                if index != chosen[at][0]:
                    holders[at].append((parts[index], common))
        fetchers = [
            (own, functools.partial(self._compared, parts[index], own, replicas))
            for (index, own), replicas in zip(chosen, holders, strict=True)
        ]
        return band.assemble(self, box, fetchers)

    def cut(self, box: Box) -> Node:
        """Return a box of the tensor, as plain slices of shards unless replicas overlap there."""
        met = [(part, part.piece.box.intersection(box)) for part in self.parts]
        held = [(part, common) for part, common in met if common]
        if sum(common.size for _, common in held) != box.size:
            return sliced(self, box)
        parts = ((own.relative_to(box), sliced(p.shard, p.piece.locate(own))) for p, own in held)
        return assembled(self.element_type, box.dimensions, parts)

    def near(self, box: Box, with_replicas: bool) -> Joined:
        parts = self._meeting(box)
        if not with_replicas:
            parts = list({part.piece.box: part for part in parts}.values())
        return replace(self, parts=tuple(parts))

    @functools.cached_property
    def _boxes(self) -> Boxes:
        return Boxes.of([part.piece.box for part in self.parts], len(self.dimensions))

    def _meeting(self, box: Box) -> list[RankPart]:
        return [self.parts[index] for index in self._boxes.meeting(box)]

    def _compared(
        self, part: RankPart, box: Box, replicas: Sequence[tuple[RankPart, Box]], band: Band
    ) -> Node:
        found = part.fetch(box, band)
        for other, common in replicas:
            if not equal(
                sliced(found, common.relative_to(box)), other.fetch(common, band.window())
            ):
                shared = part.piece.box.intersection(other.piece.box)
                where = "" if shared == Box.whole(self.dimensions) else f" on {shared}"
                raise InvalidValueError(
                    f"{self.subject}: its replicas in {part.file} and {other.file} "
                    f"disagree{where}{self.advice}"
                )
        return found


class Unreadable(Node):
    """This node stands for shards that do not fit together, and raises only if it is read."""

    def __init__(self, shape: Shape, reason: str) -> None:
        self.element_type, self.dimensions = shape.element_type, shape.dimensions
        self._reason = reason

    def find_access(self) -> Access:
        raise InvalidValueError(self._reason)

    def part(self, box: Box, band: Band) -> Node:
        raise InvalidValueError(self._reason)


def check_replicas(tensors: Iterable[Node]) -> None:
    """Read whatever is stored more than once, and refuse if the copies differ."""

    def job(node: Node) -> Job:
        return Job([node], lambda box, band: band.fetch(node, box))

    nodes = dict.fromkeys(node for tensor in tensors for node in tensor.walk())
    run_jobs(job(node) for node in nodes if isinstance(node, Joined) and node.has_replicas)
