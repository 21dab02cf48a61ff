"""`xlarray convert`."""

import re
from typing import Any

import click

from xlarray import checkpoint
from xlarray.cli import options
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief


def _block(context: object, option: object, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,19})[x,]([0-9]{1,19})", text)):
        raise InvalidValueError(f"--block takes ROWSxCOLUMNS, as in 128x128; got {brief(text)}")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("target", metavar="DST")
@click.option("--type", "element_type", metavar="T", help="Cast floating tensors to T, e.g. bf16.")
@click.option("--saturate", is_flag=True, help="Turn overflow into T's largest finite value.")
@click.option(
    "--transpose", metavar="GLOB", multiple=True, help="Transpose the matrices that match."
)
@click.option("--quantize", metavar="fp8", help="Quantise linear weights to block fp8.")
@click.option("--dequantize", is_flag=True, help="Multiply block-fp8 weights by their scales.")
@click.option("--block", metavar="RxC", callback=_block, help="The block, if it is not 128x128.")
@click.option("--scale-format", metavar="float|ue8m0", help="ue8m0 makes scales powers of two.")
@click.option("--keep", metavar="GLOB", multiple=True, help="Do not quantise those that match.")
@options.writing
@options.max_size
def convert(**given: Any) -> None:
    """Cast, transpose, quantise or dequantise a checkpoint.

    SRC is a safetensors, torch or NumPy file; a model folder, a split folder, a torch distributed
    checkpoint or an Orbax folder; or any of them at an hf://, https:// or s3:// URL.

    DST appears only once it is complete. It is a file if it ends in .safetensors, and otherwise
    takes after SRC. A file may be its own DST.

    A GLOB matches whole names in SRC, and options that take one may be repeated.
    """
    options.run_writing(checkpoint.convert, **given)
