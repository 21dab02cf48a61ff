"""`assign_layouts` checks its arguments, and runs the stages of layout assignment."""

from collections.abc import Iterable
from typing import Literal, SupportsIndex

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.hlo.collector import without_cycle_collection
from xlarray.hlo.ir import Module
from xlarray.hlo.layouts.demands import Constraint
from xlarray.hlo.layouts.graph import Graph
from xlarray.hlo.layouts.problem import Problem
from xlarray.hlo.layouts.propagation import propagate
from xlarray.hlo.layouts.rewriting import rewrite
from xlarray.hlo.layouts.rules import build_graph
from xlarray.hlo.layouts.search import minimize
from xlarray.hlo.shape_verifier import check_shapes, trust_shapes
from xlarray.shape.arguments import brief, integer


@without_cycle_collection()
def assign_layouts(
    module: Module,
    constraints: Iterable[Constraint] = (),
    *,
    strategy: Literal["minimize", "propagate"] = "minimize",
    free: Iterable[SupportsIndex | Literal["result"]] = (),
) -> Module:
    """Give a module legal layouts, with copies where those conflict.

    Args:
        module: one from before layout assignment, which has no bitcasts.
        constraints: what the back end needs, as `RowMajor` or functions of a `Demands`.
        strategy: "propagate" is XLA's algorithm. "minimize" searches for the fewest bytes moved,
            and never moves more.
        free: the entry parameters, by number, and the "result" whose layouts may be chosen. The
            others keep those of `module.entry_layout`.

    >>> module = hlo.parse("ENTRY main { x = f32[2,3]{0,1} parameter(0) y = f32[2,3] negate(x) }")
    >>> print(hlo.assign_layouts(module, free=["result"]).entry.root.shape)
    f32[2,3]{0,1}
    """
    if strategy not in ("minimize", "propagate"):
        raise InvalidValueError(f"strategy is 'minimize' or 'propagate'; got {brief(strategy)}")
    check_shapes(module, lenient=True)
    for op in module.instructions():
        if op.opcode == "bitcast":
            raise op._error(
                "a bitcast's meaning depends on layouts, so they cannot be assigned again; "
                "use a dump from before layout assignment, such as *before_optimizations.txt"
            )
    return assigned(build_graph(module, constraints, _checked_free(free, module)), strategy)


def assigned(graph: Graph, strategy: Literal["minimize", "propagate"]) -> Module:
    problem = Problem(graph)
    orders = propagate(problem)
    if strategy == "minimize":
        orders = minimize(problem, orders)
    module = rewrite(graph, [orders[variable] for variable in problem.variable_of])
    trust_shapes(module)
    return module


def _checked_free(free: Iterable[SupportsIndex | str], module: Module) -> set[int | str]:
    try:
        if isinstance(free, str | bytes):
            raise TypeError
        items = iter(free)
    except TypeError:
        raise InvalidTypeError(f"free is a list such as [0, 'result']; got {brief(free)}") from None
    name, count = "a parameter's number in free", len(module.entry.parameters)
    places = [item if isinstance(item, str) else integer(item, name, 0) for item in items]
    for place in places:
        if place != "result" and place not in range(count):
            raise InvalidValueError(
                f"free takes 'result' and the numbers of the {count} entry parameters; "
                f"got {brief(place)}"
            )
    return set(places)
