"""Files and folders behind a URL, read in ranges and never stored."""

from __future__ import annotations

import errno
import functools
import os
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from xlarray.checkpoint.storage.extras import import_extra
from xlarray.checkpoint.storage.files import EntryKind, Location, WholeFile, is_plain_name
from xlarray.checkpoint.storage.hub import Hub
from xlarray.checkpoint.storage.protocols import Protocol
from xlarray.checkpoint.storage.relay import Relay
from xlarray.checkpoint.storage.replies import DATE, Info, unversioned
from xlarray.checkpoint.storage.retries import MAX_WAIT_SECONDS, StatusError
from xlarray.checkpoint.storage.s3 import S3
from xlarray.checkpoint.storage.web import Web
from xlarray.engine.buffers import Buffer
from xlarray.errors import Error, FileError, InvalidValueError, MissingFileError
from xlarray.naming import naming
from xlarray.shape.arguments import printable, without_secrets

Result = TypeVar("Result")

PROTOCOLS: dict[str, type[Protocol]] = {"hf": Hub, "http": Web, "https": Web, "s3": S3}
_ABSENT = "no-such-file"  # a name that shows what a server answers for a file that it lacks


class Url(Location):
    is_remote = True

    def __init__(self, url: str, protocol: Protocol) -> None:
        self._url, self._protocol = url, protocol

    def __reduce__(self) -> tuple[type[Url], tuple[str, Protocol]]:
        return Url, (self._url, self._protocol)  # another process starts a relay of its own

    @classmethod
    def parse(cls, text: str) -> Url:
        scheme, _, rest = text.partition("://")
        if (scheme := scheme.lower()) not in PROTOCOLS:
            known = ", ".join(f"{name}://" for name in PROTOCOLS)
            raise InvalidValueError(f"xlarray does not read {scheme}://; it reads {known}")
        url, kind = f"{scheme}://{rest}", PROTOCOLS[scheme]
        try:
            parts = urlsplit(url)
            is_sound = parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound or (parts.password and not scheme.startswith("http")):
            # It is not shown, since there is no telling which part is a password.
            raise InvalidValueError(f"this {scheme}:// URL does not start with a valid name")
        for library in kind.libraries:
            import_extra(library, kind.extra, f"reading {scheme}://")
        return cls(url, _asking(url, kind))

    def __str__(self) -> str:
        return _shown(self._url)

    @property
    def name(self) -> str:
        return self._protocol.name(self._url)

    @property
    def parent(self) -> Url:
        return Url(self._protocol.parent(self._url), self._protocol)

    def __truediv__(self, name: str) -> Url:
        return Url(self._protocol.child(self._url, name), self._protocol)

    def is_folder(self) -> bool:
        return _asking(self._url, self._protocol.is_folder)

    def exists(self) -> bool:
        """A file that is there but cannot be read exists, so that opening it says why not."""
        answer = self._answer()
        if answer is None:
            return True
        is_listed = self._protocol.is_listed(self._url)
        if is_listed is not None or answer == errno.ENOENT:
            return bool(is_listed)
        # Access was denied. Many servers say that of every file that they lack.
        if (self.parent / _ABSENT)._answer() == errno.ENOENT:
            return True
        if self._protocol.is_alone():
            return False
        reason = (
            "access was denied, and the server neither lists its files nor admits which it lacks, "
            "so this one may exist; download the model's files first"
        )
        raise FileError(errno.EACCES, reason, printable(str(self)))

    def list(self) -> dict[str, EntryKind]:
        return {
            name: EntryKind.FOLDER if is_folder else EntryKind.FILE
            for name, is_folder in _asking(self._url, self._protocol.list).items()
            if is_plain_name(name)
        }

    def open(self) -> WholeFile:
        info = self._info()
        if not info.strong and DATE in info.validators:
            time.sleep(1)  # a date tells versions apart once its second is over
            info = self._info()
        if info.size is None:
            with naming(self):
                raise InvalidValueError(
                    "the server does not tell its size, so it cannot be read in ranges; "
                    "download the file first"
                )
        file = RemoteFile(self, info, info.size)
        return file if info.strong or self._protocol.is_pinned else UnversionedFile(file)

    @functools.cached_property
    def relay(self) -> Relay:
        return Relay(self)

    def tensorstore_spec(self) -> dict[str, Any]:
        return self.relay.spec

    def check_version(self, info: Info) -> None:
        if not self._protocol.is_pinned:
            _asking(self._url, lambda url: info.check(self._protocol.info(url)))

    def fetch(self, info: Info, span: range) -> bytes:
        try:
            return _asking(self._url, lambda url: self._protocol.fetch(url, info, span))
        except FileError as error:
            if error.errno == errno.EINVAL:  # as for a range beyond the end of a shorter file
                self.check_version(info)
            raise

    def _info(self) -> Info:
        return _asking(self._url, self._protocol.info)

    def _answer(self) -> int | None:
        """Return the errno with which the server refuses this file, or None if it serves it."""
        try:
            self._info()
        except FileError as error:
            if error.errno not in (errno.ENOENT, errno.EACCES, errno.EINVAL):
                raise
            return error.errno
        return None


class RemoteFile(WholeFile):
    is_remote = True

    def __init__(self, url: Url, info: Info, size: int) -> None:
        super().__init__()
        self.label, self.size = printable(str(url)), size
        self._url, self._info = url, info

    def read(self, start: int, stop: int) -> Buffer:
        data = self._url.fetch(self._info, range(start, stop)) if start < stop else b""
        return Buffer.borrow(np.frombuffer(data, np.uint8))

    def check_unchanged(self) -> None:
        self._url.check_version(self._info)


class UnversionedFile(WholeFile):
    """This file has no strong validator, so it gives only headers, or all of it in one reply."""

    is_remote = True

    def __init__(self, file: RemoteFile) -> None:
        super().__init__()
        self.label, self.size, self._file = file.label, file.size, file

    def read_bytes(self, start: int, stop: int) -> bytes:
        return self._file.read_bytes(start, stop)

    def read(self, start: int, stop: int) -> Buffer:
        if stop - start < self.size:
            self.check_unchanged()
        return self._file.read(start, stop)

    def check_unchanged(self) -> None:
        with naming(self.label):
            raise unversioned()


def _shown(url: str) -> str:
    return without_secrets(url.partition("?")[0].partition("#")[0]).rstrip("/")


def _asking(url: str, call: Callable[[str], Result]) -> Result:
    """Make a call, and turn its exception into ours, since libraries put whole URLs into theirs."""
    try:
        return call(url)
    except Exception as error:
        refusal = _refusal(error, printable(_shown(url)))
    raise refusal  # outside the handler, so that no traceback shows the original


def _refusal(error: Exception, label: str) -> Error:
    if isinstance(error, Error):
        return type(error)(f"{label}: {error}")
    if not isinstance(error, StatusError):
        # A query may hold any character, so nothing that follows one is kept.
        text = " ".join(f"{type(error).__name__}: {error}".partition("?")[0].split())
        return FileError(errno.EIO, printable(without_secrets(text)[:300]), label)
    if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        reason = f"{os.strerror(errno.ENOENT)}, or it needs credentials"
        return MissingFileError(errno.ENOENT, reason, label)
    if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return FileError(errno.EACCES, "access was denied; check the credentials", label)
    reason = str(error)
    if error.wait_seconds:
        reason += (
            f" and asks us to wait {error.wait_seconds:.0f} seconds; a request waits at most "
            f"five times and {MAX_WAIT_SECONDS} seconds in all, so run the command again later"
        )
    return FileError(errno.EIO if error.may_pass else errno.EINVAL, reason, label)
