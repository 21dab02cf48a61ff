"""Find where in the user's program an instruction or an array comes from.

An array is charged to the instruction that computes it. That is often not the one that holds it:
a fusion has many results, a scan stacks what its body makes, and XLA combines collectives. So we
walk back through whatever only passes an array on.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from xlarray.hlo.analysis.calls import CallGraph
from xlarray.hlo.analysis.dataflow import PASSING
from xlarray.hlo.analysis.op_names import Phase, phase_of, scope_of
from xlarray.hlo.ir import Computation, Instruction, Path
from xlarray.hlo.opcodes import opcode_row

_LONGEST_WALK = 64  # This bound keeps the analysis linear in the module's size.
_MOVES = "broadcast", "copy", "dynamic-slice", "reshape", "slice", "transpose"
_SCANS_HELPER = re.compile(r"/body/jit\(dynamic_(?:update_)?index_in_dim\)/")
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_ANONYMOUS = re.compile(r"\.<\w+>")


class Provenance(NamedTuple):
    source: str | None = None
    """The source line, as in `model.py:12`."""
    scope: str | None = None
    phase: Phase | None = None
    function: str | None = None
    """The function that contains the source line."""
    caller: str | None = None
    """The nearest calling line outside installed libraries, as in `model.py:30 in block`."""
    stacked_by: str | None = None
    """The line of the scan that keeps one such array for each trip."""


class Place(NamedTuple):
    """A place is one array of an instruction's result."""

    instruction: Instruction
    computation: Computation
    path: Path = ()


