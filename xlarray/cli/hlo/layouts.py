"""`xlarray hlo layout` assigns layouts, and `xlarray hlo explain` gives reasons for copies."""

import json
import sys
from typing import Literal

import click

from xlarray import hlo
from xlarray.cli.hlo import sources
from xlarray.cli.messages import show
from xlarray.cli.options import Command
from xlarray.hlo import RowMajor
from xlarray.hlo.formats.dumps import Need
from xlarray.shape.arguments import printable
from xlarray.shape.text.figures import byte_text


def _constraints(context: object, option: object, texts: tuple[str, ...]) -> list[RowMajor] | None:
    names = {name.strip() for text in texts for name in text.split(",")} - {"", "none"}
    return [hlo.RowMajor(names)] if texts else None


def _places(context: object, option: object, texts: tuple[str, ...]) -> list[int | str]:
    words = (word.strip() for text in texts for word in text.split(","))
    return [int(word) if word.isdecimal() and len(word) < 20 else word for word in words]


def _common(command: Command) -> Command:
    file = click.argument("file")
    row_major = click.option(
        "--row-major",
        "constraints",
        metavar="OPCODES",
        multiple=True,
        callback=_constraints,
        help="The opcodes that need row-major arrays, e.g. dot,sort, or none.  [default: those "
        "that do on XLA:CPU]",
    )
    as_dot = click.option("--dot", "as_dot", is_flag=True, help="Print a drawing for Graphviz.")
    return file(row_major(sources.json_option(as_dot(command))))


def _one_format(as_json: bool, as_dot: bool) -> None:
    if as_json and as_dot:
        raise click.UsageError("give --json or --dot, not both")


@click.command(epilog=sources.KINDS)
@_common
@click.option(
    "--strategy",
    type=click.Choice(["minimize", "propagate"]),
    default="minimize",
    show_default=True,
    help="The fewest bytes moved, or XLA's algorithm.",
)
@click.option(
    "--free",
    metavar="PLACES",
    multiple=True,
    callback=_places,
    help="The entry layouts that may change, e.g. 0,2,result, or all.",
)
@click.option("--simplify", is_flag=True, help="Then make bitcasts and remove dead code.")
@sources.module_option
def layout(
    file: str,
    glob: str | None,
    constraints: list[RowMajor] | None,
    as_json: bool,
    as_dot: bool,
    strategy: Literal["minimize", "propagate"],
    free: list[int | Literal["result", "all"]],
    simplify: bool,
) -> None:
    """Assign layouts, and print the module with the copies that they need.

    FILE is a module from before layout assignment.
    """
    _one_format(as_json, as_dot)
    constraints = [hlo.RowMajor()] if constraints is None else constraints
    source = sources.read(sources.find(file, glob), Need.UNOPTIMIZED)
    module = source.module
    with source.naming():
        places: list[int | Literal["result"]] = [place for place in free if place != "all"]
        if "all" in free:
            places += [*range(len(module.entry.parameters)), "result"]
        module = hlo.assign_layouts(module, constraints, strategy=strategy, free=places)
        module = hlo.simplify(module) if simplify else module
        explanation = hlo.explain(module, constraints)
    if as_json:
        fields = {"entry_layout": str(module.entry_layout), "text": str(module)}
        click.echo(json.dumps(explanation.to_dict() | fields, indent=2))
    elif as_dot:
        click.echo(explanation.to_dot())
    else:
        # A file gets the module's strings as they are, and a terminal only as text.
        text = str(module)
        safe = "\n".join(map(printable, text.split("\n"))) if sys.stdout.isatty() else text
        click.echo(safe, nl=False, color=True)
        show(f"Changes of layout move {byte_text(explanation.moved_bytes)}.")


@click.command(epilog=sources.KINDS)
@_common
@click.option("--as-written", is_flag=True, help="Trust the layouts, whatever they look like.")
@sources.top_option
@sources.module_option
def explain(
    file: str,
    glob: str | None,
    constraints: list[RowMajor] | None,
    as_json: bool,
    as_dot: bool,
    as_written: bool,
    top: int,
) -> None:
    """Rank a module's copies and padding, and give the reason for each copy.

    A module from before layout assignment is given layouts first.
    """
    _one_format(as_json, as_dot)
    source = sources.read(sources.find(file, glob))
    with source.naming():
        explanation = hlo.explain(source.module, constraints, as_written=as_written)
    if as_json:
        click.echo(json.dumps(explanation.to_dict(), indent=2))
    else:
        click.echo(explanation.to_dot() if as_dot else explanation.to_string(top))
