"""Serialized messages. Importing this module loads protobuf."""

from typing import Any

from google.protobuf.message import DecodeError

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.proto.descriptors import MESSAGES

MAX_PROTO_BYTES = 2**31 - 1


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
