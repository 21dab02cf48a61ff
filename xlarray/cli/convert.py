"""`xlarray convert` passes its options to `checkpoint.convert`."""

import os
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


def _adapters(context: object, option: object, texts: tuple[str, ...]) -> list[tuple[str, float]]:
    """Parse FOLDER[=STRENGTH]. A path that exists is taken whole, as trainers put `=` in names."""
    pairs = []
    for text in texts:
        match = re.fullmatch(r"([^?]+)=([-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?)", text)
        if match and not os.path.exists(text):
            pairs.append((match[1], float(match[2])))
        else:
            pairs.append((text, 1.0))
    return pairs


def _metadata(context: object, option: object, texts: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, equals, value in (text.partition("=") for text in texts):
        if not equals or key in found:
            raise InvalidValueError(f"--metadata takes KEY=VALUE, once for a key; got {brief(key)}")
        found[key] = value
    return found


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("target", metavar="DST")
@click.option("--type", "element_type", metavar="T", help="Cast floating tensors to T, e.g. bf16.")
@click.option("--saturate", is_flag=True, help="Turn overflow into T's largest finite value.")
@click.option(
    "--transpose", metavar="GLOB", multiple=True, help="Transpose the matrices that match."
)
@click.option(
    "--quantize",
    metavar="SCHEME[,...]",
    multiple=True,
    help="Such as fp8_dynamic or w4a16, or Q4_K_M for a GGUF. {} in DST stands for each.",
)
@click.option("--dequantize", is_flag=True, help="Turn quantised weights back into floats.")
@click.option("--block", metavar="RxC", callback=_block, help="What shares a scale, e.g. 1x64.")
@click.option("--scale-format", metavar="float|ue8m0", help="fp8: ue8m0 gives powers of two.")
@click.option(
    "--keep", metavar="GLOB", multiple=True, help="Neither quantise nor cast those that match."
)
@options.writing
@options.max_size
@click.option("--imatrix", metavar="FILE", help="GGUF: weigh errors by llama-imatrix's file.")
@click.option(
    "--tensor-type",
    "tensor_types",
    metavar="GLOB=TYPE",
    multiple=True,
    callback=options.pairs("--tensor-type takes GLOB=TYPE, as in 'output.weight=q8_0'"),
    help="GGUF: give those that match this type, whatever the mix says.",
)
@click.option("--pure", is_flag=True, help="GGUF: give all matrices the mix's base type.")
@click.option(
    "--target-size",
    metavar="SIZE[,...]",
    multiple=True,
    help="GGUF: choose the types that are best within SIZE, e.g. 4GB.",
)
@click.option(
    "--metadata",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_metadata,
    help="GGUF: set this key. May be repeated.",
)
@options.by_names
@click.option(
    "--for", "loader", metavar="LOADER", help="Quantise for transformers, vllm or sglang alone."
)
@options.ways
@click.option(
    "--lora",
    metavar="FOLDER[=STRENGTH]",
    multiple=True,
    callback=_adapters,
    help="Merge a PEFT adapter. May be repeated.",
)
@click.option("--experts", metavar="stacked|separate", help="The form of a mixture of experts.")
@options.config
@options.threads
def convert(**given: Any) -> None:
    """Cast, transpose, quantise or dequantise a checkpoint, or merge an adapter into it.

    SRC is a safetensors, GGUF, torch or NumPy file; a model folder, a split folder, a torch
    distributed checkpoint or an Orbax folder; or any of them at an hf://, https:// or s3:// URL.

    DST appears only once it is complete. It is a file if it ends in .safetensors or .gguf, and
    otherwise takes after SRC. A lone file may be its own DST, if nothing in it is dropped.

    A GLOB matches whole names in SRC, and options that take one may be repeated.
    """
    options.run_writing(checkpoint.convert, **given)
