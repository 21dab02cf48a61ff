"""`find_non_finite` finds the instruction that made a NaN or an infinity that matters."""

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xlarray.errors import Error
from xlarray.hlo.analysis.calls import CallGraph
from xlarray.hlo.asynchronous import result_path, stage_of, synchronous
from xlarray.hlo.devices import device_counts
from xlarray.hlo.evaluator.custom_calls import CustomCalls
from xlarray.hlo.evaluator.debugging.origins import (
    CLEAN,
    NonFiniteOrigin,
    Rerun,
    Shadows,
    feeding_of,
    least_of_all,
)
from xlarray.hlo.evaluator.evaluation import Evaluation, Observer, watching
from xlarray.hlo.evaluator.machine.arrays import Array, widened
from xlarray.hlo.evaluator.machine.program import Passing, Teamed, Watch, applied_alone
from xlarray.hlo.evaluator.machine.teams import Team, Trading, on_device, sharing, varies
from xlarray.hlo.evaluator.machine.values import Value, leaves, load, map_leaves, store
from xlarray.hlo.evaluator.operations import movement
from xlarray.hlo.evaluator.partitioning import Partitioning
from xlarray.hlo.evaluator.preparation import Preparation
from xlarray.hlo.ir import Instruction, Module
from xlarray.hlo.opcodes import opcode_row
from xlarray.literal.literal import Literal, unwrap, wrap
from xlarray.shape.element_types import PrimitiveType

# The opcodes that only move elements, and which of their operands those come from.
_MOVED = {
    **dict.fromkeys(("broadcast", "reshape", "transpose", "bitcast"), slice(1)),
    **dict.fromkeys(("dynamic-slice", "gather", "reverse", "slice"), slice(1)),
    **dict.fromkeys(("concatenate", "pad"), slice(None)),
    "dynamic-update-slice": slice(2),
    "select": slice(1, 3),
}
_NEVER_BLAMED = "bitcast", "broadcast", "reshape", "transpose"
_MOST_UNUSED = 16  # origins that are kept in case nothing better is found
_MOST_ABSORBED = 1000  # by one instruction; a loop that waits for a NaN to converge never ends


@dataclass(frozen=True, eq=False)
class NonFinite:
    """A `NonFinite` says where a NaN or an infinity first appears. `str()` tells it in a few lines.

    >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] sqrt(x) }")
    >>> found = hlo.find_non_finite(module, [4, -1])
    >>> found.instruction.name, found.index
    ('y', (1,))
    """

    instruction: Instruction
    """The instruction that made it."""
    operands: tuple[Literal, ...]
    """The values of that instruction's operands."""
    value: Literal
    """That instruction's result."""
    leaf: int
    """The number of the array in `value.leaves()` that has the NaN or infinity."""
    index: tuple[int, ...]
    """Its position in that array."""
    earlier_runs: int
    """How often the instruction had already run, as it does in a loop."""
    source: str | None
    """The file and line from the instruction's metadata."""
    device: int | None = None
    """The first device that makes it, if the module runs on several."""
    in_result: bool = True
    """Whether it reaches the module's result."""
    absorbed_by: Instruction | None = None
    """An instruction that turned it into an ordinary value, if it is not in the result."""

    def __str__(self) -> str:
        op, found = self.instruction, self.value.leaves()[self.leaf][self.index]
        verb = {"parameter": "is given", "constant": "holds"}.get(op.opcode, "makes")
        text = f"%{op.name} = {op.shape.without_layout()} {op.opcode} {verb} {found!s}"
        if self.index:
            text += f" at {list(self.index)}"
        if op.shape.is_tuple:
            text += f" of array {self.leaf}"
        if self.device is not None:
            text += f", on device {self.device}"
        lines = [f"{text}, in run {self.earlier_runs + 1}" if self.earlier_runs else text]
        if _is_elementwise(op):
            for operand, value in zip(op.operands, self.operands, strict=True):
                lines.append(f"  %{operand.name} is {value[self.index[: value.shape.rank]]!s}")
        if user := self.absorbed_by:
            lines.append(f"  %{user.name} ({user.opcode}) then turns it into an ordinary value")
        elif not self.in_result:
            lines.append("  it does not reach the result")
        if origin := ", ".join(filter(None, (op.metadata.get("op_name"), self.source))):
            lines.append(f"  from {origin}")
        return "\n".join(lines)


