"""Choosing the weights that a preset quantises, and telling loaders of the others."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.conventions import fused_name, module_of
from xlarray.checkpoint.models.families import table
from xlarray.checkpoint.models.roles import SEPARATE, STACKED, Model, Role
from xlarray.checkpoint.naming import listing, warn
from xlarray.checkpoint.schemes import fp8
from xlarray.checkpoint.schemes.declarations import NO_NOTES
from xlarray.checkpoint.schemes.presets import Options, Preset, Request
from xlarray.checkpoint.schemes.recognition import is_wide_float, quantized_weights
from xlarray.checkpoint.steps import experts
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

# Why loaders would not take a weight quantised, or might not.
_REASONS = {
    Role.TRANSPOSED: "modules that are not nn.Linear, whose codes loaders would take for weights",
    Role.CUSTOM: "modules that are not plain nn.Linear, whose codes loaders may take for weights",
    Role.EXPERTS: "stacked experts, which this family's loaders do not take in this scheme",
    Role.STRANGE: "modules that this family is not known to have",
}


def quantize(
    checkpoint: Checkpoint, preset: Preset, kept: Collection[str], options: Options
) -> Checkpoint:
    """`kept` has names of stored tensors. What is made of any of them stays as it is."""
    if quantized_weights(checkpoint) or checkpoint.quantization is not None:
        raise InvalidValueError("this checkpoint is quantised already; add --dequantize")
    model = Model(checkpoint)
    if not preset.is_for_stacked_experts and model.family.experts.only_for in (None, preset.method):
        needs_all = model.family.experts.only_for is not None  # then it takes none stacked
        spared = set() if needs_all else set(checkpoint.made_of(kept))
        stacked = [k for k, role in model.roles.items() if role is Role.EXPERTS and k not in spared]
        if stacked and model.family.experts.parts:
            checkpoint = experts.separate(checkpoint, model, stacked)
            model = Model(checkpoint)

    keys = _chosen(checkpoint, model, preset, set(checkpoint.made_of(kept)))
    modules, subtrees = _spared(checkpoint, model, keys)
    tensors = {key: checkpoint.tensors[key] for key in keys}
    types = {key: checkpoint.type_of(key) for key in keys}
    weights, section = preset.quantize(
        Request(tensors, types, _fused(checkpoint, model, keys), modules, subtrees, options)
    )
    _warn_of_experts(checkpoint, model, preset, set(keys))
    actions = {}
    for key, weight in weights.items():
        codes, scales, *_ = weight.parts.values()
        actions[key] = f"quantise to {codes.shape} with scales {scales.shape}"
    return replace(
        checkpoint.changed(weights, actions),
        types={key: kind for key, kind in checkpoint.types.items() if key not in weights},
        quantization=section,
        notes=NO_NOTES,
        is_rearranged=True,
    )


def _chosen(
    checkpoint: Checkpoint, model: Model, preset: Preset, kept: set[str]
) -> dict[str, None]:
    by_role: dict[Role, list[str]] = defaultdict(list)
    for key, role in model.roles.items():
        tensor = checkpoint.tensors[key]
        if key not in kept and is_wide_float(tensor) and all(tensor.dimensions):
            by_role[role].append(key)

    if preset.is_for_stacked_experts:
        keys = [key for key in by_role[Role.EXPERTS] if STACKED.fullmatch(checkpoint.name_of(key))]
        if not (keys and model.family.experts.interleaved):
            raise InvalidValueError(
                f"{preset.method} is for the stacked experts of gpt-oss; other models take mxfp4a16"
            )
        return dict.fromkeys(keys)

    left = [
        f"{reason}, such as {brief(keys[0])} ({len(keys):,} in all)"
        for role, reason in _REASONS.items()
        if (keys := by_role[role])
    ]
    if not by_role[Role.LINEAR]:
        found = "no floating matrix named *.weight is a linear module of a layer"
        found = f"it has only {'; and '.join(left)}" if left else found
        raise InvalidValueError(f"there is nothing to quantise: {found}")
    if model.doubt:
        warn(
            f"{model.doubt}, so the weights to quantise are chosen by their names alone; "
            f"--dry-run lists them"
        )
    for words in left:
        advice = "; --quantize mxfp4 is for them" if model.family.experts.interleaved else ""
        warn(f"not quantised: {words}{advice}")
    return dict.fromkeys(by_role[Role.LINEAR])


def _warn_of_experts(checkpoint: Checkpoint, model: Model, preset: Preset, keys: set[str]) -> None:
    """transformers joins separate experts on loading, and dequantises them by code of its own."""
    experts = {key for key in model.roles if SEPARATE.fullmatch(checkpoint.name_of(key))}
    if not (experts and model.family.experts.parts) or model.family.experts.only_for:
        return
    loader = f"transformers {table().version}"
    if experts & keys and not preset.has_experts_in_transformers:
        warn(
            f"{loader} misreads or refuses experts in this scheme, which is for vLLM and SGLang; "
            f"it loads fp8_dynamic, w8a16, w4a16 and mxfp4a16"
        )
    elif experts - keys and preset.method != fp8.METHOD:
        warn(f"{loader} may refuse a model in this scheme whose experts are kept")


def _fused(checkpoint: Checkpoint, model: Model, keys: Collection[str]) -> list[list[str]]:
    """Each of the keys, with those that a server joins it to. Such weights need one scheme."""
    fused: dict[str, list[str]] = defaultdict(list)
    joined: dict[str, list[str]] = defaultdict(list)
    for key in (key for key, role in model.roles.items() if role is Role.LINEAR or key in keys):
        fused[fused_name(module_of(name := checkpoint.name_of(key)))].append(key)
        if model.family.experts.parts and (match := SEPARATE.fullmatch(name)):
            joined[match[1]].append(key)

    def parted(groups: dict[str, list[str]]) -> list[str]:
        return next((own for own in groups.values() if len({k in keys for k in own}) > 1), [])

    if group := parted(joined):
        raise InvalidValueError(
            f"loaders join the experts of a layer, so --keep must spare all of them or none; it "
            f"spares only {listing(key for key in group if key not in keys)}"
        )
    if group := parted(fused):
        warn(f"vLLM and SGLang fuse {listing(group)}, and refuse them unless all or none are kept")
    return [own for group in fused.values() if (own := [key for key in group if key in keys])]


def _spared(checkpoint: Checkpoint, model: Model, keys: Collection[str]) -> tuple[list[str], ...]:
    """The modules with a matrix that stays as it is, and those with many."""
    modules, subtrees = model.unstored_modules(), set(model.loaded_towers())
    quantized: set[str] = set()
    for key, role in model.roles.items():
        name = checkpoint.name_of(key)
        module, separate = name.rpartition(".")[0], SEPARATE.fullmatch(name)
        if key in keys:
            quantized |= model.loaded_names(module)
        elif role is Role.EXPERTS or (separate and role is Role.LINEAR):
            subtrees |= model.loaded_names(separate[1] if separate else module)
        if key not in keys:
            modules |= {module} if role is Role.TOWER else model.loaded_names(module)

    # Loaders take an entry for the start or the end of a name too.
    words = [module.split(".") for module in quantized]
    edges = {".".join(own[:at]) for own in words for at in range(len(own) + 1)}
    edges |= {".".join(own[at:]) for own in words for at in range(len(own))}
    return sorted(modules - subtrees - edges), sorted(subtrees - edges)
