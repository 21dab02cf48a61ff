"""Translates SentencePiece's BPE, which works on characters and has bytes for unknown ones.

llama.cpp runs it in two ways. By *scores*, it joins any neighbours that make a token, the best
first. By *merges*, as for Gemma 4, it joins only the listed pairs, and never across a line's end.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

from gguf import Keys, TokenType

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.config import GgufModel
from xlarray.checkpoint.llama_cpp.family import Family
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import ESCAPE_SPACES, PREPEND_SPACE, SPACE
from xlarray.checkpoint.llama_cpp.tokenizers.tokenizer import Tokenizer, check_not_normalized
from xlarray.naming import warn

NAMES = _BY_SCORES, _BY_MERGES = "llama", "gemma4"

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_NEVER = -1e9  # the score of a token that no merge makes
_LONGEST_JOINED = 512  # characters, so that trying every cut of every token stays quick


def takes(tokenizer: Tokenizer) -> bool:
    return (
        tokenizer.is_plain_bpe()
        and bool(tokenizer.model.byte_fallback)
        and not tokenizer.model.ignore_merges
    )


def write(
    tokenizer: Tokenizer, tokens: list[str], types: list[int], family: Family
) -> dict[str, Any]:
    adds_space, vocabulary = _adds_space(tokenizer), tokenizer.vocabulary
    for byte, text in enumerate(_BYTES):
        if text in vocabulary:
            types[vocabulary[text]] = TokenType.BYTE.value
        elif byte > 127 or chr(byte) not in vocabulary:
            raise unsupported(
                f"this tokenizer has no token for the byte {byte}, and llama.cpp needs one"
            )
    for text, token in tokenizer.added.items():
        if token.special or text.strip(SPACE) or text not in vocabulary:
            continue
        if token.normalized and tokenizer.normalizers == [ESCAPE_SPACES]:
            tokens[vocabulary[text]] = " " * len(text)  # llama.cpp looks before it escapes spaces
        else:
            # Spaces become these by merging. As added tokens, llama.cpp would print their marks.
            types[vocabulary[text]] = TokenType.NORMAL.value
    found: dict[str, Any] = {Keys.Tokenizer.ADD_PREFIX: adds_space}

    # llama.cpp starts every text of that kind with a special token, whatever the GGUF says.
    may_merge = (
        tokenizer.merges and tokenizer.before and not adds_space and _keeps_lines_apart(tokenizer)
    )
    if not (may_merge and family.prefers_merges) and (scores := _scores(tokenizer, tokens, types)):
        return found | {
            Keys.Tokenizer.MODEL: _BY_SCORES,
            Keys.Tokenizer.PRE: "default",
            Keys.Tokenizer.SCORES: scores,
        }
    if not may_merge:
        raise unsupported("llama.cpp would join pieces for which this tokenizer has no merge")
    return found | {Keys.Tokenizer.MODEL: _BY_MERGES, Keys.Tokenizer.MERGES: tokenizer.merges}


def read(model: GgufModel, tokens: list[str], types: list[int]) -> dict[str, Any]:
    tokens[:] = [text.replace(" ", SPACE) if text.isspace() else text for text in tokens]
    if model.get(Keys.Tokenizer.MODEL) == _BY_MERGES:
        merges, adds_space = model.listed(Keys.Tokenizer.MERGES, str), False
    else:
        scores = model.listed(Keys.Tokenizer.SCORES, float, len(tokens))
        merges = _merges(tokens, types, scores)
        adds_space = model.get(Keys.Tokenizer.ADD_PREFIX, True)
    normalizers = [PREPEND_SPACE, ESCAPE_SPACES] if adds_space else [ESCAPE_SPACES]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += {"type": "ByteFallback"}, {"type": "Fuse"}
    if adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "merges": merges},
    }


def _adds_space(tokenizer: Tokenizer) -> bool:
    """Tell whether the tokenizer puts a space before a text, and refuse steps that do more."""
    normalizers, steps = tokenizer.normalizers, tokenizer.pre_tokenizers
    # Once spaces are escaped, there is none left to split at.
    rest = [step for step in steps if not _splits_at_spaces(step)]
    if normalizers == [ESCAPE_SPACES] and not rest:
        return False
    if normalizers == [PREPEND_SPACE, ESCAPE_SPACES] and not rest:
        if tokenizer.scores is None:
            check_not_normalized(tokenizer)
        return True
    match steps:
        case [{"type": "Metaspace", "replacement": str(mark)} as step] if (
            mark == SPACE and not normalizers
        ):
            is_off = step.get("prepend_scheme") == "never" or step.get("add_prefix_space") is False
            if step.get("split", True) and any(SPACE in text[1:] for text in tokenizer.vocabulary):
                raise unsupported("this tokenizer splits at every space, which llama.cpp would not")
            if not is_off:
                places = (
                    "follows a special token or " if step.get("prepend_scheme") == "first" else ""
                )
                warn(
                    f"llama.cpp also adds a space to a text that {places}starts with one, as "
                    f"SentencePiece does, where transformers does not"
                )
            return not is_off
    raise unsupported("this tokenizer changes or splits text in a way that llama.cpp would not")


def _splits_at_spaces(step: Any) -> bool:
    is_at_spaces = isinstance(step, dict) and step.get("pattern") == {"String": " "}
    return is_at_spaces and not step.get("invert")


def _keeps_lines_apart(tokenizer: Tokenizer) -> bool:
    joined = (merge.replace(" ", "") for merge in tokenizer.merges if "\n" in merge)
    return all(text in tokenizer.added or not text.strip("\n") for text in joined)


def _scores(tokenizer: Tokenizer, tokens: list[str], types: list[int]) -> list[float] | None:
    """Return scores that act as the merges do, or None unless those join all that can be joined."""
    if tokenizer.scores is not None:
        return tokenizer.scores + [_NEVER] * (len(tokens) - len(tokenizer.scores))
    vocabulary, plain = tokenizer.vocabulary, set(_plain(tokens, types))
    made = [vocabulary.get(merge.replace(" ", "")) for merge in tokenizer.merges]
    # Counting settles nearly every token, and is quicker than looking for each of its merges.
    counts = Counter(made)
    doubtful = [
        text for text, at in vocabulary.items() if len(_cuts(text, vocabulary)) != counts[at]
    ]
    if doubtful:
        listed = set(tokenizer.merges)
        for text in plain.intersection(doubtful):
            if any(f"{text[:at]} {text[at:]}" not in listed for at in _cuts(text, plain)):
                return None
    # A token's score is minus the position of the first merge that makes it.
    ranks = dict(zip(reversed(made), range(1 - len(made), 1), strict=True))
    return [float(ranks.get(number, _NEVER)) for number in range(len(tokens))]


def _merges(tokens: list[str], types: list[int], scores: list[float]) -> list[str]:
    """Derive merges from scores.

    Of tokens with equal scores, as runs of spaces have, the longest grows first.
    """
    plain, merges = set(_plain(tokens, types)), list[str]()
    ranked = sorted(
        (at for at, text in enumerate(tokens) if text in plain), key=lambda at: -scores[at]
    )
    for _, equals in itertools.groupby(ranked, scores.__getitem__):
        cuts = [(at, tokens[one]) for one in equals for at in _cuts(tokens[one], plain)]
        cuts.sort(key=lambda cut: (-cut[0], -len(cut[1])))
        merges += (f"{text[:at]} {text[at:]}" for at, text in cuts)
    return merges


def _plain(tokens: list[str], types: list[int]) -> Iterator[str]:
    return (text for text, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL)


def _cuts(text: str, tokens: Container[str]) -> list[int]:
    """Return the places where a text can be cut into two tokens."""
    if len(text) > _LONGEST_JOINED:
        return []
    return [at for at in range(1, len(text)) if text[at:] in tokens and text[:at] in tokens]
