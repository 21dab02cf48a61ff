"""Plans are cached by a graph's *structure*: a ready graph without its memory.

A key lists each node once, after its operands. It has types, dimensions and strides, but no
address, no offset that an address can stand for, and no index. A plan is made from the graph that
the key spells out, and is then run with the buffers of any graph that has the same key.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from xlarray.engine.buffers import Buffer
from xlarray.engine.caches import SizedCache
from xlarray.engine.views import View
from xlarray.graph.nodes import Node, Source, Stage

_CACHE_BYTES = 32 << 20  # for each kind of sink
_NODE_BYTES = 600


class Placeholder(Buffer):
    """A placeholder stands for the buffer with this number, among those a plan is run with."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        super().__init__(None, 0, 0)
        self.number = number

    @staticmethod
    def under(buffer: Buffer) -> Placeholder:
        """Return the placeholder that `buffer` is, or is a part of."""
        found = buffer if isinstance(buffer, Placeholder) else buffer.owner
        assert isinstance(found, Placeholder)
        return found


def number_of(source: Node) -> int:
    assert isinstance(source, Source)
    return Placeholder.under(source.buffer).number


class Structure(NamedTuple):
    rows: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]  # the row of each node that was passed to `structure_of`

    def nodes(self) -> list[Node]:
        """Rebuild the result nodes, with placeholders for their buffers."""
        made, buffers = list[Node](), 0
        for kind, element_type, *fields in self.rows:
            if kind is Source:
                made.append(Source(element_type, fields[0], Placeholder(buffers)))
                buffers += 1
            else:
                dimensions, operands, *others = fields
                inputs = tuple(made[row] for row in operands)
                made.append(kind(element_type, dimensions, inputs, *others))
        return [made[row] for row in self.results]


def structure_of(nodes: Sequence[Node]) -> tuple[Structure, list[Buffer]]:
    rows, buffers = dict[int, tuple[int, Any]](), list[Buffer]()
    results = tuple([_row_of(node, rows, buffers) for node in nodes])
    return Structure(tuple([row for _, row in rows.values()]), results), buffers


def _row_of(node: Any, rows: dict[int, tuple[int, Any]], buffers: list[Buffer]) -> int:
    """Return the number of a node's row. `rows` maps each node's id to its number and row."""
    if id(node) in rows:
        return rows[id(node)][0]
    if type(node) is Source:
        view, buffer = node.view, node.buffer
        if view.offset and not view.tiling:
            # Every eighth packed element starts on a byte, whatever its width.
            rest = view.offset % 8 if view.packed_bits else 0
            buffer = buffer.part((view.offset - rest) * view.stored_bits // 8, 0)
            view = View(view.format, view.dimensions, view.strides, rest, (), view.packed_bits)
        buffers.append(buffer)
        row: Any = Source, node.element_type, view
    else:
        kind: Any = type(node)
        operands = tuple([_row_of(operand, rows, buffers) for operand in node.operands])
        others = [getattr(node, name) for name in _own_fields(kind)]
        row = kind, node.element_type, node.dimensions, operands, *others
    rows[id(node)] = len(rows), row
    return len(rows) - 1


@functools.cache
def _own_fields(kind: type[Stage]) -> list[str]:
    fields = dataclasses.fields(kind)[len(dataclasses.fields(Stage)) :]
    return [field.name for field in fields if field.compare]


class Plan(Protocol):
    @property
    def byte_size(self) -> int: ...


def planned(plan: Callable[..., Any]) -> SizedCache[..., Any]:
    """Cache a function that makes a plan of a structure and of further hashable arguments."""

    def weigh(made: Plan, structure: Structure, *_: object) -> int:
        return made.byte_size + _NODE_BYTES * len(structure.rows)

    return SizedCache(plan, weigh, _CACHE_BYTES)
