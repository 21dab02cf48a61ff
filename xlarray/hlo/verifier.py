"""`verify`."""

from collections.abc import Iterable

from xlarray.hlo.alias_rules import check_donations
from xlarray.hlo.ir import Module
from xlarray.hlo.layouts.checking import check_layouts
from xlarray.hlo.layouts.demands import Constraint, checked_constraints
from xlarray.hlo.layouts.rules import build_graph
from xlarray.hlo.shape_verifier import check_shapes


def verify(
    module: Module, constraints: Iterable[Constraint] = (), *, layouts: bool = False
) -> None:
    """Raise an error that names the first instruction whose shape is wrong.

    With `layouts`, or with any constraints, the layouts must also be ones that `assign_layouts`
    could have given. Those of a dump from before layout assignment seldom are.
    """
    check_shapes(module)
    constraints = checked_constraints(constraints)
    if layouts or constraints:
        check_layouts(build_graph(module, constraints))
        check_donations(module, layouts=True)
