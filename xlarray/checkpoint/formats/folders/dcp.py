"""Opens the folders of torch.distributed.checkpoint.

`.metadata` is a pickle. It gives each tensor's type, sizes and chunks, and each chunk's range in a
`.distcp` file. That range is a whole file of `torch.save`, unless the `.distcp` file is
safetensors. Ranks that saved without talking to each other have a `.metadata` each.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats.files.base import UNNAMED
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.formats.files.torch import METADATA, TORCH, pickles
from xlarray.checkpoint.formats.files.torch.pickles import Object, fields
from xlarray.checkpoint.formats.files.torch.reading import holds_arrays
from xlarray.checkpoint.formats.files.torch.rebuilding import element_type_of
from xlarray.checkpoint.formats.folders.distributed import missing_rank
from xlarray.checkpoint.formats.folders.filenames import DCP_METADATA, DCP_SUFFIX
from xlarray.checkpoint.formats.folders.ranks import Joiner
from xlarray.checkpoint.joined import Joined, RankPart
from xlarray.checkpoint.storage.files import (
    EntryKind,
    File,
    Location,
    Slice,
    cut_short,
    is_plain_name,
)
from xlarray.errors import InvalidValueError
from xlarray.graph.access import Access
from xlarray.graph.bands import map_files
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import FileSource, Node, plain_shape
from xlarray.naming import naming, naming_tensor
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Piece

_DATA = re.compile(r"__([0-9]{1,9})_.*")
_LONGEST_HEAD = 4096


def open_dcp(folder: Location, entries: Mapping[str, EntryKind]) -> Origin:
    data = sorted(name for name in entries if name.endswith(DCP_SUFFIX) and is_plain_name(name))
    ranks = {int(match[1]) for match in map(_DATA.fullmatch, data) if match}
    with naming(folder):
        names = _metadata_files(folder, entries, ranks)
    opened = map_files(lambda name: (folder / name).open(), [*names, *data], folder.is_remote)
    files = dict(zip([*names, *data], opened, strict=True))

    reader = _Reader(files)
    for name in names:
        with naming(folder / name):
            reader.add(name, fields(pickles.load(files[name])))
    joiner, tensors = Joiner(folder), dict[str, Node]()
    for name in sorted(reader.shapes):
        with naming(folder), naming_tensor(name):
            shape = joiner.common_shape(reader.shapes[name])
            tensors[name] = joiner.join(name, shape, reader.parts[name])
    unread = dict.fromkeys(reader.skipped, "XLA lacks its type")
    # torch saves whatever it does not take apart, such as a tuple, as a file of its own.
    found = map_files(holds_arrays, list(reader.values.values()), folder.is_remote)
    for name in itertools.compress(reader.values, found):
        unread[name] = "its arrays lie inside another value"
    ways = len(ranks) if len(ranks) > 1 else None
    origin = Origin(folder, tensors, METADATA, files, is_folder=True, ways=ways, unread=unread)
    # Ranks that save without collectives each write their own metadata, and none counts them.
    return replace(origin, may_lack_ranks=names != [".metadata"])


def _metadata_files(
    folder: Location, entries: Mapping[str, EntryKind], ranks: set[int]
) -> list[str]:
    # A web server may serve a hidden file without listing it.
    if ".metadata" in entries or (folder / ".metadata").exists():
        return [".metadata"]
    own = {int(match[1]): match[0] for match in map(DCP_METADATA.fullmatch, entries) if match}
    if not own:
        raise InvalidValueError(".metadata is missing, so the save did not finish or it was lost")
    if missing := missing_rank(own, max(ranks, default=0) + 1):
        raise InvalidValueError(f"each rank has its own .metadata, but {missing}")
    return [own[rank] for rank in sorted(own)]


class _Reader:
    def __init__(self, files: Mapping[str, File]) -> None:
        self.shapes: dict[str, dict[str, Shape]] = defaultdict(dict)  # by tensor and metadata file
        self.parts: dict[str, list[RankPart]] = defaultdict(list)
        self.skipped: set[str] = set()
        self.values: dict[str, File] = {}  # those that are not tensors
        self._files, self._parser = files, _ChunkParser()

    def add(self, file: str, metadata: Mapping[str, Any]) -> None:
        described, stored = metadata.get("state_dict_metadata"), metadata.get("storage_data")
        if not (isinstance(described, Object) and isinstance(stored, Object)):
            raise InvalidValueError("this is not the metadata of a distributed checkpoint")
        places = {}
        for index, place in stored.pairs():
            name, start = fields(index).get("fqn"), fields(index).get("offset")
            if isinstance(name, str):
                places[name, None if start is None else pickles.sizes(start)] = fields(place)

        for name, entry in described.named().items():
            with naming_tensor(name):
                if not isinstance(entry, Object) or entry.kind == "BytesStorageMetadata":
                    if place := places.get((name, None)):
                        self.values[name] = self._stored(place, "it")[1]
                    continue
                if (shape := _shape(fields(entry))) is None:
                    self.skipped.add(name)
                    continue
                self.shapes[name][file] = shape
                for box in _chunks(fields(entry).get("chunks")):
                    if (place := places.pop((name, box.start), None)) is None:
                        raise InvalidValueError(f"nothing says where {box} is stored")
                    self.parts[name].append(self._part(name, shape, box, place))

    def _part(self, name: str, whole: Shape, box: Box, place: Mapping[str, Any]) -> RankPart:
        file, stored = self._stored(place, str(box))
        chunk = _Chunk(name, plain_shape(whole.element_type, box.dimensions), stored, self._parser)
        return RankPart(Piece(box, (0,) * len(box.start)), chunk, file)

    def _stored(self, place: Mapping[str, Any], subject: str) -> tuple[str, File]:
        if not isinstance(file := place.get("relative_path"), str):
            raise pickles.damaged("a chunk has no file")
        if file not in self._files:
            raise InvalidValueError(f"{subject} is in {brief(file)}, which is missing")
        if place.get("transform_descriptors"):
            raise InvalidValueError("it was saved with an extension, such as compression")
        offset, length = pickles.size(place.get("offset")), pickles.size(place.get("length"))
        if offset + length > (size := self._files[file].size):
            raise InvalidValueError(f"{file}: {cut_short(offset + length, size)}")
        return file, Slice(self._files[file], offset, length)


def _shape(entry: Mapping[str, Any]) -> Shape | None:
    properties = entry.get("properties")
    state = properties.state if isinstance(properties, Object) else None
    dtype = state[0] if isinstance(state, tuple) and state else fields(properties).get("dtype")
    element_type = element_type_of(dtype)
    if element_type is None or (element_type.is_floating and element_type.bits < 8):
        return None
    return Shape(element_type, pickles.sizes(entry.get("size")), None)


def _chunks(chunks: Any) -> Iterator[Box]:
    """Yield the box of each chunk that is not empty."""
    if not isinstance(chunks, list):
        raise pickles.damaged("a tensor has no list of chunks")
    for chunk in map(fields, chunks):
        box = Box(pickles.sizes(chunk.get("offsets")), pickles.sizes(chunk.get("sizes")))
        if len(box.start) != len(box.dimensions):
            raise pickles.damaged("a chunk has more or fewer offsets than axes")
        if box.size:
            yield box


# The chunks in a `.distcp` file. There may be a million, so each is parsed when it is read.


class _Pattern(NamedTuple):
    """A pattern is an archive that has been parsed: its bytes before the storage, and its
    tensor.
    """

    head: bytes
    tensor: FileSource


class _ChunkParser:
    """The parser finds the tensor in a chunk.

    Archives that have one length and start alike have it in the same place, so only the first of
    them is parsed.
    """

    def __init__(self) -> None:
        self._patterns: dict[tuple[Shape, int], _Pattern] = {}
        self._safetensors: dict[tuple[File, int], Mapping[str, Node]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_patterns": {}, "_safetensors": {}}

    def parse(self, name: str, shape: Shape, stored: File) -> Node | None:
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
        file = tensor.file if isinstance(tensor, FileSource) else None
        start = file.position if isinstance(file, File) else None
        if (
            isinstance(tensor, FileSource)
            and start is not None
            and start - position <= _LONGEST_HEAD
        ):
            head = stored.read_bytes(0, start - position)
            self._patterns[shape, stored.size] = _Pattern(head, tensor)
        return tensor


class _Chunk(Node):
    def __init__(self, name: str, shape: Shape, stored: File, parser: _ChunkParser) -> None:
        self.element_type, self.dimensions = shape.element_type, shape.dimensions
        self._name, self._stored, self._parser = name, stored, parser
        self._tensor: Node | None = None

    @property
    def files(self) -> tuple[File]:
        return (self._stored,)

    def find_access(self) -> Access:
        return super().find_access()._replace(is_remote=self._stored.is_remote)

    def part(self, box: Box, band: Band) -> Node:
        if self._tensor is None:
            with naming(self._stored.label), naming_tensor(self._name):
                found = self._parser.parse(self._name, self.shape, self._stored)
                if found is None or isinstance(found, Joined) or found.shape != self.shape:
                    raise InvalidValueError(f"its chunk is not the {self.shape} of .metadata")
            self._tensor = found
        return band.fetch(self._tensor, box)
