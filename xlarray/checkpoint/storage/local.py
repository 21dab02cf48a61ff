"""Files and folders on this machine."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xlarray.checkpoint.storage.files import EntryKind, File, Location, WholeFile
from xlarray.checkpoint.storage.mapping import Mapping
from xlarray.checkpoint.storage.permissions import Permissions
from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError
from xlarray.naming import naming_file
from xlarray.shape.arguments import printable


@dataclass(frozen=True)
class LocalPath(Location):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> LocalPath:
        return LocalPath(self.path.parent)

    @property
    def permissions(self) -> Permissions:
        with naming_file(self):
            return Permissions.of(self.path.stat())

    def __truediv__(self, name: str) -> LocalPath:
        return LocalPath(self.path / name)

    def is_folder(self) -> bool:
        with naming_file(self):
            return self.path.is_dir()

    def exists(self) -> bool:
        with naming_file(self):
            return self.path.exists() or self.path.is_symlink()

    def list(self) -> dict[str, EntryKind]:
        with naming_file(self), os.scandir(self.path) as entries:
            return {entry.name: _kind(entry) for entry in entries}

    def open(self) -> MappedFile:
        return MappedFile(self.path)

    def tensorstore_spec(self) -> dict[str, Any]:
        return {"driver": "file", "path": os.path.join(os.path.realpath(self.path), "")}


def _kind(entry: os.DirEntry[str]) -> EntryKind:
    if entry.is_symlink() and not os.path.exists(entry):
        return EntryKind.FILE
    if entry.is_dir():
        return EntryKind.LINKED_FOLDER if entry.is_symlink() else EntryKind.FOLDER
    return EntryKind.FILE if entry.is_file() else EntryKind.OTHER


class MappedFile(WholeFile):
    """A mapped file stays readable if it is deleted or replaced. Other processes map it anew."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.label = printable(str(path))
        with naming_file(path):
            self.path = path.absolute()
        with self._opened() as (descriptor, self._status):
            self.size, self.permissions = self._status.st_size, Permissions.of(self._status)
            self._mapping: Mapping | None = Mapping(descriptor, self.size)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_mapping": None}

    def read(self, start: int, stop: int) -> Buffer:
        return self._mapped().lend(start, stop)

    def check_unchanged(self) -> None:
        try:
            status = self.path.stat()
            has_changed = self._differs(status)
            if not os.path.samestat(status, self._status):
                # Another machine knows the same file by other numbers, but not by another date.
                has_changed = self.must_stay and has_changed
        except OSError:
            has_changed = self.must_stay
        if has_changed:
            raise InvalidValueError(f"{self.label}: the file changed while it was being read")

    def _mapped(self) -> Mapping:
        if self._mapping is None:
            with self._opened() as (descriptor, status):
                if self._differs(status):
                    raise InvalidValueError(
                        f"{self.label}: this is not the file whose header was read"
                    )
                self._mapping = Mapping(descriptor, self.size)
        return self._mapping

    def _differs(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns) != (self.size, self._status.st_mtime_ns)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[int, os.stat_result]]:
        with naming_file(self.label):
            if self.path.is_symlink() and not self.path.exists():
                raise OSError(errno.ENOENT, "this link leads to no file; mend it or remove it")
            check_regular(self.path.stat())
            with self.path.open("rb", buffering=0) as file:
                yield file.fileno(), os.fstat(file.fileno())


def local_paths(files: Iterable[File]) -> set[Path]:
    """Return the real paths of those files that are on this machine."""
    return {file.path.resolve() for file in files if isinstance(file, MappedFile)}


def check_regular(status: os.stat_result) -> None:
    """Refuse all but regular files. Others cannot be mapped or replaced, and opening may block."""
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "this is a folder, not a file")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "this is not a regular file")
