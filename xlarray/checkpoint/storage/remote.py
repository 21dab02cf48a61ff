"""Files and folders behind a URL, read in ranges and never stored."""

from __future__ import annotations

import errno
import http
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from xlarray.checkpoint.naming import naming, without_secrets
from xlarray.checkpoint.storage.files import EntryKind, Location, WholeFile, is_plain_name
from xlarray.checkpoint.storage.protocols import PROTOCOLS, Info, Protocol, changed
from xlarray.engine.buffers import Buffer
from xlarray.errors import Error, FileError, InvalidValueError, MissingFileError
from xlarray.shape.arguments import printable

Result = TypeVar("Result")

# Before each further attempt at a request.
PAUSES_SECONDS = 0.25, 0.5, 1, 2, 4
_TRANSIENT = http.HTTPStatus.REQUEST_TIMEOUT, http.HTTPStatus.TOO_MANY_REQUESTS


class Url(Location):
    is_remote = True

    def __init__(self, url: str, protocol: Protocol, system: Any) -> None:
        self._url, self._protocol, self._system = url, protocol, system

    @classmethod
    def parse(cls, text: str) -> Url:
        scheme, _, rest = text.partition("://")
        if (scheme := scheme.lower()) not in PROTOCOLS:
            known = ", ".join(f"{name}://" for name in PROTOCOLS)
            raise InvalidValueError(f"xlarray does not read {scheme}://; it reads {known}")
        url = f"{scheme}://{rest}"
        try:
            parts = urlsplit(url)
            is_sound = parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound or (parts.password and not scheme.startswith("http")):
            # It is not shown, since there is no telling which part is a password.
            raise InvalidValueError(f"this {scheme}:// URL does not start with a valid name")
        system = PROTOCOLS[scheme].connect(url)
        system.invalidate_cache()
        return cls(url, PROTOCOLS[scheme], system)

    def __str__(self) -> str:
        return without_secrets(self._protocol.split(self._url)[0])

    @property
    def name(self) -> str:
        return self._protocol.name(self._url)

    @property
    def parent(self) -> Url:
        place = self._protocol.split(self._url)[0]
        return Url(place.rpartition("/")[0] + "/", self._protocol, self._system)

    def __truediv__(self, name: str) -> Url:
        return Url(self._protocol.child(self._url, name), self._protocol, self._system)

    def is_folder(self) -> bool:
        # This is the first request, so a failure is more likely a mistake than a mishap.
        return self._request(self._protocol.is_folder, is_patient=False)

    def exists(self) -> bool:
        try:
            self.info()
        except (MissingFileError, InvalidValueError):
            return False
        except FileError as error:
            # A server that does not let us list a folder does not admit what it lacks.
            if error.errno in (errno.EACCES, errno.EINVAL):
                return False
            raise
        return True

    def list(self) -> dict[str, EntryKind]:
        entries = self._request(self._protocol.list)
        return {
            name: EntryKind.FOLDER if is_folder else EntryKind.FILE
            for name, is_folder in entries.items()
            if is_plain_name(name)
        }

    def open(self) -> RemoteFile:
        return RemoteFile(self, self.info())

    def tensorstore_spec(self) -> dict[str, Any]:
        return self._request(self._protocol.tensorstore_spec)

    def info(self) -> Info:
        return self._request(self._protocol.info)

    def check_version(self, info: Info) -> None:
        self._system.invalidate_cache()
        if self._protocol.version(self.info()) != self._protocol.version(info):
            with naming(self):
                raise changed()

    def fetch(self, info: Info, span: range) -> bytes:
        def whole_reply(system: Any, url: str) -> bytes:
            data = self._protocol.fetch(system, url, info, span)
            if len(data) != len(span):
                raise OSError(f"the reply has {len(data):,} bytes, not {len(span):,}")
            return data

        try:
            return self._request(whole_reply)
        except FileError:
            self.check_version(info)  # the likelier cause, if so
            raise

    def _request(self, call: Callable[[Any, str], Result], is_patient: bool = True) -> Result:
        """Each library has exceptions of its own, and puts whole URLs into their messages."""
        pauses = list(PAUSES_SECONDS) if is_patient else []
        while True:
            try:
                return call(self._system, self._url)
            except Error as error:
                refusal = type(error)(f"{printable(str(self))}: {error}")
                break
            except Exception as error:
                refusal, may_pass = self._refusal(error)
            if not (may_pass and pauses):
                break
            time.sleep(pauses.pop(0))
        raise refusal  # outside the handlers, so that no traceback shows the original

    def _refusal(self, error: Exception) -> tuple[Error, bool]:
        """Our error for a library's, and whether trying again might help."""
        label = printable(str(self))
        reply = getattr(error, "response", None)
        status = getattr(error, "status", None) or getattr(reply, "status_code", None)
        if isinstance(error, FileNotFoundError) or status == http.HTTPStatus.NOT_FOUND:
            reason = f"{os.strerror(errno.ENOENT)}, or it needs credentials"
            return MissingFileError(errno.ENOENT, reason, label), False
        if isinstance(error, PermissionError) or status in (401, 403):
            return FileError(errno.EACCES, "access was denied; check the credentials", label), False
        if isinstance(status, int) and status >= http.HTTPStatus.BAD_REQUEST:
            may_pass = status >= http.HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRANSIENT
            number = errno.EIO if may_pass else errno.EINVAL
            return FileError(number, f"the server answered with {status}", label), may_pass
        reason = without_secrets(" ".join(f"{type(error).__name__}: {error}".split()))[:300]
        may_pass = not isinstance(error, ValueError | NotImplementedError)
        return FileError(errno.EIO, printable(reason), label), may_pass


class RemoteFile(WholeFile):
    is_remote = True

    def __init__(self, url: Url, info: Info) -> None:
        super().__init__()
        self.label, self.size = printable(str(url)), int(info["size"])
        self._url, self._info = url, info

    def read(self, start: int, stop: int) -> Buffer:
        data = self._url.fetch(self._info, range(start, stop)) if start < stop else b""
        return Buffer.borrow(np.frombuffer(data, np.uint8))

    def check_unchanged(self) -> None:
        self._url.check_version(self._info)
