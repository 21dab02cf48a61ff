"""`open` and `load`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TypeVar

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats import as_one, open_members
from xlarray.errors import InvalidValueError, MissingKeyError
from xlarray.graph.bands import reading
from xlarray.graph.nodes import FileSource, Node
from xlarray.literal.lazy import Lazy, of_node
from xlarray.literal.literal import Literal, wrap
from xlarray.literal.moves import filled
from xlarray.naming import naming
from xlarray.paths import PathLike
from xlarray.shape.arguments import brief
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape

Value = TypeVar("Value")


class Tensors(Mapping[str, Value]):
    """This mapping has a checkpoint's tensors by name, in sorted order, and its `metadata`."""

    def __init__(self, origin: Origin) -> None:
        self.metadata = dict(origin.metadata)
        self._origin = origin
        # What cannot be read has a name too, so that a copy of all tensors cannot lose it.
        self._names = dict.fromkeys(sorted([*origin.tensors, *origin.unread]))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return "<1 tensor>" if len(self) == 1 else f"<{len(self):,} tensors>"

    def _node(self, name: str) -> Node:
        if name not in self._names:
            raise MissingKeyError(name)
        if name in self._origin.unread:
            reason = f"{brief(name)} cannot be read ({self._origin.unread[name]})"
            with naming(self._origin.location):
                raise InvalidValueError(f"{reason}; look up only the other names")
        return self._origin.tensors[name]


class Opened(Tensors[Lazy]):
    def __getitem__(self, name: str) -> Lazy:
        return of_node(self._node(name))


class Loaded(Tensors[Literal]):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        if origin.literal is not None and origin.value_name is not None:
            self._names = {origin.value_name: None}

    def __getitem__(self, name: str) -> Literal:
        if self._origin.literal is not None and name in self._names:
            return wrap(self._origin.literal.read_only())
        node = self._node(name)
        with reading(node):
            return wrap(filled(_as_stored(node), node).read_only())

    def _without_copies(self) -> Mapping[str, Literal | Lazy]:
        return Opened(self._origin) if self._origin.literal is None else self


def _as_stored(node: Node) -> Shape:
    """Return the shape to load into. A tensor that is dense in its file keeps its layout."""
    order = node.access.minor_to_major
    if isinstance(node, FileSource) and node.view._replace(packed_bits=0).is_dense(order):
        layout = Layout(order, element_size_in_bits=node.view.packed_bits)
        return Shape(node.element_type, node.dimensions, layout)
    return Shape(node.element_type, node.dimensions)


def open(path: PathLike) -> Opened:
    """Open a checkpoint in any format that xlarray reads, at a path or a URL, as lazy arrays.

    Only headers are read. The result maps names to Lazy arrays, and has the file's `metadata`.
    Computing one reads just the parts that it needs, and refuses if the file has changed.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> xl.open("a.safetensors")["w"][1:3] * 2
    <Lazy f32[2,2]>
    """
    return Opened(as_one(open_members(path)))


def load(path: PathLike) -> Loaded:
    """Open a checkpoint as `open` does, but give a read-only Literal for each name.

    A tensor is read into new memory each time it is looked up, so it does not change with its file.
    A .npy file or a LiteralProto (.pb) gives one literal, under the file's name without its suffix.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> xl.load("a.safetensors")["w"].dimensions
    (4, 2)
    """
    return Loaded(as_one(open_members(path)))
