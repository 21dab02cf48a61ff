"""Turns a tokenizer's files into a GGUF's properties."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gguf import Keys, TokenType

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.tokenizers import ends, loading, stripping
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import AddedToken
from xlarray.checkpoint.llama_cpp.tokenizers.kinds import KINDS
from xlarray.checkpoint.llama_cpp.tokenizers.templates import chat_templates
from xlarray.checkpoint.llama_cpp.tokenizers.tokenizer import Tokenizer
from xlarray.checkpoint.llama_cpp.translation import ToGguf
from xlarray.checkpoint.models.tokenizers import (
    GENERATION,
    OPTIONS,
    TokenizerFiles,
    read_options,
    token_text,
)
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

SPECIAL_IDS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "pad": Keys.Tokenizer.PAD_ID,
    "mask": Keys.Tokenizer.MASK_ID,
}
# llama.cpp ends a turn at such tokens only if they are marked as control, which some models omit.
_CONTROL = re.compile(r"<[|\uff5c].*[|\uff5c]>")


def tokenizer_properties(
    files: TokenizerFiles, stored: Mapping[str, Any], translation: ToGguf, name: str
) -> dict[str, Any]:
    """Return the tokenizer's properties, with the model's `name`, which may have to change.

    `stored` is the whole config.
    """
    family, options = translation.family, read_options(files)
    size = translation.config.count("vocab_size")
    tokenizer = loading.load(files, options, stored, family.model_types[stored["model_type"]])
    if (kind := next((kind for kind in KINDS if kind.takes(tokenizer)), None)) is None:
        raise unsupported(
            "xlarray converts tokenizers of byte-level BPE, SentencePiece's BPE and WordPiece"
        )
    # A model without its tower has no row for the token that stands for an image.
    if (image := tokenizer.added.get(_image_token(options))) and (image.id or 0) >= size:
        del tokenizer.added[image.content]
    tokens, types = _vocabulary(tokenizer, size, family.shown_tokens)
    configs = read_optional(files / GENERATION), stored, translation.config.values
    found = _special_tokens(tokenizer, tokens, configs)
    found |= kind.write(tokenizer, tokens, types, family)
    if len(set(tokens)) < size:
        raise unsupported("this tokenizer has one token under two ids, which llama.cpp refuses")
    return {
        Keys.General.NAME: stripping.name_for(name, tokenizer.added.values()),
        Keys.Tokenizer.LIST: tokens,
        Keys.Tokenizer.TOKEN_TYPE: types,
        **found,
        **chat_templates(files, options),
    }


def _image_token(options: Mapping[str, Any]) -> str:
    extra = options.get("extra_special_tokens")
    return token_text({**options, **(extra if isinstance(extra, dict) else {})}, "image") or ""


def _vocabulary(
    tokenizer: Tokenizer, size: int, shown: Collection[str]
) -> tuple[list[str], list[int]]:
    added = {text: token.id or 0 for text, token in tokenizer.added.items()}
    tokens, types = [""] * size, [TokenType.UNUSED.value] * size
    normal = TokenType.NORMAL.value
    for text, number in itertools.chain(tokenizer.vocabulary.items(), added.items()):
        if not 0 <= number < size:
            raise out_of_range(text, number, size)
        if types[number] == normal and tokens[number] != text:
            raise InvalidValueError(f"{brief(tokens[number])} and {brief(text)} have the same id")
        tokens[number], types[number] = text, normal
    tokens = [text or spare_token(number) for number, text in enumerate(tokens)]
    for text, number in added.items():
        types[number] = (
            TokenType.USER_DEFINED.value if text in shown else type_of(tokenizer.added[text])
        )
    return tokens, types


def out_of_range(text: str, number: int | None, size: int) -> InvalidValueError:
    return InvalidValueError(
        f"the token {brief(text)} has the id {brief(number)}, but the model has {size:,} tokens"
    )


def type_of(token: AddedToken) -> int:
    is_control = token.special or _CONTROL.fullmatch(token.content)
    return (TokenType.CONTROL if is_control else TokenType.USER_DEFINED).value


def spare_token(number: int) -> str:
    """Name a row of the embedding that no token has."""
    return f"[PAD{number}]"


def _special_tokens(
    tokenizer: Tokenizer, tokens: list[str], configs: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    ids: dict[str, int] = {}
    for role in SPECIAL_IDS:
        given = [
            tokenizer.id_of(tokenizer.roles.get(role, "")),
            *(one.get(f"{role}_token_id") for one in configs),
        ]
        if valid := [n for n in given if type(n) is int and 0 <= n < len(tokens)]:
            ids[role] = valid[0]

    before, after = (
        [tokenizer.id_of(text) for text in side] for side in (tokenizer.before, tokenizer.after)
    )
    if None in before + after or len(before) > 1 or len(after) > 1:
        raise unsupported("this tokenizer adds tokens to a text that llama.cpp would not")
    stops = ends.end_ids(configs, len(tokens))
    # llama.cpp adds its own two tokens, so the model's end token may have to be a further one.
    if last := [*after, *([ids["eos"]] if "eos" in ids else stops)]:
        first, *others = (number or 0 for number in last)
    else:
        raise InvalidValueError(f"neither {OPTIONS} nor the model's config names an eos token")
    # Without a start token of the model's, llama.cpp would take an ordinary one for it.
    if before:
        ids["bos"] = before[0] or 0
    else:
        ids.setdefault("bos", first)
    found: dict[str, Any] = {SPECIAL_IDS[role]: number for role, number in ids.items()}
    found |= ends.end_properties(tokens, first, [*others, *stops])
    return found | {Keys.Tokenizer.ADD_BOS: bool(before), Keys.Tokenizer.ADD_EOS: bool(after)}
