"""A tensor that is made of boxes of others, such as its shards in the files of several ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.tensors.base import Access, Tensor, Window, gather
from xlarray.engine.operations.comparing import same_bytes
from xlarray.errors import InvalidValueError
from xlarray.literal.stored import Stored
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Boxes, Piece, cover, overlaps


class RankPart(NamedTuple):
    """A piece of the whole, the shard that holds it, and the name of that shard's file."""

    piece: Piece
    shard: Tensor
    file: str

    def windows(self, box: Box) -> Iterator[Window]:
        """Of a box that is given, like the results, in the whole."""
        back = Piece(self.piece.locate(self.piece.box), self.piece.box.start)
        for window in self.shard.windows(self.piece.locate(box)):
            yield window._replace(box=back.locate(window.box))


@dataclass(frozen=True, eq=False)
class Joined(Tensor):
    """Where parts overlap they are replicas. Reading compares them, and refuses if they differ.

    `subject` names the tensor in that refusal, and `advice` ends it.
    """

    element_type: PrimitiveType
    dimensions: tuple[int, ...]
    parts: tuple[RankPart, ...]
    subject: str = ""
    advice: str = ""

    @property
    def inputs(self) -> list[Tensor]:
        return [part.shard for part in self.parts]

    @functools.cached_property
    def access(self) -> Access:
        return super().access

    @property
    def stored_bits(self) -> int:
        return self.parts[0].shard.stored_bits if self.parts else super().stored_bits

    @property
    def has_replicas(self) -> bool:
        return sum(part.piece.box.size for part in self.parts) > self.shape.element_count

    @property
    def is_replicated(self) -> bool:
        """Whether every part is the whole."""
        return all(part.piece.box.dimensions == self.dimensions for part in self.parts)

    def find_hole(self) -> Box | None:
        """A box that no part holds."""
        # In this order the boxes of a grid leave few gaps behind at any time.
        boxes = sorted({part.piece.box for part in self.parts})
        return next(iter(cover(Box.whole(self.dimensions), boxes)[1]), None)

    def windows(self, box: Box) -> Iterator[Window]:
        parts = self._meeting(box)
        boxes = [part.piece.box for part in parts]
        chosen, _ = cover(box, boxes)
        holders: list[list[tuple[RankPart, Box]]] = [[] for _ in chosen]
        if sum(common.size for common in map(box.intersection, boxes) if common) > box.size:
            sides = (Boxes.of(side, len(box.start)) for side in ([own for _, own in chosen], boxes))
            for at, index, common in overlaps(*sides).listed():
                if index != chosen[at][0]:
                    holders[at].append((parts[index], common))
        for (index, own), replicas in zip(chosen, holders, strict=True):
            if replicas:
                yield self._compared(parts[index], own, replicas)
            else:
                yield from parts[index].windows(own)

    def shared(self) -> Stored | None:
        """Replicas are not compared here."""
        if self.parts and self.is_replicated and self.parts[0].shard.dimensions == self.dimensions:
            return self.parts[0].shard.shared()
        return None

    def only_near(self, box: Box, with_replicas: bool) -> Joined:
        parts = self._meeting(box)
        if not with_replicas:
            parts = list({part.piece.box: part for part in parts}.values())
        return replace(self, parts=tuple(parts))

    @functools.cached_property
    def _corners(self) -> NDArray[np.int64]:
        corners = [(part.piece.box.start, part.piece.box.limit) for part in self.parts]
        return np.array(corners, np.int64).reshape(len(corners), 2, len(self.dimensions))

    def _meeting(self, box: Box) -> list[RankPart]:
        starts, limits = self._corners[:, 0], self._corners[:, 1]
        meets = ((starts < box.limit) & (limits > box.start)).all(axis=1)
        return [self.parts[index] for index in np.flatnonzero(meets)]

    def _compared(
        self, part: RankPart, box: Box, replicas: Sequence[tuple[RankPart, Box]]
    ) -> Window:
        kind = self.element_type
        window = Window.dense(box, kind, gather(part.windows(box), box, kind))
        for other, common in replicas:
            ours = gather([window.within(common)], common, kind)
            if not same_bytes(ours, gather(other.windows(common), common, kind)):
                shared = part.piece.box.intersection(other.piece.box)
                where = "" if shared == Box.whole(self.dimensions) else f" on {shared}"
                raise InvalidValueError(
                    f"{self.subject}: its replicas in {part.file} and {other.file} "
                    f"disagree{where}{self.advice}"
                )
        return window


class Unreadable(Tensor):
    """Shards that do not fit together. That is an error only if the tensor is wanted."""

    def __init__(self, shape: Shape, reason: str) -> None:
        self.element_type, self.dimensions = shape.element_type, shape.dimensions
        self._reason = reason

    @property
    def access(self) -> Access:
        raise InvalidValueError(self._reason)

    def windows(self, box: Box) -> Iterator[Window]:
        raise InvalidValueError(self._reason)
