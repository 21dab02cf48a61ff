"""Turns a GGUF's properties into a tokenizer's files, which cut text as llama.cpp does."""

from __future__ import annotations

from typing import Any, NamedTuple

from gguf import Keys, TokenType

from xlarray.checkpoint.llama_cpp.config import GgufModel
from xlarray.checkpoint.llama_cpp.family import TokenizerClass
from xlarray.checkpoint.llama_cpp.tokenizers import byte_level, classes, ends, stripping
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import SPACE
from xlarray.checkpoint.llama_cpp.tokenizers.kinds import KINDS
from xlarray.checkpoint.llama_cpp.tokenizers.tokenizer import is_added
from xlarray.checkpoint.llama_cpp.tokenizers.writing import SPECIAL_IDS
from xlarray.checkpoint.models.tokenizers import OPTIONS, TOKENIZER
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

# What llama.cpp takes where a GGUF says nothing, by the kind of tokenizer.
_USUAL_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
}
_STARTING = "llama", "llama-bpe", "tekken"  # the kinds and the rules that add a start token


class Restored(NamedTuple):
    files: dict[str, Any]  # their JSON, by name
    ids: dict[str, Any]  # for the model's configs


def read_tokenizer(model: GgufModel, size: int, usual: TokenizerClass) -> Restored:
    """Restore a GGUF's tokenizer. `size` is the number of the embedding's rows."""
    name = model.get(Keys.Tokenizer.MODEL)
    if (kind := next((kind for kind in KINDS if name in kind.NAMES), None)) is None:
        raise InvalidValueError(f"xlarray does not translate a tokenizer of the kind {brief(name)}")
    stored = model.listed(Keys.Tokenizer.LIST, str, size)
    types, tokens = model.listed(Keys.Tokenizer.TOKEN_TYPE, int, size), list(stored)
    steps = kind.read(model, tokens, types)
    rule = byte_level.rule_in(model) if name in byte_level.NAMES else None
    if usual.is_forced and (forced := classes.CLASSES[usual.name].rule) not in (None, rule):
        raise InvalidValueError(
            f"transformers would cut this family's text by the rule {forced}, and not by its own"
        )
    if len(set(tokens)) < size:
        raise InvalidValueError("its tokenizer has one token under two ids")

    keys = SPECIAL_IDS | {"sep": Keys.Tokenizer.SEP_ID}
    ids = {role: model.get(key, _USUAL_IDS.get(name, {}).get(role)) for role, key in keys.items()}
    ids = {
        role: number for role, number in ids.items() if type(number) is int and 0 <= number < size
    }
    starts = name == "gemma4" or model.get(Keys.Tokenizer.ADD_BOS, (rule or name) in _STARTING)
    around = ["bos" if starts else "", "eos" if model.get(Keys.Tokenizer.ADD_EOS) else ""]
    # Naming a token by its role would make it an added one.
    roles = {role: tokens[number] for role, number in ids.items() if is_added(types[number])}
    if name == "bert":
        around = ["bos", "sep"]
        roles.pop("eos", None)
        roles = {"cls" if role == "bos" else role: text for role, text in roles.items()}
        steps["model"]["unk_token"] = roles.get("unk", "")
    if missing := [role for role in around if role and role not in ids]:
        raise InvalidValueError(f"it adds a {missing[0]} token to each text, and does not name one")

    used = max((at + 1 for at, own in enumerate(types) if own != TokenType.UNUSED), default=0)
    steps["model"]["vocab"] = {text: at for at, text in enumerate(tokens[:used])}
    title = str(model.get(Keys.General.NAME))
    added = [
        _added(at, stored[at], tokens[at], own, title)
        for at, own in enumerate(types)
        if is_added(own)
    ]
    before, after = ({tokens[ids[role]]: ids[role]} if role else {} for role in around)
    definition = {
        "version": "1.0",
        "added_tokens": added,
        "post_processor": _template(before, after, starts_once=name == "bert"),
        **steps,
    }
    options = {
        "tokenizer_class": "BertTokenizer" if name == "bert" else "PreTrainedTokenizerFast",
        "model_max_length": model.count(Keys.LLM.CONTEXT_LENGTH),
        "model_input_names": [
            "input_ids",
            *(["token_type_ids"] if name == "bert" else []),
            "attention_mask",
        ],
        **{f"{role}_token": roles.get(role) for role in ("bos", "eos", "unk", "pad", *roles)},
    }
    for_configs: dict[str, Any] = {f"{role}_token_id": ids.get(role) for role in ("bos", "pad")}
    for_configs["eos_token_id"] = ends.read_ends(model, tokens, types) or None
    return Restored({TOKENIZER: definition, OPTIONS: options}, for_configs)


def _added(number: int, stored: str, text: str, kind: int, title: str) -> dict[str, Any]:
    return {
        "id": number,
        "content": text,
        "special": kind != TokenType.USER_DEFINED,
        "normalized": stored != text and SPACE in text,  # so that it matches spaces
        "lstrip": False,
        "rstrip": stripping.strips(title, text),
        "single_word": False,
    }


def _template(before: dict[str, int], after: dict[str, int], starts_once: bool) -> dict[str, Any]:
    """Return the post-processor that puts these tokens around a text."""

    def around(before: dict[str, int], text: str, part: int) -> list[Any]:
        first, last = (
            [{"SpecialToken": {"id": one, "type_id": part}} for one in side]
            for side in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": part}}, *last]

    tokens = {
        text: {"id": text, "ids": [at], "tokens": [text]} for text, at in (before | after).items()
    }
    single = around(before, "A", 0)
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + around({} if starts_once else before, "B", 1),
        "special_tokens": tokens,
    }
