"""The protocol for `https://` and `http://`."""

from __future__ import annotations

import html
import re
from urllib.parse import quote, unquote, urljoin, urlsplit

from xlarray.checkpoint.storage.protocols import Listing, Protocol
from xlarray.checkpoint.storage.replies import Info
from xlarray.checkpoint.storage.requests import Request

_LINK = re.compile(r"""<a\s[^<>]*?\bhref=(?:"([^"<>]*)"|'([^'<>]*)')""", re.IGNORECASE)


class Web(Protocol):
    """A folder's URL ends in a slash, and its entries are the links on the server's page for it."""

    libraries = "aiohttp", "fsspec"

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._source = url
        self._is_signed = bool(self.split(url)[1])  # then it must be sent as it is
        self._has_read_others = False

    def split(self, url: str) -> tuple[str, str]:
        place, mark, query = url.partition("#")[0].partition("?")
        return place.rstrip("/"), mark + query

    def parent(self, url: str) -> str:
        """Return the parent's URL. It keeps the query only if the source is a folder."""
        return super().parent(url) + (self.split(url)[1] if self.is_folder(self._source) else "")

    def child(self, url: str, name: str) -> str:
        return super().child(url, quote(name)) + self.split(url)[1]

    def name(self, url: str) -> str:
        return unquote(super().name(url))

    def is_listed(self, url: str) -> bool | None:
        is_listed = super().is_listed(url)
        # The page above a lone file may be any page. One that lists the folder names that file.
        if is_listed or self.is_folder(self._source) or super().is_listed(self._source):
            return is_listed
        return None

    def is_alone(self) -> bool:
        return self._is_signed and not (self.is_folder(self._source) or self._has_read_others)

    def is_folder(self, url: str) -> bool:
        return urlsplit(url).path.endswith("/")

    def read_folder(self, url: str) -> Listing:
        place, query = self.split(url)
        # A server may give lone files, and not even answer for their folder.
        page = self._request(f"{place}/{query}").page(is_first=not self.is_folder(self._source))
        if page.content_type not in ("text/html", None):
            return {}
        folder, entries = urlsplit(page.url), {}
        for quoted in _LINK.findall(page.body.decode(errors="replace")):
            link = urlsplit(urljoin(page.url, html.unescape("".join(quoted))))
            above, _, name = unquote(link.path).removesuffix("/").rpartition("/")
            is_here = link.hostname == folder.hostname and above == unquote(folder.path).rstrip("/")
            if is_here and not link.fragment:
                entries[name] = link.path.endswith("/")
        return entries

    def info(self, url: str) -> Info:
        info = self._request(url).info()
        if url != self._source:
            self._has_read_others = True
        return info

    def fetch(self, url: str, info: Info, span: range) -> bytes:
        return self._request(url).fetch(info, span)

    def _request(self, url: str) -> Request:
        return Request(url, is_encoded=self._is_signed)
