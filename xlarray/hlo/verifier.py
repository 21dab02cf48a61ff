"""`verify` checks a module's shapes and, if asked, its layouts."""

from collections.abc import Iterable

from xlarray.hlo.ir import Module
from xlarray.hlo.layouts.checking import check_layouts
from xlarray.hlo.layouts.demands import Constraint, checked_constraints
from xlarray.hlo.layouts.rules import build_graph
from xlarray.hlo.shape_rules.aliases import check_donations
from xlarray.hlo.shape_verifier import check_shapes


def verify(
    module: Module, constraints: Iterable[Constraint] = (), *, layouts: bool = False
) -> None:
    """Raise an error that names the first instruction whose shape is wrong.

    Args:
        module: the one to check.
        constraints: as for `assign_layouts`. Giving any implies `layouts`.
        layouts: whether the layouts must also be ones that `assign_layouts` could have given.

    A dump from before layout assignment seldom passes the check of `layouts`.

    >>> hlo.verify(hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }"))
    """
    check_shapes(module)
    constraints = checked_constraints(constraints)
    if layouts or constraints:
        check_layouts(build_graph(module, constraints))
        check_donations(module, layouts=True)
