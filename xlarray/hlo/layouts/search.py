"""Choose the orders that move the fewest bytes.

The problem is a multiway cut, so no fast method is always right. This one is local search from two
starts: propagation's answer, and a tree grown from the fixed variables along the heaviest terms,
which leaves the light ones to pay.

A step of the search is a *flood*. One variable of a term that pays takes the order that would make
the term free. That may make other terms pay, so their variables are offered the order that mends
those, the most profitable first, and so on. The flood may cost more for a while; in the end it is
wound back to its cheapest point. So a whole region can change its layout in one step, and the
copies move to the region's narrowest border.

Each independent part of the problem keeps the better of its two results, so none is worse than
propagation's. Parts that are alike, as a model's layers are, are searched once. Work is counted and
limited in proportion to the size, so time is linear and the result is the same on every machine.
"""

import functools
import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from itertools import count, cycle, islice, permutations
from typing import NamedTuple

from xlarray.hlo.analysis.trees import components
from xlarray.hlo.layouts.costs import Costs, Term, TermView
from xlarray.hlo.layouts.orders import Order, completed, row_major_order
from xlarray.hlo.layouts.problem import Problem

_WORK = 150_000  # for each start, shared among the parts
_WORK_PER_VARIABLE = 16
_MOST_CANDIDATES = 24
_MOST_SEEDS = 4  # among the members of a term that show one key
# How far a flood may go without gain, and whether orders that no neighbour suggests are tried.
_ROUNDS = (8, False), (64, False), (1024, False), (64, True)


class _Subproblem(NamedTuple):
    variables: list[int]
    terms: list[Term]


