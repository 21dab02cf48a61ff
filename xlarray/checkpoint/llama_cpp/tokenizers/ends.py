"""Finds the tokens at which a model stops. A GGUF has three, and llama.cpp knows more by text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import Keys, TokenType

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.config import GgufModel
from xlarray.shape.arguments import brief

_FURTHER = Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID
_KNOWN = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "</s>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
# llama.cpp never stops at one of these in a vocabulary that has the others, whatever a GGUF says.
_OVERRULED = {"<|end|>": {"<|return|>", "<|call|>"}, "</s>": {"<|tool_response>"}}


def end_ids(configs: Sequence[Mapping[str, Any]], size: int) -> list[int]:
    """Return the valid end tokens' ids from the first config that has `eos_token_id`."""
    given: object = next(
        (one["eos_token_id"] for one in configs if one.get("eos_token_id") is not None), []
    )
    ids = given if isinstance(given, list) else [given]
    return [number for number in ids if type(number) is int and 0 <= number < size]


def end_properties(tokens: Sequence[str], first: int, others: Sequence[int]) -> dict[str, int]:
    known, ids = _KNOWN.intersection(tokens), list(dict.fromkeys([first, *others]))
    for text in (tokens[number] for number in ids):
        if text in _overruled(known):
            raise unsupported(f"llama.cpp would not stop at the end token {brief(text)}")
    further = [number for number in ids[1:] if tokens[number] not in known]
    if len(further) > len(_FURTHER):
        raise unsupported(
            f"a GGUF has room for three end tokens, and eos_token_id adds "
            f"{brief([tokens[number] for number in further])} to {brief(tokens[first])}"
        )
    return {Keys.Tokenizer.EOS_ID: first, **dict(zip(_FURTHER, further, strict=False))}


def read_ends(model: GgufModel, tokens: Sequence[str], types: Sequence[int]) -> list[int]:
    """Return the ids at which llama.cpp stops, except ordinary tokens that only look like ends."""
    given = [{"eos_token_id": [model.get(key) for key in (Keys.Tokenizer.EOS_ID, *_FURTHER)]}]
    known = _KNOWN.intersection(tokens)
    numbers = sorted(map(tokens.index, known - _overruled(known)))
    by_text = [number for number in numbers if types[number] != TokenType.NORMAL]
    return list(dict.fromkeys(end_ids(given, len(tokens)) + by_text))


def _overruled(known: set[str]) -> set[str]:
    return {text for text, others in _OVERRULED.items() if others <= known}
