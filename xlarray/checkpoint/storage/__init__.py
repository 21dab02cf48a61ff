"""Bytes: files that are mapped or fetched, the places where they lie, and atomic writing."""

import os
import re
from pathlib import Path
from typing import TypeAlias

from xlarray.checkpoint.storage.files import Location
from xlarray.checkpoint.storage.local import LocalPath
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import brief

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_MANGLED_URL = re.compile(r"(https?|hf|s3):/[^/]")


def locate(source: PathLike) -> Location:
    """A path or a URL to read from."""
    if isinstance(source, str) and _URL.match(source.lstrip()):
        from xlarray.checkpoint.storage.remote import Url

        return Url.parse(source.strip())
    return LocalPath(as_path(source))


def as_path(path: PathLike) -> Path:
    """A path on this machine."""
    try:
        name = os.fsdecode(path)
    except TypeError:
        raise InvalidTypeError(f"expected a path; got {brief(path)}") from None
    if "\0" in name:
        raise InvalidValueError(f"a path cannot contain a null character; got {brief(name)}")
    if scheme := _URL.match(name.lstrip()):
        raise InvalidValueError(f"URLs can only be read; give a path in place of {scheme[0]}...")
    if _MANGLED_URL.match(name) and not os.path.lexists(name.partition("/")[0]):
        raise InvalidValueError("a URL must be given as text; a Path drops one of its slashes")
    return Path(name)
