"""Finding the tensor for a parameter of a loaded model, as an adapter names it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from xlarray.checkpoint.arrays import first_elements
from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models import conventions
from xlarray.checkpoint.models.config import towers
from xlarray.checkpoint.models.roles import Model, Role
from xlarray.graph.nodes import Node
from xlarray.shape.element_types import PrimitiveType

_TIE = "tie_word_embeddings"
_SAMPLED_ELEMENTS = 1 << 16
_HAS_HEAD = re.compile(r"LM|Generation")


class ModelParameters:
    """In a checkpoint that has transformers' names."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = model = Model(checkpoint)
        self._keys: dict[str, str] = {}
        for key in checkpoint.tensors:
            for name in model.loaded_names(checkpoint.name_of(key)):
                self._keys.setdefault(model.family.without_prefix(name), key)
        self._keys |= {checkpoint.name_of(key): key for key in checkpoint.tensors}

        self.embeddings = model.of_vocabulary(conventions.is_embedding)  # their keys
        heads = [name for name in model.family.unstored if not name.startswith("*.")]
        self._head = f"{heads[0] if heads else 'lm_head'}.weight"
        self.head = self._keys.get(self._head) or model.family.stored_name(self._head)  # its key
        # A config may leave out what is its family's default.
        said = [tower[_TIE] for tower in towers(model.config) if _TIE in tower]
        is_bare = not _HAS_HEAD.search(str(model.config.get("architectures") or "LM"))
        self.is_tied = any(said) if self.head in checkpoint.tensors else all(said) and not is_bare

    def key_of(self, name: str) -> str | None:
        if self.is_tied and self._model.family.loaded_name(name) == self._head:
            return self.head
        return self._keys.get(name) or self._keys.get(self._model.family.without_prefix(name))

    def has_inputs_first(self, key: str) -> bool | None:
        return None if self._model.doubt else self._model.roles.get(key) is Role.TRANSPOSED

    def with_stored_rows(self, key: str, tensor: Node) -> Node:
        """For a tensor that has a row for each of the parameter's outputs."""
        return tensor


def untied(config: Mapping[str, Any]) -> Mapping[str, Any]:
    if not config:
        return config
    nested = {k: v | {_TIE: False} for k, v in config.items() if isinstance(v, dict) and _TIE in v}
    return {**config, **nested, _TIE: False}


def look_alike(embedding: Node, head: Node) -> bool:
    """Whether they start with the same values, but for rounding."""
    if embedding.dimensions != head.dimensions:
        return False
    first, second = (
        np.frombuffer(first_elements(tensor, _SAMPLED_ELEMENTS, PrimitiveType.F32), np.float32)
        for tensor in (embedding, head)
    )
    return np.allclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True)
