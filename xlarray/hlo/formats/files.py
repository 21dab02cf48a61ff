"""Read a file's contents, and decompress them if its name ends in .gz."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

from xlarray.errors import InvalidValueError

MOST_EXPANDED_BYTES = 512 << 20
MOST_TEXT_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20
_NOT_TEXT = (
    "this is not UTF-8 text; the name of a proto must end in .pb, "
    "and that of a compressed file in .gz"
)
_MLIR_BYTECODE = b"ML\xefR"
HOW_TO_GET_HLO = (
    "this is StableHLO or other MLIR, which XLA has yet to compile. In JAX, "
    'open("module.txt", "w").write(jax.jit(f).lower(*arguments).compile().as_text()) '
    "saves the optimized module; any XLA program writes it under XLA_FLAGS=--xla_dump_to=FOLDER"
)


def is_proto(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(".pb")


def check_not_bytecode(data: bytes) -> None:
    if data.startswith(_MLIR_BYTECODE):
        raise InvalidValueError(HOW_TO_GET_HLO)


def read_bytes(path: Path, most: int) -> bytes:
    """Read a module's file, and refuse one of more than `most` bytes."""
    data = _contents(path, most)
    check_not_bytecode(data)
    return data


def _contents(path: Path, most: int) -> bytes:
    with _opened(path) as file:
        if not isinstance(file, gzip.GzipFile):
            _check_size(path.stat().st_size, most)
            return file.read() if path.is_file() else read_stream(file, most)
        file.seek(MOST_EXPANDED_BYTES)  # Seeking decompresses, but keeps nothing in memory.
        if file.read(1):
            raise InvalidValueError(
                f"a .gz file may expand to at most {MOST_EXPANDED_BYTES >> 20} MiB; "
                f"if this one is meant to be larger, gunzip it first"
            )
        file.rewind()
        return file.read()


def read_stream(stream: BufferedIOBase | BinaryIO, most: int) -> bytes:
    """Read a pipe or a device, which may have no end."""
    pieces, size = [], 0
    while piece := stream.read(_PIECE_BYTES):
        size += len(piece)
        _check_size(size, most)
        pieces.append(piece)
    return b"".join(pieces)


def read_text(path: Path) -> str:
    try:
        return read_bytes(path, MOST_TEXT_BYTES).decode()
    except UnicodeDecodeError:
        raise InvalidValueError(_NOT_TEXT) from None


def first_line(path: Path) -> str:
    """Read the start of a text, up to a megabyte of it."""
    with _opened(path) as file:
        return file.readline(_PIECE_BYTES).decode(errors="replace")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InvalidValueError(f"this is not a whole gzip file: {error}") from None


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise InvalidValueError(
            f"this has more than the {most / 2**30:.0f} GiB that can be read; if it is a module's "
            f"text, dump it without --xla_dump_large_constants, or with --xla_dump_hlo_as_proto"
        )
