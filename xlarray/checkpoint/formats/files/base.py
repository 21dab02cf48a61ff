"""Defines a row of the table of file formats, and what its functions return."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from xlarray.checkpoint.storage.files import File, Location
from xlarray.graph.nodes import Node
from xlarray.literal.stored import Stored
from xlarray.shape.shape import Shape

if TYPE_CHECKING:
    from xlarray.checkpoint.properties import Property

UNNAMED = ""  # the name of a file's one value, until it gets that of the file


class Contents(NamedTuple):
    tensors: Mapping[str, Node]
    metadata: Mapping[str, str] = {}
    is_one_value: bool = False  # then names are UNNAMED, or follow it
    literal: Stored | None = None  # that value, if it is more than its arrays
    unread: Mapping[str, str] = {}  # by name: why an array cannot be read
    properties: Mapping[str, Property] | None = None  # metadata with types
    files: Mapping[str, File] | None = None  # by name, if there are several


class Entry(NamedTuple):
    """An entry gives a tensor's shape and place in a file. Its elements are row-major."""

    shape: Shape
    offset: int  # from the start of the file


class FileLayout(NamedTuple):
    """A layout is a file as planned. After the header, any box of any tensor can be written in any
    order.
    """

    header: bytes
    entries: Mapping[str, Entry]
    # For a format that cannot be written in place: makes the real file of the finished one.
    rewrite: Callable[[bytes], bytes] | None = None
    padding: int = 0  # bytes of zeros between the tensors and after them

    @property
    def byte_size(self) -> int:
        return len(self.header) + self.tensor_bytes + self.padding

    @property
    def tensor_bytes(self) -> int:
        return sum(entry.shape.byte_size for entry in self.entries.values())


class FileFormat(NamedTuple):
    suffixes: tuple[str, ...]
    recognises: Callable[[bytes], bool]  # by a file's first bytes
    read: Callable[[File], Contents]  # checks the headers, and reads no values
    # Takes shapes by name and metadata. It refuses what the format cannot hold.
    lay_out: Callable[[Mapping[str, Any], object], FileLayout] | None = None
    holds_one_value: bool = False
    # For a format whose one value may be any literal, with its layout.
    serialize: Callable[[Stored], bytes] | None = None
    # For a format whose file may be one of several: gives the contents of them all.
    join: Callable[[Location, Contents], Contents] | None = None
    holds_blocks: bool = False  # then `lay_out` may be given a `BlockShape`
