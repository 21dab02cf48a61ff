"""`load` and `save`."""

from collections.abc import Iterator, Mapping
from typing import Any

from xlarray.checkpoint import formats
from xlarray.checkpoint.jobs import Job
from xlarray.checkpoint.paths import (
    PathLike,
    as_path,
    naming,
    naming_file,
    naming_tensor,
    replacing,
)
from xlarray.checkpoint.sources import open_checkpoint
from xlarray.checkpoint.targets import Draft, only_item
from xlarray.checkpoint.tensors import Tensor
from xlarray.errors import InvalidTypeError, InvalidValueError, MissingKeyError
from xlarray.literal.literal import Literal, asliteral, wrap
from xlarray.literal.stored import Stored
from xlarray.shape.arguments import brief


class Tensors(Mapping[str, Literal]):
    """A checkpoint's tensors in the order of their names, as read-only views of mapped files."""

    def __init__(self, values: Mapping[str, Stored | Tensor], metadata: dict[str, str]) -> None:
        self.metadata = metadata
        self._values = values

    def __getitem__(self, name: str) -> Literal:
        if name not in self._values:
            raise MissingKeyError(name)
        if isinstance(value := self._values[name], Stored):
            return wrap(value.read_only())
        with naming_tensor(name):
            return wrap(value.to_stored())

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<{len(self):,} tensor{'s' * (len(self) != 1)}>"


def load(path: PathLike) -> Tensors:
    """Map a safetensors file, a Hugging Face folder or a split folder.

    Bytes are read when they are used, so the files must not be cut. A .npy file or a LiteralProto
    (.pb) gives one literal, under the file's name without its suffix.
    """
    path = as_path(path)
    with naming_file(path):
        is_folder = path.is_dir()
    if not is_folder:
        return Tensors(*formats.read_file(path))
    opened = open_checkpoint(path)
    return Tensors(opened.tensors, opened.metadata)


def save(path: PathLike, tensors: Any, metadata: Mapping[str, str] | None = None) -> None:
    """Write a mapping of names to literals, or to anything that `asliteral` takes, as safetensors.

    A path that ends in .npy or .pb takes one value, in a mapping or on its own.

    The old file stays whole until the new one is complete, and equal content gives equal bytes.
    What `load` returned keeps its metadata unless other metadata is given.
    """
    path = as_path(path)
    if formats.holds_one_value(path):
        with naming(path):
            if metadata is not None:
                raise InvalidValueError(f"a {path.suffix} file has no place for metadata")
            tensors = tensors if isinstance(tensors, Mapping) else {path.stem: tensors}
            ((_, value),) = only_item(tensors, path)
            if path.suffix.lower() == formats.PROTO:
                data = asliteral(value).to_proto()
                with replacing(path) as file:
                    file.write(data)
                return
    if not isinstance(tensors, Mapping):
        raise InvalidTypeError(f"expected a mapping of names to tensors; got {brief(tensors)}")
    if metadata is None and isinstance(tensors, Tensors):
        metadata = tensors.metadata
    plain = {}
    for name, value in tensors.items():
        with naming_tensor(name):
            plain[name] = Tensor.of(asliteral(value)._stored)
    Draft(path, [Job.copying(plain)], metadata).write(path, cached=True)
