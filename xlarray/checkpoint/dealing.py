"""Which pieces of a DTensor one rank holds.

A DTensor gives a placement for each axis of its mesh. In turn, each deals out what the ones before
left of some axis of the tensor, as `torch.chunk` does: the last shares may be short or empty. The
rank's coordinates in the mesh say which share is its own.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.overlaps import Piece

Runs: TypeAlias = list[range]  # the indices of an axis that a rank holds, in its own order

MOST_PIECES = 1024  # of one shard


class Dealing(NamedTuple):
    """One axis of the mesh cuts an axis of the tensor into shares."""

    axis: int
    shares: int
    coordinate: int
    # A strided shard is the rank's share of each of the groups that a later axis will deal out.
    groups: int = 1


def is_dealt(placement: str) -> bool:
    """Tell, by the name of a placement's class, whether it cuts the tensor or replicates it."""
    if placement not in ("Replicate", "Shard", "_StridedShard"):
        raise InvalidValueError(
            f"it is placed as {brief(placement)}, so the ranks do not simply hold parts of it; "
            f"redistribute it to Shard or Replicate first"
        )
    return placement != "Replicate"


def dealt_pieces(
    dimensions: tuple[int, ...], dealings: Iterable[Dealing], shard: Node
) -> tuple[Piece, ...]:
    """Give the pieces of the whole that a rank's shard holds. None of them is empty."""
    held = [[range(size)] for size in dimensions]
    for axis, shares, coordinate, groups in dealings:
        runs = held[axis]
        own = (_chunk(_chunk(runs, groups, group), shares, coordinate) for group in range(groups))
        held[axis] = list(itertools.chain.from_iterable(own))
        if math.prod(map(len, held)) > MOST_PIECES or len(runs) * groups > MOST_PIECES:
            raise InvalidValueError(f"its shard is made of more than {MOST_PIECES:,} pieces")
    expected = tuple(sum(map(len, runs)) for runs in held)
    if shard.dimensions != expected and (all(expected) or shard.size):
        raise InvalidValueError(
            f"its shard is {shard.shape}, but its placements imply dimensions {list(expected)}"
        )
    if not all(expected):
        return ()
    placed = [
        zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in held
    ]
    pieces = []
    for axes in itertools.product(*placed):
        box = Box(tuple(run.start for run, _ in axes), tuple(len(run) for run, _ in axes))
        pieces.append(Piece(box, tuple(offset for _, offset in axes)))
    return tuple(pieces)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    share = -(-sum(map(len, runs)) // count)
    start, stop, chunk = index * share, (index + 1) * share, []
    for run in runs:
        if part := run[max(start, 0) : max(stop, 0)]:
            chunk.append(part)
        start, stop = start - len(run), stop - len(run)
    return chunk
