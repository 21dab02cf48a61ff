"""Which device gives which box to which: a pure function of two placements.

Devices that hold the same box are replicas, and count as one holder. Each overlap of a holder and a
wanted box is taken from the receiving device itself if it is among the replicas, or else from the
replicas in turn. Only hand-drawn boxes can overlap in part; then the overlaps are cut until they
are disjoint, again with the receiver's own first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np

from xlarray.engine.caches import sized_cache
from xlarray.errors import ExchangeError, InvalidValueError
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.overlaps import Boxes, Indices, Overlaps, cover, overlaps

HOST = -1
BOX_BYTES = 300  # as Python objects
CACHE_BYTES = 8 << 20  # for each kind of plan


class Placement(NamedTuple):
    """A placement gives, for each shard, its device's number and the box of live elements that it
    holds.
    """

    devices: tuple[int, ...]
    boxes: tuple[Box, ...]

    @property
    def byte_size(self) -> int:
        return BOX_BYTES * len(self.boxes)


class _Holders(NamedTuple):
    """The holders are the distinct boxes of a placement."""

    boxes: Boxes
    of_position: Indices  # which of them each shard holds
    are_disjoint: bool


@sized_cache(lambda _, source: source.byte_size, CACHE_BYTES)
def _holders(source: Placement) -> _Holders:
    numbers = {box: number for number, box in enumerate(dict.fromkeys(source.boxes))}
    boxes = Boxes.of(list(numbers), len(source.boxes[0].start))
    first, second, _ = overlaps(boxes, boxes)
    of_position = np.array([numbers[box] for box in source.boxes], np.int64)
    return _Holders(boxes, of_position, bool((first == second).all()))


def check_covered(source: Placement, target: Placement, sizes: tuple[int, ...]) -> None:
    """Refuse a target that needs elements which the source lacks. `sizes` are the array's."""
    boxes, _, are_disjoint = _holders(source)
    if are_disjoint:
        has_gaps = boxes.sizes.sum() < math.prod(sizes)
    else:
        has_gaps = bool(cover(Box.whole(sizes), sorted(set(source.boxes)))[1])
    if has_gaps:
        routes(source, target)  # this raises if the target needs anything in a gap


def local_elements(source: Placement, target: Placement) -> int:
    """Count the target's elements that devices find in their own shards."""
    held = dict(zip(*source, strict=True))
    pairs = ((held[device], box) for device, box in zip(*target, strict=True) if device in held)
    return sum(common.size for own, box in pairs if (common := own.intersection(box)))


def routes(source: Placement, target: Placement) -> Overlaps:
    """Split each target box into disjoint parts, with the sender's and receiver's positions."""
    holders, positions = _holders(source), {device: at for at, device in enumerate(source.devices)}
    own_position = np.array([positions.get(device, -1) for device in target.devices], np.int64)
    own_holder = np.where(own_position < 0, -1, holders.of_position[own_position])

    wanted = Boxes.of(target.boxes, holders.boxes.start.shape[1])
    found, covered = overlaps(holders.boxes, wanted), np.zeros(len(target.boxes), np.int64)
    np.add.at(covered, found.second, found.common.sizes)
    if not holders.are_disjoint or (covered != wanted.sizes).any():
        found = _made_disjoint(found, target.boxes, own_holder.tolist())

    senders, is_foreign = own_position[found.second], own_holder[found.second] != found.first
    senders[is_foreign] = _in_turn(found.first[is_foreign], holders.of_position)
    return found._replace(first=senders)


def _weigh_routes(found: list[tuple[Sized, Sized]], held: Placement, wanted: Placement) -> int:
    count = sum(len(origins) + len(places) for origins, places in found)
    return BOX_BYTES * count + held.byte_size + wanted.byte_size


@sized_cache(_weigh_routes, CACHE_BYTES)
def local_routes(
    held: Placement, wanted: Placement
) -> list[tuple[list[tuple[int, Box]], tuple[Box, ...]]]:
    """Return `routes` grouped by wanted box, with each part relative to its two shards.

    Each wanted box gets a list of (source position, box in that source), and the parts' places in
    it.
    """
    origins: list[list[tuple[int, Box]]] = [[] for _ in wanted.boxes]
    places: list[list[Box]] = [[] for _ in wanted.boxes]
    for source, target, part in routes(held, wanted).listed():
        origins[target].append((source, part.relative_to(held.boxes[source])))
        places[target].append(part.relative_to(wanted.boxes[target]))
    return list(zip(origins, map(tuple, places), strict=True))


def _in_turn(asked: Indices, of_position: Indices) -> Indices:
    """Pick a replica's position for each request to a holder, round-robin."""
    replicas = np.argsort(of_position, kind="stable")  # positions, grouped by holder
    counts = np.bincount(of_position)
    group_starts = np.cumsum(counts) - counts
    # A request's turn is the number of earlier requests to the same holder.
    order, turns = np.argsort(asked, kind="stable"), np.empty_like(asked)
    turns[order] = np.arange(len(asked)) - np.searchsorted(asked[order], asked[order])
    return np.asarray(replicas[group_starts[asked] + turns % counts[asked]])


def _made_disjoint(found: Overlaps, wanted: Sequence[Box], own_holder: list[int]) -> Overlaps:
    offers: list[list[tuple[int, Box]]] = [[] for _ in wanted]
    for holder, position, common in found.listed():
        offers[position].append((holder, common))
    holders, positions, parts = [], [], []
    for position, (box, own) in enumerate(zip(wanted, own_holder, strict=True)):
        ordered = sorted(offers[position], key=lambda offer: (offer[0] != own, -offer[1].size))
        chosen, missing = cover(box, (part for _, part in ordered))
        if missing:
            raise InvalidValueError(f"no device holds the elements {missing[0]}")
        holders += [ordered[index][0] for index, _ in chosen]
        positions += [position] * len(chosen)
        parts += [part for _, part in chosen]
    boxes = Boxes.of(parts, found.common.start.shape[1])
    return Overlaps(np.array(holders, np.int64), np.array(positions, np.int64), boxes)


def live_part(box: Box, sizes: tuple[int, ...]) -> Box:
    """Clip a box to the live sizes. Only an axis on which it lies beyond them becomes empty."""
    limits = map(max, box.start, map(min, box.limit, sizes))
    return Box.between(box.start, tuple(limits))


def as_grid(
    boxes: Sequence[Box], sizes: tuple[int, ...]
) -> tuple[list[list[int]], dict[tuple[int, ...], list[int]]]:
    """Return the lengths that each axis is cut into, and the positions of each cell's holders."""
    spans = [
        sorted({(box.start[axis], box.dimensions[axis]) for box in boxes})
        for axis in range(len(sizes))
    ]
    indices = [{span: index for index, span in enumerate(axis)} for axis in spans]
    cells: dict[tuple[int, ...], list[int]] = {}
    for position, box in enumerate(boxes):
        cell = tuple(
            index[span] for index, span in zip(indices, zip(*box, strict=True), strict=True)
        )
        cells.setdefault(cell, []).append(position)
    lengths = [[length for _, length in axis] for axis in spans]
    adjoin = all(
        [min(start, size) for start, _ in axis] + [size] == [0, *itertools.accumulate(cut)]
        for axis, cut, size in zip(spans, lengths, sizes, strict=True)
    )
    if not adjoin or len(cells) != math.prod(map(len, lengths)):
        raise ExchangeError(
            "the boxes of this sharding do not form a grid; reshard the array first"
        )
    return lengths, cells
