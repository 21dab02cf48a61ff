"""`Analysis` holds the analyses of one module, and makes each when it is first needed."""

from functools import cached_property

from xlarray.hlo.analysis.calls import CallGraph
from xlarray.hlo.analysis.dataflow import Flow, flows_of
from xlarray.hlo.analysis.liveness import Liveness
from xlarray.hlo.analysis.provenance import Provenances
from xlarray.hlo.analysis.scans import Restacking, find_restackings
from xlarray.hlo.ir import Computation, Module
from xlarray.hlo.shape_verifier import check_shapes


class Analysis:
    def __init__(self, module: Module) -> None:
        check_shapes(module, lenient=True)
        self.module = module

    @cached_property
    def calls(self) -> CallGraph:
        return CallGraph(self.module)

    @cached_property
    def provenances(self) -> Provenances:
        return Provenances(self.calls)

    @cached_property
    def restackings(self) -> list[Restacking]:
        return list(find_restackings(self.calls, self.provenances))

    @cached_property
    def flows(self) -> dict[Computation, Flow]:
        return flows_of(self.module)

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.module, self.flows)
