"""Where a command's module comes from: a file, a dump folder or standard input."""

import contextlib
import gc
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

from xlarray.checkpoint.naming import naming
from xlarray.hlo import Module, parse
from xlarray.hlo.formats.dumps import Need
from xlarray.hlo.formats.loading import load_file, locate
from xlarray.shape.arguments import printable

KINDS = (
    "A module is HLO text or a .hlo.pb, either of them with .gz, - for standard input, or a folder "
    "that --xla_dump_to has filled."
)

module_option = click.option(
    "--module",
    "glob",
    metavar="GLOB",
    help="Which module of a folder to take, e.g. jit_step or '*0012*'.  [default: the last]",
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


def find(file: str, glob: str | None, need: Need = Need.TEXT) -> Path | None:
    """None is standard input."""
    if file == "-":
        if glob is not None:
            raise click.UsageError("--module chooses among a folder's modules")
        return None
    path = locate(file, glob, need)
    if path != Path(file):
        click.echo(printable(f"xlarray: reading {path.name}"), err=True)
    return path


def read(path: Path | None) -> ModuleSource:
    if path:
        return ModuleSource(load_file(path), path)
    with naming("standard input"), click.open_file("-", encoding="utf-8", errors="replace") as text:
        return ModuleSource(parse(text.read()), None)


@contextlib.contextmanager
def without_cycle_collection() -> Iterator[None]:
    """A large module is millions of objects that all stay, which Python would search in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def not_negative(context: object, option: object, value: float | None) -> float | None:
    """An option's callback. click's own range would let a NaN through."""
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter(f"it must be a finite number, not negative; got {value}")
    return value
