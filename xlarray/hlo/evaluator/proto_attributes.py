"""The attributes of a module's proto and of its instructions, as the text that the IR keeps.

Each opcode that the evaluator runs has a row, if it has attributes. Hints that change no value and
no layout, such as `indices_are_sorted`, are left out.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from google.protobuf.text_encoding import CEscape

from xlarray.errors import InvalidValueError
from xlarray.shape import protos
from xlarray.shape.arguments import brief
from xlarray.shape.hlo_sharding import HloSharding

Attributes: TypeAlias = dict[str, str]

_FFT_TYPES = dict(enumerate(["FFT", "IFFT", "RFFT", "IRFFT"]))
_ALIAS_KINDS = {1: ", may-alias", 2: ", must-alias"}


def header_of(module: Any) -> Attributes:
    found = {}
    if module.HasField("schedule"):
        found["is_scheduled"] = "true"
    if aliases := module.input_output_alias.entries:
        found["input_output_alias"] = _aliases(aliases)
    if donors := module.buffer_donor.entries:
        found["buffer_donor"] = _listed(f"({each.number}, {_listed(each.path)})" for each in donors)
    if module.HasField("host_program_shape"):
        layout = protos.read_program_shape(module.host_program_shape)
        parameters = ", ".join(map(str, layout.parameters))
        found["entry_computation_layout"] = f"{{({parameters})->{layout.result}}}"
    return found


def attributes_of(op: Any, payloads: Sequence[bytes]) -> Attributes:
    found = _ROWS[op.opcode](op) if op.opcode in _ROWS else {}
    found |= _placement(op)
    if op.metadata.ListFields():
        found["metadata"] = record(op.metadata)
    if config := _backend_config(op, payloads):
        found["backend_config"] = quoted(config)
    return found


def quoted(text: str | bytes) -> str:
    return f'"{CEscape(text if isinstance(text, bytes) else text.encode(), as_utf8=False)}"'


def record(message: Any) -> str:
    """`{op_name="add" source_line=3}`."""
    fields = (
        f"{field.name}={quoted(value) if isinstance(value, str) else value}"
        for field, value in message.ListFields()
    )
    return f"{{{' '.join(fields)}}}"


def _placement(op: Any) -> Attributes:
    """What layout assignment and the simplifier must respect."""
    found = {}
    if op.channel_id:
        found["channel_id"] = str(op.channel_id)
    if op.is_host_transfer:
        found["is_host_transfer"] = "true"
    if op.HasField("outfeed_shape"):
        found["outfeed_shape"] = str(protos.read_shape(op.outfeed_shape))
    if op.constrain_layout and op.opcode == "custom-call":
        shapes = map(protos.read_shape, op.operand_shapes_with_layout)
        found["operand_layout_constraints"] = _listed(shapes)
    elif op.constrain_layout:
        found["constrain_layout"] = "true"
    if op.output_operand_aliasing:
        found["output_to_operand_aliasing"] = _aliases(op.output_operand_aliasing)
    for sharding in op.sharding:
        # One that we cannot read, as over a named mesh, must not keep the module from running.
        with contextlib.suppress(InvalidValueError):
            found["sharding"] = str(HloSharding.from_proto(sharding))
    return found


def _aliases(entries: Iterable[Any]) -> str:
    return _listed(
        f"{_listed(each.result_path)}: "
        f"({each.number}, {_listed(each.path)}{_ALIAS_KINDS.get(each.kind, '')})"
        for each in entries
    )


def _backend_config(op: Any, payloads: Sequence[bytes]) -> bytes:
    """A large one may be stored once, in the module."""
    payload = op.backend_config_payload
    if not all(0 <= number < len(payloads) for number in payload.id):
        raise InvalidValueError(f"the module has no payload {brief(list(payload.id))}")
    config: bytes = [op.backend_config, *payload.value, *map(payloads.__getitem__, payload.id)][-1]
    return config


def _word(text: str) -> str:
    if not (text.isascii() and text.isalnum()):
        raise InvalidValueError(f"expected a word; got {brief(text)}")
    return text


def _listed(items: Iterable[object]) -> str:
    return f"{{{','.join(map(str, items))}}}"


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _per_axis(axes: Iterable[Any], *fields: str) -> str:
    return "x".join("_".join(str(getattr(axis, name)) for name in fields) for axis in axes)


def _dimensions(op: Any) -> Attributes:
    return {"dimensions": _listed(op.dimensions)}


def _dimension_numbers(numbers: Any) -> Attributes:
    values = {field.name: getattr(numbers, field.name) for field in numbers.DESCRIPTOR.fields}
    return {
        name: str(value) if isinstance(value, int) else _listed(value)
        for name, value in values.items()
        if value or "batch" not in name
    }


def _compare(op: Any) -> Attributes:
    order = {"type": "TOTALORDER"} if op.comparison_type == "TOTALORDER" else {}
    return {"direction": _word(op.comparison_direction), **order}


def _slice(op: Any) -> Attributes:
    ranges = (f"[{each.start}:{each.limit}:{each.stride}]" for each in op.slice_dimensions)
    return {"slice": f"{{{', '.join(ranges)}}}"}


def _pad(op: Any) -> Attributes:
    axes = op.padding_config.dimensions
    return {"padding": _per_axis(axes, "low", "high", "interior")} if axes else {}


def _window(op: Any) -> Attributes:
    if not (axes := op.window.dimensions):
        return {}
    fields = {name: _per_axis(axes, name) for name in ("size", "stride")}
    fields["pad"] = _per_axis(axes, "low", "high")
    for name, default in ("lhs_dilate", 1), ("rhs_dilate", 1), ("rhs_reversal", 0):
        if any(getattr(axis, name) != default for axis in axes):
            fields[name] = _per_axis(axes, name)
    return {"window": f"{{{' '.join(map('='.join, fields.items()))}}}"}


def _convolution(op: Any) -> Attributes:
    numbers = op.convolution_dimension_numbers

    def labels(array: str, letters: str) -> str:
        found = {getattr(numbers, f"{array}_{letter}"): letter for letter in letters}
        found |= {axis: str(i) for i, axis in enumerate(getattr(numbers, f"{array}_spatial"))}
        return "".join(found.get(axis, "?") for axis in range(len(found)))

    text = f"{labels('input', 'bf')}_{labels('kernel', 'io')}->{labels('output', 'bf')}"
    counts = {key: getattr(op, key) for key in ("feature_group_count", "batch_group_count")}
    groups = {key: str(count) for key, count in counts.items() if count > 1}
    return {**_window(op), "dim_labels": text, **groups}


def _custom_call(op: Any) -> Attributes:
    effect = {"custom_call_has_side_effect": "true"} if op.custom_call_has_side_effect else {}
    return {"custom_call_target": quoted(op.custom_call_target), **effect}


_ROWS: dict[str, Callable[[Any], Attributes]] = {
    **dict.fromkeys(("broadcast", "concatenate", "get-dimension-size", "map"), _dimensions),
    **dict.fromkeys(("reduce", "reverse", "transpose"), _dimensions),
    "compare": _compare,
    "convolution": _convolution,
    "custom-call": _custom_call,
    "dot": lambda op: _dimension_numbers(op.dot_dimension_numbers),
    "dynamic-slice": lambda op: {"dynamic_slice_sizes": _listed(op.dynamic_slice_sizes)},
    "fft": lambda op: {
        "fft_type": _FFT_TYPES.get(op.fft_type, str(op.fft_type)),
        "fft_length": _listed(op.fft_length),
    },
    "fusion": lambda op: {"kind": _word(op.fusion_kind)},
    "gather": lambda op: {
        **_dimension_numbers(op.gather_dimension_numbers),
        "slice_sizes": _listed(op.gather_slice_sizes),
    },
    "get-tuple-element": lambda op: {"index": str(op.tuple_index)},
    "iota": lambda op: {"iota_dimension": str(max(op.dimensions, default=0))},
    "pad": _pad,
    "reduce-precision": lambda op: {
        "exponent_bits": str(op.exponent_bits),
        "mantissa_bits": str(op.mantissa_bits),
    },
    "reduce-window": _window,
    "scatter": lambda op: _dimension_numbers(op.scatter_dimension_numbers),
    "select-and-scatter": _window,
    "slice": _slice,
    "sort": lambda op: {**_dimensions(op), "is_stable": _flag(op.is_stable)},
    "topk": lambda op: {"k": str(op.k), "largest": _flag(op.largest)},
}
