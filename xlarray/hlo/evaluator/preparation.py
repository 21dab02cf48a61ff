"""Turn a module into programs. All that can be refused without the arguments is refused here."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from xlarray.errors import InvalidTypeError
from xlarray.hlo.asynchronous import stage_of
from xlarray.hlo.evaluator import rules
from xlarray.hlo.evaluator.custom_calls import (
    CustomCalls,
    built_in,
    call_user,
    check_custom_calls,
    target_of,
)
from xlarray.hlo.evaluator.machine.bodies import Body, body_of
from xlarray.hlo.evaluator.machine.program import Kernel, SlotProgram, Watch
from xlarray.hlo.evaluator.operations import lanes
from xlarray.hlo.evaluator.support import Needs, check_support, check_work
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.hlo.shape_verifier import check_shapes, check_tuples
from xlarray.shape.arguments import brief


class Prepared(NamedTuple):
    program: SlotProgram
    needs: Needs


_PLAIN: WeakKeyDictionary[Module, Prepared] = WeakKeyDictionary()
"""No program may hold its module, or that would never be freed."""


def prepare(
    module: Module, custom_calls: CustomCalls | None = None, watch: Watch | None = None
) -> Prepared:
    if not isinstance(module, Module):
        raise InvalidTypeError(
            f"expected a Module, from hlo.parse or hlo.load; got {brief(module)}"
        )
    functions = {} if custom_calls is None else custom_calls
    check_custom_calls(functions)
    is_plain = not (functions or watch)
    if is_plain and module in _PLAIN:
        return _PLAIN[module]
    check_tuples(module)
    needs = check_support(module, functions)
    check_shapes(module)
    check_work(module)
    prepared = Prepared(Preparation(module, functions, watch).program(module.entry), needs)
    if is_plain:
        _PLAIN[module] = prepared
    return prepared


class Preparation:
    """A preparation makes each computation's program once, for one way of running: watched, or on
    lanes.
    """

    def __init__(
        self,
        module: Module,
        custom_calls: CustomCalls,
        watch: Watch | None = None,
        plain: Preparation | None = None,
    ) -> None:
        """Prepare for lanes if `plain` is given, which is the preparation for ordinary values."""
        self.module = module
        self._custom_calls, self._watch, self._plain = custom_calls, watch, plain or self
        self._programs: dict[Computation, SlotProgram] = {}
        self._on_lanes = self if plain else Preparation(module, custom_calls, plain=self)

    def program(self, computation: Computation) -> SlotProgram:
        if computation not in self._programs:
            self._programs[computation] = SlotProgram(computation, self.kernel, self._watch)
        return self._programs[computation]

    def inner(self, computation: Computation) -> SlotProgram:
        return Preparation(self.module, self._custom_calls).program(computation)

    def kernel(self, op: Instruction) -> Kernel:
        stage = stage_of(op.opcode)
        rule = rules.STAGES[stage] if stage else rules.RULES[op.opcode]
        return rule.on_lanes(op, self) if self is self._on_lanes else rule.prepare(op, self)

    def plain_kernel(self, op: Instruction) -> Kernel:
        return self._plain.kernel(op)

    def custom_call(self, op: Instruction) -> Kernel:
        if (target := target_of(op)) in self._custom_calls:
            return partial(call_user, op, self._custom_calls[target])
        rule = built_in(op)
        assert rule is not None
        return rule(op, self)

    def body(self, computation: Computation) -> Body:
        return body_of(computation, partial(lanes.run, self._on_lanes.program(computation)))
