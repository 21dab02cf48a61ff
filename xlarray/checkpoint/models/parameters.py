"""Finding the tensor for a parameter of a loaded model, as an adapter names it."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xlarray.checkpoint.arrays import first_elements
from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models import conventions
from xlarray.checkpoint.models.config import towers
from xlarray.checkpoint.models.roles import Model, Role
from xlarray.checkpoint.models.stacks import Stack, first_factor_takes_inputs, stores_inputs_first
from xlarray.graph.nodes import Node
from xlarray.shape.element_types import PrimitiveType

_TIE, _VOCABULARY, _END = "tie_word_embeddings", "vocab_size", "eos_token_id"
_SAMPLED_ELEMENTS = 1 << 16
_HAS_HEAD = re.compile(r"LM|Generation")
# The modules around a language model, or a tower, which depend on the class that loaded it.
_HOLDERS = re.compile(r"^((model|language_model|text_model|thinker|llm)\.)+|(?<=\.)vision_model\.")
# Granite's and Aria's files have their stacks of experts under these names.
_STACKS = {
    "experts.gate_up_proj": ("input_linear.weight", "experts.fc1.weight"),
    "experts.down_proj": ("output_linear.weight", "experts.fc2.weight"),
}


class ModelParameters:
    """In a checkpoint that has transformers' names."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = model = Model(checkpoint)
        self._tensors = checkpoint.tensors
        self._keys: dict[str, str] = {}
        self._keys_by_core: dict[str, set[str]] = defaultdict(set)
        for key in checkpoint.tensors:
            for name in model.loaded_names(checkpoint.name_of(key)):
                self._keys.setdefault(model.family.without_prefix(name), key)
                self._keys_by_core[core_name(name)].add(key)
        self._keys |= {checkpoint.name_of(key): key for key in checkpoint.tensors}

        self.embeddings = model.of_vocabulary(conventions.is_embedding)  # their keys
        heads = [name for name in model.family.unstored if not name.startswith("*.")]
        self._head = f"{heads[0] if heads else 'lm_head'}.weight"
        self.head = self._find(self._head) or model.family.stored_name(self._head)  # its key
        # A config may leave out what is its family's default.
        said = [tower[_TIE] for tower in towers(model.config) if _TIE in tower]
        is_bare = not _HAS_HEAD.search(str(model.config.get("architectures") or "LM"))
        is_stored = self.head in checkpoint.tensors
        self.is_tied = any(said) if is_stored else (any(said) or not said) and not is_bare
        # The keys of all that has a row for each token.
        self.by_token = {*self.embeddings, self.head, *model.of_vocabulary(conventions.is_head)}

    def key_of(self, name: str) -> str | None:
        is_head = core_name(self._model.family.loaded_name(name)) == core_name(self._head)
        return self.head if self.is_tied and is_head else self._find(name)

    def _find(self, name: str) -> str | None:
        if key := self._keys.get(name) or self._keys.get(self._model.family.without_prefix(name)):
            return key
        keys = self._keys_by_core.get(core_name(name), ())
        return next(iter(keys)) if len(keys) == 1 else None

    def has_inputs_first(self, key: str) -> bool | None:
        return None if self._model.doubt else self._model.roles.get(key) is Role.TRANSPOSED

    def with_stored_rows(self, key: str, tensor: Node) -> Node:
        """For a tensor that has a row for each of the parameter's outputs."""
        return tensor

    def stack_of(self, module: str, parameter: str) -> Stack | None:
        """Find the tensors for a parameter that has a matrix for each expert."""
        experts = self._model.family.experts
        if key := self._stacked_key(module, parameter):
            pair = [self._stacked_key(module, name) for name in ("gate_up_proj", "down_proj")]
            sizes = [self._tensors[own].dimensions for own in pair if own]
            shown = stores_inputs_first(*sizes) if len(sizes) == 2 else None
            return self._stack([[key]], experts.transposed if shown is None else shown)
        *first, down = experts.parts or ("",)
        joined = {"gate_up_proj" if len(first) == 2 else "up_proj": first, "down_proj": [down]}
        keys = [self._separate_keys(module, part) for part in joined.get(parameter, ()) if part]
        return self._stack(keys) if keys and all(keys) else None

    def first_factor_takes_inputs(self, peft: tuple[int, ...] | None) -> bool | None:
        """Tell how this release of peft would have laid out the update of a square expert."""
        if self._model.doubt:
            return None
        kind, experts = self._model.config.get("model_type"), self._model.family.experts
        return first_factor_takes_inputs(kind, experts.transposed, peft)

    def _stacked_key(self, module: str, parameter: str) -> str | None:
        block, dot, own = module.rpartition(".")
        name = f"{own}.{parameter}"
        keys = (self._find(block + dot + stored) for stored in (name, *_STACKS.get(name, ())))
        key = next(filter(None, keys), None)
        return key if key and len(self._tensors[key].dimensions) == 3 else None

    def _separate_keys(self, module: str, part: str) -> list[str]:
        keys = (self._find(f"{module}.{expert}.{part}.weight") for expert in itertools.count())
        return [key for key in itertools.takewhile(bool, keys) if key]

    def _stack(self, keys: Sequence[Sequence[str]], has_inputs_first: bool = False) -> Stack | None:
        """It is None unless all the shares are alike."""
        shapes = {(len(own), *self._tensors[key].dimensions) for own in keys for key in own}
        match list(shapes):
            case [(count, rows, columns) | (1, count, rows, columns)]:
                outputs, inputs = (columns, rows) if has_inputs_first else (rows, columns)
                return Stack(count, outputs * len(keys), inputs, keys, has_inputs_first)
        return None


def core_name(name: str) -> str:
    """Give what a parameter is called both in a model with towers, and in its part on its own."""
    return _HOLDERS.sub("", name)


def untied(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if not config:
        return config
    nested = {k: v | {_TIE: False} for k, v in config.items() if isinstance(v, dict) and _TIE in v}
    return {**config, **nested, _TIE: False}


def with_vocabulary(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Give it a config that has so many tokens."""
    if not checkpoint.config:
        return checkpoint
    return replace(checkpoint, new_config=_with_setting(checkpoint.config, _VOCABULARY, size))


def with_end_token(config: Mapping[str, Any], token: int, keeps_others: bool) -> Mapping[str, Any]:
    """Give a model's config, or its generation config, under which this token ends a text."""
    given = next((one[_END] for one in reversed(list(towers(config))) if _END in one), None)
    ends = given if isinstance(given, list) else [] if given is None else [given]
    if token in ends:
        return config
    return _with_setting(config, _END, [token, *ends] if keeps_others and ends else token)


def _with_setting(config: Mapping[str, Any], key: str, value: object) -> Mapping[str, Any]:
    """Set it for the language model, and in any config around that one which repeats it."""
    language = list(towers(config))[-1]

    def changed(tower: Mapping[str, Any]) -> Mapping[str, Any] | None:
        if tower is language:
            return {**tower, key: value}
        for name, inner in tower.items():
            if isinstance(inner, dict) and (new := changed(inner)):
                return {**tower, name: new, **({key: value} if key in tower else {})}
        return None

    return changed(config) or config


def look_alike(first: Node, second: Node, *, tolerance: float = 1e-5) -> bool:
    """Whether they start with the same values, but for rounding."""
    if first.dimensions != second.dimensions:
        return False
    ours, theirs = (
        np.frombuffer(first_elements(tensor, _SAMPLED_ELEMENTS, PrimitiveType.F32), np.float32)
        for tensor in (first, second)
    )
    return np.allclose(ours, theirs, rtol=tolerance, atol=1e-6, equal_nan=True)
