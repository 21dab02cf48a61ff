"""`xlarray diff` compares two checkpoints."""

import json
import math
import sys
from typing import Any

import click

from xlarray import checkpoint
from xlarray.checkpoint.measures.differences import Difference
from xlarray.checkpoint.measures.summaries import Summary
from xlarray.cli import options
from xlarray.naming import in_natural_order
from xlarray.shape.arguments import printable, url_without_secrets
from xlarray.shape.block_types import BlockShape
from xlarray.shape.shape import Shape
from xlarray.shape.text.figures import size_text

_WORST = 5


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option("--atol", type=float, metavar="X", help="Allow an error of X.")
@click.option("--rtol", type=float, metavar="X", help="Allow X times the magnitude in B besides.")
@click.option("--ignore-types", is_flag=True, help="Compare values whatever their types.")
@click.option("--dequantize", is_flag=True, help="Compare what quantised weights stand for.")
@options.choosing
@click.option(
    "--summary", is_flag=True, help="Give sizes and relative errors. Implies --dequantize."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.threads
def diff(as_json: bool, **given: Any) -> None:
    """Name the tensors in which two checkpoints differ.

    Without a tolerance, values must agree bit for bit. Exits with 0 if nothing differs, 1 if
    something does and 2 on an error.
    """
    with options.progress_bar() as progress:
        differences = checkpoint.diff(**given, progress=progress)
    ordered = sorted(differences, key=lambda found: in_natural_order(found.name))
    summary = differences.summary
    if as_json:
        fields = {"differences": {found.name: _difference_fields(found) for found in ordered}}
        click.echo(json.dumps(fields | (_summary_fields(summary) if summary else {}), indent=2))
    else:
        names = url_without_secrets(given["first"]), url_without_secrets(given["second"])
        # A summary stands for all changes of values, but not for what it could not compare.
        shown = (found for found in ordered if not summary or found.name not in summary.errors)
        for found in shown:
            click.echo(printable(f"{found.name}: {_describe(found, *names)}"))
        if summary:
            _print_summary(summary, names)
    sys.exit(1 if differences else 0)


def _print_summary(summary: Summary, names: tuple[str, str]) -> None:
    first, second, whole, errors = summary
    width = max(len(printable(name)) for name in names)
    for name, size in zip(names, (first, second), strict=True):
        figures = f"{size_text(size.byte_size, 1000):>9}  {size.bits_per_weight:5.2f} bits a weight"
        click.echo(f"{printable(name):{width}}  {figures}")
    if whole is None:
        click.echo("They have no floating tensor in common.")
        return
    changed = [name for name, error in errors.items() if error]
    click.echo(f"Relative error: {whole:.3g}. {len(changed):,} of {len(errors):,} tensors changed.")
    for name in changed[:_WORST]:
        click.echo(f"  {errors[name]:<8.3g}  {printable(name)}")


def _difference_fields(found: Difference) -> dict[str, Any]:
    return {
        "first": _shape_fields(found.first),
        "second": _shape_fields(found.second),
        "changed": found.changed,
        "largest_error": _number(found.largest_error),
        "index": found.index,
        "values": found.values and [_number(value) for value in found.values],
    }


def _shape_fields(shape: Shape | BlockShape | None) -> dict[str, Any] | None:
    if shape is None:
        return None
    return {"type": str(shape.element_type), "dimensions": list(shape.dimensions)}


def _summary_fields(summary: Summary) -> dict[str, Any]:
    sizes = {
        side: {
            "bytes": size.byte_size,
            "weights": size.weights,
            "bits_per_weight": size.bits_per_weight,
        }
        for side, size in {"first": summary.first, "second": summary.second}.items()
    }
    errors = {name: _number(error) for name, error in summary.errors.items()}
    return {
        "summary": sizes | {"relative_error": _number(summary.relative_error), "errors": errors}
    }


def _number(value: Any) -> Any:
    """Convert a complex or non-finite number to text, since JSON has no such numbers."""
    is_special = isinstance(value, complex) or (
        isinstance(value, float) and not math.isfinite(value)
    )
    return str(value) if is_special else value


def _describe(found: Difference, first: str, second: str) -> str:
    if found.first is None or found.second is None:
        return f"missing from {first if found.first is None else second}"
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
