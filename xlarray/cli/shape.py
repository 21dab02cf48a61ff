"""`xlarray shape` explains the size of an array."""

import click

from xlarray.shape.text.pasted import find_shapes, join_words
from xlarray.shape.text.report import explain


@click.command()
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--draw", is_flag=True, help="Show where each element of a small array is stored.")
def shape(words: tuple[str, ...], draw: bool) -> None:
    """Explain why an array is as big as it is.

    TEXT is a shape such as 'f32[1000,3]{1,0:T(8,128)}', or lines from an XLA out-of-memory report
    or an HLO dump. If it is -, standard input is read.
    """
    if words == ("-",):
        with click.open_file("-", encoding="utf-8", errors="replace") as stream:
            text = stream.read()
    else:
        text = join_words(words)
    click.echo("\n\n".join(explain(found, draw=draw) for found in find_shapes(text)))
