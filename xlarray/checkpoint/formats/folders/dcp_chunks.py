"""The chunks in a `.distcp` file. There may be a million, so each is parsed when it is read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from xlarray.checkpoint.formats.files.base import UNNAMED
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.formats.files.torch import TORCH
from xlarray.checkpoint.naming import naming, naming_tensor
from xlarray.checkpoint.storage.files import File, Slice
from xlarray.checkpoint.tensors.base import Access, Tensor, Window, dense_view
from xlarray.checkpoint.tensors.joined import Joined
from xlarray.checkpoint.tensors.strided import Strided
from xlarray.errors import InvalidValueError
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape

_LONGEST_HEAD = 4096


class _Pattern(NamedTuple):
    """An archive that has been parsed: its bytes before the storage, and its tensor."""

    head: bytes
    tensor: Strided


class ChunkParser:
    """Archives of one length that start alike have their tensors in the same place."""

    def __init__(self) -> None:
        self._patterns: dict[tuple[Shape, int], _Pattern] = {}
        self._safetensors: dict[tuple[File, int], Mapping[str, Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_patterns": {}, "_safetensors": {}}

    def parse(self, name: str, shape: Shape, stored: File) -> Tensor | None:
        pattern, position = self._patterns.get((shape, stored.size)), stored.position or 0
        if pattern and stored.read_bytes(0, len(pattern.head)) == pattern.head:
            return replace(pattern.tensor, file=stored, start=len(pattern.head))

        # In the safetensors form, all chunks of a file have the position of the one header.
        rest = Slice(stored.whole, position, stored.whole.size - position)
        if SAFETENSORS.recognises(rest.read_bytes(0, 16)):
            if (key := (stored.whole, position)) not in self._safetensors:
                self._safetensors[key] = SAFETENSORS.read(rest).tensors
            return self._safetensors[key].get(name)

        tensor = TORCH.read(stored).tensors.get(UNNAMED)
        start = tensor.file.position if isinstance(tensor, Strided) else None
        if isinstance(tensor, Strided) and start is not None and start - position <= _LONGEST_HEAD:
            head = stored.read_bytes(0, start - position)
            self._patterns[shape, stored.size] = _Pattern(head, tensor)
        return tensor


class Chunk(Tensor):
    def __init__(self, name: str, shape: Shape, stored: File, parser: ChunkParser) -> None:
        self.element_type, self.dimensions = shape.element_type, shape.dimensions
        self._name, self._stored, self._parser = name, stored, parser
        self._tensor: Tensor | None = None

    @property
    def files(self) -> tuple[File]:
        return (self._stored,)

    @property
    def access(self) -> Access:
        access = Access.of_view(dense_view(self.element_type, self.dimensions))
        return access._replace(is_remote=True) if self._stored.is_remote else access

    def windows(self, box: Box) -> Iterator[Window]:
        if self._tensor is None:
            with naming(self._stored.label), naming_tensor(self._name):
                found = self._parser.parse(self._name, self.shape, self._stored)
                if found is None or isinstance(found, Joined) or found.shape != self.shape:
                    raise InvalidValueError(f"its chunk is not the {self.shape} of .metadata")
            self._tensor = found
        return self._tensor.windows(box)
