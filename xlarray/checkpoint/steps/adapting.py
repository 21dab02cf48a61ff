"""Merging a LoRA adapter into a checkpoint's weights. Sums stay in f32 until the last step."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.arrays import read_numbers, swapped
from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.formats.adapters import Adapter, Update
from xlarray.checkpoint.models.parameters import ModelParameters, look_alike, untied
from xlarray.checkpoint.naming import listing, naming, naming_tensor, warn
from xlarray.checkpoint.quantized import listed_shape
from xlarray.checkpoint.schemes.recognition import quantized_weights
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import Survey
from xlarray.graph.codecs.products import Numbers, Updated
from xlarray.graph.nodes import Node, Source, plain_shape
from xlarray.graph.rewrites import reshaped
from xlarray.shape.arguments import brief, printable
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType


def merge_adapter(checkpoint: Checkpoint, adapter: Adapter, dequantizes: bool) -> Checkpoint:
    """With `dequantizes`, a GGUF may still have its blocks."""
    if (quantized_weights(checkpoint) or checkpoint.quantization is not None) and not dequantizes:
        raise InvalidValueError(
            "an adapter is added to plain weights, and these are quantised; add --dequantize"
        )
    merging = _Merging(checkpoint, adapter)
    with naming(adapter.origin.location):
        adapter.origin.refuse_unread(adapter.origin.unread, "save the adapter again without")
        for name, tensor in adapter.bases.items():
            merging.put(name, tensor, is_under_both=True)
        for name, tensor in adapter.saved.items():
            merging.put(name, tensor, is_under_both=False)
        for module, update in adapter.updates.items():
            merging.add(module, update)
        if adapter.saved and adapter.strength != 1:
            warn(
                f"a strength scales only LoRA's updates, and {listing(adapter.saved)} count in full"
            )
        return merging.result()


def _parameters(checkpoint: Checkpoint) -> ModelParameters:
    if checkpoint.origin.properties is None:
        return ModelParameters(checkpoint)
    from xlarray.checkpoint.models.llama_cpp.parameters import GgufParameters

    return GgufParameters(checkpoint)


class _Merging:
    def __init__(self, checkpoint: Checkpoint, adapter: Adapter) -> None:
        self._checkpoint, self._adapter = checkpoint, adapter
        self._parameters = parameters = _parameters(checkpoint)
        self._tensors, self._actions = dict(checkpoint.tensors), dict[str, str]()
        # The adapter was trained with a head and an embedding that it could change one by one.
        self._tied = [*parameters.embeddings, parameters.head] if parameters.is_tied else []
        if len(self._tied) == 2:
            self._tensors.setdefault(parameters.head, self._tensors[self._tied[0]])

    def put(self, name: str, tensor: Node, is_under_both: bool) -> None:
        key = self._key(name)
        self._check_fit(brief(name), key, tensor.dimensions, tensor.element_type)
        keys = self._tied if is_under_both and key in self._tied else [key]
        if any(own in self._checkpoint.adapted for own in keys):
            raise InvalidValueError(
                f"its {brief(name)} would undo what an earlier adapter did to that; an adapter "
                f"that replaces a tensor must be the first to change it"
            )
        self._tensors |= dict.fromkeys(keys, self._parameters.with_stored_rows(key, tensor))
        self._actions[key] = "replace by the adapter's"

    def add(self, module: str, update: Update) -> None:
        key = self._key(f"{module}.weight")
        weight, (rank, *inputs) = self._tensors[key], update.a.dimensions
        outputs, subject = (
            update.b.dimensions[0],
            f"{self._adapter.origin.location}: {brief(module)}",
        )
        is_transposed = update.is_embedding or self._has_inputs_first(key, (outputs, *inputs))
        wanted = (*inputs, outputs) if is_transposed else (outputs, *inputs)
        self._check_fit(f"update of {brief(module)}", key, wanted, update.a.element_type)

        rows = functools.partial(self._parameters.with_stored_rows, key)
        with naming_tensor(key):
            b = rows(reshaped(update.b, (outputs, rank)))
        a, subject = reshaped(update.a, (rank, math.prod(inputs))), printable(subject)
        flat = weight if is_transposed else reshaped(weight, (outputs, a.dimensions[1]))
        strength = self._adapter.strength
        plain = functools.partial(_same_factors, update.scale * strength)
        merged: Node
        if update.magnitude:
            flat = swapped(flat) if is_transposed else flat
            direction = Updated(flat, b, a, functools.partial(_same_factors, update.scale), subject)
            lengths = rows(reshaped(update.magnitude, (outputs,)))
            merged = Updated(flat, b, a, _Dora(direction, lengths, update.scale, strength), subject)
            merged = swapped(merged) if is_transposed else merged
        elif is_transposed:
            merged = Updated(flat, swapped(a), swapped(b), plain, subject)
        else:
            merged = Updated(flat, b, a, plain, subject)
        self._tensors[key] = reshaped(merged, weight.dimensions)
        self._actions[key] = f"add an update of rank {rank}"

        if update.bias:
            key = self._key(f"{module}.bias")
            self._check_fit(f"bias of {brief(module)}", key, (outputs,), update.bias.element_type)
            one = Source.of_numbers(np.ones((1, 1), np.float32))
            bias, change = (
                reshaped(t, (1, outputs)) for t in (self._tensors[key], rows(update.bias))
            )
            self._tensors[key] = reshaped(Updated(bias, one, change, plain, subject), (outputs,))
            self._actions[key] = "add the adapter's"

    def result(self) -> Checkpoint:
        checkpoint, tensors, actions = self._checkpoint, self._tensors, self._actions
        stored = {key: key if key in checkpoint.tensors else self._tied[0] for key in tensors}
        changed = {
            key: one for key, one in tensors.items() if one is not checkpoint.tensors.get(key)
        }
        if len(self._tied) == 2:
            embedding, head = self._tied
            if self._stays_tied():
                changed.pop(head, None)
                if head in checkpoint.tensors and embedding in changed:
                    changed[head] = changed[embedding]
            else:
                checkpoint = self._untied(embedding, head)
        types = {key: self._type_of(stored[key]) for key in changed}
        types = {key: kind for key, kind in types.items() if changed[key].element_type is not kind}
        checkpoint = checkpoint.changed(changed, {k: actions[k] for k in changed if k in actions})
        return replace(
            checkpoint,
            types={**checkpoint.types, **types},
            adapted=checkpoint.adapted | actions.keys(),
            adapters=(*checkpoint.adapters, self._adapter.origin),
        )

    def _stays_tied(self) -> bool:
        embedding, head = (self._tensors[key] for key in self._tied)
        touched = [key in self._actions for key in self._tied]
        if embedding is head or not any(touched):
            return True
        return self._adapter.keeps_tying and all(touched) and look_alike(embedding, head)

    def _untied(self, embedding: str, head: str) -> Checkpoint:
        checkpoint = self._checkpoint
        advice = "" if checkpoint.config else "; any config for it needs tie_word_embeddings=false"
        warn(
            f"the adapter gives {brief(embedding)} and the head that was tied to it values of "
            f"their own, so the result has both{advice}"
        )
        sources = {head: checkpoint.sources_of(embedding)} if head not in checkpoint.tensors else {}
        return replace(
            checkpoint,
            new_config=untied(checkpoint.config),
            sources={**checkpoint.sources, **sources},
            has_all_tensors=False,  # so that an index drops its count of parameters
        )

    def _type_of(self, key: str) -> PrimitiveType:
        if key in self._checkpoint.quantized_keys and key not in self._checkpoint.types:
            return PrimitiveType.BF16  # a GGUF's block type, unless its mix has another
        return self._checkpoint.type_of(key)

    def _key(self, name: str) -> str:
        key = self._parameters.key_of(name)
        if key in self._tied and len(self._tied) > 2:
            raise InvalidValueError(
                f"it changes {brief(name)}, and it is not known which of {listing(self._tied)} are "
                f"tied to that"
            )
        if key is None or key not in self._tensors:
            example = self._checkpoint.name_of(next(iter(self._checkpoint.tensors), ""))
            raise InvalidValueError(
                f"the model has no tensor for its {brief(name)}; the model's are named like "
                f"{brief(example)}"
            )
        return key

    def _has_inputs_first(self, key: str, dimensions: tuple[int, ...]) -> bool:
        """peft corrects its own setting module by module, so that counts last."""
        if (known := self._parameters.has_inputs_first(key)) is not None:
            return known
        stored = self._tensors[key].dimensions
        return self._adapter.has_inputs_first and len(stored) == 2 and stored == dimensions[::-1]

    def _check_fit(
        self, subject: str, key: str, dimensions: tuple[int, ...], element_type: PrimitiveType
    ) -> None:
        tensor = self._tensors[key]
        is_alike = tensor.element_type.is_floating == element_type.is_floating
        if tensor.dimensions != dimensions or not is_alike:
            raise InvalidValueError(
                f"its {subject} is {plain_shape(element_type, dimensions)}, but the model's "
                f"{brief(key)} is {listed_shape(tensor)}; is it for another model?"
            )


def _same_factors(strength: float, rows: slice) -> tuple[Numbers, Numbers]:
    return 1, strength


class _Dora:
    """The factors that give each row of `direction` its length, as far as the strength goes."""

    def __init__(self, direction: Node, lengths: Node, scale: float, strength: float) -> None:
        self._direction, self._lengths, self._scale, self._strength = (
            direction,
            lengths,
            scale,
            strength,
        )
        whole_rows = 1, max(direction.dimensions[1], 1)
        self._squares = Survey([direction], self._measure, whole_rows)
        self._ratios: NDArray[np.float64] | None = None

    def __call__(self, rows: slice) -> tuple[Numbers, Numbers]:
        if self._ratios is None:
            norms = np.sqrt(np.concatenate(self._squares.results()))
            lengths = read_numbers(self._lengths, PrimitiveType.F64)
            self._ratios = lengths / np.where(norms == 0, 1, norms)
        ratios, strength = self._ratios[rows], self._strength
        keep = 1 + strength * (ratios - 1)
        return keep.astype(np.float32), (strength * ratios * self._scale).astype(np.float32)

    def _measure(self, position: int, box: Box, rows: Node) -> NDArray[np.float64]:
        from xlarray.graph.sinks.distances import measure_stretches

        return measure_stretches(rows, rows, by_rows=True).squares
