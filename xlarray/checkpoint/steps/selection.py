"""Choosing and renaming tensors. A quantised weight's planes go where it goes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from xlarray.checkpoint.checkpoint import Checkpoint, Output
from xlarray.checkpoint.quantized import Quantized, planes_of
from xlarray.checkpoint.schemes.declarations import NO_NOTES, with_new_names
from xlarray.checkpoint.schemes.weights import Opaque, Weight
from xlarray.checkpoint.steps.globs import Globs, matching, renamed
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.naming import warn
from xlarray.shape.arguments import brief


class Selection(NamedTuple):
    """A selection holds the keys that the user's globs keep, leave out and rename."""

    kept: frozenset[str]
    unwanted: Mapping[str, str]  # with the glob that leaves each out
    names: Mapping[str, str]

    @classmethod
    def of(
        cls,
        keys: Collection[str],
        only: Globs,
        exclude: Globs,
        rename: Mapping[str, str] | None = None,
    ) -> Selection:
        wanted, unwanted = matching(keys, only) or keys, matching(keys, exclude)
        kept = frozenset(key for key in wanted if key not in unwanted)
        if keys and not kept:
            raise InvalidValueError("every tensor is left out")
        return cls(kept, unwanted, renamed(keys, rename))


def select(checkpoint: Checkpoint, selection: Selection) -> Checkpoint:
    checkpoint.origin.refuse_unread(selection.kept)
    tensors: dict[str, Node] = {}
    sources = dict(checkpoint.sources)
    for key, tensor in checkpoint.tensors.items():
        planes = planes_of(tensor, key)
        if key in selection.unwanted or all(plane in selection.unwanted for plane in planes):
            continue
        if key in selection.kept or next(iter(planes)) in selection.kept:  # or its codes are
            tensors[key] = _without_unwanted(key, tensor, selection.unwanted)
            if tensors[key] is not tensor:
                sources[key] = tuple(planes_of(tensors[key], key))
        else:  # scales that were asked for on their own are plain tensors
            tensors |= {
                plane: stored for plane, stored in planes.items() if plane in selection.kept
            }

    has_all = checkpoint.has_all_tensors and tensors.keys() == checkpoint.tensors.keys()
    types = {key: kind for key, kind in checkpoint.types.items() if key in tensors}
    chosen = replace(
        checkpoint, tensors=tensors, sources=sources, types=types, has_all_tensors=has_all
    )
    stored = {name for key, tensor in tensors.items() for name in (key, *planes_of(tensor, key))}
    if checkpoint.quantized_keys and checkpoint.quantized_keys.isdisjoint(stored):
        chosen = replace(chosen, quantization=None, notes=NO_NOTES, is_rearranged=True)
    names = {key: name for key, name in selection.names.items() if key in stored}
    renamed = renamed_to(chosen, names, checkpoint.tensors.keys() - tensors.keys())
    _check_not_parted(renamed)
    return renamed


def renamed_to(
    checkpoint: Checkpoint, names: Mapping[str, str], gone: Collection[str] = ()
) -> Checkpoint:
    """Give some keys new names, also in the config or metadata that declares the scheme."""
    if not (names or gone):
        return checkpoint
    changed = replace(checkpoint, names={**checkpoint.names, **names})
    pairs = {checkpoint.name_of(key): changed.name_of(key) for key in checkpoint.tensors}
    plain = {
        changed.name_of(key)
        for key, tensor in checkpoint.tensors.items()
        if not isinstance(tensor, Quantized) and len(tensor.dimensions) > 1
    }
    changed = with_new_names(changed, pairs, plain, gone)
    return replace(changed, is_rearranged=checkpoint.is_rearranged or bool(names))


def _without_unwanted(key: str, tensor: Node, unwanted: Mapping[str, str]) -> Node:
    if not isinstance(tensor, Weight) or unwanted.keys().isdisjoint(planes_of(tensor, key)):
        return tensor
    parts = {}
    for part, (plane, stored) in zip(tensor.parts, planes_of(tensor, key).items(), strict=True):
        if plane not in unwanted:
            parts[part] = stored
        elif not tensor.can_spare(part):
            raise InvalidValueError(
                f"{brief(unwanted[plane])} leaves out {brief(plane)}, "
                f"without which {brief(key)} means nothing"
            )
    return replace(tensor, parts=parts)


def _check_not_parted(checkpoint: Checkpoint) -> None:
    for key, weight in checkpoint.tensors.items():
        if not (checkpoint.names and isinstance(weight, Weight)):
            continue
        outputs, usual = checkpoint.outputs(key), weight.planes(checkpoint.name_of(key))
        moved = [output for output in outputs if output.name not in usual]
        if moved and not _is_found_whole(weight, outputs):
            message = (
                f"{brief(moved[0].key)} is renamed {brief(moved[0].name)}, away from the rest of "
                f"its weight; a glob for {brief(key)} renames all of it"
            )
            if checkpoint.quantization is not None:  # a loader would miss it
                raise InvalidValueError(message)
            return warn(message)


def _is_found_whole(weight: Weight, outputs: Collection[Output]) -> bool:
    if isinstance(weight, Opaque):
        return False
    found = weight.find({output.name: output.tensor for output in outputs}, weight.section)
    return any(len(one.parts) == len(outputs) for one in found.values())
