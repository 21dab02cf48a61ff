"""What formats see of storage: a location, which may be a folder, and a file's ranges of bytes."""

from __future__ import annotations

import enum
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from xlarray.checkpoint.storage.permissions import PUBLIC, Permissions
from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError

MAX_HEADER_BYTES = 100_000_000
# This limits anything that takes more room in memory than in its file.
MAX_EXPANDED_BYTES = 16 << 30
_PAGE_BYTES = 4096
_KEPT_PAGES = 16


class File(ABC):
    """Any thread may read a file's bytes. Pickled, it is a reference for another process."""

    label: str  # for messages
    size: int
    permissions = PUBLIC  # as far as we know
    is_remote = False
    is_compressed = False  # then every read starts at the first byte

    @property
    @abstractmethod
    def whole(self) -> WholeFile:
        """Return the file that this is a part of, or itself."""

    @property
    def position(self) -> int | None:
        """Return the offset of these bytes in `whole`, or None if they are not stored verbatim."""
        return None

    @abstractmethod
    def read(self, start: int, stop: int) -> Buffer:
        """Return a range within the file. It takes memory only as long as the buffer lives."""

    def read_bytes(self, start: int, stop: int) -> bytes:
        """Return a copy of a range, such as a header. It ends early if the file does."""
        stop = min(stop, self.size)
        return np.asarray(self.read(start, stop)).tobytes() if start < stop else b""


class WholeFile(File):
    """This file is no part of another. It caches some pages, since parsers read in small steps."""

    must_stay = False  # if true, being replaced or deleted counts as a change

    def __init__(self) -> None:
        self._pages: dict[int, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pages": {}}

    def read_bytes(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if not 0 < stop - start <= _PAGE_BYTES:
            return super().read_bytes(start, stop)
        first = start - start % _PAGE_BYTES
        data = b"".join(map(self._page, range(first, stop, _PAGE_BYTES)))
        return data[start - first : stop - first]

    @abstractmethod
    def check_unchanged(self) -> None:
        """Refuse if the file was modified since it was opened."""

    def _page(self, start: int) -> bytes:
        if (page := self._pages.get(start)) is None:
            if len(self._pages) >= _KEPT_PAGES:
                self._pages = {}
            page = self._pages[start] = super().read_bytes(start, start + _PAGE_BYTES)
        return page

    @property
    def whole(self) -> WholeFile:
        return self

    @property
    def position(self) -> int:
        return 0


class HeldFile(WholeFile):
    """This file is bytes in memory, decoded from a header. Its pickle includes them."""

    def __init__(self, data: bytes | bytearray, label: str) -> None:
        super().__init__()
        self.label, self.size, self._data = label, len(data), data

    def read(self, start: int, stop: int) -> Buffer:
        return Buffer.borrow(np.frombuffer(self._data, np.uint8)[start:stop])

    def check_unchanged(self) -> None:
        """Bytes in our own memory cannot change."""


class Slice(File):
    """A slice presents a range of a file as a file."""

    def __init__(self, whole: File, start: int, size: int) -> None:
        if start + size > whole.size:
            raise cut_short(start + size, whole.size)
        self.label, self.size = whole.label, size
        self.is_remote, self.is_compressed = whole.is_remote, whole.is_compressed
        self._whole, self._start = whole, start

    @property
    def whole(self) -> WholeFile:
        return self._whole.whole

    @property
    def position(self) -> int | None:
        return None if (outer := self._whole.position) is None else outer + self._start

    def read(self, start: int, stop: int) -> Buffer:
        return self._whole.read(self._start + start, self._start + stop)

    def read_bytes(self, start: int, stop: int) -> bytes:
        return self._whole.read_bytes(self._start + start, self._start + min(stop, self.size))


class Cursor:
    """A cursor gives a file `read`, `seek` and `tell`, for libraries that parse headers."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def read(self, size: int = -1) -> bytes:
        left = self._file.size - self._position
        size = left if size < 0 else min(size, left)
        check_size(size, MAX_HEADER_BYTES, "the header")
        data = self._file.read_bytes(self._position, self._position + size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        if bases[whence] + offset < 0:
            raise OSError("a position before the start of the file")
        self._position = bases[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position


class EntryKind(enum.Enum):
    FILE = enum.auto()  # or a broken link, which is an error once it is opened
    FOLDER = enum.auto()
    LINKED_FOLDER = enum.auto()
    OTHER = enum.auto()  # such as a pipe


class Location(ABC):
    """A location is a path or a URL. Its `str` is for messages, and holds no credentials."""

    is_remote = False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @property
    def permissions(self) -> Permissions:
        return PUBLIC

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def exists(self) -> bool:
        """Tell whether there is anything of this name, even if it cannot be read."""

    @abstractmethod
    def list(self) -> Mapping[str, EntryKind]:
        """Return the kind of each entry of a folder, by name."""

    @abstractmethod
    def open(self) -> WholeFile: ...

    @abstractmethod
    def tensorstore_spec(self) -> dict[str, Any]:
        """Describe this folder as a key-value store for tensorstore, which does its own reading."""


def is_plain_name(name: str) -> bool:
    """Tell whether a name that was read from a file stays within that file's folder."""
    # Windows has the most ways to name another place: drives, and both slashes.
    return name not in ("", "..") and PureWindowsPath(name).name == name and name.isprintable()


def check_size(size: int, limit: int, subject: str) -> None:
    if size > limit:
        raise InvalidValueError(f"{subject} would take {size:,} bytes, and the limit is {limit:,}")


def cut_short(needed: int, file_size: int) -> InvalidValueError:
    return InvalidValueError(f"the file is cut short: it has {file_size:,} of {needed:,} bytes")


def check_fetched(start: bytes) -> None:
    if start.removeprefix(b"\xef\xbb\xbf").startswith(b"version "):
        raise InvalidValueError(
            "this is a Git LFS pointer; fetch the file that it stands for with `git lfs pull`"
        )
