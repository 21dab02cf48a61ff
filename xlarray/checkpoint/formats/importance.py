"""Reads llama-imatrix's importance matrices, which hold sums over each weight's columns.

The GGUF form has two tensors for a weight: the sums, with a row for each expert, and how many
tokens each row has seen. The older form is a list of names, each with one count and all sums.
"""

import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gguf import Keys
from numpy.typing import NDArray

from xlarray.checkpoint.formats.files.gguf import GGUF
from xlarray.checkpoint.storage import locate
from xlarray.checkpoint.storage.files import File, check_fetched
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import FileSource, Node
from xlarray.literal.coding import checked_importance
from xlarray.naming import naming, naming_tensor
from xlarray.paths import PathLike
from xlarray.shape.element_types import PrimitiveType

_SUMS, _COUNTS = ".in_sum2", ".counts"
_FLOAT, _INTEGER = np.dtype("<f4"), struct.Struct("<i")
_MOST_ENTRIES, _MOST_NAME_BYTES = 1 << 20, 4096


class Sums(NamedTuple):
    """These sums belong to one weight.

    They stay in the file, since those of a large mixture of experts take a gigabyte.
    """

    file: File
    start: int
    size: int  # how many there are
    counts: NDArray[np.float32]  # for equal shares of them; 0 for one that has seen nothing

    def weights(self, first: int, limit: int) -> NDArray[np.float32]:
        stored = self.file.read(
            self.start + first * _FLOAT.itemsize, self.start + limit * _FLOAT.itemsize
        )
        counts = self.counts[np.arange(first, limit) // (self.size // len(self.counts))]
        with np.errstate(all="ignore"):
            means = np.where(counts > 0, np.asarray(stored).view(_FLOAT) / counts, np.float32(1))
        return checked_importance(means)


class Importance(NamedTuple):
    file: File
    entries: Mapping[str, Sums]  # by the weights' names in GGUF
    dataset: str | None
    chunks: int


def open_importance(source: PathLike) -> Importance:
    file = (location := locate(source)).open()
    with naming(location):
        check_fetched(start := file.read_bytes(0, 512))
        found = _read_gguf(file) if GGUF.recognises(start) else _read_older(file)
        if not found.entries:
            raise InvalidValueError("this is not an importance matrix: it has no sums")
        for name, sums in found.entries.items():
            with naming_tensor(name):
                sums.weights(0, sums.size)
    return found


def _read_gguf(file: File) -> Importance:
    contents, entries = GGUF.read(file), {}
    tensors, properties = contents.tensors, contents.properties or {}
    for name in (key.removesuffix(_SUMS) for key in tensors if key.endswith(_SUMS)):
        with naming_tensor(name):
            sums, counts = _floats(tensors[name + _SUMS]), _floats(tensors.get(name + _COUNTS))
            size, rows = sums.shape.element_count, counts.shape.element_count
            if size != rows * sums.dimensions[-1]:
                raise InvalidValueError(f"the sums are {sums.shape}, but the counts {counts.shape}")
        stored = file.read_bytes(counts.start, counts.start + counts.shape.byte_size)
        entries[name] = Sums(file, sums.start, size, np.frombuffer(stored, _FLOAT))
    datasets = properties.get(Keys.IMatrix.DATASETS)
    chunks = properties.get(Keys.IMatrix.CHUNK_COUNT)
    dataset = str(next(datasets.items(), "")) if datasets else None
    return Importance(file, entries, dataset, (chunks.integer if chunks else None) or 0)


def _floats(tensor: Node | None) -> FileSource:
    if not isinstance(tensor, FileSource) or tensor.element_type is not PrimitiveType.F32:
        raise InvalidValueError(f"it needs the f32 tensors {_SUMS} and {_COUNTS}")
    if not tensor.dimensions or not tensor.size:
        raise InvalidValueError(f"its sums and counts are rows of numbers; got {tensor.shape}")
    return tensor


def _read_older(file: File) -> Importance:
    position, entries = 0, {}

    def require(condition: bool) -> None:
        if not condition:
            raise InvalidValueError("this is not an importance matrix, or it is cut short")

    def skip(size: int) -> int:
        """Pass over some bytes, and return where they start."""
        nonlocal position
        require(0 <= size <= file.size - position)
        position += size
        return position - size

    def integer() -> int:
        return int(_INTEGER.unpack(file.read_bytes(skip(_INTEGER.size), position))[0])

    def text() -> str:
        require((size := integer()) <= _MOST_NAME_BYTES)
        return file.read_bytes(skip(size), position).decode(errors="replace")

    require((count := integer()) <= _MOST_ENTRIES)
    for _ in range(count):
        name, calls, size = text(), integer(), integer()
        require(size > 0)
        start = skip(size * _FLOAT.itemsize)
        entries[name] = Sums(file, start, size, np.array([max(calls, 1)], np.float32))
    if position == file.size:
        return Importance(file, entries, None, 0)
    chunks = integer()
    return Importance(file, entries, text(), chunks)
