"""Serialized messages, and shapes to and from them. Importing this module loads protobuf."""

from typing import Any

from google.protobuf.message import DecodeError

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import MAX_RANK, brief
from xlarray.shape.descriptors import MESSAGES
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.layout import Layout
from xlarray.shape.program_shape import ProgramShape
from xlarray.shape.shape import Shape

MAX_PROTO_BYTES = 2**31 - 1
_BY_NUMBER = {row.value: row for row in PrimitiveType}


def check_size(size: int) -> None:
    if size > MAX_PROTO_BYTES:
        raise InvalidValueError(f"a proto must be under 2 GiB; this one needs {size:,} bytes")


def as_bytes(name: str, data: Any) -> memoryview:
    try:
        view = memoryview(data).cast("B") if memoryview(data).nbytes else memoryview(b"")
    except (TypeError, ValueError):
        raise InvalidTypeError(f"a serialized {name} is bytes; got {brief(data)}") from None
    check_size(view.nbytes)
    return view


def parse(name: str, data: Any) -> Any:
    try:
        return MESSAGES[name].FromString(as_bytes(name, data))
    except DecodeError as error:
        raise InvalidValueError(f"this is not a whole {name}: {error}") from None


def serialize(name: str, fields: dict[str, Any]) -> bytes:
    data: bytes = MESSAGES[name](**fields).SerializeToString()
    return data


def shape_fields(shape: Shape) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "element_type": shape.element_type.value,
        "dimensions": shape.dimensions,
        "tuple_shapes": list(map(shape_fields, shape.elements)),
        "is_dynamic_dimension": [axis in shape.dynamic_axes for axis in range(shape.rank)],
    }
    if layout := shape.layout:
        fields["layout"] = {
            "minor_to_major": layout.minor_to_major,
            "tiles": [{"dimensions": tile} for tile in layout.tiles],
            "element_size_in_bits": layout.element_size_in_bits,
            "memory_space": layout.memory_space,
            "dynamic_shape_metadata_prefix_bytes": layout.dynamic_shape_metadata_prefix_bytes,
            "tail_padding_alignment_in_elements": layout.tail_padding_alignment_in_elements,
        }
    return fields


def read_shape(message: Any) -> Shape:
    """Protobuf's own limit on nesting bounds the recursion."""
    row = _BY_NUMBER.get(message.element_type)
    if row is None:
        raise InvalidValueError(f"no element type has the number {message.element_type}")
    if row is PrimitiveType.TUPLE and not message.dimensions:
        return Shape.from_elements(map(read_shape, message.tuple_shapes))
    if message.tuple_shapes:
        raise InvalidValueError("a shape has either members or dimensions and an element type")

    rank, flags = len(message.dimensions), message.is_dynamic_dimension
    if len(flags) not in (0, rank):
        raise InvalidValueError(f"a shape of rank {rank} has {len(flags)} dynamic flags")
    layout = _read_layout(message.layout) if row.is_array and message.HasField("layout") else None
    dynamic_axes = [axis for axis, flag in enumerate(flags[:MAX_RANK]) if flag]
    return Shape(row, message.dimensions, layout, dynamic_axes=dynamic_axes)


def program_shape_fields(program: ProgramShape) -> dict[str, Any]:
    return {
        "parameters": list(map(shape_fields, program.parameters)),
        "result": shape_fields(program.result),
        "parameter_names": program.parameter_names,
    }


def read_program_shape(message: Any) -> ProgramShape:
    if not message.HasField("result"):
        raise InvalidValueError("a program shape needs a result, and this message has none")
    parameters = map(read_shape, message.parameters)
    return ProgramShape(parameters, read_shape(message.result), message.parameter_names or None)


def _read_layout(message: Any) -> Layout:
    sparse = message.physical_shape, message.index_primitive_type, message.pointer_primitive_type
    if any(message.dim_level_types) or any(sparse):
        raise InvalidValueError("sparse layouts are not supported")
    if message.split_configs:
        raise InvalidValueError("split layouts are not supported")
    return Layout(
        message.minor_to_major,
        tiles=tuple(tile.dimensions for tile in message.tiles),
        # Messages from before this field have 0.
        tail_padding_alignment_in_elements=message.tail_padding_alignment_in_elements or 1,
        element_size_in_bits=message.element_size_in_bits,
        memory_space=message.memory_space,
        dynamic_shape_metadata_prefix_bytes=message.dynamic_shape_metadata_prefix_bytes,
    )
