"""`convert`: each chosen tensor is transposed, then cast, quantised or dequantised."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from xlarray.checkpoint.checkpoint import Checkpoint, Step
from xlarray.checkpoint.formats import open_components, open_origin
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.output.targets import Target
from xlarray.checkpoint.progress import Progress
from xlarray.checkpoint.schemes import SCHEMES, quantized_weights, recognise, scheme_of
from xlarray.checkpoint.schemes.base import Options
from xlarray.checkpoint.steps import casting, quantization, transposition
from xlarray.checkpoint.steps.globs import Globs, matching
from xlarray.checkpoint.steps.selection import Selection, select
from xlarray.checkpoint.storage import PathLike
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief, integer, integers
from xlarray.shape.element_types import TypeLike, primitive_type


def convert(
    source: PathLike,
    target: PathLike,
    *,
    element_type: TypeLike | None = None,
    saturate: bool = False,
    transpose: Globs = (),
    quantize: str | None = None,
    dequantize: bool = False,
    block: Iterable[int] | None = None,
    scale_format: str | None = None,
    keep: Globs = (),
    only: Globs = (),
    exclude: Globs = (),
    rename: Mapping[str, str] | None = None,
    max_size: int | str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> list[Step]:
    """Copy a checkpoint, and return what happened to each tensor. A file may be its own target.

    Floating tensors are cast to `element_type`, and matrices that match a glob of `transpose` are
    transposed. `quantize="fp8"` makes block fp8 of the linear weights but those in `keep`, and
    `dequantize` undoes that. Globs match the source's names. `progress(done, total)` is told of
    the bytes written, from any thread but one at a time.

    Finite values that overflow, and a tensor that becomes all zeros, give a RuntimeWarning or, if
    the source would be lost, an error.
    """
    wanted = None if element_type is None else primitive_type(element_type)
    options = Options(None if block is None else _two_extents(block), scale_format)
    if saturate and not (wanted or dequantize):
        raise InvalidValueError("saturating needs a type to convert to")
    scheme = SCHEMES.get(quantize) if isinstance(quantize, str) else None
    if quantize is not None and (scheme is None or dequantize):
        reason = "give one of the two" if dequantize else f"got {brief(quantize)}"
        names = " or ".join(f'"{name}"' for name in SCHEMES)
        raise InvalidValueError(f"a checkpoint is quantised to {names} or dequantised; {reason}")
    if not quantize and (scale_format is not None or keep):
        raise InvalidValueError("a scale format and tensors to keep are only for quantising")

    origin = open_origin(source)
    output = Target(target, origin, max_size)
    components = open_components(origin) if output.is_folder or origin.is_pipeline else []
    members = [recognise(member, options) for member in (origin, *components)]
    # Beside a model's own weights, components only follow its type.
    chosen = members if origin.is_pipeline else members[:1]
    with naming(origin.location):
        keys = [key for member in chosen for key in member.origin.tensors]
        selection = Selection.of(keys, only, exclude, rename)
        transposed, kept = matching(keys, transpose), matching(keys, keep)
        if scheme and origin.is_pipeline:
            raise InvalidValueError(
                f"a pipeline is not quantised as a whole; give the folder of a component, "
                f"such as {brief(origin.components[0])}"
            )
        is_quantized = any(member.quantized_keys for member in members)
        if options.block and not (scheme or is_quantized):
            raise InvalidValueError("a block is given, but no weight is quantised")

        def converted(checkpoint: Checkpoint) -> Checkpoint:
            is_chosen = origin.is_pipeline or not checkpoint.origin.prefix
            if is_chosen:
                checkpoint = transposition.transpose(select(checkpoint, selection), transposed)
            if scheme and is_chosen:
                linear = quantization.quantizable(checkpoint, kept)
                if wanted:
                    checkpoint = casting.cast(checkpoint, wanted, bool(saturate), spared=linear)
                return quantization.quantize(checkpoint, scheme, linear, options)
            scheme_of(checkpoint.quantization).check_options(checkpoint, options)
            restored = quantized_weights(checkpoint) if dequantize else {}
            if dequantize:
                checkpoint = quantization.dequantize(checkpoint, wanted, bool(saturate))
            if wanted:
                checkpoint = casting.cast(checkpoint, wanted, bool(saturate), spared=restored)
            return checkpoint

        results = [converted(member) for member in members]
        if dequantize and not is_quantized:
            raise InvalidValueError("there is nothing to dequantise: no weight has scales")
    output.write(results, dry_run, progress)
    return [step for result in results for step in result.plan()]


def _two_extents(block: Iterable[int]) -> tuple[int, int]:
    match integers(block, "a block"):
        case rows, columns:
            return integer(rows, "a block's height", 1), integer(columns, "a block's width", 1)
    raise InvalidValueError(f"a block has a height and a width; got {brief(block)}")
