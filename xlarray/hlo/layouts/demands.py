"""A back end adds its own constraints and propagation rules through `Demands`."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, SupportsIndex, TypeAlias

from xlarray.errors import Error, InvalidTypeError, InvalidValueError
from xlarray.hlo.analysis.trees import Tree, leaves
from xlarray.hlo.ir import Instruction
from xlarray.hlo.layouts.graph import Graph, Pin, Suggestion
from xlarray.hlo.layouts.orders import Order
from xlarray.hlo.opcodes import KERNELS, is_known, unknown_opcode
from xlarray.shape.arguments import brief, check_callable, integer
from xlarray.shape.layout import Layout, LayoutLike, as_layout
from xlarray.shape.shape import Shape, layout_of

_Whole: TypeAlias = SupportsIndex | Literal["result"]
Place: TypeAlias = _Whole | tuple[_Whole, *tuple[SupportsIndex, ...]]


class Demands:
    """A constraint is called with one of these for each instruction outside fusions, except copies.

    A *place* is an operand's number or "result". Of a tuple it means every array, and
    `("result", 1, 0)` means member 0 of member 1.

    >>> module = hlo.parse('''HloModule m, is_scheduled=true
    ... ENTRY main { x = f32[2,3]{1,0} parameter(0)  y = f32[2,3]{0,1} copy(x) }''')
    >>> seen = []
    >>> _ = hlo.assign_layouts(module, [lambda demands: seen.append(demands.instruction.name)])
    >>> seen
    ['x']
    """

    def __init__(self, graph: Graph, instruction: Instruction, reason: str, claimed: set[int]):
        self._graph = graph
        self._instruction = instruction
        self._reason = reason
        self._claimed = claimed

    @property
    def instruction(self) -> Instruction:
        """Return the instruction that the constraint is asked about."""
        return self._instruction

    def require(self, place: Place, layout: LayoutLike) -> None:
        """The place must have this layout. "K" is the order that it has in the input.

        >>> def column_major_dots(demands):
        ...     if demands.instruction.opcode == "dot":
        ...         demands.require("result", "F")
        """
        pins = self._pins(place, layout)
        self._graph.pins += pins
        self._claimed.update(pin.node for pin in pins)

    def prefer(self, place: Place, layout: LayoutLike) -> None:
        """The place should have this order, unless a requirement or a saving says otherwise.

        >>> def row_major_weights(demands):
        ...     if demands.instruction.opcode == "dot":
        ...         demands.prefer(1, "C")
        """
        self._graph.preferences += self._pins(place, layout)

    def tie(self, *places: Place) -> None:
        """The arrays of these places must have one order, whichever it is.

        >>> def keeps_its_order(demands):
        ...     if demands.instruction.opcode == "custom-call":
        ...         demands.tie(0, "result")
        """
        nodes = [node for place in places for node in leaves(self._tree(place))]
        ranks = sorted({self._graph.nodes[node].shape.rank for node in nodes})
        if len(ranks) > 1:
            raise self._instruction._error(f"arrays of ranks {ranks} cannot share a layout")
        nodes.sort(key=lambda node: self._graph.nodes[node].operand is None)
        self._graph.ties += [(node, nodes[-1]) for node in nodes[:-1]]
        self._claimed.update(nodes)

    def propagate(
        self, source: Place, target: Place, rule: Callable[[Layout], LayoutLike | None]
    ) -> None:
        """When propagation reaches `source` first, `target` gets `rule(layout)`, unless None.

        >>> def follows_its_operand(demands):
        ...     if demands.instruction.opcode == "custom-call":
        ...         demands.propagate(0, "result", lambda layout: layout)
        """
        check_callable(rule, "rule")
        start, end = self._tree(source), self._tree(target)
        if not (isinstance(start, int) and isinstance(end, int)):
            raise self._instruction._error("a propagation rule goes from one array to one array")

        def derive(order: Order) -> Order | None:
            layout = rule(Layout(order))
            return None if layout is None else self._layout(end, layout).minor_to_major

        self._graph.suggestions.append(Suggestion(start, end, derive))

    def _pins(self, place: Place, spelling: LayoutLike) -> list[Pin]:
        layouts = {node: self._layout(node, spelling) for node in leaves(self._tree(place))}
        return [
            Pin(node, layout, self._reason, has_options(layout)) for node, layout in layouts.items()
        ]

    def _layout(self, node: int, spelling: LayoutLike) -> Layout:
        shape = self._graph.nodes[node].shape
        try:
            if isinstance(spelling, str):
                return _known_layout(shape, spelling)
            return _layout_for(shape, spelling)
        except Error as error:
            raise type(error)(f"{self._graph.describe(node)}: {error}") from None

    def _tree(self, place: Place) -> Tree:
        op = self._instruction
        steps = place if isinstance(place, tuple) and place else (place,)
        name = f"%{op.name} ({op.opcode}): a number in a place"
        whole, *path = (s if isinstance(s, str) else integer(s, name, 0) for s in steps)
        if whole == "result":
            tree = self._graph.values[op]
        elif isinstance(whole, int) and whole < len(op.operands):
            tree = self._graph.use(op, whole)
        else:
            raise op._error(
                f"a place is 'result' or the number of one of {len(op.operands)} operands; "
                f"got {brief(place)}"
            )
        for index in path:
            if isinstance(tree, int) or index not in range(len(tree)):
                raise op._error(f"the place {brief(place)} names no member of a tuple")
            tree = tree[int(index)]
        return tree


Constraint: TypeAlias = Callable[[Demands], object]


def _layout_for(shape: Shape, spelling: LayoutLike) -> Layout:
    layout = as_layout(spelling, shape.rank, shape.replace(layout="K").layout)
    return layout_of(shape.replace(layout=layout))


_known_layout = functools.lru_cache(maxsize=4096)(_layout_for)


@functools.lru_cache(maxsize=4096)
def has_options(layout: Layout) -> bool:
    return ":" in str(layout)


@dataclass(frozen=True, init=False)
class RowMajor:
    """This constraint gives its opcodes row-major operands and results.

    By default they are those that XLA:CPU treats so: dot, convolution, gather, sort and their like.
    A custom call with `operand_layout_constraints` keeps the layouts that it states.

    >>> module = hlo.parse("ENTRY main { x = f32[2,3]{0,1} parameter(0) y = f32[2,3] negate(x) }")
    >>> assigned = hlo.assign_layouts(module, [hlo.RowMajor({"negate"})])
    >>> print(assigned.instruction("y").operands[0].shape)
    f32[2,3]{1,0}
    """

    opcodes: frozenset[str]
    """The opcodes that it constrains."""

    def __init__(self, opcodes: Iterable[str] | None = None) -> None:
        opcodes = KERNELS if opcodes is None else opcodes
        if isinstance(opcodes, str) or not isinstance(opcodes, Iterable):
            raise InvalidTypeError(f"expected opcodes such as {{'dot'}}; got {brief(opcodes)}")
        names = list(opcodes)
        for name in names:
            if not (isinstance(name, str) and is_known(name)):
                raise InvalidValueError(unknown_opcode(str(name)))
        object.__setattr__(self, "opcodes", frozenset(names))

    def __call__(self, demands: Demands) -> None:
        op = demands.instruction
        if op.opcode in self.opcodes and "operand_layout_constraints" not in op.attributes:
            for number in range(len(op.operands)):
                demands.require(number, "C")
            demands.require("result", "C")


def checked_constraints(constraints: Iterable[Constraint]) -> list[Constraint]:
    if not isinstance(constraints, Iterable):
        raise InvalidTypeError(f"constraints must be a list; got {brief(constraints)}")
    checked = list(constraints)
    for constraint in checked:
        check_callable(constraint, "a constraint")
    return checked
