"""The cost of a choice of orders is a sum of terms that is kept up to date.

Every term has one form. Some variables each show a *key*, and the term costs its weight for each
different key after the first.

- A buffer and its uses show their effective orders, and the weight is the buffer's bytes: one copy
  serves all the uses that want its layout.
- A transpose's or reshape's result shows its effective order, and its operand the effective order
  that would make it a bitcast.

Bytes are scaled up, so that terms of weight 1 can break ties: for fewer copy instructions, and for
a back end's preferences.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from xlarray.hlo.analysis.sizes import moved_bytes
from xlarray.hlo.layouts.orders import Order, Rearrangement, effective_order, row_major_order
from xlarray.hlo.layouts.problem import Problem


class TermView(dict[Order, Order | None]):
    """A view says how a term sees one variable. Indexing with an order gives its key."""

    def __init__(
        self,
        key: Callable[[Order], Order | None],
        order_for: Callable[[Order], Order | None],
        axes: frozenset[int],
    ) -> None:
        self._key = key
        self.order_for = order_for
        """The effective order that shows a key, if any does."""
        self.axes = axes
        """The axes whose place in the order matters."""

    def __missing__(self, order: Order) -> Order | None:
        key = self[order] = self._key(order)
        return key


class Term:
    __slots__ = "keys", "members", "weight"

    def __init__(self, weight: int, members: list[tuple[int, TermView]]) -> None:
        self.weight = weight
        self.members = members
        self.keys: dict[Order | None, int] = {}
        """How many members show each key."""

    @property
    def cost(self) -> int:
        return self.weight * (len(self.keys) - 1)


class Costs:
    def __init__(self, problem: Problem) -> None:
        self.ranks = list(problem.ranks)
        self.fixed = dict(problem.required)
        for variable, rank in enumerate(self.ranks):
            if rank < 2:
                self.fixed[variable] = row_major_order(rank)
        self.terms: list[Term] = []
        self.scale = 2 * len(problem.graph.nodes) + len(problem.graph.preferences) + 1
        self._add_terms(problem)
        self.links: list[list[tuple[Term, TermView]]] = [[] for _ in self.ranks]
        for term in self.terms:
            for variable, view in term.members:
                self.links[variable].append((term, view))
        self.orders: list[Order] = []

    def _add_terms(self, problem: Problem) -> None:
        nodes, variable_of = problem.graph.nodes, problem.variable_of
        plain, through = functools.cache(_plain_view), functools.cache(_view_through)
        # With no axis of size 1, the key is the whole order.
        exact = functools.cache(lambda rank: _plain_view((2,) * rank))

        def add(weight: int, members: list[tuple[int, TermView]]) -> None:
            if weight and len(members) > 1 and any(v not in self.fixed for v, _ in members):
                self.terms.append(Term(weight, members))

        for buffer, uses in problem.uses_of.items():
            shape = nodes[buffer].shape
            variables = dict.fromkeys(variable_of[node] for node in (buffer, *uses))
            weight, sizes = self.scale * moved_bytes(shape), shape.dimensions
            if 1 not in sizes:
                add(weight + 1, [(variable, exact(shape.rank)) for variable in variables])
                continue
            add(1, [(variable, exact(shape.rank)) for variable in variables])
            if shape.rank - sizes.count(1) > 1:
                add(weight, [(variable, plain(sizes)) for variable in variables])
        for move, source, target in problem.reshapes:
            operand = variable_of[source], through(move)
            result = variable_of[target], plain(move.target.sizes)
            add(self.scale * moved_bytes(nodes[target].shape), [operand, result])
        for node, layout, _, _ in problem.graph.preferences:
            wish, view = len(self.ranks), exact(len(layout.minor_to_major))
            self.ranks.append(len(layout.minor_to_major))
            self.fixed[wish] = layout.minor_to_major
            add(1, [(variable_of[node], view), (wish, view)])

    def start(self, orders: list[Order]) -> None:
        """Start from these orders. The variables that stand for preferences may be omitted."""
        self.orders = orders + [self.fixed[wish] for wish in range(len(orders), len(self.ranks))]
        for term in self.terms:
            keys = term.keys = {}
            for variable, view in term.members:
                key = view[self.orders[variable]]
                keys[key] = keys.get(key, 0) + 1

    def assign(self, variable: int, order: Order) -> int:
        """Change one value, and return the change in cost."""
        old, change = self.orders[variable], 0
        self.orders[variable] = order
        for term, view in self.links[variable]:
            before, after, keys = view[old], view[order], term.keys
            if before != after:
                count = len(keys)
                keys[after] = keys.get(after, 0) + 1
                keys[before] -= 1
                if not keys[before]:
                    del keys[before]
                change += term.weight * (len(keys) - count)
        return change

    def estimate(self, variable: int, order: Order) -> int:
        """Predict what `assign` would return, unless the variable is twice in one term."""
        old, change = self.orders[variable], 0
        for term, view in self.links[variable]:
            before, after = view[old], view[order]
            if before != after:
                if after not in term.keys:
                    change += term.weight
                if term.keys[before] == 1:
                    change -= term.weight
        return change


def _effective_axes(sizes: tuple[int, ...]) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(sizes) if size != 1)


def _plain_view(sizes: tuple[int, ...]) -> TermView:
    return TermView(
        functools.partial(effective_order, sizes), lambda key: key, _effective_axes(sizes)
    )


def _view_through(move: Rearrangement) -> TermView:
    carry_back = functools.cache(move.reversed().carry)
    return TermView(move.carry, carry_back, _effective_axes(move.source.sizes))
