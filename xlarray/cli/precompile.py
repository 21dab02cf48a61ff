"""`xlarray precompile` fills the cache of kernels."""

import click

from xlarray import precompiling
from xlarray.shape.arguments import printable


@click.command()
def precompile() -> None:
    """Compile the kernels of the common jobs, for every kind of processor.

    Run it while you build a container image, and the image's first command starts at once. Set
    XLARRAY_CACHE_DIR in the image, so that every user finds them.
    """
    click.echo(printable(f"The kernels are in {precompiling.precompile()}"))
