"""Read the files that `xlarray hlo run` takes as a module's arguments."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from xlarray.checkpoint.commands.load import Loaded
from xlarray.checkpoint.formats import as_one, open_members
from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.storage.files import Location
from xlarray.errors import InvalidValueError
from xlarray.hlo.evaluator.debugging.arguments import Arguments
from xlarray.hlo.evaluator.partitioning import Partitioning
from xlarray.hlo.ir import Module
from xlarray.literal.literal import Literal
from xlarray.naming import naming
from xlarray.shape.arguments import brief, some


class ArgumentFile(NamedTuple):
    name: str
    """The NAME of `NAME=FILE`, which is empty for a bare file."""
    location: Location
    """A location prints without a URL's secrets."""
    values: Loaded
    parts: tuple[str, ...]
    """The names of the files that hold its values."""

    def local_files(self) -> Iterator[Path]:
        if self.location.is_remote:
            return
        path = Path(str(self.location))
        if path.is_dir():
            yield from path.rglob("*")
        else:
            yield from (path, *(path.parent / part for part in self.parts))


def open_argument(text: str) -> ArgumentFile:
    """Open `FILE` or `NAME=FILE`. A URL's query, or a file's name, may have an `=` of its own."""
    name, equals, path = text.partition("=")
    if not equals or "://" in name or os.path.exists(text):
        name, path = "", text
    origin = as_one(open_members(path))
    return ArgumentFile(name, origin.location, Loaded(origin), tuple(origin.files))


def read_arguments(
    module: Module, files: Sequence[ArgumentFile], partitioning: Partitioning | None
) -> Arguments:
    arguments = Arguments(module, partitioning.whole_parameters() if partitioning else None)
    unnamed: list[tuple[Location, Literal]] = []
    unused: list[tuple[ArgumentFile, list[str]]] = []
    for file in files:
        file_format = format_named(file.location.name)
        if not file.name and file_format and file_format.holds_one_value:
            unnamed += [(file.location, value) for value in file.values.values()]
            continue
        with naming(file.location):
            if names := arguments.add_named(file.values, file.name or None):
                unused.append((file, names))
    for location, value in unnamed:
        with naming(location):
            arguments.add_next(value)
    for file, names in unused:
        _check_unused(arguments, file, names)
    return arguments


def _check_unused(arguments: Arguments, file: ArgumentFile, names: list[str]) -> None:
    """Warn of unused tensors, and refuse one that seems misnamed.

    A random or a recorded value would otherwise take its place.
    """
    if arguments.missing():
        for name in names:
            if place := arguments.free_place_for(file.values[name]):
                raise InvalidValueError(
                    f"{file.location}: no parameter is named {brief(name)}, though it would fit "
                    f"{place}, which is not given; rename it or leave it out with `xlarray convert`"
                )
    message = f"{file.location}: no parameter takes {some([*map(brief, names)])}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
