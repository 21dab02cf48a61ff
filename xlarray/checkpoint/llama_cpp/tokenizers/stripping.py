"""Handles added tokens that swallow the spaces beside them.

A GGUF has no place for that. But if its model's name has "phi-3" in it, llama.cpp lets all but
three of them swallow what follows, and fails to load a vocabulary without those three.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import AddedToken
from xlarray.shape.arguments import brief

_PHI_3 = re.compile(r"(phi)-?(3)", re.IGNORECASE)
_KEEPING = {"<unk>", "<s>", "<|endoftext|>"}


def name_for(name: str, added: Collection[AddedToken]) -> str:
    """Return a name for the model under which llama.cpp matches these tokens rightly, or refuse."""
    has_all = {token.content for token in added} >= {*_KEEPING, "</s>"}
    strips = has_all and all(token.rstrip == (token.content not in _KEEPING) for token in added)
    for token in added:
        check_matching(token, may_strip=strips)
    if not strips:
        return _PHI_3.sub(r"\1 \2", name)
    name = re.sub(r"(phi) (3)", r"\1-\2", name, flags=re.IGNORECASE)
    return name if _PHI_3.search(name) else f"{name} (Phi-3)"


def check_matching(token: AddedToken, may_strip: bool) -> None:
    flags = {
        "lstrip": token.lstrip,
        "rstrip": token.rstrip and not may_strip,
        "single_word": token.single_word,
    }
    if flag := next((flag for flag, is_set in flags.items() if is_set), None):
        raise unsupported(
            f"llama.cpp would match the token {brief(token.content)} differently, since it has "
            f"{flag}; if that does not matter to you, turn it off in the tokenizer's files"
        )


def strips(name: str, text: str) -> bool:
    """Tell whether an added token swallows what follows it, in a model of this name."""
    return bool(_PHI_3.search(name)) and text not in _KEEPING
