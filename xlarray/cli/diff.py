"""`xlarray diff`."""

import sys
from typing import Any

import click

from xlarray import checkpoint
from xlarray.checkpoint.measures.differences import Difference
from xlarray.checkpoint.naming import in_natural_order, without_secrets
from xlarray.cli import options
from xlarray.shape.arguments import printable


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option("--atol", type=float, metavar="X", help="Allow an error of X.")
@click.option("--rtol", type=float, metavar="X", help="Allow X times the magnitude in B besides.")
@click.option("--ignore-types", is_flag=True, help="Compare values whatever their types.")
@click.option("--dequantize", is_flag=True, help="Compare what quantised weights stand for.")
@options.choosing
def diff(**given: Any) -> None:
    """Name the tensors in which two checkpoints differ.

    Without a tolerance, values must agree bit for bit. Exits with 0 if nothing differs, 1 if
    something does and 2 on an error.
    """
    with options.progress_bar() as progress:
        differences = checkpoint.diff(**given, progress=progress)
    for found in sorted(differences, key=lambda found: in_natural_order(found.name)):
        click.echo(printable(f"{found.name}: {_describe(found, given['first'], given['second'])}"))
    sys.exit(1 if differences else 0)


def _describe(found: Difference, first: str, second: str) -> str:
    if found.first is None or found.second is None:
        return f"missing from {without_secrets(first if found.first is None else second)}"
    if found.first.dimensions != found.second.dimensions:
        return f"reshaped from {found.first} to {found.second}"
    words = []
    if found.first != found.second:
        words.append(f"retyped from {found.first.element_type} to {found.second.element_type}")
    if found.values and found.index is not None:
        one, other = found.values
        words.append(
            f"{found.changed:,} of {found.first.element_count:,} values changed; the largest error "
            f"is {found.largest_error:.6g} at {list(found.index)}, from {one} to {other}"
        )
    return "; ".join(words)
