"""The contents of a file, which is compressed if its name ends in .gz."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from xlarray.errors import (
    Error,
    FileError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    file_error,
)
from xlarray.shape.arguments import brief, printable

MOST_EXPANDED_BYTES = 512 << 20


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"expected a path; got {brief(path)}")
    if not os.fspath(path):  # which Path would take for the current folder
        raise MissingFileError(2, "an empty path names no file", "''")
    return Path(path)


def is_proto(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(".pb")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Begin every refusal with the file's name."""
    name = printable(str(path))
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise file_error(error, name) from None
    except (Error, ValueError) as error:
        raise InvalidValueError(f"{name}: {error}") from None


def read_bytes(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            file.seek(MOST_EXPANDED_BYTES)  # which keeps nothing in memory
            if file.read(1):
                raise InvalidValueError(
                    f"a .gz file may expand to at most {MOST_EXPANDED_BYTES >> 20} MiB; "
                    f"if this one is meant to be larger, gunzip it first"
                )
            file.rewind()
            return file.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InvalidValueError(f"this is not a whole gzip file: {error}") from None


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode()
    except UnicodeDecodeError:
        raise InvalidValueError(
            "this is not UTF-8 text; the name of a proto must end in .pb, "
            "and that of a compressed file in .gz"
        ) from None
