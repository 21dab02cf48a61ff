"""`save`."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from xlarray.checkpoint.commands.load import Loaded, Tensors
from xlarray.checkpoint.formats.files import check_one_value, format_named
from xlarray.checkpoint.naming import naming, naming_tensor
from xlarray.checkpoint.output.writer import Draft, writing
from xlarray.checkpoint.storage import PathLike, as_path
from xlarray.checkpoint.storage.atomic import replacing
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.bands import reading
from xlarray.literal.interop.adoption import node_of
from xlarray.literal.literal import unwrap
from xlarray.shape.arguments import brief


def save(path: PathLike, tensors: Any, metadata: Mapping[str, str] | None = None) -> None:
    """Write tensors to a safetensors file, or one value to a .npy or .pb file.

    Args:
        path: the file. The old one stays whole until the new one is complete.
        tensors: maps names to lazy arrays, or to anything that `asliteral` takes. For .npy and .pb
            it is one value, in a mapping or on its own.
        metadata: text by key. What `open` or `load` returned keeps its own unless this is given.

    Equal content gives equal bytes.

    >>> xl.save("a.safetensors", {"w": np.ones(2)}, {"format": "pt"})
    >>> xl.load("a.safetensors").metadata
    {'format': 'pt'}
    """
    path, given = as_path(path), os.fsdecode(path)
    if given.endswith(("/", os.sep)):
        raise InvalidValueError(f"save writes one file; give {path / 'model.safetensors'}")
    if (file_format := format_named(path.name)) and file_format.holds_one_value:
        with naming(path):
            if metadata is not None:
                raise InvalidValueError(f"a {path.suffix} file has no place for metadata")
            tensors = tensors if isinstance(tensors, Mapping) else {path.stem: tensors}
            check_one_value(tensors, file_format)
            if file_format.serialize:
                data = file_format.serialize(unwrap(*tensors.values()))
                with replacing(path) as file:
                    file.write(data)
                return
    if not isinstance(tensors, Mapping):
        raise InvalidTypeError(f"expected a mapping of names to tensors; got {brief(tensors)}")
    if metadata is None and isinstance(tensors, Tensors):
        metadata = tensors.metadata
    arrays = {}
    for name, value in (
        tensors._without_copies() if isinstance(tensors, Loaded) else tensors
    ).items():
        with naming_tensor(name):
            arrays[name] = node_of(value)
    draft, nodes = Draft.plan(path, arrays, metadata), arrays.values()
    with contextlib.ExitStack() as written, reading(*nodes):
        # The sources are checked before the new file takes the place of the old.
        written.enter_context(writing({path: draft}, cached=True))
