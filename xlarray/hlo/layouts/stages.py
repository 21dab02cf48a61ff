"""Tell real layouts from the placeholders that XLA prints before layout assignment."""

from xlarray.hlo.analysis.trees import arrays
from xlarray.hlo.ir import Computation, Module
from xlarray.hlo.layouts.assignment import assigned
from xlarray.hlo.layouts.checking import mismatches, unmet
from xlarray.hlo.layouts.demands import Constraint
from xlarray.hlo.layouts.graph import Graph
from xlarray.hlo.layouts.rules import build_graph


def _is_final(module: Module) -> bool:
    """Detect a schedule or a bitcast, which only the passes after layout assignment make."""
    return module._is_scheduled or any(op.opcode == "bitcast" for op in module.instructions())


def with_layouts(module: Module, constraints: list[Constraint]) -> Module:
    """Return the module itself if it has real layouts, or else a copy with layouts assigned."""
    if _is_final(module) or (module.is_assigned and _fits_its_header(module)):
        return module
    graph = build_graph(module, constraints)
    return module if _is_laid_out(graph) else assigned(graph, "minimize")


def _fits_its_header(module: Module) -> bool:
    promised, written = module.entry_layout, module.entry.program_shape
    return (promised.parameters, promised.result) == (written.parameters, written.result)


def _is_laid_out(graph: Graph) -> bool:
    if not _fits_its_header(graph.module) or any(mismatches(graph)):
        return False
    # Some back end has been at work, and it need not have had these constraints.
    has_tiles = any(node.shape.layout and node.shape.layout.tiles for node in graph.nodes)
    has_copies = any(
        op.opcode == "copy" and op.shape != op.operands[0].shape for op in graph.assigned()
    )
    return has_tiles or has_copies or not any(unmet(graph))


def with_inner_layouts(module: Module) -> set[Computation]:
    """Return the computations that kept their layouts, as fusions formed after assignment do."""
    if module.is_assigned or not _is_final(module):
        return set()
    return {
        computation
        for computation in module.computations
        if all(array.layout for op in computation.instructions for array in arrays(op.shape))
    }
