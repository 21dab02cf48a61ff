"""`load`."""

from collections.abc import Iterator, Mapping

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats import as_one, open_members
from xlarray.checkpoint.jobs import check_replicas, copy_region
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.storage import PathLike
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.errors import InvalidValueError, MissingKeyError
from xlarray.literal.literal import Literal, wrap
from xlarray.literal.stored import Stored
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape


class Tensors(Mapping[str, Literal]):
    """A checkpoint's tensors in the order of their names, as read-only views of mapped files."""

    def __init__(self, origin: Origin) -> None:
        self.metadata = dict(origin.metadata)
        self._origin = origin
        # What cannot be read has a name too, so that a copy of all tensors cannot lose it.
        values = dict(sorted({**origin.tensors, **dict.fromkeys(origin.unread)}.items()))
        self._values: Mapping[str, Stored | Tensor | None] = values
        if origin.literal is not None and origin.value_name is not None:
            self._values = {origin.value_name: origin.literal}

    def __getitem__(self, name: str) -> Literal:
        if name not in self._values:
            raise MissingKeyError(name)
        if (value := self._values[name]) is None:
            reason = f"{brief(name)} cannot be read ({self._origin.unread[name]})"
            with naming(self._origin.location):
                raise InvalidValueError(f"{reason}; look up only the other names")
        if isinstance(value, Stored):
            return wrap(value.read_only())
        if (shared := value.shared()) is not None:
            if value.inputs:
                check_replicas([value])
            return wrap(shared)
        shape = Shape(value.element_type, value.dimensions)
        copy = Stored.uninitialised(shape)
        copy_region(value, Box.whole(value.dimensions), copy)
        return wrap(copy.read_only())

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return "<1 tensor>" if len(self) == 1 else f"<{len(self):,} tensors>"


def load(path: PathLike) -> Tensors:
    """Open a checkpoint in any format that xlarray reads, at a path or a URL.

    Only headers are read. The result maps names to read-only literals, and has the file's
    `metadata`.

    A tensor that lies densely in a local file shares its mapping, so the file must not be cut. Any
    other is read into new memory each time it is looked up. A .npy file or a LiteralProto (.pb)
    gives one literal, under the file's name without its suffix.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> xl.load("a.safetensors")["w"].dimensions
    (4, 2)
    """
    return Tensors(as_one(open_members(path)))
