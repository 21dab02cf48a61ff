"""Folders of torch.distributed.checkpoint.

`.metadata` is a pickle. It gives each tensor's type, sizes and chunks, and each chunk's range in a
`.distcp` file. That range is a whole file of `torch.save`, unless the `.distcp` file is
safetensors. Ranks that saved without talking to each other have a `.metadata` each.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats.files.base import UNNAMED
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.formats.files.torch import METADATA, TORCH, pickles
from xlarray.checkpoint.formats.files.torch.pickles import Object, fields
from xlarray.checkpoint.formats.files.torch.rebuilding import element_type_of
from xlarray.checkpoint.formats.folders.ranks import Joiner
from xlarray.checkpoint.jobs import map_files
from xlarray.checkpoint.naming import naming, naming_tensor, skipping
from xlarray.checkpoint.storage.files import File, Kind, Location, Slice, is_plain_name
from xlarray.checkpoint.tensors.base import Access, Tensor, Window, dense_view
from xlarray.checkpoint.tensors.joined import Joined, Part
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.overlaps import Piece
from xlarray.shape.shape import Shape

_METADATA = re.compile(r"(__[0-9]+)?\.metadata")


def recognises(entries: Mapping[str, Kind]) -> bool:
    return any(name.endswith(".distcp") or _METADATA.fullmatch(name) for name in entries)


def open_dcp(folder: Location, entries: Mapping[str, Kind]) -> Origin:
    names = sorted(filter(_METADATA.fullmatch, entries))
    if not names:
        with naming(folder):
            raise InvalidValueError(
                ".metadata is missing, so the save did not finish or it was lost"
            )
    names = names[:1] if ".metadata" in names else names
    data = sorted(name for name in entries if name.endswith(".distcp") and is_plain_name(name))
    opened = map_files(lambda name: (folder / name).open(), [*names, *data], folder.is_remote)
    files = dict(zip([*names, *data], opened, strict=True))

    reader = _Reader(files)
    for name in names:
        with naming(folder / name):
            reader.add(name, fields(pickles.load(files[name])))
    joiner, tensors = Joiner(folder), dict[str, Tensor]()
    for name in sorted(reader.shapes):
        with naming(folder), naming_tensor(name):
            shape = joiner.common_shape(reader.shapes[name])
            tensors[name] = joiner.join(name, shape, reader.parts[name])
    return Origin(
        folder,
        tensors,
        METADATA,
        files,
        is_folder=True,
        ways=len({name.removeprefix("__").partition("_")[0] for name in data}),
        has_other_files=True,
        warnings=(skipping(reader.skipped, "XLA has no such type"),) if reader.skipped else (),
    )


class _Reader:
    def __init__(self, files: Mapping[str, File]) -> None:
        self.shapes: dict[str, dict[str, Shape]] = defaultdict(dict)  # by tensor and metadata file
        self.parts: dict[str, list[Part]] = defaultdict(list)
        self.skipped: set[str] = set()
        self._files = {name: _DataFile(file) for name, file in files.items()}

    def add(self, file: str, metadata: Mapping[str, Any]) -> None:
        described, stored = metadata.get("state_dict_metadata"), metadata.get("storage_data")
        if not (isinstance(described, Object) and isinstance(stored, Object)):
            raise InvalidValueError("this is not the metadata of a distributed checkpoint")
        places = {}
        for index, place in stored.pairs():
            name, start = fields(index).get("fqn"), fields(index).get("offset")
            if isinstance(name, str) and start is not None:
                places[name, pickles.sizes(start)] = fields(place)

        for name, entry in described.named().items():
            if not isinstance(entry, Object) or entry.kind == "BytesStorageMetadata":
                continue  # a value that is not a tensor
            with naming_tensor(name):
                if (shape := _shape(fields(entry))) is None:
                    self.skipped.add(name)
                    continue
                self.shapes[name][file] = shape
                for box in _chunks(fields(entry).get("chunks")):
                    if (place := places.pop((name, box.start), None)) is None:
                        raise InvalidValueError(f"nothing says where {box} is stored")
                    self.parts[name].append(self._part(name, shape, box, place))

    def _part(self, name: str, whole: Shape, box: Box, place: Mapping[str, Any]) -> Part:
        if not isinstance(file := place.get("relative_path"), str):
            raise pickles.damaged("a chunk has no file")
        if file not in self._files:
            raise InvalidValueError(f"{box} is in {brief(file)}, which is missing")
        if place.get("transform_descriptors"):
            raise InvalidValueError("it was saved with an extension, such as compression")
        data = self._files[file]
        with naming(file):
            stored = Slice(data.file, *(pickles.size(place.get(n)) for n in ("offset", "length")))
        chunk = _Chunk(name, Shape(whole.element_type, box.dimensions, None), data, stored)
        return Part(Piece(box, (0,) * len(box.start)), chunk, file)


def _shape(entry: Mapping[str, Any]) -> Shape | None:
    properties = entry.get("properties")
    state = properties.state if isinstance(properties, Object) else None
    dtype = state[0] if isinstance(state, tuple) and state else fields(properties).get("dtype")
    element_type = element_type_of(dtype)
    if element_type is None or (element_type.is_floating and element_type.bits < 8):
        return None
    return Shape(element_type, pickles.sizes(entry.get("size")), None)


def _chunks(chunks: Any) -> Iterator[Box]:
    """Those that are not empty."""
    if not isinstance(chunks, list):
        raise pickles.damaged("a tensor has no list of chunks")
    for chunk in map(fields, chunks):
        box = Box(pickles.sizes(chunk.get("offsets")), pickles.sizes(chunk.get("sizes")))
        if len(box.start) != len(box.dimensions):
            raise pickles.damaged("a chunk has more or fewer offsets than axes")
        if box.size:
            yield box


class _DataFile:
    def __init__(self, file: File) -> None:
        self.file = file
        self._by_name: Mapping[str, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_name": None}

    def find(self, name: str, stored: File) -> Tensor | None:
        if self._by_name is None:
            is_safetensors = SAFETENSORS.recognises(self.file.read_bytes(0, 16))
            self._by_name = SAFETENSORS.read(self.file).tensors if is_safetensors else {}
        return self._by_name.get(name) or TORCH.read(stored).tensors.get(UNNAMED)


class _Chunk(Tensor):
    """There may be a million, so each is parsed only when it is read."""

    def __init__(self, name: str, shape: Shape, data: _DataFile, stored: File) -> None:
        self.element_type, self.dimensions = shape.element_type, shape.dimensions
        self._name, self._data, self._stored = name, data, stored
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
                found = self._data.find(self._name, self._stored)
                if found is None or isinstance(found, Joined) or found.shape != self.shape:
                    raise InvalidValueError(
                        f"its chunk is not the {self.shape} that .metadata says"
                    )
            self._tensor = found
        return self._tensor.windows(box)
