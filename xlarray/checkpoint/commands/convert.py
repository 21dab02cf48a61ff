"""`convert`: each chosen tensor is transposed, then cast, quantised or dequantised."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from xlarray.checkpoint.checkpoint import Step
from xlarray.checkpoint.formats import open_components, open_origin
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.output.targets import Target
from xlarray.checkpoint.progress import Progress
from xlarray.checkpoint.schemes import SCHEMES, recognise
from xlarray.checkpoint.schemes.base import Options, Scheme
from xlarray.checkpoint.steps import transposition
from xlarray.checkpoint.steps.conversion import Conversion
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
    imatrix: PathLike | None = None,
    tensor_types: Mapping[str, str] | None = None,
    pure: bool = False,
) -> list[Step]:
    """Copy a checkpoint, and return what happened to each tensor. A file may be its own target.

    Floating tensors are cast to `element_type`, and matrices that match a glob of `transpose` are
    transposed. `quantize="fp8"` makes block fp8 of the linear weights but those in `keep`, and
    `dequantize` undoes that. Globs match the source's names. `progress(done, total)` is told of
    the bytes written, from any thread but one at a time.

    For a target that ends in .gguf, `quantize` names one of llama-quantize's mixes, such as
    "q4_k_m". `imatrix` is the file of an importance matrix, `tensor_types` maps globs to types
    that go before the mix's, and with `pure` the mix has only its base type.

    Finite values that overflow, and a tensor that becomes all zeros, give a RuntimeWarning or, if
    the source would be lost, an error.
    """
    conversion = Conversion(
        None if element_type is None else primitive_type(element_type),
        bool(saturate),
        None,
        bool(dequantize),
        Options(None if block is None else _two_extents(block), scale_format),
    )
    if saturate and not (conversion.element_type or dequantize):
        raise InvalidValueError("saturating needs a type to convert to")
    origin = open_origin(source)
    output = Target(target, origin, max_size)
    if not output.is_gguf:
        if imatrix is not None or tensor_types or pure:
            raise InvalidValueError(
                "--imatrix, --tensor-type and --pure need a result that ends in .gguf"
            )
        if quantize is not None:
            conversion = replace(conversion, scheme=_scheme_named(quantize, dequantize))
        elif scale_format is not None or keep:
            raise InvalidValueError("a scale format and tensors to keep are only for quantising")
    if quantize or output.is_gguf:
        origin.refuse_pipeline("quantised" if quantize else "made a GGUF")
    components = open_components(origin) if output.is_folder or origin.is_pipeline else []
    members = [recognise(member, conversion.options) for member in (origin, *components)]
    # Globs see a model's own weights or, if it has none, those of its components.
    own, others = (members, []) if origin.is_pipeline else (members[:1], members[1:])
    with naming(origin.location):
        keys = [key for member in own for key in member.origin.tensors]
        selection = Selection.of(keys, only, exclude, rename)
        transposed, kept = matching(keys, transpose), matching(keys, keep)
        own = [transposition.transpose(select(member, selection), transposed) for member in own]
        conversion.check(own + others)
    if output.is_gguf:
        from xlarray.checkpoint.commands.to_gguf import GgufOptions, write_gguf

        options = GgufOptions(quantize, bool(pure), tensor_types, list(kept), imatrix)
        return write_gguf(own[0], conversion, options, output, dry_run, progress)
    with naming(origin.location):
        results = [conversion.apply(member, kept) for member in own]
        results += [conversion.for_components.apply(member) for member in others]
    output.write(results, dry_run, progress)
    return [step for result in results for step in result.plan()]


def _scheme_named(name: object, dequantize: bool) -> Scheme:
    if not isinstance(name, str) or name.lower() not in SCHEMES or dequantize:
        reason = "give one of the two" if dequantize else f"got {brief(name)}"
        names = " or ".join(f'"{known}"' for known in SCHEMES)
        raise InvalidValueError(
            f"a checkpoint is quantised to {names} or dequantised; {reason}. "
            f"Types such as q4_k_m need a result that ends in .gguf"
        )
    return SCHEMES[name.lower()]


def _two_extents(block: Iterable[int]) -> tuple[int, int]:
    match integers(block, "a block"):
        case rows, columns:
            return integer(rows, "a block's height", 1), integer(columns, "a block's width", 1)
    raise InvalidValueError(f"a block has a height and a width; got {brief(block)}")
