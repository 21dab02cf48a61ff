"""Paths as users give them, and how they are told from URLs."""

import errno
import os
import re
from pathlib import Path
from typing import TypeAlias

from xlarray.errors import InvalidTypeError, InvalidValueError, MissingFileError
from xlarray.shape.arguments import brief

PathLike: TypeAlias = str | os.PathLike[str]

URL = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+]+://)")
_MANGLED_URL = re.compile(r"(https?|hf|s3|gs):/[^/]")


def as_path(path: PathLike) -> Path:
    """Check a path on this machine. A message never shows a URL, which may hold a password."""
    try:
        name = os.fsdecode(path)
    except TypeError:
        raise InvalidTypeError(f"expected a path; got {brief(path)}") from None
    if not name:  # which Path would take for the current folder
        raise MissingFileError(errno.ENOENT, "an empty path names no file", "''")
    if "\0" in name:
        raise InvalidValueError(f"a path cannot contain a null character; got {brief(name)}")
    if url := URL.match(name):
        raise InvalidValueError(
            f"URLs can only be read, and only for checkpoints; give a path in place of {url[1]}..."
        )
    if _MANGLED_URL.match(name) and not os.path.lexists(name.partition("/")[0]):
        raise InvalidValueError("a URL must be given as text; a Path drops one of its slashes")
    return Path(name)
