"""Recognises the marks that wrappers of a model leave in the names of its tensors.

torch's wrappers only add words to a name. peft's also add tensors, and move a wrapped module's own.
"""

import re
from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

# torch.compile, activation checkpointing, FSDP and Lightning may wrap any module.
_ANYWHERE = re.compile(
    r"_orig_mod|_checkpoint_wrapped_module|_fsdp_\w+|_fpw_module|_forward_module|_original_module"
)
# DistributedDataParallel, DeepSpeed, Opacus and peft wrap the whole model.
_LEADING = re.compile(r"(?:_?module\.|base_model\.model\.)*")
# What trainers save beside the model, in the same dict.
_TRAINING_STATE = re.compile(
    r"(optim(izers?)?|(lr_)?schedulers?|(grad_)?scaler|rng|random|train|data_?loader)"
    r"(_states?)?(_dict)?(\.|$)"
)

# The adapter's name, such as `default`, is in a model's state, but not in an adapter's own file.
_WRAPPED = r"(?P<module>.+?)(?P<depth>(?:\.base_layer)*)"
_FACTOR = re.compile(
    rf"{_WRAPPED}\.lora_(?P<factor>(?:embedding_)?[AB]|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<parameter>weight|bias))?"
)
_TOKENS = re.compile(rf"{_WRAPPED}\.token_adapter\.trainable_tokens_delta(?:\.(?P<adapter>[^.]+))?")
_COPY = re.compile(r"(?P<module>.+?)\.modules_to_save\.(?P<rest>.+)")
_UNDER = re.compile(r"\.(?:base_layer|original_module|token_adapter)(?=\.)")


def without_inner_marks(name: str, known: Collection[str] | None = None) -> str:
    """Drop the marks that may stand anywhere, or only those of them that are `known`."""
    *words, last = name.split(".")
    marks = {word for word in words if _ANYWHERE.fullmatch(word)}
    marks = marks if known is None else marks.intersection(known)
    return ".".join([*(word for word in words if word not in marks), last])


def leading_marks(name: str) -> str:
    """Return the start of a name that wrappers of the whole model added, with its last dot."""
    match = _LEADING.match(name)
    return match[0] if match else ""


def without_marks(name: str) -> str:
    name = without_inner_marks(name)
    return name.removeprefix(leading_marks(name))


def is_training_state(name: str) -> bool:
    return bool(_TRAINING_STATE.match(name))


class Kind(Enum):
    """A kind says what a tensor is to peft."""

    PLAIN = auto()  # one that no wrapper of a module has touched
    BASE = auto()  # the model's own, under a wrapper
    COPY = auto()  # a copy that was trained in the place of the model's own
    TOKENS = auto()  # new rows for some tokens
    FACTOR = auto()  # a part of a low-rank update


class PeftName(NamedTuple):
    kind: Kind
    name: str  # of the module for tokens and factors, and otherwise of the model's parameter
    adapter: str | None = None
    factor: str = ""  # such as "A" or "B.bias"
    depth: int = 0  # how many more wrappers the module has around this factor's


def parse_peft_name(name: str, in_state: bool) -> PeftName:
    """Parse a tensor's name.

    `in_state` says that it is from a model's state dict, whose names include the adapter's.
    """
    if match := _FACTOR.fullmatch(name):
        factor = match["factor"] + (".bias" if match["parameter"] == "bias" else "")
        depth = match["depth"].count(".")
        return PeftName(Kind.FACTOR, match["module"], match["adapter"], factor, depth)
    if match := _TOKENS.fullmatch(name):
        return PeftName(Kind.TOKENS, match["module"], match["adapter"])
    if match := _COPY.fullmatch(name):
        first, _, rest = match["rest"].partition(".")
        is_named = rest and (in_state or first == "default")
        own = _UNDER.sub("", f"{match['module']}.{rest if is_named else match['rest']}")
        return PeftName(Kind.COPY, own, first if is_named else None)
    own = _UNDER.sub("", name)
    return PeftName(Kind.PLAIN if own == name else Kind.BASE, own)


def wrapped_module(name: str) -> str | None:
    """Return the module whose wrapper has moved this tensor, if there is one."""
    match = _UNDER.search(name)
    return name[: match.start()] if match else None
