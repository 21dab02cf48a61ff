"""`save`."""

from collections.abc import Mapping
from typing import Any

from xlarray.checkpoint.commands.load import Tensors
from xlarray.checkpoint.formats.files import check_one_value, format_named
from xlarray.checkpoint.naming import naming, naming_tensor
from xlarray.checkpoint.output.writer import Draft, writing
from xlarray.checkpoint.storage import PathLike, as_path
from xlarray.checkpoint.storage.atomic import replacing
from xlarray.checkpoint.tensors.base import InMemory, Tensor
from xlarray.checkpoint.tensors.joined import Joined, RankPart
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.literal.interop import jax_shards
from xlarray.literal.literal import unwrap
from xlarray.shape.arguments import brief
from xlarray.shape.sharding.overlaps import Piece


def save(path: PathLike, tensors: Any, metadata: Mapping[str, str] | None = None) -> None:
    """Write tensors to a safetensors file, or one value to a .npy or .pb file.

    Args:
        path: the file. The old one stays whole until the new one is complete.
        tensors: maps names to literals, or to anything that `asliteral` takes. For .npy and .pb it
            is one value, in a mapping or on its own.
        metadata: text by key. What `load` returned keeps its own unless this is given.

    Equal content gives equal bytes.

    >>> xl.save("a.safetensors", {"w": np.ones(2)}, {"format": "pt"})
    >>> xl.load("a.safetensors").metadata
    {'format': 'pt'}
    """
    path = as_path(path)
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
    for name, value in tensors.items():
        with naming_tensor(name):
            arrays[name] = _tensor_of(value)
    with writing({path: Draft.plan(path, arrays, metadata)}, cached=True):
        pass


def _tensor_of(value: Any) -> Tensor:
    """A sharded jax.Array is written from its shards, and never gathered."""
    if not jax_shards.is_jax(value):
        return InMemory.of(unwrap(value))
    parts = [
        RankPart(Piece(box, (0,) * value.ndim), InMemory.of(unwrap(shard)), file="")
        for box, shard in jax_shards.shards_of(value).items()
    ]
    first = parts[0].shard
    return first if len(parts) == 1 else Joined(first.element_type, value.shape, tuple(parts))
