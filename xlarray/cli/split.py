"""`xlarray split` and `xlarray merge` cut and join tensor-parallel ranks."""

from typing import Any

import click

from xlarray import checkpoint
from xlarray.cli import options

_RULES = """\b
A rule is GLOB=AXIS, followed by any of:
  ,segments=8+2+2   the sizes of fused parts such as Q, K and V, each cut on its own
  ,granule=64       cut only at multiples of this, or of one number for each segment
  ,replicate=1+2    share these segments' granules if there are fewer than ranks
"""
_axis = click.option(
    "--axis",
    "rules",
    metavar="RULE",
    multiple=True,
    help="How the tensors that match are cut. May be repeated; the first match counts.",
)
_auto = click.option(
    "--auto", is_flag=True, help="Take the rules from the model's family. --axis goes first."
)


@click.command(epilog=_RULES)
@click.argument("source", metavar="SRC")
@click.argument("target", metavar="DIR")
@click.option("--ways", type=int, required=True, metavar="N", help="The number of ranks.")
@_axis
@options.writing
@_auto
@options.config
@options.by_names
@options.threads
def split(**given: Any) -> None:
    """Cut a checkpoint into a file for each tensor-parallel rank.

    Tensors without a rule are replicated. The files record how they were cut, so a split folder
    can be merged, or split another number of ways, without rules.
    """
    options.run_writing(checkpoint.split, **given)


@click.command(epilog=_RULES)
@click.argument("source", metavar="DIR")
@click.argument("target", metavar="DST")
@_axis
@options.ways
@options.writing
@options.max_size
@_auto
@options.config
@options.by_names
@options.threads
def merge(**given: Any) -> None:
    """Join tensor-parallel ranks, and check that their replicas agree.

    What `split` wrote needs no rules; another tool's files need those by which they were cut.
    DST is a file if it ends in .safetensors, and otherwise a model folder.
    """
    options.run_writing(checkpoint.merge, **given)