def find_non_finite(
    module: Module,
    *arguments: Any,
    custom_calls: CustomCalls | None = None,
    observe: Observer | None = None,
    infinities: bool = True,
) -> NonFinite | None:
    """Run a module, and find the instruction that made the first NaN or infinity in its result.

    Args:
        module: for one device or for many.
        arguments: as for `evaluate` or, if the module is partitioned, for `evaluate_sharded`.
        custom_calls: as for `evaluate`. If a constant is to blame, they run a second time.
        observe: as for whichever of those two takes these arguments.
        infinities: whether infinities count, as well as NaNs.

    If the result has none, it is the first that was turned into an ordinary value, as by a
    comparison, or else the first that no `select` has discarded. A bad argument is blamed on its
    parameter. The result is None if nothing is found.

    >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] sqrt(x) }")
    >>> print(hlo.find_non_finite(module, [4, -1]))
    %y = f32[2] sqrt makes nan at [1]
      %x is -1.0
    """
    plain = Evaluation(module, custom_calls)
    try:
        values, count = plain.whole_arguments(arguments), plain.needed_devices()
        watch = watching(observe)
    except Error:
        if device_counts(module).total == 1 or plain.needs.has_shard_maps:
            raise
        plain.check_count(arguments)
        partitioning = Partitioning(module)
        values = [partitioning.accept(*each) for each in enumerate(arguments)]
        count, watch = partitioning.counts.total, watching(observe, with_devices=True)
    return Search(module, custom_calls, watch, infinities).run(values, count)


def has_non_finite(value: Literal, infinities: bool) -> bool:
    shadows = Shadows(infinities)
    return any(shadows.is_bad(x).any() for x in leaves(load(unwrap(value.to_static()))))


class _Event(NamedTuple):
    """An event is one run of an instruction, on one device."""

    op: Instruction
    operands: Sequence[Value]
    value: Value
    device: int | None
    earlier_runs: int


class _Blame(NamedTuple):
    key: int
    origin: NonFiniteOrigin
    absorbed_by: Instruction | None = None


class _EndlessError(BaseException):
    """This error stops a run that may never end."""


