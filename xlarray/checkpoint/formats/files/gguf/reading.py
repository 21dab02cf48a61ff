"""Reads a GGUF file's header.

After its magic and version come the numbers of tensors and of properties, each property's key, type
and value, and each tensor's name, dimensions, type and offset. Dimensions are listed fastest first.
Offsets count from the end of the header, rounded up to the file's alignment.

The gguf package's own reader takes seconds over a vocabulary, and reads only local files.
"""

import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, Keys

from xlarray.checkpoint.formats.files.base import Contents
from xlarray.checkpoint.properties import LENGTH, NUMBERS, Property
from xlarray.checkpoint.quantized import Blocks, stored_bytes
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES, File, Location, check_size, cut_short
from xlarray.checkpoint.storage.strided import dense_in
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import map_files
from xlarray.graph.codecs.records import DECODED, block_type
from xlarray.graph.nodes import Node
from xlarray.naming import naming, naming_tensor
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

MAGIC, MOST_AXES = b"GGUF", 4
PLAIN_TYPES = {
    GGMLQuantizationType.F32: PrimitiveType.F32,
    GGMLQuantizationType.F16: PrimitiveType.F16,
    GGMLQuantizationType.BF16: PrimitiveType.BF16,
    GGMLQuantizationType.F64: PrimitiveType.F64,
    GGMLQuantizationType.I8: PrimitiveType.S8,
    GGMLQuantizationType.I16: PrimitiveType.S16,
    GGMLQuantizationType.I32: PrimitiveType.S32,
    GGMLQuantizationType.I64: PrimitiveType.S64,
}
_BLOCK_TYPES = {
    kind.value: kind.name.lower() for kind in GGMLQuantizationType if kind.name.lower() in DECODED
}
_VERSIONS = 2, 3  # which differ only in that the later one may be big-endian
_MOST_ALIGNMENT = 16 << 20
_MOST_ENTRIES = 1 << 20  # tensors, or properties
_FIRST_BYTES = 256 << 10
_NUMBER, _COUNT = Keys.Split.LLM_KV_SPLIT_NO, Keys.Split.LLM_KV_SPLIT_COUNT
_TENSORS = Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT
_NAME = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


class _HeaderReader:
    """Read a header, whose length is not recorded, by doubling the buffer whenever it runs out."""

    def __init__(self, file: File) -> None:
        self._file, self._data, self.position = file, b"", 0

    def take(self, size: int) -> bytes:
        self._reach(self.position + size)
        self.position += size
        return self._data[self.position - size : self.position]

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def name(self) -> str:
        encoded = self.take(*self.numbers("Q"))
        try:
            return encoded.decode()
        except UnicodeDecodeError:
            raise InvalidValueError(f"a name must be UTF-8; got {brief(encoded)}") from None

    def strings(self, count: int) -> bytes:
        """Return the next `count` strings as stored. This is the hot loop over a vocabulary."""
        end = self.position
        self._reach(end + count * LENGTH.size)
        unpack, data = LENGTH.unpack_from, self._data
        for _ in range(count):
            if end + LENGTH.size > len(data):
                data = self._reach(end + LENGTH.size)
            end += LENGTH.size + unpack(data, end)[0]
        return self.take(end - self.position)

    def _reach(self, end: int) -> bytes:
        if end > len(self._data):
            if end > self._file.size:
                raise cut_short(end, self._file.size)
            check_size(end, MAX_HEADER_BYTES, "the header")
            wanted = max(end, 2 * len(self._data), _FIRST_BYTES)
            self._data += self._file.read_bytes(len(self._data), min(wanted, MAX_HEADER_BYTES))
        return self._data


class _TensorInfo(NamedTuple):
    offset: int
    dimensions: tuple[int, ...]
    type_number: int


def read(file: File) -> Contents:
    header = _HeaderReader(file)
    if file.read_bytes(0, len(MAGIC)) != MAGIC:
        raise InvalidValueError("this is not a GGUF file: it does not start with GGUF")
    _, version, tensor_count, property_count = header.numbers("4sIQQ")
    if version not in _VERSIONS:
        is_swapped = version >> 24 in _VERSIONS
        found = "a big-endian file" if is_swapped else f"version {version:,}"
        raise InvalidValueError(
            f"xlarray reads little-endian GGUF of versions 2 and 3; got {found}"
        )
    if (most := max(tensor_count, property_count)) > _MOST_ENTRIES:
        raise InvalidValueError(
            f"the header lists {most:,} entries, and the limit is {_MOST_ENTRIES:,}"
        )

    properties: dict[str, Property] = {}
    for _ in range(property_count):
        key = _new_name(header, properties)
        with naming(f"property {brief(key)}"):
            properties[key] = _property(header)
    listed: dict[str, _TensorInfo] = {}
    for _ in range(tensor_count):
        name = _new_name(header, listed)
        with naming_tensor(name):
            listed[name] = _listed(header)
    start = header.position + -header.position % alignment(properties)
    metadata = {key: str(value) for key, value in properties.items()}
    return Contents(_tensors(file, listed, start), metadata, properties=properties)


