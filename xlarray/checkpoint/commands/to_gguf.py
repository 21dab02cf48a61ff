"""The end of `convert` for a GGUF result: translate the model, choose its types, and write it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from xlarray.checkpoint.checkpoint import Checkpoint, Plan
from xlarray.checkpoint.formats.importance import open_importance
from xlarray.checkpoint.models.config import model_type
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.output.targets import Target
from xlarray.checkpoint.progress import Progress
from xlarray.checkpoint.schemes.mixes import MIXES, PLAIN, check_architecture, is_quantisable
from xlarray.checkpoint.steps.casting import rounded
from xlarray.checkpoint.steps.conversion import Conversion
from xlarray.checkpoint.steps.globs import matching
from xlarray.checkpoint.steps.mixing import KEPT, Mixing, mix_named, type_named
from xlarray.checkpoint.steps.translation import Translation, to_gguf
from xlarray.checkpoint.storage import PathLike
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


class GgufOptions(NamedTuple):
    quantize: str | None
    pure: bool
    tensor_types: Mapping[str, str] | None
    kept: Collection[str]  # keys
    imatrix: PathLike | None
    by_names: bool


def write_gguf(
    checkpoint: Checkpoint,
    conversion: Conversion,
    options: GgufOptions,
    output: Target,
    dry_run: bool,
    progress: Progress | None,
) -> Plan:
    mix, origin = _mix(options, conversion), checkpoint.origin
    importance = None if options.imatrix is None else open_importance(options.imatrix)
    with naming(origin.location):
        if conversion.dequantizes and origin.properties is None:
            mix = mix or str(model_type(checkpoint.config) or PrimitiveType.BF16)
        # Where the mix has a type, that is the only rounding.
        checkpoint = rounded(checkpoint, conversion.saturate, options.kept if mix else None)
        before = to_gguf(checkpoint)
        if mix and not options.by_names:
            check_architecture(before.properties)
        chosen = _chosen_types(options, checkpoint, before)
        mixing = Mixing(
            mix, options.pure, chosen, importance, conversion.dequantizes, conversion.saturate
        )
        after = mixing.apply(before)
        if origin.properties is None:
            _check_runnable(after)
    sources = {
        name: tuple(stored for key in keys for stored in checkpoint.sources_of(key))
        for name, keys in after.keys.items()
    }
    model = Checkpoint(origin, after.tensors, sources=sources, adapters=checkpoint.adapters)
    others = [importance.file] if importance else []
    size = output.write_gguf(model, after.properties, others, dry_run, progress)
    return _plan(checkpoint, before, after, size)


def _mix(options: GgufOptions, conversion: Conversion) -> str | None:
    block, scale_format = conversion.options
    if scale_format is not None or (block and not conversion.dequantizes):
        raise InvalidValueError(
            "a block and a scale format are for fp8; GGUF's types have their own"
        )
    if options.quantize is not None and conversion.element_type:
        raise InvalidValueError(
            "a mix has a type for every tensor; --tensor-type changes that of some"
        )
    if conversion.element_type and str(conversion.element_type) not in PLAIN:
        raise InvalidValueError(
            f"a GGUF's plain types are {' '.join(PLAIN)}; got {conversion.element_type}"
        )
    given = str(conversion.element_type) if conversion.element_type else options.quantize
    if given is not None and mix_named(given) is None:
        raise InvalidValueError(
            f"a GGUF is quantised to one of {' '.join(sorted(MIXES))}; got {brief(given)}"
        )
    if options.pure and given is None:
        raise InvalidValueError("--pure needs a type to quantise to")
    return mix_named(given)


def _chosen_types(
    options: GgufOptions, checkpoint: Checkpoint, model: Translation
) -> dict[str, str]:
    """By the source's keys. The first glob that matches counts, and goes before what is kept."""
    given = {} if options.tensor_types is None else options.tensor_types
    if not isinstance(given, Mapping):
        raise InvalidTypeError(f"tensor_types must map globs to types; got {brief(given)}")
    types = {glob: type_named(name) for glob, name in given.items()}
    keys, usable = [*checkpoint.source_keys, *checkpoint.tensors], set[str]()
    for name, tensor in model.tensors.items():
        if is_quantisable(name, tensor.dimensions):
            usable.update(model.keys[name])
    for glob in types:
        if usable.isdisjoint(matching(keys, glob)):
            raise InvalidValueError(
                f"{brief(glob)} matches only tensors whose type llama.cpp needs as it is"
            )
    chosen = {key: types[glob] for key, glob in matching(keys, types).items()}
    return dict.fromkeys(options.kept, KEPT) | chosen


def _check_runnable(model: Translation) -> None:
    for name, tensor in model.tensors.items():
        kind = tensor.listed_shape.element_type
        if isinstance(kind, PrimitiveType) and str(kind) not in PLAIN:
            raise InvalidValueError(
                f"tensor {brief(model.keys[name][0])} is {kind}, which llama.cpp cannot run; "
                f"--type f32, or a mix, converts all that is not kept"
            )


def _plan(checkpoint: Checkpoint, before: Translation, after: Translation, size: int) -> Plan:
    words: dict[str, list[str]] = {}
    for name, tensor in after.tensors.items():
        kind, keys = tensor.listed_shape.element_type, before.keys[name]
        for key in keys:
            own = words.setdefault(key, [])
            if name != checkpoint.name_of(key):
                own.append(f"stack in {name}" if len(keys) > 1 else f"write as {name}")
            if kind != checkpoint.tensors[key].listed_shape.element_type:
                verb = "cast" if isinstance(kind, PrimitiveType) else "quantise"
                own.append(f"{verb} to {kind}")
    actions = {key: ", ".join(own) for key, own in words.items() if own}
    actions |= {key: "leave out" for key in checkpoint.tensors if key not in words}
    return Plan(checkpoint.changed({}, actions).plan(), size)
