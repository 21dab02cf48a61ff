"""A folder behind a URL, passed on to tensorstore through a port on 127.0.0.1.

tensorstore takes no reader from Python. Its own client follows no redirect, ignores Retry-After,
reads replies of any length, and puts credentials into its messages. Through the relay its requests
become ours, with the same checks and bounds as any other, and it never sees a URL or a token.

One thread listens for the whole process. A folder is served under a random name, so that other
programs on the machine cannot read it, and only for as long as its `Relay` lives.
"""

from __future__ import annotations

import contextlib
import functools
import http.server
import itertools
import os
import re
import secrets
import socketserver
import threading
import weakref
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies_environment

import numpy as np

from xlarray.checkpoint.storage.files import File, Location
from xlarray.engine.interrupts import passing_on_interrupts
from xlarray.errors import Error, MissingFileError

_HOST = "127.0.0.1"
_BLOCK_BYTES = 8 << 20
_KEPT_FILES = 1024

_relays: weakref.WeakValueDictionary[str, Relay] = weakref.WeakValueDictionary()


class Relay:
    def __init__(self, folder: Location) -> None:
        self._folder, self._name = folder, secrets.token_hex(16)
        self.failure: Error | None = None  # the latest
        self.open = functools.lru_cache(_KEPT_FILES)(self._open)
        _relays[self._name] = self

    @property
    def spec(self) -> dict[str, Any]:
        _bypass_proxies()
        return {"driver": "http", "base_url": self._base_url}

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Replace tensorstore's error by the one that it follows from, which names the file."""
        earlier = self.failure
        try:
            with passing_on_interrupts():
                yield
        except ValueError as error:
            if self.failure is not earlier and self.failure is not None:
                raise self.failure from None
            raise ValueError(str(error).replace(self._base_url, "")) from None

    @property
    def _base_url(self) -> str:
        return f"http://{_HOST}:{_port(os.getpid())}/{self._name}/"

    def _open(self, path: str) -> File:
        location = self._folder
        for name in path.split("/"):
            location /= name
        return location.open()


class _Handler(http.server.BaseHTTPRequestHandler):
    """The handler closes the connection after each reply, so no thread outlives a read."""

    timeout = 60
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        name, _, path = unquote(self.path).removeprefix("/").partition("/")
        if (relay := _relays.get(name)) is None or ".." in path.split("/"):
            return self._start(HTTPStatus.FORBIDDEN, {})
        self._has_started = False
        try:
            try:
                file = relay.open(path)
            except MissingFileError:  # tensorstore decides whether that is an error
                return self._start(HTTPStatus.NOT_FOUND, {})
            self._send(file)
        except Error as error:
            relay.failure = error
            if not self._has_started:  # or else the reply is cut short
                self._start(HTTPStatus.BAD_REQUEST, {})  # which tensorstore does not try again

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        pass

    def _send(self, file: File) -> None:
        status, span, headers = HTTPStatus.OK, range(file.size), {"ETag": '"opened"'}
        if asked := re.fullmatch("bytes=([0-9]*)-([0-9]*)", self.headers.get("Range", "")):
            if not (span := _within(span, *asked.groups())):
                return self._start(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, {})
            status = HTTPStatus.PARTIAL_CONTENT
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{file.size}"
        blocks = _blocks(file, span if self.command == "GET" else range(0))
        first = next(blocks)
        self._start(status, headers | {"Content-Length": str(len(span))})
        for block in itertools.chain([first], blocks):
            self.wfile.write(block)

    def _start(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self._has_started = True
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


def _within(whole: range, first: str, last: str) -> range:
    """Give the range that a header asks for. Without its first byte, it counts from the end."""
    if not first:
        return whole[-int(last) :]
    return whole[int(first) : int(last) + 1 if last else None]


def _blocks(file: File, span: range) -> Iterator[bytes | memoryview]:
    if len(span) <= _BLOCK_BYTES:  # it may be an index, which is read like any header
        yield file.read_bytes(span.start, span.stop)
        return
    for start in span[::_BLOCK_BYTES]:
        yield np.asarray(file.read(start, min(start + _BLOCK_BYTES, span.stop))).data


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore errors. tensorstore hangs up on replies it no longer needs, and reports others."""


@functools.cache
def _port(process: int) -> int:
    server = _Server((_HOST, 0), _Handler)
    threading.Thread(target=server.serve_forever, name="xlarray-relay", daemon=True).start()
    return server.server_address[1]


def _bypass_proxies() -> None:
    """Add 127.0.0.1 to `no_proxy`, the only way to keep tensorstore from asking a proxy for it."""
    proxies = getproxies_environment()
    spared = proxies.get("no", "")
    if proxies.keys() & {"http", "all"} and spared != "*" and _HOST not in spared.split(","):
        os.environ["no_proxy"] = f"{spared},{_HOST}".lstrip(",")
