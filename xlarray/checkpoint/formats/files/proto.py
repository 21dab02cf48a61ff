"""Reads and writes a file of one LiteralProto, which is held in memory."""

from collections.abc import Mapping

import numpy as np

from xlarray.checkpoint.formats.files.base import UNNAMED, Contents, Entry, FileFormat, FileLayout
from xlarray.checkpoint.storage.files import File
from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError
from xlarray.literal.stored import Stored
from xlarray.shape.shape import Shape

_MOST_BYTES = 2**31 - 1


def _read(file: File) -> Contents:
    if file.size > _MOST_BYTES:
        raise InvalidValueError(f"a LiteralProto holds under 2 GiB; got {file.size:,} bytes")
    from xlarray.literal.formats.proto import from_proto

    value = from_proto(np.asarray(file.read(0, file.size)).data, allow_empty=False).read_only()
    if value.shape.is_array:
        tensors = {UNNAMED: value.node}
    else:
        tensors = {f"{UNNAMED}.{at}": leaf.node for at, leaf in enumerate(value.leaves())}
    return Contents(tensors, is_one_value=True, literal=value)


def _lay_out(shapes: Mapping[str, Shape], metadata: object) -> FileLayout:
    ((name, given),) = shapes.items()
    shape = Shape(given.element_type, given.dimensions)
    if shape.byte_size > _MOST_BYTES:
        raise InvalidValueError(f"a LiteralProto holds under 2 GiB; got {shape}")

    def rewrite(values: bytes) -> bytes:
        return _serialize(Stored(shape, Buffer.borrow(np.frombuffer(values, np.uint8))))

    return FileLayout(b"", {name: Entry(shape, 0)}, rewrite)


def _serialize(value: Stored) -> bytes:
    from xlarray.literal.formats.proto import to_proto

    return to_proto(value)


# A proto has no signature, so it is recognised only by its suffix.
PROTO = FileFormat(
    (".pb",), lambda start: False, _read, _lay_out, holds_one_value=True, serialize=_serialize
)
