"""Bytes: files that are mapped or fetched, the places where they lie, and atomic writing."""

from xlarray.checkpoint.storage.files import Location
from xlarray.checkpoint.storage.local import LocalPath
from xlarray.paths import URL, PathLike, as_path


def locate(source: PathLike) -> Location:
    """Find the place that a path or a URL names, to read from."""
    if isinstance(source, str) and URL.match(source):
        from xlarray.checkpoint.storage.remote import Url

        return Url.parse(source.strip())
    return LocalPath(as_path(source))
