"""Take each kind of attribute value from the fields of an HloInstructionProto.

None stands for an absent attribute. Attributes that nothing interprets are taken as text.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from xlarray.errors import InvalidValueError
from xlarray.hlo.attributes import writers
from xlarray.hlo.attributes.readers import (
    KEY,
    Alias,
    AxisPadding,
    ConvolutionAxes,
    Range,
    WindowAxis,
)
from xlarray.shape.arguments import MAX_NESTING, brief
from xlarray.shape.shape import Shape, shape_from_message
from xlarray.shape.sharding.hlo_sharding import HloSharding

_PRECISIONS = "default", "high", "highest"
_WORD = re.compile(r"\w*", re.ASCII)


def word(text: str) -> str:
    if not _WORD.fullmatch(text):
        raise InvalidValueError(f"expected a word; got {brief(text)}")
    return text


def enum_name(names: Sequence[str], number: int) -> str:
    """Return an enum value's name, or its number if only a newer XLA has that value."""
    return names[number] if 0 <= number < len(names) else str(number)


def last(values: Sequence[Any]) -> Any:
    return values[-1] if values else None


def shape(message: Any) -> Shape | None:
    return shape_from_message(message) if message.element_type else None


def layout_constraints(op: Any) -> tuple[Shape, ...] | None:
    if not op.constrain_layout:
        return None
    return tuple(map(shape_from_message, op.operand_shapes_with_layout))


def sharding(serialized: Sequence[bytes]) -> HloSharding | None:
    return HloSharding.from_proto(serialized[-1]) if serialized else None


def metadata(message: Any) -> dict[str, str]:
    return {field.name: str(value) for field, value in message.ListFields()}


def frontend_attributes(message: Any) -> dict[str, str]:
    for entry in message.entries:
        if not KEY.fullmatch(entry.key):
            raise InvalidValueError(f"{brief(entry.key)} cannot name a frontend attribute")
    return {entry.key: entry.value for entry in message.entries}


def aliases(entries: Iterable[Any]) -> tuple[Alias, ...]:
    return tuple(Alias(tuple(each.result_path), each.number, tuple(each.path)) for each in entries)


def ranges(entries: Iterable[Any]) -> tuple[Range, ...]:
    return tuple(Range(each.start, each.limit, each.stride) for each in entries)


def padding(axes: Iterable[Any]) -> tuple[AxisPadding, ...]:
    return tuple(AxisPadding(axis.low, axis.high, axis.interior) for axis in axes)


def pairs(entries: Iterable[Any]) -> tuple[tuple[int, ...], ...]:
    return tuple((each.source, each.target) for each in entries)


def window(axes: Iterable[Any]) -> tuple[WindowAxis, ...]:
    found = []
    for axis in axes:
        dilations = axis.lhs_dilate, axis.rhs_dilate
        if min(axis.size, axis.stride, *dilations) < 1:
            raise InvalidValueError("a window's sizes, strides and dilations must be positive")
        edges = axis.low, axis.high
        found.append(
            WindowAxis(axis.size, axis.stride, *edges, *dilations, bool(axis.rhs_reversal))
        )
    return tuple(found)


def convolution_axes(numbers: Any) -> ConvolutionAxes | None:
    if not numbers.ListFields():
        return None
    axes = ConvolutionAxes(
        (numbers.input_b, numbers.input_f, *numbers.input_spatial),
        (numbers.kernel_i, numbers.kernel_o, *numbers.kernel_spatial),
        (numbers.output_b, numbers.output_f, *numbers.output_spatial),
    )
    if len(set(map(len, axes))) > 1:
        raise InvalidValueError("a convolution's arrays must have as many spatial axes each")
    return axes


def comparison_type(text: str) -> str | None:
    """Keep only TOTALORDER, since the other comparison types follow from the element type."""
    return text if text == "TOTALORDER" else None


def precisions(numbers: Sequence[int]) -> str | None:
    return writers.listed(enum_name(_PRECISIONS, n) for n in numbers) if any(numbers) else None


def flags(values: Sequence[bool]) -> str | None:
    return writers.listed(map(writers.flag, values)) if values else None


def literal(data: bytes) -> str | None:
    if not data:
        return None
    from xlarray.literal.literal import Literal

    return Literal.from_proto(data).to_string(layout=True, oneline=True)


def domain(op: Any) -> str:
    """Write a domain as text, where entry and exit are the reverse of the proto's fields."""
    sides = sharding(op.domain_exit_sharding), sharding(op.domain_entry_sharding)
    return '{{kind="sharding", entry={}, exit={}}}'.format(*(side or "{}" for side in sides))


def slice_sizes(op: Any) -> str | None:
    """Write the slice sizes of an in-place collective-permute, which a proto has as one list."""
    sizes, array = op.dynamic_slice_sizes, op.shape
    while array.tuple_shapes:
        array = array.tuple_shapes[0]
    rank = len(array.dimensions) or 1
    parts = [sizes[start : start + rank] for start in range(0, len(sizes), rank)]
    return writers.integer_lists(parts) if parts else None


def result_accuracy(message: Any) -> str | None:
    if message.HasField("tolerance"):
        bounds = message.tolerance
        return f"{{tolerance={{atol={bounds.atol},rtol={bounds.rtol},ulps={bounds.ulps}}}}}"
    return "{mode=highest}" if message.mode else None


def statistics(message: Any) -> str | None:
    entries = [f"{word(each.name)}={each.value}" for each in message.statistics]
    return writers.listed([f"visualizing_index={message.index}", *entries]) if entries else None


def origin(message: Any) -> str | None:
    """Write where each array was before optimization, as in `{({"a"}, {"b" {1}})}`."""

    def tree(elements: list[Any], depth: int) -> str:
        deeper = [each for each in elements if len(each.path) > depth]
        if deeper and depth < MAX_NESTING:
            members = groupby(deeper, lambda each: each.path[depth])
            return f"({', '.join(tree(list(member), depth + 1) for _, member in members)})"
        array = elements[0].array
        if not array.name:
            return "{}"
        path = f" {writers.listed(array.path)}" if array.path else ""
        return f"{{{writers.quoted(array.name)}{path}}}"

    if message.is_synthetic_call:
        return "{[synthetic_call]}"
    elements = sorted(message.elements, key=lambda each: tuple(each.path))
    return f"{{{tree(elements, 0)}}}" if elements else None
