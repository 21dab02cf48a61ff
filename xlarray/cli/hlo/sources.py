"""Read a command's module from a file, a dump folder or standard input."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import click

from xlarray.cli.messages import tell
from xlarray.hlo import Module, parse
from xlarray.hlo.formats.dump_files import assigned_bytes, belongs_to_dump, side_files
from xlarray.hlo.formats.dumps import Dump, DumpedModule, Need
from xlarray.hlo.formats.files import MOST_TEXT_BYTES, read_stream
from xlarray.hlo.formats.loading import locate
from xlarray.hlo.formats.reading import load_file
from xlarray.hlo.report.profile import Profile
from xlarray.naming import naming
from xlarray.shape.arguments import printable

Place: TypeAlias = Dump | Path | None
"""None is standard input."""

KINDS = (
    "A module is HLO text or a .hlo.pb, either of them with .gz, - for standard input, or a folder "
    "that --xla_dump_to or jax.profiler has filled."
)

module_option = click.option(
    "--module",
    "glob",
    metavar="GLOB",
    help="Which module of a folder to take, e.g. jit_step or '*0012*'.  [default: the one that "
    "needs most memory]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
top_option = click.option(
    "--top",
    metavar="N",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    help="How many entries of each list the report shows.",
)


class ModuleSource(NamedTuple):
    module: Module
    path: Path | None

    def naming(self) -> contextlib.AbstractContextManager[None]:
        return naming(self.path or "standard input")


def find(file: str, glob: str | None) -> Place:
    if file != "-":
        return locate(file, glob)
    if glob is not None:
        raise click.UsageError("--module chooses among a folder's modules")
    return None


def files_of(place: Place) -> list[Path]:
    """List what a result must never replace."""
    if isinstance(place, Dump):
        return list(filter(belongs_to_dump, place.files))
    return [place, *side_files(place)] if place else [Path("/dev/stdin")]


def read(place: Place, need: Need = Need.TEXT) -> ModuleSource:
    if isinstance(place, Dump):
        return read_chosen(place, place.largest(), need)
    if place:
        return ModuleSource(load_file(place), place)
    with naming("standard input"):
        text = read_stream(sys.stdin.buffer, MOST_TEXT_BYTES).decode(errors="replace")
        return ModuleSource(parse(text), None)


@contextlib.contextmanager
def analysing(place: Place) -> Iterator[Profile]:
    """Read a module for a report. Errors inside the block begin with its file's name."""
    if isinstance(place, Dump):
        chosen = place.largest()
        announce(place, chosen)
        profile = Profile(chosen.analysis(), chosen.path(), chosen.recorded_bytes())
    else:
        source = read(place)
        assigned = assigned_bytes(source.path) if source.path else None
        with source.naming():
            profile = Profile(source.module, source.path, assigned)
    with naming(profile.path or "standard input"):
        yield profile


def read_chosen(dump: Dump, chosen: DumpedModule, need: Need) -> ModuleSource:
    announce(dump, chosen, need)
    return ModuleSource(chosen.load(need), chosen.path(need))


def announce(dump: Dump, chosen: DumpedModule, need: Need = Need.TEXT) -> None:
    """Say which file a folder stands for, and what else is there."""
    text = f"reading {chosen.description(dump.folder, need)}"
    if others := [module for module in dump.by_size() if module is not chosen]:
        text += f"; --module chooses another: {dump.listing(others, shown=5)}"
    tell(printable(text))


def not_negative(context: object, option: object, value: float | None) -> float | None:
    """Check an option's value, since click's own range would let a NaN through."""
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter(f"it must be a finite number, not negative; got {value}")
    return value
