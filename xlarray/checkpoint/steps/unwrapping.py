"""From what a trainer saved to the model that its config describes.

The trainer's own state is left out, the marks of wrappers are dropped from the names, an adapter
inside is merged, and native names and rows become those of transformers.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xlarray.checkpoint.arrays import look_alike
from xlarray.checkpoint.casts import judged_cast
from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.formats import wrappers
from xlarray.checkpoint.formats.adapters import (
    Adapter,
    adapter_beside,
    check_one_adapter,
    with_state,
)
from xlarray.checkpoint.formats.folders.filenames import ADAPTER_CONFIG
from xlarray.checkpoint.formats.folders.model import is_adapter
from xlarray.checkpoint.formats.wrappers import Kind, parse_peft_name
from xlarray.checkpoint.models import native
from xlarray.checkpoint.models.families import family_of
from xlarray.checkpoint.quantized import Quantized
from xlarray.checkpoint.steps.adapting import merge_adapter
from xlarray.checkpoint.steps.selection import renamed_to
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import reshaped, transposed
from xlarray.naming import naming_tensor
from xlarray.shape.arguments import brief

_ROUNDING = 2**-7  # two saves of one adapter may differ as bf16 and f32 do
_ADAPTER_GLOBS = "*.lora_*", "*.modules_to_save.*", "*.trainable_tokens_delta*"


def as_model(checkpoint: Checkpoint) -> Checkpoint:
    """Give the model, ready to be written, for a command that has no adapters and no policy."""
    if not checkpoint.origin.has_folder:
        return checkpoint
    model, _ = unwrap(checkpoint, (), dequantizes=False)
    rounded = {
        key: judged_cast(model.tensors[key], kind, False) for key, kind in model.types.items()
    }
    return replace(model.changed(rounded, {}), types={})


def unwrap(
    checkpoint: Checkpoint, adapters: Sequence[Adapter], dequantizes: bool
) -> tuple[Checkpoint, Sequence[Adapter]]:
    """Give the model, and those of the adapters that are still to be merged into it."""
    origin = checkpoint.origin
    is_supplied = origin.config_folder is not None
    if is_adapter(origin):
        if is_supplied:
            raise _only_an_adapter()
        return checkpoint, adapters
    config = origin.nearest_config if origin.properties is None else {}
    if not (is_supplied or adapters or "model_type" in config):
        return checkpoint, adapters
    # Code of a model's own may give any name to its modules.
    is_standard = is_supplied or family_of(config) is not None
    if is_standard:
        names = _names(checkpoint).items()
        checkpoint = _without(checkpoint, [k for k, n in names if wrappers.is_training_state(n)])
    checkpoint = _without_marks(checkpoint, leading_too=is_standard or bool(adapters))
    checkpoint, adapters = _with_own_adapter(checkpoint, adapters, dequantizes)
    if is_supplied:
        translated = native.transformers_names(config, _names(checkpoint))
        checkpoint = _without(checkpoint, [key for key, name in translated.items() if not name])
        checkpoint = _renamed(checkpoint, {key: name for key, name in translated.items() if name})
    return _with_rows_reordered(checkpoint, config), adapters


def _names(checkpoint: Checkpoint) -> dict[str, str]:
    return {key: checkpoint.name_of(key) for key in checkpoint.tensors}


def _renamed(checkpoint: Checkpoint, names: Mapping[str, str]) -> Checkpoint:
    return renamed_to(checkpoint, {k: n for k, n in names.items() if n != checkpoint.name_of(k)})


def _without(checkpoint: Checkpoint, keys: Collection[str]) -> Checkpoint:
    if not (gone := set(keys)):
        return checkpoint
    tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in gone}
    names = {key: name for key, name in checkpoint.names.items() if key not in gone}
    return replace(checkpoint, tensors=tensors, names=names, has_all_tensors=False)


def _without_marks(checkpoint: Checkpoint, leading_too: bool) -> Checkpoint:
    """Drop wrappers' marks from names. One that the user's rename has added stays."""
    names = {
        key: wrappers.without_inner_marks(name, key.split("."))
        for key, name in _names(checkpoint).items()
    }
    # A wrapper of the whole model marks all its weights alike.
    matrices = [key for key, one in checkpoint.tensors.items() if _is_matrix(one)] or list(names)
    starts = {wrappers.leading_marks(names[key]) for key in matrices}
    if leading_too and len(starts) == 1:
        [start] = starts
        if all(start in wrappers.without_inner_marks(key) for key in matrices):
            names = {key: name.removeprefix(start) for key, name in names.items()}
    return _renamed(checkpoint, names)


def _is_matrix(tensor: Node) -> bool:
    return isinstance(tensor, Quantized) or len(tensor.dimensions) > 1


def _with_own_adapter(
    checkpoint: Checkpoint, adapters: Sequence[Adapter], dequantizes: bool
) -> tuple[Checkpoint, Sequence[Adapter]]:
    """Take peft's wrappers off the modules, and merge what they hold."""
    names = _names(checkpoint)
    parsed = {key: parse_peft_name(name, in_state=True) for key, name in names.items()}
    bases = {key: one.name for key, one in parsed.items() if one.kind is Kind.BASE}
    keys = [key for key, one in parsed.items() if one.kind not in (Kind.PLAIN, Kind.BASE)]
    if not (bases or keys):
        return checkpoint, adapters
    _check_only_lora(names, [key for key, one in parsed.items() if one.kind is Kind.PLAIN])
    check_one_adapter({one.adapter for one in parsed.values() if one.adapter})
    model = _renamed(_without(checkpoint, keys), bases)
    if not keys:
        return model, adapters
    if not bases and not any(map(_is_matrix, model.tensors.values())):
        raise _only_an_adapter()
    if not bases and not adapters and checkpoint.origin.config_folder is None:
        return checkpoint, adapters  # a model may have tensors of its own under such names
    state = {names[key]: checkpoint.tensors[key] for key in keys}
    adapter, others = _own_adapter(checkpoint, state, adapters)
    model = model.changed({}, dict.fromkeys(keys, "merge into the model"))
    return merge_adapter(model, adapter, dequantizes, is_inside=True), others