class Search:
    def __init__(
        self,
        module: Module,
        custom_calls: CustomCalls | None,
        watch: Watch | None,
        infinities: bool,
    ) -> None:
        self.module, self.also, self.shadows = module, watch, Shadows(infinities)
        self.evaluation = Evaluation(module, custom_calls, self.watch, self.watch_trading)
        self.kernel_for = functools.cache(Preparation(module, custom_calls or {}).kernel)
        self.runs: dict[Instruction, Counter[tuple[int, ...]]] = defaultdict(Counter)
        self.absorbed: _Blame | None = None
        self.undiscarded: list[_Blame] = []
        self.absorptions: Counter[tuple[Instruction, int | None]] = Counter()
        self.reductions: Counter[tuple[Instruction, tuple[int, ...]]] = Counter()
        self.names_devices = False
        self.custom_calls, self.blames_constants = custom_calls, False
        self.first_maker: Instruction | None = None
        """The first instruction that made a bad value, even if that was later discarded."""

    def run(self, arguments: list[Value], device_count: int) -> NonFinite | None:
        self.names_devices = device_count > 1 and not self.evaluation.needs.has_shard_maps
        try:
            result = self.evaluation.result(arguments, device_count)
        except _EndlessError:
            result = None
        arrays = [x for device in range(device_count) for x in leaves(on_device(result, device))]
        found = [self.earliest(x, self.shadows.is_bad(x)) for x in arrays if self.shadows.of(x)]
        if blame := _first(found):
            return self.report(blame, in_result=True)
        if not self.blames_constants and any(self.shadows.is_bad(x).any() for x in arrays):
            # XLA may have folded a computation into a constant. Masks are not to blame for a NaN.
            has_nan = any(Shadows(infinities=False).is_bad(x).any() for x in arrays)
            again = Search(self.module, self.custom_calls, None, infinities=not has_nan)
            again.blames_constants = True
            return again.run(arguments, device_count)
        blame = self.absorbed or _first(self.undiscarded)
        return self.report(blame, in_result=False) if blame else None

    def earliest(self, x: Array, among: Any) -> _Blame | None:
        shadow = self.shadows.of(x)
        key = int(np.where(among, shadow.keys, CLEAN).min(initial=CLEAN)) if shadow else CLEAN
        return _Blame(key, shadow.origin_of(key)) if shadow and key != CLEAN else None

    def report(self, blame: _Blame, in_result: bool) -> NonFinite:
        (op, operands, value, device, earlier_runs), leaf = blame.origin.details
        sizes = list(leaves(value))[leaf].shape
        index = tuple(map(int, np.unravel_index(blame.key - blame.origin.first_key, sizes)))
        given = [wrap(store(x, each.shape)) for x, each in zip(operands, op.operands, strict=False)]
        where = leaf, index, earlier_runs, self.module.source_of(op), device, in_result
        return NonFinite(op, tuple(given), wrap(store(value, op.shape)), *where, blame.absorbed_by)

    def watch(self, op: Instruction, operands: list[Value], value: Value, team: Team) -> None:
        if self.also:
            self.also(op, operands, value, team)
        work, runs = synchronous(op), self.runs[op]
        if stage_of(op.opcode) == "start":
            for index in result_path(op):
                value = value[index]
        is_argument = op.opcode == "parameter" and op in self.module.entry.users
        # Whatever else these kernels return is an array that has been seen already.
        if is_argument or not isinstance(self.kernel_for(work), Passing | Teamed):
            operands = [] if is_argument else operands
            for device, *_ in sharing((*operands, value), team.devices):
                earlier = sum(count for devices, count in runs.items() if device in devices)
                shown = device if self.names_devices or varies(value) else None
                given = [on_device(each, device) for each in operands]
                self.follow(_Event(work, given, on_device(value, device), shown, earlier))
        runs[team.devices] += 1

    def follow(self, event: _Event) -> None:
        op, shadows = event.op, self.shadows
        inputs, outputs = list(leaves(tuple(event.operands))), list(leaves(event.value))
        keys: Sequence[Any] = [CLEAN] * len(outputs)
        if any(map(shadows.of, inputs)):
            keys = self.inherited(event, inputs, outputs)
        is_exact = op.opcode in _MOVED or _is_elementwise(op)
        known = inputs if is_exact else shadows.harmless(inputs)
        is_blamed = op.opcode not in _NEVER_BLAMED or _changes_type(op)
        if op.opcode == "constant":
            is_blamed = self.blames_constants
        for leaf, (x, its_keys) in enumerate(zip(outputs, keys, strict=True)):
            is_new = shadows.made(x, known, _is_elementwise(op)) if is_blamed else np.False_
            self.cast(x, its_keys, inputs, is_new, (event, leaf))

    def cast(self, x: Array, keys: Any, inputs: list[Array], is_new: Any, details: Any) -> None:
        if not self.shadows.of(x) and (is_new.any() or keys is not CLEAN):
            self.shadows.cast(x, keys, inputs, is_new, details)
            shadow = self.shadows.of(x)
            if shadow and (newest := shadow.origins[-1]).details is details:
                self.first_maker = self.first_maker or details[0].op
                blame = self.earliest(x, shadow.keys >= newest.first_key)
                if blame and len(self.undiscarded) < _MOST_UNUSED:
                    self.undiscarded.append(blame)

    def inherited(self, event: _Event, inputs: list[Array], outputs: list[Array]) -> Sequence[Any]:
        op, shadows = event.op, self.shadows
        if op.opcode == "select":
            # `where(isnan(x), nan, y)` passes on the NaN of x, though it chooses a constant.
            chosen = self.moved(op, inputs)
            offered = {o.first_key for s in map(shadows.of, inputs) if s for o in s.origins}
            self.undiscarded = [b for b in self.undiscarded if b.origin.first_key not in offered]
            is_renewed = (chosen == CLEAN) & np.isnan(widened(outputs[0]))
            return [np.where(is_renewed, self.least_keys(inputs), chosen)]
        if op.opcode in _MOVED and (moved := self.moved(op, inputs)) is not None:
            return [moved]
        if _is_elementwise(op):
            survives = np.True_ if _keeps_suspicion(op) else shadows.is_bad(outputs[0])
            self.absorb(event, inputs, ~survives)
            return [np.where(survives, self.least_keys(inputs), CLEAN)]

        def rerun(changed: list[Array]) -> list[Array]:
            if op.opcode == "custom-call":  # the user's may have effects, so it is run only once
                return outputs if any(shadows.is_bad(x).any() for x in changed) else []
            return list(leaves(applied_alone(self.kernel_for(op), changed)))

        keys = shadows.by_rerunning(inputs, outputs, rerun, feeding_of(op))
        if outputs and all((each == CLEAN).all() for each in keys):
            self.absorb(event, inputs, np.True_)
        return keys

    def least_keys(self, inputs: list[Array]) -> Any:
        return functools.reduce(np.minimum, map(self.shadows.keys, inputs))

    def moved(self, op: Instruction, inputs: list[Array]) -> Any:
        """Move the keys as the instruction moves elements, or return None if it regroups bits."""
        operands = list(inputs)
        operands[_MOVED[op.opcode]] = map(self.shadows.keys, inputs[_MOVED[op.opcode]])
        if op.opcode != "bitcast":
            return applied_alone(self.kernel_for(op), operands)
        sides = op.operands[0].shape, op.shape
        if sides[0].element_count != sides[1].element_count or any(
            s.element_type.bits < 8 for s in sides
        ):
            return None
        source, target = (side.replace(element_type=PrimitiveType.S64) for side in sides)
        return movement.bitcast(operands[0], source, target)

    def absorb(self, event: _Event, inputs: list[Array], where: Any) -> None:
        found = [self.earliest(x, where) for x in inputs if x.dtype != bool]
        if not (blame := _first(found)):
            return
        if not self.absorbed or blame.key < self.absorbed.key:
            self.absorbed = blame._replace(absorbed_by=event.op)
        if event.op not in self.in_open_loops:
            return
        self.absorptions[event.op, event.device] += 1
        if self.absorptions[event.op, event.device] > _MOST_ABSORBED:
            message = (
                f"the search stops before the result: %{event.op.name} has turned a NaN or an "
                f"infinity into an ordinary value {_MOST_ABSORBED:,} times, in a loop that may "
                "never end"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            raise _EndlessError

    @functools.cached_property
    def in_open_loops(self) -> set[Instruction]:
        runs = CallGraph(self.module).runs
        return {op for each in runs if runs[each].in_open_loop for op in each.instructions}

    def watch_trading(self, trading: Trading) -> None:
        op, devices, trade, brought, taken = trading
        shadows, inputs = self.shadows, list(leaves(tuple(brought)))

        def rerun(changed: list[Array]) -> list[Array]:
            remaining = iter(changed)
            values = [map_leaves(lambda _: next(remaining), value) for value in brought]
            return list(leaves(tuple(trade(values))))

        outputs = list(leaves(tuple(taken)))
        keys = self.traded(op, inputs, outputs, rerun)
        known, remaining = shadows.harmless(inputs), iter(keys)
        for device, operands, results in zip(devices, brought, taken, strict=True):
            for leaf, x in enumerate(leaves(results)):
                is_new, details = np.False_, None
                if op.callees and not shadows.of(x):  # a sum may overflow
                    is_new = shadows.made(x, known, is_elementwise=False)
                    value = results if op.shape.is_tuple else results[0]
                    event = _Event(op, operands, value, device, self.reductions[op, devices])
                    details = event, leaf
                self.cast(x, next(remaining), inputs, is_new, details)
        self.reductions[op, devices] += 1

    def traded(
        self, op: Instruction, inputs: list[Array], outputs: list[Array], rerun: Rerun
    ) -> Sequence[Any]:
        shadows = self.shadows
        if not any(map(shadows.of, inputs)):
            return [CLEAN] * len(outputs)
        if op.opcode.startswith("all-reduce"):  # it is elementwise, across devices
            count = len(op.operands)
            least = [self.least_keys(inputs[at::count]) for at in range(count)]
            return [
                np.where(shadows.is_bad(x), least[at % count], CLEAN)
                for at, x in enumerate(outputs)
            ]
        if op.callees or op.opcode == "ragged-all-to-all":
            return shadows.by_rerunning(inputs, outputs, rerun, least_of_all)
        # Counted down from CLEAN, the zeros that a device gets from nobody are clean too.
        counted_down = [np.asarray(CLEAN - shadows.keys(x)) for x in inputs]
        return [CLEAN - moved for moved in rerun(counted_down)]


def _first(found: Iterable[_Blame | None]) -> _Blame | None:
    return min(filter(None, found), key=lambda each: each.key, default=None)


def _is_elementwise(op: Instruction) -> bool:
    is_regrouping = op.opcode == "bitcast-convert" and op.shape.rank != op.operands[0].shape.rank
    return opcode_row(op.opcode).is_elementwise and not is_regrouping


def _changes_type(op: Instruction) -> bool:
    return op.opcode == "bitcast" and op.shape.element_type is not op.operands[0].shape.element_type


def _keeps_suspicion(op: Instruction) -> bool:
    """Tell whether a result that is no float still stands for one, as its bits or its `isnan`."""
    given, result = op.operands[0].shape.element_type, op.shape.element_type
    if op.opcode == "compare":
        return op.string("direction") in ("EQ", "NE")
    if result is PrimitiveType.PRED:
        return op.opcode == "is-finite" or given is PrimitiveType.PRED
    return result.is_integer and (given.is_integer or op.opcode == "bitcast-convert")
