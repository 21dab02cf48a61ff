"""HLO programs: read, verify, assign layouts, explain and evaluate."""

from typing import TYPE_CHECKING

from xlarray.names import lazy_names

_MODULES = {
    **dict.fromkeys(("Computation", "Instruction", "Module"), "ir"),
    **dict.fromkeys(("Demands", "RowMajor"), "layouts.demands"),
    **dict.fromkeys(("Explanation", "explain"), "report.explanation"),
    **dict.fromkeys(("NonFinite", "find_non_finite"), "evaluator.debugging.non_finite"),
    **dict.fromkeys(("Snapshot", "load_snapshot"), "formats.snapshots"),
    **dict.fromkeys(("collectives", "flops"), "report.traffic"),
    **dict.fromkeys(("load", "parse"), "formats.loading"),
    "assign_layouts": "layouts.assignment",
    "evaluate": "evaluator.evaluation",
    "evaluate_sharded": ".sharded",  # It needs the runtime too, so it lies outside this package.
    "memory": "report.memory",
    "simplify": "layouts.simplifier",
    "verify": "verifier",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from xlarray.hlo.evaluator.debugging.non_finite import NonFinite as NonFinite
    from xlarray.hlo.evaluator.debugging.non_finite import find_non_finite as find_non_finite
    from xlarray.hlo.evaluator.evaluation import evaluate as evaluate
    from xlarray.hlo.formats.loading import load as load
    from xlarray.hlo.formats.loading import parse as parse
    from xlarray.hlo.formats.snapshots import Snapshot as Snapshot
    from xlarray.hlo.formats.snapshots import load_snapshot as load_snapshot
    from xlarray.hlo.ir import Computation as Computation
    from xlarray.hlo.ir import Instruction as Instruction
    from xlarray.hlo.ir import Module as Module
    from xlarray.hlo.layouts.assignment import assign_layouts as assign_layouts
    from xlarray.hlo.layouts.demands import Demands as Demands
    from xlarray.hlo.layouts.demands import RowMajor as RowMajor
    from xlarray.hlo.layouts.simplifier import simplify as simplify
    from xlarray.hlo.report.explanation import Explanation as Explanation
    from xlarray.hlo.report.explanation import explain as explain
    from xlarray.hlo.report.memory import memory as memory
    from xlarray.hlo.report.traffic import collectives as collectives
    from xlarray.hlo.report.traffic import flops as flops
    from xlarray.hlo.verifier import verify as verify
    from xlarray.sharded import evaluate_sharded as evaluate_sharded
else:
    __getattr__, __dir__ = lazy_names(__name__, _MODULES)
