"""Convert an HloModuleProto to a `Module`."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from xlarray.errors import Error, InvalidValueError
from xlarray.hlo import attributes as declared
from xlarray.hlo.attributes import fields, readers, writers
from xlarray.hlo.attributes.attribute import Syntax, Values
from xlarray.hlo.attributes.writers import listed, quoted
from xlarray.hlo.collector import without_cycle_collection
from xlarray.hlo.ir import Computation, Instruction, Module, Path, callee_text
from xlarray.hlo.names import Names
from xlarray.hlo.opcodes import opcode_row
from xlarray.literal.literal import Literal
from xlarray.shape.algebra.comparisons import compatible
from xlarray.shape.algebra.trees import map_subshapes
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.program_shape import program_shape_from_message
from xlarray.shape.shape import Shape, layout_of, shape_from_message

Item = TypeVar("Item")
_Payloads: TypeAlias = Callable[[int], str]

_UNFIT_FOR_NAMES = re.compile(r"[^A-Za-z0-9_.\-]|^(?![A-Za-z_])")
_OPCODE = re.compile(r"[a-z][a-z0-9-]*")
# The keys are in the order of `called_computation_ids`. Any other opcode has `to_apply`.
_SINGLE_CALLEES = {
    "async-start": ("calls",),
    "fusion": ("calls",),
    "select-and-scatter": ("select", "scatter"),
    "while": ("body", "condition"),
}
_LISTED_CALLEES = {"conditional": "branch_computations", "custom-call": "called_computations"}
_MOST_AS_TEXT = 1 << 16
_ALIAS_KINDS = {1: "may-alias", 2: "must-alias"}
_TEXT = Syntax(readers.verbatim, str, str)


@dataclass(frozen=True, eq=False, repr=False)
class _Constant(Instruction):
    """This constant keeps its values, even if it is so large that it prints as `{...}`."""

    values: Literal = field(kw_only=True)

    @property
    def is_elided(self) -> bool:
        return False

    @property
    def literal(self) -> Literal:
        return self.values.convert_to_shape(self.shape)


@without_cycle_collection()
def read_module(message: Any) -> Module:
    computations: dict[int, Computation] = {}
    schedule = {each.computation_id: each.sequence for each in message.schedule.sequences}
    # Many instructions may share one large payload, which is then read once.
    payloads = functools.cache(lambda number: _payload(message.payloads, number))
    for each, name in zip(message.computations, _names(message.computations), strict=True):
        if each.id in schedule:
            _put_in_order(each.instructions, schedule[each.id].instruction_ids)
        if each.id == message.entry_computation_id:
            _note_shardings(message, each)
        computations[each.id] = _read_computation(each, name, computations, payloads)
    entry = _find(computations, message.entry_computation_id, "computation")
    tables = _tables(message.stack_frame_index)
    return Module(_name(message), tuple(computations.values()), entry, _header(message), tables)


def _header(module: Any) -> dict[str, str]:
    found = {}
    if module.HasField("schedule"):
        found["is_scheduled"] = "true"
    if aliases := module.input_output_alias.entries:
        kinds = [_ALIAS_KINDS.get(each.kind, "") for each in aliases]
        found["input_output_alias"] = writers.aliases(fields.aliases(aliases), kinds)
    if donors := module.buffer_donor.entries:
        found["buffer_donor"] = listed(f"({each.number}, {listed(each.path)})" for each in donors)
    if module.HasField("host_program_shape"):
        layout = program_shape_from_message(module.host_program_shape)
        parameters = ", ".join(map(str, layout.parameters))
        found["entry_computation_layout"] = f"{{({parameters})->{layout.result}}}"
    devices = module.device_assignment
    if devices.replica_count > 1:
        found["replica_count"] = str(devices.replica_count)
    if devices.computation_count > 1:
        found["num_partitions"] = str(devices.computation_count)
    if frontend := fields.frontend_attributes(module.frontend_attributes):
        found["frontend_attributes"] = writers.frontend_attributes(frontend)
    return found


def _note_shardings(module: Any, entry: Any) -> None:
    """Restore the shardings of parameters and root, which the partitioner moves to the module."""
    given = module.spmd_parameters_shardings
    for op in entry.instructions:
        if op.id == entry.root_id and module.spmd_output_sharding:
            op.sharding[:] = module.spmd_output_sharding
        elif op.opcode == "parameter" and 0 <= op.parameter_number < len(given):
            op.sharding[:] = [given[op.parameter_number]]


def _put_in_order(instructions: Any, ids: Iterable[int]) -> None:
    """Sort instructions by their schedule, since text has no schedule but their order."""
    positions = {number: position for position, number in enumerate(ids)}
    instructions.sort(key=lambda each: positions.get(each.id, len(positions)))


def _name(message: Any) -> str:
    return _UNFIT_FOR_NAMES.sub("_", message.name)


def _names(messages: Any) -> list[str]:
    """Return unique names, which text needs. A proto goes by ids, so its names may repeat."""
    if len({each.id for each in messages}) < len(messages):
        raise InvalidValueError("two computations, or two instructions of one, have the same id")
    given = list(map(_name, messages))
    unused, chosen = Names(given), dict[str, None]()
    for name in given:
        chosen[unused.fresh(name) if name in chosen else name] = None
    return list(chosen)


def _find(known: Mapping[int, Item], number: int, kind: str) -> Item:
    if number not in known:
        raise InvalidValueError(f"no {kind} with the id {number} comes before its use")
    return known[number]


def _read_computation(
    message: Any, name: str, computations: Mapping[int, Computation], payloads: _Payloads
) -> Computation:
    scope: dict[int, Instruction] = {}
    for each, own in zip(message.instructions, _names(message.instructions), strict=True):
        try:
            shape = shape_from_message(each.shape)
            # Layout assignment leaves the values inside a fusion without layouts.
            is_edge = each.id == message.root_id or each.opcode == "parameter"
            if is_edge or not (message.is_fusion_computation and shape.rank):
                shape = map_subshapes(shape, _with_layout)
            scope[each.id] = _read_instruction(each, own, shape, scope, computations, payloads)
        except Error as error:
            raise InvalidValueError(f"%{own}: {error}") from None
    root = _find(scope, message.root_id, "instruction")
    thread = message.execution_thread
    attributes = {} if thread in ("", "main") else {"execution_thread": quoted(thread)}
    computation = Computation(name, tuple(scope.values()), root, attributes)
    numbers = [op.parameter_number for op in computation.parameters]
    if numbers != list(range(len(numbers))):
        raise InvalidValueError(
            f"the parameters of %{name} must be numbered from 0, once each; got {brief(numbers)}"
        )
    return computation


def _read_instruction(
    message: Any,
    name: str,
    shape: Shape,
    scope: Mapping[int, Instruction],
    computations: Mapping[int, Computation],
    payloads: _Payloads,
) -> Instruction:
    if not _OPCODE.fullmatch(opcode := message.opcode):
        raise InvalidValueError(f"{brief(opcode)} is no opcode")
    operands = tuple(_find(scope, number, "instruction") for number in message.operand_ids)
    entries, callees = _attributes(message), _callees(message, operands, computations)
    entries |= {key: (_TEXT, callee_text(key, group)) for key, group in callees.items()}
    if earlier := [_find(scope, each, "instruction") for each in message.control_predecessor_ids]:
        entries["control-predecessors"] = _TEXT, f"{{{', '.join(f'%{op.name}' for op in earlier)}}}"
    if config := _backend_config(message, payloads):
        entries["backend_config"] = _TEXT, config
    if opcode == "constant":
        return _constant(name, shape, Values(entries), message.literal)
    payload = str(message.parameter_number) if opcode == "parameter" else ""
    return Instruction(name, shape, opcode, operands, Values(entries), callees, payload)


def _attributes(message: Any) -> dict[str, tuple[Syntax[Any], Any]]:
    entries = {}
    for attribute in *opcode_row(message.opcode).attributes, *declared.GENERAL:
        # A sharding of a newer XLA, which we cannot read, must not keep a module from running.
        tolerated = [InvalidValueError] if attribute is declared.SHARDING else []
        with contextlib.suppress(*tolerated):
            if (value := attribute.from_proto(message)) is not None:
                entries[attribute.key] = attribute.syntax, value
    return entries


def _callees(
    message: Any, operands: tuple[Instruction, ...], computations: Mapping[int, Computation]
) -> dict[str, tuple[Computation, ...]]:
    called = [_find(computations, each, "computation") for each in message.called_computation_ids]
    if not called or message.opcode in ("async-update", "async-done"):  # the start names it
        return {}
    is_choice = operands and operands[0].shape.element_type is PrimitiveType.PRED
    if message.opcode == "conditional" and is_choice and len(called) == 2:
        return {"true_computation": (called[0],), "false_computation": (called[1],)}
    if message.opcode in _LISTED_CALLEES:
        return {_LISTED_CALLEES[message.opcode]: tuple(called)}
    keys = _SINGLE_CALLEES.get(message.opcode, ("to_apply",))
    return {key: (callee,) for key, callee in zip(keys, called, strict=False)}


def _backend_config(message: Any, payloads: _Payloads) -> str:
    """Return the backend config as text. A large one may be stored once, in the module."""
    payload = message.backend_config_payload
    if shared := [payloads(number) for number in payload.id]:
        return shared[-1]
    config = payload.value[-1] if payload.value else message.backend_config
    return writers.json_or_quoted(config) if config else ""


def _payload(payloads: Any, number: int) -> str:
    if not 0 <= number < len(payloads):
        raise InvalidValueError(f"the module has no payload {number}")
    return writers.json_or_quoted(payloads[number]) if payloads[number] else ""


def _with_layout(path: Path, shape: Shape) -> Shape:
    return shape.replace(layout=layout_of(shape)) if shape.is_array and not shape.layout else shape


def _constant(name: str, shape: Shape, attributes: Values, data: bytes) -> Instruction:
    if not data:
        return Instruction(name, shape, "constant", (), attributes, payload="{...}")
    literal = Literal.from_proto(data)
    if not compatible(literal.shape, shape):
        raise InvalidValueError(f"the constant is {shape}, but its values are {literal.shape}")
    is_large = shape.element_count > _MOST_AS_TEXT
    text = "{...}" if is_large else literal.to_string(shape=False, oneline=True)
    return _Constant(name, shape, "constant", (), attributes, payload=text, values=literal)


def _location(message: Any) -> str:
    """Write a FileLocations row with every field, since XLA's parser requires the zeros too."""
    names = "file_name_id", "function_name_id", "line", "end_line", "column", "end_column"
    return "{" + " ".join(f"{name}={getattr(message, name)}" for name in names) + "}"


def _tables(index: Any) -> dict[str, dict[int, str]]:
    tables = {
        "FileNames": map(quoted, index.file_names),
        "FunctionNames": map(quoted, index.function_names),
        "FileLocations": map(_location, index.file_locations),
        # In text, a parent's number is one higher.
        "StackFrames": (
            f"{{file_location_id={each.file_location_id} "
            f"parent_frame_id={each.parent_frame_id + 1}}}"
            for each in index.stack_frames
        ),
    }
    if not index.stack_frames:
        return {}
    return {title: dict(enumerate(rows, 1)) for title, rows in tables.items()}