def _check_only_lora(names: Mapping[str, str], plain: Collection[str]) -> None:
    """Refuse any other tensor in a wrapped module, as it belongs to another of peft's methods."""
    wrapped = {module for name in names.values() if (module := wrappers.wrapped_module(name))}
    for key in plain:
        words = names[key].split(".")
        if any(".".join(words[:at]) in wrapped for at in range(1, len(words))):
            raise InvalidValueError(
                f"{brief(key)} is part of an adapter that is not plain LoRA, so only peft can "
                f"merge it"
            )


def _own_adapter(
    checkpoint: Checkpoint, state: Mapping[str, Node], adapters: Sequence[Adapter]
) -> tuple[Adapter, Sequence[Adapter]]:
    """Return the adapter inside with its settings, and the given adapters other than that."""
    for at, given in enumerate(adapters):
        if not given.origin.tensors or _holds(state, given):
            return with_state(given, state), [*adapters[:at], *adapters[at + 1 :]]
    if beside := adapter_beside(checkpoint.origin):
        return with_state(beside, state), adapters
    globs = [one for one in _ADAPTER_GLOBS if any(one.strip("*") in name for name in state)]
    raise InvalidValueError(
        f"it has {'another' if adapters else 'a LoRA'} adapter inside, such as "
        f"{brief(next(iter(state)))}, whose strength only its {ADAPTER_CONFIG} tells; put that "
        f"beside the checkpoint, or merge it with `xlarray convert SRC DST --config BASE --lora "
        f"FOLDER`, where FOLDER has that file. "
        f"{' '.join(f'--except {glob!r}' for glob in globs)} leaves the adapter out"
    )


def _holds(state: Mapping[str, Node], adapter: Adapter) -> bool:
    """Tell whether the state's factors are this adapter's, whatever the names of their modules."""

    def factors(tensors: Mapping[str, Node]) -> list[Node]:
        parsed = {key: parse_peft_name(wrappers.without_marks(key), True) for key in tensors}
        keys = [key for key, one in parsed.items() if one.factor in ("B", "embedding_B")]
        return [
            tensors[key] for key in sorted(keys, key=lambda k: (parsed[k].name, parsed[k].depth))
        ]

    inside, given = factors(state), factors(adapter.origin.tensors)
    return len(inside) == len(given) and all(
        look_alike(first, second, tolerance=_ROUNDING)
        for first, second in zip(inside, given, strict=True)
    )


def _only_an_adapter() -> InvalidValueError:
    return InvalidValueError(
        "this is an adapter without its model; `xlarray convert BASE DST --lora ADAPTER` merges it"
    )


def _with_rows_reordered(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    tensors = {}
    for key, name in checkpoint.names.items():
        if key in checkpoint.tensors and native.is_rotated_and_renamed(key, name):
            with naming_tensor(key):
                if width := native.reordered_head_width(config):
                    tensors[key] = _in_halves(checkpoint.tensors[key], width)
    return checkpoint.changed(tensors, dict.fromkeys(tensors, "reorder each head's rows"))


def _in_halves(tensor: Node, width: int) -> Node:
    """In each head of this width, put the even rows before the odd ones."""
    if isinstance(tensor, Quantized):
        raise InvalidValueError(
            "its rows must be reordered for transformers, and it is quantised; add --dequantize"
        )
    rows, *rest = tensor.dimensions or (1,)
    if rows % width or width % 2:
        raise InvalidValueError(f"its {rows:,} rows are not heads of {width}, as the config says")
    pairs = reshaped(tensor, (rows // width, width // 2, 2, *rest))
    return reshaped(transposed(pairs, (0, 2, 1, *range(3, 3 + len(rest)))), tensor.dimensions)
