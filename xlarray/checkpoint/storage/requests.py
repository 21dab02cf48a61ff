"""HTTP requests through aiohttp, which runs on fsspec's event loop."""

from __future__ import annotations

import functools
import os
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar
from urllib.request import getproxies, proxy_bypass

from xlarray.checkpoint.storage.replies import (
    Headers,
    Info,
    range_header,
    read_at_most,
    read_listing,
    read_range,
)
from xlarray.checkpoint.storage.retries import StatusError, patiently

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 60
_MOST_REDIRECTS = 10
_REDIRECTS = 301, 302, 303, 307, 308


class Page(NamedTuple):
    body: bytes
    url: str  # after any redirects
    content_type: str | None
    next_url: str | None


class Request(NamedTuple):
    """A request is retried if it fails. Its token goes only to the URL's own host and port."""

    url: str
    is_encoded: bool = True  # then it is sent exactly as it is
    token: str | None = None

    def info(self) -> Info:
        """Describe the file by a GET of one byte. A signed URL allows no HEAD, which may differ
        too.
        """

        async def describe(reply: Any) -> Info:
            if reply.status == HTTPStatus.PARTIAL_CONTENT:
                await read_at_most(reply.content.read, 2)  # so that the connection stays open
            return Info.of(_headers(reply))

        try:
            info = self._send(describe, {"Range": range_header(range(1))})
        except StatusError as error:
            if error.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            return self._send(describe, {})  # of an empty file
        if info.size is None:
            try:
                return info._replace(size=self._send(describe, {}, method="HEAD").size)
            except StatusError:
                pass
        return info

    def fetch(self, info: Info, span: range) -> bytes:
        def read(reply: Any) -> Awaitable[bytes]:
            return read_range(reply.status, _headers(reply), reply.content.read, info, span)

        return self._send(read, {"Range": range_header(span)})

    def page(self, is_first: bool = False) -> Page:
        async def read(reply: Any) -> Page:
            kind = reply.content_type if "Content-Type" in reply.headers else None
            following = str(reply.links["next"]["url"]) if "next" in reply.links else None
            return Page(await read_listing(reply.content.read), str(reply.url), kind, following)

        return self._send(read, {}, is_first=is_first)

    def _send(
        self,
        read: Callable[[Any], Awaitable[Result]],
        headers: Headers,
        method: str = "GET",
        is_first: bool = False,
    ) -> Result:
        """Send the request. Only `read` reads a body, so that of an error is never read."""
        from fsspec.asyn import get_loop, sync

        async def exchange() -> Result:
            async with await self._reply(
                method, {"Accept-Encoding": "identity", **headers}
            ) as reply:
                if reply.status >= HTTPStatus.MULTIPLE_CHOICES:
                    raise StatusError(reply.status, _headers(reply))
                return await read(reply)

        result: Result = patiently(lambda: sync(get_loop(), exchange), is_first)
        return result

    async def _reply(self, method: str, headers: Headers) -> Any:
        from yarl import URL

        url = URL(self.url, encoded=self.is_encoded)
        home = url.origin()
        for _ in range(_MOST_REDIRECTS):
            if not self.token or url.origin() != home:
                session = await _client(os.getpid(), trust_env=True).set_session()
                return await session.request(method, url, headers=headers)
            # aiohttp takes proxies from the environment only together with ~/.netrc, and refuses
            # a token for a host that is named there.
            session = await _client(os.getpid(), trust_env=False).set_session()
            reply = await session.request(
                method,
                url,
                headers={**headers, "Authorization": f"Bearer {self.token}"},
                proxy=None if proxy_bypass(url.host or "") else getproxies().get(url.scheme),
                allow_redirects=False,
            )
            if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                return reply
            reply.release()
            url = url.join(URL(reply.headers["Location"], encoded=True))
        raise OSError("the server redirects in a circle")


def _headers(reply: Any) -> Headers:
    return {name.lower(): value for name, value in reply.headers.items()}


@functools.cache
def _client(process: int, trust_env: bool) -> Any:
    """Return an fsspec file system that only owns the session, and closes it at exit."""
    import aiohttp
    import fsspec

    options = {
        "timeout": aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS),
        "trust_env": trust_env,
        "requote_redirect_url": False,  # which would spoil a signature
    }
    return fsspec.filesystem("http", client_kwargs=options, skip_instance_cache=True)