class Provenances:
    def __init__(self, calls: CallGraph) -> None:
        self._calls, self._module = calls, calls.module
        self._frames: dict[str | None, tuple[str | None, str | None]] = {}
        self._loops: dict[Computation, Instruction | None] = {}
        self._prefixes: dict[Computation, str] = {}
        for computation in reversed(self._module.computations):
            caller = calls.only_caller(computation)
            home = calls.home[caller] if caller else None
            if caller and caller.opcode == "while":
                self._loops[computation] = caller
            else:
                self._loops[computation] = self._loops[home] if home else None
            # Until XLA has inlined a call, the names inside it lack those of the call itself.
            if caller and home and caller.opcode == "call":
                self._prefixes[computation] = self._op_name(caller, home)[:1000] + "/"

    @cached_property
    def has_metadata(self) -> bool:
        return any("metadata" in op.attributes for op in self._module.instructions())

    def of(self, op: Instruction, computation: Computation) -> Provenance:
        """Describe an instruction. One that XLA added has no metadata, so neighbours supply it."""
        is_argument = op.opcode == "parameter" and computation is self._module.entry
        if is_argument or not self.has_metadata:
            return Provenance(self._module.source_of(op))
        placed, op_name = None, ""
        for each, home in self._with_neighbours(op, computation):
            if not placed and self._module.source_of(each):
                placed = each
            if "/" not in op_name:
                op_name = self._op_name(each, home)
            if placed and "/" in op_name:
                break
        function, caller = self._function_and_caller(placed) if placed else (None, None)
        source = self._module.source_of(placed) if placed else None
        return Provenance(source, scope_of(op_name), phase_of(op_name), function, caller)

    def of_array(self, place: Place) -> Provenance | None:
        """Describe what computes an array, or return None for an argument, constant or iota."""
        if not self.has_metadata:
            return None
        *before, (op, computation, _) = self.trail(place)
        if op.opcode == "parameter" or not op.operands:
            return None
        found = self.of(op, computation)
        for step in before:
            if step.instruction.opcode == "dynamic-slice":  # A later loop reads one trip's array.
                return found._replace(phase=self.of(step.instruction, step.computation).phase)
            if self.is_stacking(step) and (loop := self._loops[step.computation]):
                return found._replace(stacked_by=self._module.source_of(loop))
        return found

    def trail(self, place: Place) -> list[Place]:
        """List the places that an array has been in, back to the one where it is computed."""
        trail = [place]
        while len(trail) < _LONGEST_WALK and (earlier := self._before(trail[-1])):
            trail.append(earlier)
        return trail

    def is_stacking(self, place: Place) -> bool:
        """Tell whether this is a scan's own write of one trip's array into a stack of them."""
        op, computation, _ = place
        if op.opcode != "dynamic-update-slice" or not self._loops[computation]:
            return False
        is_one_trip = op.operands[1].shape.dimensions == (1, *op.shape.dimensions[1:])
        return is_one_trip and self._is_bookkeeping(op, computation)

    def _before(self, place: Place) -> Place | None:
        op, computation, path = place
        if op.opcode == "parameter":
            return self._passed_in(place)
        if op.opcode in ("fusion", "call", "while", "async-start"):
            key = {"call": "to_apply", "while": "body"}.get(op.opcode, "calls")
            inner = path[1:] if op.opcode == "async-start" else path
            return Place(op.callee(key).root, op.callee(key), inner)
        if op.opcode == "get-tuple-element":
            return Place(op.operands[0], computation, (op.integer("index"), *path))
        if op.opcode in PASSING:
            return Place(op.operands[0], computation, path)
        if op.opcode == "tuple" or is_combined(op):
            if op.opcode.endswith("-start") and op.opcode != "all-reduce-start":
                path = path[1:]
            is_member = path and path[0] < len(op.operands)
            return Place(op.operands[path[0]], computation, path[1:]) if is_member else None
        if self.is_stacking(place):
            return Place(op.operands[1], computation)
        if op.opcode in _MOVES:
            is_filling = op.opcode == "broadcast" and not op.operands[0].shape.rank
            if is_filling or self._is_bookkeeping(op, computation):
                return Place(op.operands[0], computation, path)
        return None

    def _passed_in(self, place: Place) -> Place | None:
        parameter, computation, path = place
        if not (caller := self._calls.only_caller(computation)):
            return None
        if caller.opcode == "while":
            body = caller.callee("body")
            if path and not is_invariant(body, path[0]):
                return Place(body.root, body, path)  # The previous trip made it.
        elif caller.opcode not in ("fusion", "call", "async-start"):
            return None
        return Place(caller.operands[parameter.parameter_number], self._calls.home[caller], path)

    def _is_bookkeeping(self, op: Instruction, computation: Computation) -> bool:
        """Tell whether XLA or a scan added an instruction: it has no line, or the scan's."""
        # JAX traces these helpers once for each shape, so they may have an earlier scan's line.
        if _SCANS_HELPER.search(op.metadata.get("op_name", "")):
            return True
        source, loop = self._module.source_of(op), self._loops[computation]
        return source is None or (loop is not None and source == self._module.source_of(loop))

    def _op_name(self, op: Instruction, computation: Computation) -> str:
        name = op.metadata.get("op_name", "")
        if not name or name.startswith(("jit(", "pjit(")):
            return name
        return self._prefixes.get(computation, "") + name

    def _with_neighbours(
        self, op: Instruction, computation: Computation
    ) -> Iterator[tuple[Instruction, Computation]]:
        yield op, computation
        for callee in op.callees.get("calls", ()):
            yield from ((each, callee) for each in reversed(callee.instructions))
        for each in *computation.users[op][:1], *op.operands[:4]:
            yield each, computation
        if caller := self._calls.callers.get(computation):
            yield caller, self._calls.home[caller]

    def _function_and_caller(self, op: Instruction) -> tuple[str | None, str | None]:
        frame = op.metadata.get("stack_frame_id")
        if frame not in self._frames:
            stack = list(islice(self._module._stack(frame), _LONGEST_WALK))
            callers = (
                f"{line} in {_plain(name)}" if name else line
                for line, name in stack
                if line != stack[0][0] and not _LIBRARY.search(line)
            )
            function = _plain(stack[0][1]) if stack else ""
            self._frames[frame] = function or None, next(callers, None)
        return self._frames[frame]


def is_invariant(body: Computation, index: int) -> bool:
    """Tell whether a loop's body hands on a member of its state as it is."""
    if body.root.opcode != "tuple":
        return body.root.opcode == "parameter"
    op = body.root.operands[index]
    is_member = op.opcode == "get-tuple-element" and op.operands[0].opcode == "parameter"
    return is_member and op.integer("index") == index


def is_combined(op: Instruction) -> bool:
    """Tell whether XLA has made one collective of several, so that result i is of operand i."""
    kind = op.opcode.removesuffix("-start")
    is_paired = opcode_row(kind).is_collective and "all-to-all" not in kind
    return is_paired and len(op.operands) > 1


def _plain(function: str) -> str:
    """Name a lambda or a comprehension after the function around it."""
    return _ANONYMOUS.sub("", function)