def alignment(properties: Mapping[str, Property]) -> int:
    if (given := properties.get(Keys.General.ALIGNMENT)) is None:
        return GGUF_DEFAULT_ALIGNMENT
    size = given.integer or 0
    if not 0 < size <= _MOST_ALIGNMENT or size.bit_count() != 1:
        raise InvalidValueError(
            f"{Keys.General.ALIGNMENT} is a power of two up to {_MOST_ALIGNMENT:,}; "
            f"got {brief(str(given))}"
        )
    return size


def _new_name(header: _HeaderReader, known: Mapping[str, object]) -> str:
    if (name := header.name()) in known:
        raise InvalidValueError(f"{brief(name)} appears more than once")
    return name


def _property(header: _HeaderReader) -> Property:
    (kind,), length = header.numbers("I"), None
    if kind == GGUFValueType.ARRAY:
        kind, length = header.numbers("IQ")
    count = 1 if length is None else length
    if kind == GGUFValueType.STRING:
        return Property(GGUFValueType.STRING, length, header.strings(count))
    if kind not in NUMBERS:
        raise InvalidValueError(f"a value is a number, text or a list of either; got type {kind:,}")
    return Property(GGUFValueType(kind), length, header.take(count * NUMBERS[kind].itemsize))


def _listed(header: _HeaderReader) -> _TensorInfo:
    if (rank := header.numbers("I")[0]) > MOST_AXES:
        raise InvalidValueError(f"GGUF has at most {MOST_AXES} dimensions; got {rank:,}")
    *dimensions, type_number, offset = header.numbers(f"{rank}QIQ")
    return _TensorInfo(offset, tuple(dimensions[::-1]), type_number)


def _tensors(file: File, listed: Mapping[str, _TensorInfo], start: int) -> dict[str, Node]:
    tensors, end = {}, start
    for name in sorted(listed, key=listed.__getitem__):
        position = start + listed[name].offset
        with naming_tensor(name):
            tensors[name] = tensor = _tensor(file, listed[name], position)
            if position < end and stored_bytes(tensor):
                raise InvalidValueError("it overlaps the one before")
        end = max(end, position + stored_bytes(tensor))
    if tensors and end > file.size:
        raise cut_short(end, file.size)
    return tensors


def _tensor(file: File, listed: _TensorInfo, position: int) -> Node:
    _, dimensions, number = listed
    if number in PLAIN_TYPES:
        return dense_in(
            file, Shape(PLAIN_TYPES[GGMLQuantizationType(number)], dimensions), position
        )
    if number not in _BLOCK_TYPES:
        raise InvalidValueError(f"xlarray knows no GGUF type with the number {number:,}")
    kind = block_type(_BLOCK_TYPES[number])
    stored = Shape(
        PrimitiveType.U8, kind.stored_dimensions(Shape(PrimitiveType.F32, dimensions).dimensions)
    )
    return Blocks(dense_in(file, stored, position), kind)


# A model may be split over several files. The first one has its properties.


def join(location: Location, given: Contents) -> Contents:
    """Read the whole of a split model, given any one of its files."""
    count = _integer(given, _COUNT) or 1
    if count == 1:
        return _without_split(given)
    if not (match := _NAME.fullmatch(location.name)) or int(match[2]) != count:
        raise InvalidValueError(
            f"this is one of {count:,} parts, which are found by names such as "
            f"model-00001-of-{count:05}.gguf"
        )
    names = [f"{match[1]}-{index + 1:05}-of-{count:05}{match[3]}" for index in range(count)]
    files = map_files(lambda name: (location.parent / name).open(), names, location.is_remote)

    def read_part(index: int) -> Contents:
        with naming(names[index]):
            part = read(files[index])
            expected = index, count, _integer(given, _TENSORS)
            if tuple(_integer(part, key) for key in (_NUMBER, _COUNT, _TENSORS)) != expected:
                raise InvalidValueError(f"it is not part {index + 1} of this model")
        return part

    parts = map_files(read_part, range(count), location.is_remote)
    tensors: dict[str, Node] = {}
    for part in parts:
        if twice := tensors.keys() & part.tensors.keys():
            raise InvalidValueError(f"tensor {brief(min(twice))} is in more than one part")
        tensors |= part.tensors
    if (total := _integer(given, _TENSORS)) != len(tensors):
        raise InvalidValueError(
            f"the parts have {len(tensors):,} tensors, but {_TENSORS} is {total}"
        )
    return _without_split(parts[0])._replace(
        tensors=tensors, files=dict(zip(names, files, strict=True))
    )


def _integer(contents: Contents, key: str) -> int | None:
    found = (contents.properties or {}).get(key)
    return found.integer if found else None


def _without_split(contents: Contents) -> Contents:
    keys = [key for key in contents.metadata if key not in (_NUMBER, _COUNT, _TENSORS)]
    return contents._replace(
        metadata={key: contents.metadata[key] for key in keys},
        properties={key: (contents.properties or {})[key] for key in keys},
    )
