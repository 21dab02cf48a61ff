"""Find what a JAX program can change so that XLA no longer changes a layout.

A region whose only origins are entry layouts can change as a whole at no cost. If that makes an
instruction on its border free, the new entry layouts are a *remedy*.

That holds only if XLA follows them when it compiles again. XLA:CPU copies every operand that is not
row-major, so we offer no remedy that leaves an instruction with such an operand. If transposes are
the only ones, it works instead to pass the argument with its axes in the new order.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from xlarray.hlo.ir import Computation, Instruction, Path
from xlarray.hlo.layouts.graph import BY_THE_ENTRY_LAYOUT, Owner
from xlarray.hlo.layouts.orders import Order, Rearrangement, effective_order, order_of, order_text
from xlarray.hlo.layouts.tracing import Crossing, Tracer
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape, layout_of

NO_REMEDY = "We know of no change to an argument or a result that would remove it."
# These bound the work for each instruction, and so keep the total time linear.
_MOST_CHANGES = 16
_MOST_FLOODS = 8
_LONGEST_WALK = 32
_COMPUTE_NOTHING = "bitcast", "copy", "fusion", "parameter", "reshape", "transpose"


class EntryLayout(NamedTuple):
    """An entry layout is a new layout for an array of an entry parameter or, if `parameter` is
    None, of the result.
    """

    parameter: int | None
    path: Path
    layout: Layout

    def __str__(self) -> str:
        name = "the result" if self.parameter is None else f"parameter {self.parameter}"
        member = f" {order_text(self.path)}" if self.path else ""
        return f"{name}{member} as {self.layout}"


class Remedies:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.graph = tracer, tracer.graph
        self.floods: dict[int, list[tuple[dict[int, Order], bool]]] = {}
        self.objectors: dict[int, set[Instruction]] = {}
        """For each flood by its id, the instructions that would read a layout of another kind."""

    def of(self, crossing: Crossing) -> tuple[tuple[tuple[EntryLayout, ...], ...], str]:
        """Give the remedies for a change of layout, and advice in the words of JAX."""
        found, advice = [], NO_REMEDY
        for changes, objectors in self._candidates(crossing):
            if objectors <= {crossing.op}:
                found.append(changes)
            elif len(changes) == 1 and all(op.opcode == "transpose" for op in objectors):
                advice = self._reordering(changes[0]) or advice
        if found:
            advice = self._advice(found)
        if advice != NO_REMEDY and self._copies_an_argument_anyway(crossing):
            advice += "\nA plain copy then takes its place, unless the argument is donated."
        return tuple(found), advice

    def _copies_an_argument_anyway(self, crossing: Crossing) -> bool:
        """Tell whether an argument is returned or updated, which needs a copy in any layout."""
        first, last = (self._origin_nearby(node) for node in (crossing.source, crossing.target))
        is_argument = isinstance(first, Instruction) and first.opcode == "parameter"
        is_claimed = isinstance(last, Computation) or (last is not None and bool(last.aliases))
        return is_argument and is_claimed

    def _origin_nearby(self, node: int) -> Owner | None:
        """Give what dictates a node's layout, unless something is computed on the way there."""
        for _ in range(_LONGEST_WALK):
            owner = self.graph.nodes[node].owner
            if node in self.tracer.reasons:
                return owner
            if isinstance(owner, Instruction) and owner.opcode not in _COMPUTE_NOTHING:
                return None
            node = self.tracer.next_of.get(node, node)
        return None

    def _advice(self, remedies: list[tuple[EntryLayout, ...]]) -> str:
        choices = (" and ".join(map(str, changes)) for changes in remedies)
        lines = "; ".join(map(self._in_jax, remedies[0]))
        return (
            f"To remove it, lay out {', or '.join(choices)}.\nWith jax.experimental.layout: {lines}"
        )

    def _in_jax(self, change: EntryLayout) -> str:
        tiles = change.layout.tiles
        major_to_minor = change.layout.minor_to_major[::-1]
        layout = f"Layout({major_to_minor}, {tiles})" if tiles else f"Layout({major_to_minor})"
        if change.parameter is not None:
            name = self._name(change.parameter)
            return f"{name} = jax.device_put({name}, Format({layout}, {name}.sharding))"
        place = f" for result {order_text(change.path)}" if change.path else ""
        return f"jax.jit(f, out_shardings=Format({layout}, sharding)){place}"

    def _reordering(self, change: EntryLayout) -> str | None:
        if change.parameter is None or change.path or change.layout.tiles:
            return None
        name, axes = self._name(change.parameter), change.layout.minor_to_major[::-1]
        back = tuple(map(axes.index, range(len(axes))))
        return (
            f"To remove it, keep {name} with its axes in another order.\n"
            f"Pass {name}.transpose{axes}, and begin the function with "
            f"{name} = {name}.transpose{back}"
        )

    def _name(self, number: int) -> str:
        return self.graph.module.entry.parameters[number].metadata.get("op_name") or "x"

    def _shape(self, node: int) -> Shape:
        return self.graph.nodes[node].shape

    def _candidates(
        self, crossing: Crossing
    ) -> Iterator[tuple[tuple[EntryLayout, ...], set[Instruction]]]:
        """For each side, find the entry layouts with which it would be stored as the other is."""
        _, source, target, move, _ = crossing
        region_of = self.tracer.region_of
        if region_of[source] == region_of[target]:
            return
        for near, far, way in (source, target, move.reversed()), (target, source, move):
            origins = self.tracer.origins_in.get(region_of[near], [])
            if not 0 < len(origins) <= _MOST_CHANGES:
                continue
            if any(self.tracer.reasons[node] != BY_THE_ENTRY_LAYOUT for node in origins):
                continue
            order = self._across(way, order_of(self._shape(far)), far, near)
            orders = self._flood(near, order) if order is not None else None
            if orders and (changes := self._changes(origins, orders, near, far)):
                yield changes, self._objectors(orders)

    def _changes(
        self, origins: list[int], orders: dict[int, Order], near: int, far: int
    ) -> tuple[EntryLayout, ...]:
        old = self._shape(near)
        own, other = layout_of(old), layout_of(self._shape(far))
        options = "tiles", "tail_padding_alignment_in_elements", "element_size_in_bits"
        changes = {key: getattr(other, key) for key in options}
        changes = {key: value for key, value in changes.items() if value != getattr(own, key)}
        found = []
        for node in origins:
            _, owner, _, path, shape = self.graph.nodes[node]
            if changes and shape.element_type is not old.element_type:
                return ()  # another type would have other tiles, and we cannot know which
            layout = replace(layout_of(shape), minor_to_major=orders[node], **changes)
            if layout != layout_of(shape):
                number = owner.parameter_number if isinstance(owner, Instruction) else None
                found.append(EntryLayout(number, path, layout))
        return tuple(found)

    def _objectors(self, orders: dict[int, Order]) -> set[Instruction]:
        """Find the instructions that would read an operand that is not row-major."""
        if id(orders) not in self.objectors:
            found = self.objectors[id(orders)] = set()
            for node, order in orders.items():
                _, owner, operand, _, shape = self.graph.nodes[node]
                if operand is None or not isinstance(owner, Instruction):
                    continue
                axes = effective_order(shape.dimensions, order)
                if owner.opcode != "fusion" and list(axes) != sorted(axes, reverse=True):
                    found.add(owner)
        return self.objectors[id(orders)]

    def _across(
        self, move: Rearrangement | None, order: Order, start: int, end: int
    ) -> Order | None:
        if move is None:
            return order
        is_tiled = any(layout_of(self._shape(node)).tiles for node in (start, end))
        return None if is_tiled and not move.keeps_axes else move.follow(order)

    def _flood(self, start: int, order: Order) -> dict[int, Order] | None:
        """Return the region's orders if `start` has this one, or None if that would add a move."""
        floods = self.floods.setdefault(self.tracer.region_of[start], [])
        for orders, is_whole in floods:
            if orders.get(start) == order:
                return orders if is_whole else None
        if len(floods) == _MOST_FLOODS:
            return None
        orders, queue = {start: order}, [start]
        floods.append((orders, False))
        for node in queue:
            for other, move in self.tracer.links[node]:
                found = self._across(move, orders[node], node, other)
                sizes = self._shape(other).dimensions
                if found is None:
                    return None
                if other not in orders:
                    orders[other] = found
                    queue.append(other)
                elif effective_order(sizes, orders[other]) != effective_order(sizes, found):
                    return None
        floods[-1] = orders, True
        return orders
