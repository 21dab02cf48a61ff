"""`hf://`: the revision is resolved once, and all else is read from that commit.

The Hub limits calls of its API far more tightly than requests for files. So a source takes one call
for its commit and one for its files, which come in pages of a thousand. A path within a repository
takes one more, which tells whether it is a folder.

huggingface_hub gives the endpoint and the token. Its own requests read replies of any length, and
wait for any time.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from xlarray.checkpoint.storage.json_files import json_value
from xlarray.checkpoint.storage.protocols import MAX_PAGES, Listing, Protocol
from xlarray.checkpoint.storage.replies import Info, check_listing
from xlarray.checkpoint.storage.requests import Request
from xlarray.checkpoint.storage.retries import StatusError
from xlarray.errors import InvalidValueError

_REPOSITORY = re.compile(
    r"hf://(?:(?P<kind>models|datasets|spaces|kernels)/)?(?P<name>(?!buckets/)[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/[0-9]+|refs/convert/[\w.-]+|[^/?]+))?(?=/|$)",
    re.ASCII,
)


class Hub(Protocol):
    libraries = "huggingface_hub", "aiohttp", "fsspec"
    is_pinned = True

    def __init__(self, url: str) -> None:
        super().__init__(url)
        if not (found := _REPOSITORY.match(url)):
            raise InvalidValueError(
                "expected a repository, as in hf://owner/model[@revision][/path]"
            )
        self._root, self._kind, self._name = found[0], found["kind"] or "models", found["name"]
        self._sizes: dict[str, int] = {}  # by path, of the files that have been listed
        self._commit = self._resolve(unquote(found["revision"] or ""))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sizes": {}}

    def is_folder(self, url: str) -> bool:
        if not self._path(url):
            return True
        # The folder above may hold far more than the source, so its subfolders are not listed.
        if (above := self.split(self.parent(url))[0]) not in self.listings:
            self.listings[above] = self._list(above, is_recursive=False)[above]
        return self.listings[above].get(self.name(url), False)

    def read_folder(self, url: str) -> Listing:
        place = self.split(url)[0]
        self.listings.update(self._list(place, is_recursive=True))
        return self.listings[place]

    def info(self, url: str) -> Info:
        if (size := self._sizes.get(self._path(url))) is None:
            if self.split(self.parent(url))[0] in self.listings:
                raise StatusError(HTTPStatus.NOT_FOUND, {})
            size = self._file(url).info().size
        return Info(size, {}, frozenset())

    def fetch(self, url: str, info: Info, span: range) -> bytes:
        return self._file(url).fetch(info, span)

    def _resolve(self, revision: str) -> str:
        query = f"/revision/{quote(revision, safe='')}" if revision else ""
        try:
            page = _request(f"{self._api}{query}").page(is_first=True)
        except StatusError as error:
            if error.status == HTTPStatus.UNAUTHORIZED:  # for any name that is not a public one
                raise StatusError(HTTPStatus.NOT_FOUND, {}) from None
            raise
        match json_value(page.body, "the Hub's reply"):
            case {"sha": str(commit)} if re.fullmatch("[0-9a-f]{40,64}", commit):
                return commit
        raise InvalidValueError("the Hub names no commit for it; download the files first")

    def _list(self, folder: str, is_recursive: bool) -> dict[str, Listing]:
        """Return the listings of a folder and, if recursive, of all below it, by their places."""
        listings: dict[str, Listing] = {folder: {}}
        url = f"{self._api}/tree/{self._commit}/{quote(self._path(folder), safe='')}".rstrip("/")
        for entry in _entries(f"{url}?recursive={is_recursive}"):
            match entry:
                case {"type": "directory", "path": str(path)}:
                    listings.setdefault(f"{self._root}/{path}", {})
                case {"path": str(path), "size": int(size)} if size >= 0:
                    self._sizes[path] = size
                case _:
                    raise InvalidValueError("the Hub's listing has an entry without a path or size")
            above, _, name = f"{self._root}/{path}".rpartition("/")
            listings.setdefault(above, {})[name] = entry.get("type") == "directory"
        return listings

    @property
    def _api(self) -> str:
        return f"{_endpoint()}/api/{self._kind}/{self._name}"

    def _path(self, url: str) -> str:
        return url.removeprefix(self._root).strip("/")

    def _file(self, url: str) -> Request:
        repository = self._name if self._kind == "models" else f"{self._kind}/{self._name}"
        path = quote(self._path(url))
        return _request(f"{_endpoint()}/{repository}/resolve/{self._commit}/{path}")


def _entries(url: str) -> Iterator[Any]:
    size = 0
    for _ in range(MAX_PAGES):
        page = _request(url).page()
        check_listing(size := size + len(page.body))
        if not isinstance(entries := json_value(page.body, "the Hub's listing"), list):
            raise InvalidValueError("the Hub's listing is not a list")
        yield from entries
        if page.next_url is None:
            return
        url = page.next_url
    raise InvalidValueError(f"the Hub's listing has more than {MAX_PAGES:,} pages")


def _endpoint() -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise InvalidValueError("HF_HUB_OFFLINE forbids asking the Hub; unset it, or give a path")
    return str(constants.ENDPOINT)


def _request(url: str) -> Request:
    """Make a request. Only the endpoint gets the token, as a next page may be on another host."""
    from huggingface_hub import constants, get_token

    is_home = urlsplit(url)[:2] == urlsplit(_endpoint())[:2]
    has_token = is_home and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
    return Request(url, token=get_token() if has_token else None)
