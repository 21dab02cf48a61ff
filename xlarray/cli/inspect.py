"""`xlarray inspect` lists a checkpoint's tensors."""

import collections
import json
from typing import Any

import click

from xlarray import checkpoint
from xlarray.checkpoint.commands.inspect import Listing
from xlarray.cli import options
from xlarray.shape.arguments import counted, printable
from xlarray.shape.text.figures import size_text

_SHOWN_CHARACTERS = 200


@click.command()
@click.argument("source", metavar="SRC")
@click.option("--hash", "hashes", is_flag=True, help="Read each tensor and show its hash.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.choosing
@options.threads
def inspect(as_json: bool, **given: Any) -> None:
    """List the tensors of a checkpoint: a file, a folder or a URL."""
    with options.progress_bar() as progress:
        listing = checkpoint.inspect(**given, progress=progress)
    if as_json:
        click.echo(json.dumps(_fields(listing), indent=2))
        return

    rows = []
    for name, shape, byte_size, digest in listing.tensors:
        cells = [name, shape, size_text(byte_size, 1000)]
        if digest is not None:
            cells.append(f"{digest:016x}")
        rows.append(cells)
    options.print_rows(rows, right=[2])
    by_type: collections.Counter[object] = collections.Counter()
    for tensor in listing.tensors:
        by_type[tensor.shape.element_type] += tensor.byte_size
    types = ", ".join(f"{row} {size_text(size, 1000)}" for row, size in by_type.most_common())
    count, elements = len(listing.tensors), sum(t.shape.element_count for t in listing.tensors)
    size = size_text(by_type.total(), 1000)
    parts = [counted(count, "tensor"), counted(elements, "element")]
    parts.append(f"{size} ({types})" if len(by_type) > 1 else size)
    if listing.ways:
        parts.append(f"split {listing.ways} ways")
    click.echo("\n" + ", ".join(parts))
    for key, value in listing.metadata.items():
        rest = "..." if len(value) > _SHOWN_CHARACTERS else ""
        click.echo(printable(f"{key}: {value[:_SHOWN_CHARACTERS]}{rest}"))


def _fields(listing: Listing) -> dict[str, Any]:
    tensors = {
        name: {"type": str(shape.element_type), "dimensions": shape.dimensions, "bytes": size}
        | ({} if digest is None else {"hash": f"{digest:016x}"})
        for name, shape, size, digest in listing.tensors
    }
    return listing._asdict() | {"tensors": tensors}
