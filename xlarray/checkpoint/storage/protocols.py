"""The interface of each kind of URL. `remote.py` has the table of kinds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from xlarray.checkpoint.storage.replies import Info

Listing: TypeAlias = dict[str, bool]  # by name: whether each entry is a folder

MAX_PAGES = 1000  # of one listing


class Protocol(ABC):
    """An instance serves one source: a URL that the user gave, and those that follow from it.

    Threads share it. They may add to what it has learned, but nothing is ever taken back.
    """

    extra = "remote"
    libraries: tuple[str, ...]
    is_pinned = False  # whether its files cannot change

    def __init__(self, url: str) -> None:
        self.listings: dict[str, Listing] = {}  # by the place of each folder

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the listings, since every task of a worker carries a pickled file."""
        return vars(self) | {"listings": {}}

    def split(self, url: str) -> tuple[str, str]:
        """Split a URL into the part that names a place, and the query that follows it."""
        return url.rstrip("/"), ""

    def parent(self, url: str) -> str:
        return self.split(url)[0].rpartition("/")[0] + "/"

    def child(self, url: str, name: str) -> str:
        return f"{self.split(url)[0]}/{name}"

    def name(self, url: str) -> str:
        return self.split(url)[0].rpartition("/")[2]

    def list(self, url: str) -> Listing:
        """List a folder. The server is asked only once for each."""
        if (place := self.split(url)[0]) not in self.listings:
            self.listings[place] = self.read_folder(url)
        return self.listings[place]

    def is_listed(self, url: str) -> bool | None:
        """Tell whether the parent's listing names a URL. Return None if there is no listing."""
        try:
            return self.name(url) in self.list(self.parent(url))
        except Exception:  # each library has its own; the caller refuses if it needs to know
            return None

    def is_alone(self) -> bool:
        """Tell whether the user's URL gives access to one file, and to nothing beside it."""
        return False

    @abstractmethod
    def is_folder(self, url: str) -> bool: ...

    @abstractmethod
    def read_folder(self, url: str) -> Listing: ...

    @abstractmethod
    def info(self, url: str) -> Info: ...

    @abstractmethod
    def fetch(self, url: str, info: Info, span: range) -> bytes:
        """Fetch a range, which is not empty, of the version of a file that `info` describes."""
