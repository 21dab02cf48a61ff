"""Choosing and renaming tensors. A quantised weight's planes go where it goes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.schemes import scheme_of
from xlarray.checkpoint.steps.globs import Globs, matching, renamed
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief


class Selection(NamedTuple):
    """What the user's globs make of a source's keys."""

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
    kept, unwanted, given_names = selection
    tensors, names = {}, dict[str, str]()
    for key, tensor in checkpoint.tensors.items():
        planes = tensor.planes(key)
        if key in kept:
            if parted := next((plane for plane in planes if plane in unwanted), None):
                raise InvalidValueError(
                    f"{brief(unwanted[parted])} leaves out {brief(parted)}, "
                    f"without which {brief(key)} means nothing"
                )
            tensors[key] = tensor
        elif key in unwanted:
            continue
        else:  # scales that were asked for on their own are plain tensors
            planes = {plane: stored for plane, stored in planes.items() if plane in kept}
            tensors |= planes
        names |= {plane: given_names[plane] for plane in planes if plane in given_names}

    section = checkpoint.quantization
    if section is not None:
        section = scheme_of(section).renamed(section, {key: names.get(key, key) for key in tensors})
    return replace(
        checkpoint,
        tensors=tensors,
        names=names,
        quantization=section,
        is_rearranged=checkpoint.is_rearranged or bool(given_names),
        has_all_tensors=checkpoint.has_all_tensors and tensors.keys() == checkpoint.tensors.keys(),
    )
