"""Finds the parameters that an adapter names.

It may have been trained on a part of the model, or on another class of it.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models import conventions
from xlarray.checkpoint.models.config import tying
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.roles import Role
from xlarray.checkpoint.models.stacks import Stack, first_factor_takes_inputs

_HAS_HEAD = re.compile(r"LM|Generation")
# The modules around a language model, or a tower, which depend on the class that loaded it.
_HOLDERS = re.compile(r"^((model|language_model|text_model|thinker|llm)\.)+|(?<=\.)vision_model\.")
# Granite's and Aria's files have their stacks of experts under these names.
_STACKS = {
    "experts.gate_up_proj": ("input_linear.weight", "experts.fc1.weight"),
    "experts.down_proj": ("output_linear.weight", "experts.fc2.weight"),
}
# A GGUF of Granite 4 is read as an older Granite, which has these modules in the place of its own.
_IN_OLDER_GRANITE = {
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
}


class ModelParameters:
    """These parameters belong to a checkpoint that has transformers' names."""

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
        self.is_tied = self._is_tied(is_stored=self.head in checkpoint.tensors)
        # The keys of all that has a row for each token.
        self.by_token = {*self.embeddings, self.head, *model.of_vocabulary(conventions.is_head)}

    def _is_tied(self, is_stored: bool) -> bool:
        if (fit := self._model.fit) and not fit.missing:
            tied = {name for group in fit.ties for name in map(core_name, group)}
            return core_name(self._head) in tied
        # A config may leave out what is its family's default.
        said, classes = tying(self._model.config), self._model.config.get("architectures")
        if is_stored:
            return any(said)
        has_head = not classes or bool(_HAS_HEAD.search(str(classes)))
        return has_head and (any(said) or not said)

    def key_of(self, name: str) -> str | None:
        is_head = core_name(self._model.family.loaded_name(name)) == core_name(self._head)
        return self.head if self.is_tied and is_head else self._find(name)

    def _find(self, name: str) -> str | None:
        usual = self._keys.get(name) or self._keys.get(self._model.family.without_prefix(name))
        if key := self._model.key_of(name) or usual:
            return key
        keys = self._keys_by_core.get(core_name(name), ())
        return next(iter(keys)) if len(keys) == 1 else None

    def parts_of(self, module: str) -> list[str]:
        """Return the model's modules that have equal shares of an adapted module's outputs."""
        if self._model.config.get("model_type") == "granite":
            for name, parts in _IN_OLDER_GRANITE.items():
                if module.endswith(f".{name}"):
                    return [module.removesuffix(name) + part for part in parts]
        return [module]

    def has_inputs_first(self, key: str) -> bool | None:
        return None if self._model.doubt else self._model.roles.get(key) is Role.TRANSPOSED

    def stack_of(self, module: str, parameter: str) -> Stack | None:
        """Find the tensors for a parameter that has a matrix for each expert."""
        experts = self._model.family.experts
        if key := self._stacked_key(module, parameter):
            pair = [self._stacked_key(module, name) for name in ("gate_up_proj", "down_proj")]
            sizes = [self._tensors[own].dimensions if own else None for own in pair]
            return self._stack([[key]], experts.has_inputs_first(*sizes))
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
        """Describe these tensors as one stack, or return None unless all the shares are alike."""
        shapes = {(len(own), *self._tensors[key].dimensions) for own in keys for key in own}
        match list(shapes):
            case [(count, rows, columns) | (1, count, rows, columns)]:
                outputs, inputs = (columns, rows) if has_inputs_first else (rows, columns)
                return Stack(count, outputs * len(keys), inputs, keys, has_inputs_first)
        return None


def core_name(name: str) -> str:
    """Return what a parameter is called both in a model with towers, and in its part on its own."""
    return _HOLDERS.sub("", name)