def minimize(problem: Problem, start: list[Order]) -> list[Order]:
    """Choose an order for each variable, at no greater cost than `start`."""
    costs = Costs(problem)
    search, parts = _LayoutSearch(costs), _independent_parts(costs)
    starts = search.heaviest_first(), start
    alike: dict[Hashable, list[_Subproblem]] = {}
    for part in parts:
        alike.setdefault(_signature(part, costs, starts), []).append(part)
    size = sum(len(group[0].variables) for group in alike.values())

    best, least = list(start), [math.inf] * len(alike)
    for orders in starts:
        costs.start(list(orders))
        for number, group in enumerate(alike.values()):
            if not least[number]:
                continue
            variables, terms = group[0]
            search.improve(terms, len(variables) * (_WORK_PER_VARIABLE + _WORK // size))
            if (cost := sum(term.cost for term in terms)) < least[number]:
                least[number] = cost
                for part in group:
                    for variable, searched in zip(part.variables, variables, strict=True):
                        best[variable] = costs.orders[searched]
    return best


def _signature(part: _Subproblem, costs: Costs, starts: Iterable[list[Order]]) -> Hashable:
    """Return a key of all that a part's search depends on, without its variables' numbers."""
    place = {variable: number for number, variable in enumerate(part.variables)}
    terms = tuple(
        (term.weight, *((place.get(v, costs.fixed.get(v)), id(view)) for v, view in term.members))
        for term in part.terms
    )
    return terms, *(tuple(orders[variable] for variable in place) for orders in starts)


def _independent_parts(costs: Costs) -> list[_Subproblem]:
    """Split the open variables and their terms, heaviest first, into parts that share neither."""
    opened = [[v for v, _ in term.members if v not in costs.fixed] for term in costs.terms]
    edges = [(variables[0], other) for variables in opened for other in variables[1:]]
    part_of = components(len(costs.ranks), edges)
    parts: dict[int, _Subproblem] = {}
    pairs = zip(costs.terms, opened, strict=True)
    for term, variables in sorted(pairs, key=lambda pair: -pair[0].weight):
        parts.setdefault(part_of[variables[0]], _Subproblem([], [])).terms.append(term)
    for variable, part in enumerate(part_of):
        if part in parts:
            parts[part].variables.append(variable)
    return list(parts.values())


class _LayoutSearch:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.work_left = 0
        self.futile: set[tuple[int, Order]] = set()
        """The floods that have run their whole course, and gained nothing, since the last gain."""
        self.axes = functools.cache(self._axes)

    def _axes(self, variable: int) -> frozenset[int]:
        """Return the axes whose place in a variable's order can cost bytes."""
        links = self.costs.links[variable]
        return frozenset[int]().union(*(view.axes for term, view in links if term.weight > 1))

    def heaviest_first(self) -> list[Order]:
        """Grow orders by Prim's algorithm, from all the fixed variables at once."""
        costs, ticket = self.costs, count()
        orders: dict[int, Order] = {}
        offers: list[tuple[int, int, int, Order]] = []
        offered: set[Term] = set()

        def settle(variable: int, order: Order) -> None:
            orders[variable] = order
            for term, view in costs.links[variable]:
                if term not in offered and (key := view[order]) is not None:
                    offered.add(term)
                    for other, its_view in term.members:
                        if other not in orders and (found := its_view.order_for(key)) is not None:
                            rank = costs.ranks[other]
                            like = order if len(order) == rank else row_major_order(rank)
                            offer = -term.weight, next(ticket), other, completed(found, like)
                            heapq.heappush(offers, offer)

        for variable, order in costs.fixed.items():
            settle(variable, order)
        for variable, rank in enumerate(costs.ranks):
            while offers:
                _, _, other, order = heapq.heappop(offers)
                if other not in orders:
                    settle(other, order)
            if variable not in orders:
                settle(variable, row_major_order(rank))
        return [orders[variable] for variable in range(len(costs.ranks))]

    def improve(self, terms: list[Term], work: int) -> None:
        """Flood from every term that pays, until nothing is gained or the work is used up."""
        self.work_left, rounds_without_gain = work, 0
        self.futile.clear()
        for patience, is_bold in cycle(_ROUNDS):
            if rounds_without_gain == len(_ROUNDS) or self.work_left <= 0:
                return
            rounds_without_gain += 1
            self.work_left -= len(terms)
            waiting = OrderedDict.fromkeys(term for term in terms if term.cost)
            while waiting and self.work_left > 0:
                term, _ = waiting.popitem(last=False)
                for seed in self.seeds(term, is_bold):
                    if not term.cost or self.work_left <= 0:
                        break
                    if seed in self.futile:
                        continue
                    for changed in self.flood(*seed, patience):
                        rounds_without_gain = 0
                        nearby = (other for other, _ in self.costs.links[changed] if other.cost)
                        waiting.update(dict.fromkeys(nearby))

    def seeds(self, term: Term, is_bold: bool) -> Iterator[tuple[int, Order]]:
        seeded: Counter[Order | None] = Counter()
        for variable, view in term.members:
            key = view[self.costs.orders[variable]]
            if variable in self.costs.fixed or seeded[key] == _MOST_SEEDS:
                continue
            seeded[key] += 1
            default = row_major_order(self.costs.ranks[variable])
            orders: Iterable[Order]
            if not is_bold:
                orders = [o for key in term.keys for o in self.showing(key, variable, view)]
                if None in term.keys:
                    orders.append(default)  # every reshape can take it
            elif term.weight > 1:
                orders = islice(permutations(default), _MOST_CANDIDATES)
            else:
                return
            yield from ((variable, order) for order in orders)

    def showing(self, key: Order | None, variable: int, view: TermView) -> Iterable[Order]:
        """Return the orders, other than its own, in which a variable would show a key."""
        current = self.costs.orders[variable]
        self.work_left -= 1
        if key is None or view[current] == key or (found := view.order_for(key)) is None:
            return []
        return _placements(found, self.axes(variable) - view.axes, current)

    def flood(self, variable: int, order: Order, patience: int) -> Iterable[int]:
        """Run one flood, and return the variables it changed: none unless the cost has fallen."""
        costs, ticket = self.costs, count(1)
        seed, is_cut_short = (variable, order), False
        offers = [(0, 0, *seed)]
        offered: set[tuple[Term, Order | None]] = set()
        trail: dict[int, Order] = {}
        change = lowest = kept = 0
        while offers and len(trail) - kept < patience and self.work_left > 0:
            _, _, variable, order = heapq.heappop(offers)
            if variable in trail or costs.orders[variable] == order:
                continue
            trail[variable] = costs.orders[variable]
            change += costs.assign(variable, order)
            self.work_left -= len(costs.links[variable])
            if change < lowest:
                lowest, kept = change, len(trail)
            for term, view in costs.links[variable]:
                if len(term.keys) == 1:
                    continue
                key = view[order]
                if (term, key) in offered:
                    continue
                if all(n > patience for other_key, n in term.keys.items() if other_key != key):
                    is_cut_short = True  # too many would have to follow before a key is gone
                    continue
                offered.add((term, key))
                for other, its_view in term.members:
                    if other not in trail and other not in costs.fixed:
                        for candidate in self.showing(key, other, its_view):
                            self.work_left -= len(costs.links[other])
                            gain = costs.estimate(other, candidate)
                            heapq.heappush(offers, (gain, next(ticket), other, candidate))
        while len(trail) > kept:
            costs.assign(*trail.popitem())
        if kept:
            self.futile.clear()
        elif not (offers or is_cut_short):
            self.futile.add(seed)
        return trail


@functools.lru_cache(maxsize=1 << 14)
def _placements(effective: Order, axes: frozenset[int], like: Order) -> tuple[Order, ...]:
    """Try each place for `axes`, which have size 1 in this term but matter to another."""
    orders = [effective]
    for axis in sorted(axes):
        wider = ((*o[:at], axis, *o[at:]) for o in orders for at in range(len(o) + 1))
        orders = list(islice(wider, _MOST_CANDIDATES))
    return tuple(completed(order, like) for order in orders)
