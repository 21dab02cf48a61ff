"""Defines what each family's file lists."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES

from xlarray.checkpoint.llama_cpp.config import Config
from xlarray.checkpoint.llama_cpp.rules import Rule
from xlarray.checkpoint.llama_cpp.settings import Setting


class TokenizerClass(NamedTuple):
    """Transformers takes this class for a `model_type`, unless the folder names another."""

    name: str = "TokenizersBackend"  # which runs tokenizer.json as it is
    is_forced: bool = False  # whether it takes this one even then


AS_NAMED, AS_STORED = TokenizerClass(), TokenizerClass(is_forced=True)


@dataclass(frozen=True)
class Family:
    architecture: MODEL_ARCH
    # The language model's type comes first, and then those of models that have it beside a tower.
    model_types: Mapping[str, TokenizerClass]
    settings: Sequence[Setting]
    rules: Sequence[Rule] = ()  # the first that matches a parameter counts
    # `architectures.json` lacks these defaults of transformers, since no size depends on them.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The type that has the same parameters, if transformers has no class for the text alone.
    plain_type: str | None = None
    task: str = "AutoModelForCausalLM"
    classes: str = "ForCausalLM|ForConditionalGeneration"  # which llama.cpp runs alike
    ships_code: bool = False  # whether its makers' folders have code that transformers has too
    needs_head: bool = False  # whether llama.cpp wants one even if that is the embedding
    # It tells, of a name on either side, that neither side computes with that tensor.
    is_unused: Callable[[str, Config], object] = lambda name, config: False
    overflowing: tuple[str, ...] = ()  # the ends of the names of matrices with inputs beyond f16
    prefers_merges: bool = False  # to scores, for a tokenizer that can have either
    shown_tokens: Collection[str] = ()  # special ones that llama.cpp's chat parser must see

    @property
    def name(self) -> str:
        """Return llama.cpp's name for the architecture."""
        return MODEL_ARCH_NAMES[self.architecture]

    @property
    def text_type(self) -> str:
        return next(iter(self.model_types))
