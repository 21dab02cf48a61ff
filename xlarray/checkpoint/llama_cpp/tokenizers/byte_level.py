"""Translates byte-level BPE, as GPT-2 has it.

A GGUF cannot hold the rule by which text is cut into words. It names one that llama.cpp has built
in, so the tokenizer's own must be exactly one of those.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from gguf import Keys

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.config import GgufModel
from xlarray.checkpoint.llama_cpp.family import Family
from xlarray.checkpoint.llama_cpp.tokenizers.tokenizer import Tokenizer
from xlarray.errors import InvalidValueError
from xlarray.naming import warn
from xlarray.shape.arguments import brief

NAMES = ("gpt2",)

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_START, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_START}{_UPPER}*{_LOWER}+", f"{_START}{_UPPER}+{_LOWER}*"
_SIGNS, _PATHS = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SINGLE_DIGITS = "single digits"


def _either(*patterns: str) -> str:
    return "|".join([*patterns, _SPACES])


class _Rule(NamedTuple):
    splits: tuple[str, ...]  # each cuts what the one before has left
    then_as_gpt_2: bool = False
    ignores_merges: bool = False  # whether a word in the vocabulary is taken as it is
    misses_marks: bool = False  # whether llama.cpp's version does not take them for letters
    synonyms: str = ""  # that other converters write


_LLAMA_3 = (_either(_ENDINGS, _START + r"\p{L}+", _DIGITS, _SIGNS),)
_RULES = {
    "gpt-2": _Rule((), True, synonyms="phi-2 mpt olmo granite-docling"),
    "smollm": _Rule((_SINGLE_DIGITS,), True, synonyms="starcoder refact command-r"),
    "qwen2": _Rule(
        (_either(_ENDINGS, _START + r"\p{L}+", _DIGIT, _SIGNS),), synonyms="deepseek-r1-qwen megrez"
    ),
    "qwen35": _Rule(
        (_either(_ENDINGS, _START + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)
    ),
    "llama-bpe": _Rule(_LLAMA_3, ignores_merges=True, synonyms="llama3 llama-v3 falcon3 pixtral"),
    "dbrx": _Rule(_LLAMA_3, synonyms="smaug-bpe glm4 chatglm-bpe"),
    "tekken": _Rule((_either(*_CASED, _DIGIT, _PATHS),), ignores_merges=True, misses_marks=True),
    "gpt-4o": _Rule(
        (_either(*(f"{word}{_ENDINGS}?" for word in _CASED), _DIGITS, _PATHS),),
        misses_marks=True,
        synonyms="llama4",
    ),
    "deepseek-v3": _Rule(
        (
            _DIGITS,
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            _either(
                r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
                r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
                r" ?[\p{P}\p{S}]+[\r\n]*",
            ),
        )
    ),
}


def takes(tokenizer: Tokenizer) -> bool:
    return tokenizer.is_plain_bpe() and not tokenizer.model.byte_fallback and bool(tokenizer.merges)


def write(
    tokenizer: Tokenizer, tokens: list[str], types: list[int], family: Family
) -> dict[str, Any]:
    # Qwen's composes accents, which llama.cpp leaves out. Nearly all text has them composed.
    if any(step != {"type": "NFC"} for step in tokenizer.normalizers):
        raise unsupported(
            "this tokenizer changes text before it cuts it, which llama.cpp would not"
        )
    if any(
        isinstance(step, dict) and step.get("add_prefix_space") for step in tokenizer.pre_tokenizers
    ):
        raise unsupported("this tokenizer has add_prefix_space, which llama.cpp's BPE lacks")
    if not (names := rules_like(tokenizer.pre_tokenizers)):
        raise unsupported(f"this tokenizer cuts words by none of the rules {', '.join(_RULES)}")
    ignores_merges = bool(tokenizer.model.ignore_merges)
    name = next((name for name in names if _RULES[name].ignores_merges == ignores_merges), names[0])
    if _RULES[name].ignores_merges != ignores_merges and (token := _unreachable(tokenizer)):
        raise unsupported(
            f"ignore_merges is {ignores_merges}, but not in llama.cpp's rule {name}, which would "
            f"so cut {brief(token)} differently"
        )
    if _RULES[name].misses_marks:
        warn("llama.cpp cuts words at combining marks, as in Hindi, where this tokenizer does not")
    return {
        Keys.Tokenizer.MODEL: NAMES[0],
        Keys.Tokenizer.PRE: name,
        Keys.Tokenizer.MERGES: tokenizer.merges,
    }


def read(model: GgufModel, tokens: list[str], types: list[int]) -> dict[str, Any]:
    name = rule_in(model)
    merges = model.listed(Keys.Tokenizer.MERGES, str)
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps_of(name)},
        "decoder": _as_bytes(False, False),
        "model": {"type": "BPE", "ignore_merges": _RULES[name].ignores_merges, "merges": merges},
    }


def rule_in(model: GgufModel) -> str:
    given = model.get(Keys.Tokenizer.PRE, "default")
    for name, rule in _RULES.items():
        if given in (name, *rule.synonyms.split()):
            return name
    raise InvalidValueError(
        f"its tokenizer cuts words by {brief(given)}, and not by {', '.join(_RULES)}"
    )


def steps_of(name: str, adds_space: bool = False) -> list[Any]:
    """Return a rule as the steps of a pre-tokenizer."""
    steps = [
        {"type": "Digits", "individual_digits": True}
        if split == _SINGLE_DIGITS
        else {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated", "invert": False}
        for split in _RULES[name].splits
    ]
    return [*steps, _as_bytes(adds_space, _RULES[name].then_as_gpt_2)]


def rules_like(steps: list[Any]) -> list[str]:
    match steps:
        case [*splits, {"type": "ByteLevel"} as last]:
            found = tuple(map(_split_of, splits)), bool(last.get("use_regex", True))
            return [name for name, rule in _RULES.items() if rule[:2] == found]
    return []


def _as_bytes(adds_space: bool, has_rule: bool) -> dict[str, Any]:
    return {
        "type": "ByteLevel",
        "add_prefix_space": adds_space,
        "trim_offsets": False,
        "use_regex": has_rule,
    }


def _split_of(step: Any) -> str | None:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return _SINGLE_DIGITS
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            way = step.get("behavior"), bool(step.get("invert"))
            # Where every character is matched, dropping what is not matched comes to the same.
            if way == ("Isolated", False) or (way == ("Removed", True) and _ENDINGS in pattern):
                return pattern.replace("\r", r"\r").replace("\n", r"\n")
    return None


def _unreachable(tokenizer: Tokenizer) -> str | None:
    """Find a token that the merges do not make of its own text."""
    ranks, never = dict(zip(tokenizer.merges, itertools.count())), len(tokenizer.merges)
    for token in tokenizer.vocabulary:
        parts = [] if token in tokenizer.added else list(token)
        pairs = [ranks.get(f"{left} {right}", never) for left, right in itertools.pairwise(parts)]
        while pairs:
            if (best := min(pairs)) == never:
                return token
            at = pairs.index(best)
            parts[at] += parts.pop(at + 1)
            del pairs[at]
            if at:
                pairs[at - 1] = ranks.get(f"{parts[at - 1]} {parts[at]}", never)
            if at < len(pairs):
                pairs[at] = ranks.get(f"{parts[at]} {parts[at + 1]}", never)
    return None
