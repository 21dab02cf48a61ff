"""A file of one LiteralProto. It is held in memory."""

from collections.abc import Mapping

import numpy as np

from xlarray.checkpoint.formats.files.base import UNNAMED, Contents, Entry, FileFormat, FileLayout
from xlarray.checkpoint.storage.files import File
from xlarray.errors import InvalidValueError
from xlarray.literal.literal import Literal, unwrap, wrap
from xlarray.literal.stored import Stored
from xlarray.shape.shape import Shape

_MOST_BYTES = 2**31 - 1


def _read(file: File) -> Contents:
    if file.size > _MOST_BYTES:
        raise InvalidValueError(f"a LiteralProto holds under 2 GiB; got {file.size:,} bytes")
    data = np.asarray(file.read(0, file.size)).data
    value = unwrap(Literal.from_proto(data)).read_only()  # type: ignore[arg-type]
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
        return Literal.from_buffer(values, shape).to_proto()

    return FileLayout(b"", {name: Entry(shape, 0)}, rewrite)


def _serialize(value: Stored) -> bytes:
    return wrap(value).to_proto()


# A proto has no signature, so only its name tells.
PROTO = FileFormat(
    (".pb",), lambda start: False, _read, _lay_out, holds_one_value=True, serialize=_serialize
)
