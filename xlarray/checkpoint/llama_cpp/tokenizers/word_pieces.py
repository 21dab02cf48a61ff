"""Translates BERT's WordPiece. llama.cpp marks the pieces that start a word, not the others."""

from __future__ import annotations

from typing import Any

from gguf import Keys, TokenType

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.config import GgufModel
from xlarray.checkpoint.llama_cpp.family import Family
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import SPACE
from xlarray.checkpoint.llama_cpp.tokenizers.tokenizer import Tokenizer, check_not_normalized

NAMES = ("bert",)
NORMALIZER: dict[str, Any] = {
    "type": "BertNormalizer",
    "clean_text": True,
    "handle_chinese_chars": True,
    "strip_accents": None,
    "lowercase": True,
}
PRE_TOKENIZER = {"type": "BertPreTokenizer"}

_GOES_ON = "##"


def takes(tokenizer: Tokenizer) -> bool:
    model = tokenizer.model
    return model.type == "WordPiece" and model.continuing_subword_prefix in (None, _GOES_ON)


def write(
    tokenizer: Tokenizer, tokens: list[str], types: list[int], family: Family
) -> dict[str, Any]:
    alike = [NORMALIZER], [NORMALIZER | {"strip_accents": True}]
    if tokenizer.normalizers not in alike or tokenizer.pre_tokenizers != [PRE_TOKENIZER]:
        raise unsupported(
            "llama.cpp's WordPiece always makes text lower case, strips its accents and cuts it as "
            "BERT does, and this tokenizer does not"
        )
    check_not_normalized(tokenizer)
    unknown = tokenizer.id_of(tokenizer.model.unk_token or "")
    if not (tokenizer.before and tokenizer.after) or unknown is None:
        raise unsupported(
            "llama.cpp's WordPiece needs tokens for a text's two ends, and for unknown words"
        )
    for at, (text, kind) in enumerate(zip(tokens, types, strict=True)):
        if kind == TokenType.NORMAL:
            goes_on = text.startswith(_GOES_ON) and text != _GOES_ON
            tokens[at] = text.removeprefix(_GOES_ON) if goes_on else SPACE + text
    return {
        Keys.Tokenizer.MODEL: NAMES[0],
        Keys.Tokenizer.UNK_ID: unknown,
        Keys.Tokenizer.SEP_ID: tokenizer.id_of(tokenizer.after[0]),
    }


def read(model: GgufModel, tokens: list[str], types: list[int]) -> dict[str, Any]:
    for at, (text, kind) in enumerate(zip(tokens, types, strict=True)):
        # Other converters leave the spare tokens, such as [unused0], as they are.
        if kind == TokenType.NORMAL and not (text.startswith("[") and text.endswith("]")):
            tokens[at] = text[1:] if text.startswith(SPACE) else _GOES_ON + text
    return {
        "normalizer": NORMALIZER,
        "pre_tokenizer": PRE_TOKENIZER,
        "decoder": {"type": "WordPiece", "prefix": _GOES_ON, "cleanup": True},
        "model": {
            "type": "WordPiece",
            "continuing_subword_prefix": _GOES_ON,
            "max_input_chars_per_word": 100,
        },
    }
