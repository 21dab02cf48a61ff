"""An HloModuleProto as a `Module`. Importing this module loads protobuf.

A snapshot has its module in this form alone: XLA writes no text beside it unless asked to, and the
text would lack the large constants.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xlarray.errors import Error, InvalidValueError
from xlarray.hlo.evaluator.proto_attributes import Attributes, attributes_of, header_of, quoted
from xlarray.hlo.ir import Computation, Instruction, Module, Path
from xlarray.hlo.names import Names
from xlarray.literal.literal import Literal
from xlarray.shape import protos
from xlarray.shape.arguments import brief
from xlarray.shape.comparisons import compatible
from xlarray.shape.shape import Shape, layout_of
from xlarray.shape.trees import map_subshapes

Item = TypeVar("Item")

_UNFIT_FOR_NAMES = re.compile(r"[^A-Za-z0-9_.\-]|^(?![A-Za-z_])")
_OPCODE = re.compile(r"[a-z][a-z0-9-]*")
# In the order of `called_computation_ids`. Any other opcode has `to_apply`.
_SINGLE_CALLEES = {
    "async-start": ("calls",),
    "fusion": ("calls",),
    "select-and-scatter": ("select", "scatter"),
    "while": ("body", "condition"),
}
_LISTED_CALLEES = {"conditional": "branch_computations", "custom-call": "called_computations"}
_MOST_AS_TEXT = 1 << 16


@dataclass(frozen=True, eq=False, repr=False)
class _LargeConstant(Instruction):
    """Prints as `{...}`, as in XLA, but keeps its values. As text, weights would take minutes."""

    values: Literal = field(kw_only=True)

    @property
    def is_elided(self) -> bool:
        return False

    @property
    def literal(self) -> Literal:
        return self.values.convert_to_shape(self.shape)


def read_module(message: Any) -> Module:
    computations: dict[int, Computation] = {}
    schedule = {each.computation_id: each.sequence for each in message.schedule.sequences}
    for each, name in zip(message.computations, _names(message.computations), strict=True):
        if each.id in schedule:
            _put_in_order(each.instructions, schedule[each.id].instruction_ids)
        computations[each.id] = _read_computation(each, name, computations, message.payloads)
    entry = _find(computations, message.entry_computation_id, "computation")
    tables = _tables(message.stack_frame_index)
    return Module(_name(message), tuple(computations.values()), entry, header_of(message), tables)


def _put_in_order(instructions: Any, ids: Iterable[int]) -> None:
    """In text, the order of the instructions is the schedule."""
    positions = {number: position for position, number in enumerate(ids)}
    instructions.sort(key=lambda each: positions.get(each.id, len(positions)))


def _name(message: Any) -> str:
    return _UNFIT_FOR_NAMES.sub("_", message.name)


def _names(messages: Any) -> list[str]:
    """Ids tell the parts of a proto apart, so its names may repeat. Those of text may not."""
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
    message: Any, name: str, computations: Mapping[int, Computation], payloads: Any
) -> Computation:
    scope: dict[int, Instruction] = {}
    for each, own in zip(message.instructions, _names(message.instructions), strict=True):
        try:
            shape = protos.read_shape(each.shape)
            # Layout assignment leaves the values inside a fusion without layouts.
            is_edge = each.id == message.root_id or each.opcode == "parameter"
            if is_edge or not (message.is_fusion_computation and shape.rank):
                shape = map_subshapes(shape, _with_layout)
            scope[each.id] = _read_instruction(each, own, shape, scope, computations, payloads)
        except Error as error:
            raise InvalidValueError(f"%{own}: {error}") from None
    root = _find(scope, message.root_id, "instruction")
    computation = Computation(name, tuple(scope.values()), root)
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
    payloads: Any,
) -> Instruction:
    if not _OPCODE.fullmatch(opcode := message.opcode):
        raise InvalidValueError(f"{brief(opcode)} is no opcode")
    operands = tuple(_find(scope, number, "instruction") for number in message.operand_ids)
    attributes = attributes_of(message, payloads)
    if earlier := [_find(scope, each, "instruction") for each in message.control_predecessor_ids]:
        attributes["control-predecessors"] = f"{{{', '.join(f'%{op.name}' for op in earlier)}}}"
    if opcode == "constant":
        return _constant(name, shape, attributes, message.literal)
    payload = str(message.parameter_number) if opcode == "parameter" else ""
    op = Instruction(name, shape, opcode, operands, attributes, payload=payload)

    called = [_find(computations, each, "computation") for each in message.called_computation_ids]
    if called and opcode in _LISTED_CALLEES:
        return op._calling({_LISTED_CALLEES[opcode]: tuple(called)})
    keys = _SINGLE_CALLEES.get(opcode, ("to_apply",))
    return op._calling({key: (callee,) for key, callee in zip(keys, called, strict=False)})


def _with_layout(path: Path, shape: Shape) -> Shape:
    return shape.replace(layout=layout_of(shape)) if shape.is_array and not shape.layout else shape


def _constant(name: str, shape: Shape, attributes: Attributes, data: bytes) -> Instruction:
    if not data:
        return Instruction(name, shape, "constant", (), attributes, payload="{...}")
    literal = Literal.from_proto(data)
    if not compatible(literal.shape, shape):
        raise InvalidValueError(f"the constant is {shape}, but its values are {literal.shape}")
    if shape.element_count > _MOST_AS_TEXT:
        return _LargeConstant(name, shape, "constant", (), attributes, {}, "{...}", values=literal)
    text = literal.to_string(shape=False, oneline=True)
    return Instruction(name, shape, "constant", (), attributes, payload=text)


def _location(message: Any) -> str:
    """XLA's parser wants every field, zeros too."""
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
