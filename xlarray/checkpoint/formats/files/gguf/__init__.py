"""Handles GGUF files. The submodules import the gguf package, so they are loaded on first use."""

from collections.abc import Mapping

from xlarray.checkpoint.formats.files.base import Contents, FileFormat, FileLayout
from xlarray.checkpoint.storage.files import File, Location
from xlarray.shape.block_types import BlockShape
from xlarray.shape.shape import Shape


def _read(file: File) -> Contents:
    from xlarray.checkpoint.formats.files.gguf import reading

    return reading.read(file)


def _join(location: Location, given: Contents) -> Contents:
    from xlarray.checkpoint.formats.files.gguf import reading

    return reading.join(location, given)


def _lay_out(shapes: Mapping[str, Shape | BlockShape], metadata: object) -> FileLayout:
    from xlarray.checkpoint.formats.files.gguf import writing

    return writing.lay_out(shapes, metadata)


GGUF = FileFormat(
    (".gguf",),
    lambda start: start.startswith(b"GGUF"),
    _read,
    _lay_out,
    join=_join,
    holds_blocks=True,
)
