"""Opens the members of a ZIP archive as files. `zipfile` reads the directory.

A stored member is a range of the archive, so it is mapped or fetched like any other. Its checksum
is not verified, since that would read it twice. A deflated one is inflated when it is read.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xlarray.checkpoint.storage.files import (
    MAX_EXPANDED_BYTES,
    Cursor,
    File,
    Slice,
    WholeFile,
    check_size,
)
from xlarray.engine.buffers import Buffer, allocate_block
from xlarray.errors import Error, InvalidValueError
from xlarray.shape.arguments import brief

if TYPE_CHECKING:
    import zipfile

SIGNATURE = b"PK\x03\x04"
# What precedes each member: the signature, and the lengths of the name and the extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_STORED, _DEFLATED = 0, 8  # methods of compression
_MOST_INFLATION = 1032  # of deflate, by its format
_STEP_BYTES = 4 << 20
_FEED_BYTES = 64 << 10
_MOST_MARKS = 256


def first_name(start: bytes) -> bytes:
    """Return the first member's name, or b"" if these bytes do not start an archive."""
    if not start.startswith(SIGNATURE) or len(start) < _LOCAL_HEADER.size:
        return b""
    _, length, _ = _LOCAL_HEADER.unpack_from(start)
    return start[_LOCAL_HEADER.size :][:length]


def read_members(archive: File) -> dict[str, File]:
    """Return the members by name. Only the directory is read."""
    import zipfile

    archive.read_bytes(archive.size - min(archive.size, 1), archive.size)  # zipfile hides OSErrors
    try:
        listed = zipfile.ZipFile(Cursor(archive)).infolist()
    except Error:
        raise
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error) as error:
        raise InvalidValueError(
            f"this is not a whole ZIP archive, so it may be cut short: {brief(str(error))}"
        ) from None
    members: dict[str, File] = {}
    for info in listed:
        if info.filename in members:
            raise InvalidValueError(f"the archive has two members named {brief(info.filename)}")
        if not info.filename.endswith("/"):
            members[info.filename] = _member(archive, info)
    return members


def _member(archive: File, info: zipfile.ZipInfo) -> File:
    if info.flag_bits & _ENCRYPTED:
        raise InvalidValueError(f"{brief(info.filename)} is encrypted")
    if not 0 <= info.header_offset <= archive.size - info.compress_size:
        raise InvalidValueError(f"{brief(info.filename)} lies outside the archive")
    stored = _StoredMember(archive, info.filename, info.header_offset, info.compress_size)
    if info.compress_type == _STORED:
        return stored
    if info.compress_type != _DEFLATED:
        raise InvalidValueError(
            f"{brief(info.filename)} is compressed, and not by deflate, which is all that we read"
        )
    limit = min(MAX_EXPANDED_BYTES, _MOST_INFLATION * info.compress_size)
    check_size(info.file_size, limit, f"inflated, {brief(info.filename)}")
    return _Deflated(stored, info.file_size, info.CRC)


class _StoredMember(File):
    """A stored member gives its bytes as they lie in the archive.

    Only its own header says where they start, and that is read on first use.
    """

    def __init__(self, archive: File, name: str, header_offset: int, size: int) -> None:
        self.label, self.size, self.is_remote = archive.label, size, archive.is_remote
        self.name, self._archive, self._header_offset = name, archive, header_offset
        self._slice: Slice | None = None

    @property
    def whole(self) -> WholeFile:
        return self._archive.whole

    @property
    def position(self) -> int | None:
        return self._located().position

    def read(self, start: int, stop: int) -> Buffer:
        return self._located().read(start, stop)

    def read_bytes(self, start: int, stop: int) -> bytes:
        return self._located().read_bytes(start, stop)

    def damaged(self, fault: str) -> InvalidValueError:
        return InvalidValueError(f"{self.label}: {brief(self.name)} is damaged: {fault}")

    def _located(self) -> Slice:
        if self._slice is None:
            end = self._header_offset + _LOCAL_HEADER.size
            header = self._archive.read_bytes(self._header_offset, end)
            if len(header) < _LOCAL_HEADER.size or not header.startswith(SIGNATURE):
                raise self.damaged("it is not where the archive's directory says")
            start = end + sum(_LOCAL_HEADER.unpack(header)[1:])
            if start + self.size > self._archive.size:
                raise self.damaged("it ends after the archive does")
            self._slice = Slice(self._archive, start, self.size)
        return self._slice


class _RestartPoint(NamedTuple):
    """A restart point is a place from which a member can be inflated further."""

    made: int
    taken: int
    checksum: int
    inflater: zlib._Decompress


class _Deflated(File):
    is_compressed = True

    def __init__(self, stored: _StoredMember, size: int, checksum: int) -> None:
        self.label, self.size, self.is_remote = stored.label, size, stored.is_remote
        self._stored, self._checksum = stored, checksum
        self._marks: dict[int, _RestartPoint] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_marks": {}}

    @property
    def whole(self) -> WholeFile:
        return self._stored.whole

    def read(self, start: int, stop: int) -> Buffer:
        result, spacing = allocate_block(stop - start), max(self.size // _MOST_MARKS, _FEED_BYTES)
        first = _RestartPoint(0, 0, 0, zlib.decompressobj(-zlib.MAX_WBITS))
        earlier = (mark for mark in list(self._marks.values()) if mark.made <= start)
        made, taken, checksum, inflater = max(earlier, key=lambda mark: mark.made, default=first)
        values, inflater = np.asarray(result), inflater.copy()
        feeds = self._feeds(taken, stop - made)
        while made < stop:
            packed = inflater.unconsumed_tail
            if not packed:
                packed = next(feeds)
                taken += len(packed)
            try:
                data = inflater.decompress(packed, min(stop - made, 2 * _FEED_BYTES))
            except zlib.error as error:
                raise self._stored.damaged(str(error)) from None
            if not data and (inflater.eof or not packed):
                raise self._stored.damaged("it is shorter than the archive's directory says")
            wanted = np.frombuffer(data, np.uint8)[max(start - made, 0) :]
            values[max(made - start, 0) :][: wanted.size] = wanted
            made, checksum = made + len(data), zlib.crc32(data, checksum)
            if spacing <= made <= start and made // spacing not in self._marks:
                self._marks[made // spacing] = _RestartPoint(made, taken, checksum, inflater.copy())
        if stop == self.size and checksum != self._checksum:
            raise self._stored.damaged("its checksum is wrong")
        return result

    def _feeds(self, start: int, wanted: int) -> Iterator[bytes]:
        """Yield the packed bytes in pieces, and then empty pieces.

        Little more than `wanted` is fetched at once, so a header is cheap to read.
        """
        while True:
            packed = self._stored.read_bytes(start, start + min(wanted + 512, _STEP_BYTES))
            start += len(packed)
            for at in range(0, max(len(packed), 1), _FEED_BYTES):
                yield packed[at : at + _FEED_BYTES]
