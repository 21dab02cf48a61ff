"""Kernels that find the elements whose bits differ between two blocks.

How many there are is not known beforehand. So each run appends its *changes* to one pile, in
whatever order the threads come, and notes where. A second job puts them in order.
"""

from collections.abc import Callable

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.primitives.memory import emit_prefetch, fetch_and_add, move, read, write
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.primitives.vectors import INT32, INT64, Builder, Value, Vector, pointer
from xlarray.kernels.program import AHEAD_BYTES, LINE, Program

PLACE_BYTES = 4  # a change is its place in its run, followed by the new value
PILE_HEADER = LINE  # the pile's first word counts its bytes
_GROUP = 64  # elements that are compared at once


class Runs(Record):
    count: int
    length: int


class Collecting(Program):
    """Each run is a block. Its row in `runs` describes its changes.

    A row has their offset in the pile, their count, the position of the run's first element, and
    their first index in the result.
    """

    runs: int
    values: int


def room_bytes(length: int, size: int) -> int:
    """Count the scratch memory for a run: two groups of elements, and then its changes."""
    return 2 * _GROUP * size + length * (PLACE_BYTES + size)


@primitive
def _lowest_bit(builder: Builder, mask: Value) -> Value:
    return builder.cttz(mask, ir.IntType(1)(1))


def _value_mover(size: int) -> Callable[..., int]:
    def emit(builder: Builder, origin: Value, destination: Value) -> None:
        Vector.load(builder, origin, 8, size).store(destination)

    return primitive(emit)


@primitive
def _write_place(builder: Builder, change: Value, place: Value) -> None:
    builder.store(builder.trunc(place, INT32), pointer(builder, change, INT32), align=1)


@primitive
def _read_place(builder: Builder, change: Value) -> Value:
    return builder.zext(builder.load(pointer(builder, change, INT32), align=1), INT64)


@kernel
def change_finder(size: int) -> Callable[..., int]:
    move_value, words = _value_mover(size), -(-size // WORD)
    group_bytes, change_bytes = _GROUP * size, PLACE_BYTES + size

    @primitive
    def differing(builder: Builder, *addresses: Value) -> Value:
        """Return a bit for each element of a group, which is set if the element differs."""
        for address in addresses:
            for offset in range(0, group_bytes, LINE):
                emit_prefetch(builder, address, AHEAD_BYTES + offset, level=2)
        old, new = (Vector.load(builder, a, 8 * size // words, _GROUP * words) for a in addresses)
        flags = old.compare("!=", new)
        each = [flags.shuffle(range(word, flags.lanes, words)) for word in range(words)]
        return builder.bitcast((each[0] | each[-1]).value, INT64)

    def find(runs: Runs, old: int, new: int, notes: int, pile: int, room: int) -> int:
        length, first = runs.length, room + 2 * group_bytes
        for run in range(runs.count):
            change = first
            for start in range(0, length, _GROUP):
                ours, theirs = old + start * size, new + start * size
                left, wanted = length - start, -1
                if left < _GROUP:  # a whole group would reach past the run, so compare copies
                    move(ours, room, left * size)
                    move(theirs, room + group_bytes, left * size)
                    ours, theirs, wanted = room, room + group_bytes, (1 << left) - 1
                mask = differing(ours, theirs) & wanted
                while mask:
                    at = _lowest_bit(mask)
                    _write_place(change, start + at)
                    move_value(theirs + at * size, change + PLACE_BYTES)
                    change, mask = change + change_bytes, mask & (mask - 1)
            offset = PILE_HEADER + fetch_and_add(pile, 0, change - first) if change > first else 0
            move(first, pile + offset, change - first)
            write(notes, 2 * run, offset)
            write(notes, 2 * run + 1, (change - first) // change_bytes)
            old, new = old + length * size, new + length * size
        return 0

    return find


@kernel
def change_collector(size: int) -> Callable[..., int]:
    move_value = _value_mover(size)

    def work(job: Collecting, pile: int, positions: int, _: int, first: int, last: int) -> int:
        for run in range(first, last):
            row = job.runs + 4 * run * WORD
            change, base, rank = pile + read(row, 0), read(row, 2), read(row, 3)
            for index in range(rank, rank + read(row, 1)):
                write(positions, index, base + _read_place(change))
                move_value(change + PLACE_BYTES, job.values + index * size)
                change += PLACE_BYTES + size
        return 0

    return work
