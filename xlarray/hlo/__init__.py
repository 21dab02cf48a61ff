"""HLO programs: read, verify, assign layouts, explain and evaluate."""

from typing import TYPE_CHECKING

from xlarray.hlo.evaluator.debugging.non_finite import NonFinite, find_non_finite
from xlarray.hlo.evaluator.evaluation import evaluate
from xlarray.hlo.formats.loading import load, parse
from xlarray.hlo.formats.snapshots import Snapshot, load_snapshot
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.hlo.layouts.assignment import assign_layouts
from xlarray.hlo.layouts.demands import Demands, RowMajor
from xlarray.hlo.report.explanation import Explanation, explain
from xlarray.hlo.report.memory import memory
from xlarray.hlo.report.traffic import collectives, flops
from xlarray.hlo.simplifier import simplify
from xlarray.hlo.verifier import verify
from xlarray.names import lazy_names

__all__ = [
    "Computation",
    "Demands",
    "Explanation",
    "Instruction",
    "Module",
    "NonFinite",
    "RowMajor",
    "Snapshot",
    "assign_layouts",
    "collectives",
    "evaluate",
    "evaluate_sharded",
    "explain",
    "find_non_finite",
    "flops",
    "load",
    "load_snapshot",
    "memory",
    "parse",
    "simplify",
    "verify",
]

# This one needs the runtime too, so it lives in a room above both, and only its name is here.
if TYPE_CHECKING:
    from xlarray.sharded import evaluate_sharded
else:
    __getattr__, __dir__ = lazy_names(__name__, {"evaluate_sharded": ".sharded"})
