"""Puts a tokenizer together from a folder's files, as `AutoTokenizer` does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.family import TokenizerClass
from xlarray.checkpoint.llama_cpp.tokenizers import classes
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import (
    PIECES,
    AddedToken,
    read_definition,
    read_typed,
    typed,
)
from xlarray.checkpoint.llama_cpp.tokenizers.tokenizer import Tokenizer
from xlarray.checkpoint.models.tokenizers import OPTIONS, TOKENIZER, TokenizerFiles, token_text
from xlarray.naming import naming, warn

_ROLES = "bos", "eos", "unk", "sep", "pad", "cls", "mask"  # in the order in which they are added
_DECODER, _OLDER_ADDED = "added_tokens_decoder", "added_tokens.json"
_EXTRA, _OLDER_EXTRA = "extra_special_tokens", "additional_special_tokens"


def load(
    files: TokenizerFiles,
    options: Mapping[str, Any],
    config: Mapping[str, Any],
    usual: TokenizerClass,
) -> Tokenizer:
    source, definition, scores = read_definition(files)
    with naming(source):
        tokenizer = Tokenizer(definition, scores, has_steps=source in (TOKENIZER, PIECES))
        if options.get("split_special_tokens"):
            raise unsupported(f"{OPTIONS} splits special tokens, which llama.cpp would not")
        name = classes.class_name(tokenizer, options, config, usual)
        build, usual_tokens, _ = classes.CLASSES[name]
        if source == PIECES and name == classes.PLAIN:
            usual_tokens = classes.CLASSES["LlamaTokenizer"].tokens
        options = {f"{role}_token": text for role, text in usual_tokens.items()} | dict(options)
        tokenizer.roles = {role: text for role in _ROLES if (text := token_text(options, role))}
        _add_around(tokenizer, options, source == TOKENIZER)
        build(tokenizer, options)

        # Another class starts from the bare vocabulary.
        own = definition.added_tokens if name == classes.PLAIN or source == PIECES else []
        for token in *own, *listed_tokens(files, options, definition.added_tokens):
            tokenizer.add(token)
        for token in _special_tokens(options):
            if token.content not in tokenizer.added:
                tokenizer.add(token)
        classes.fix_mistrals_rule(tokenizer, options, config)
    return tokenizer


def listed_tokens(
    files: TokenizerFiles, options: Mapping[str, Any], defined: list[AddedToken]
) -> list[AddedToken]:
    """Return the added tokens that are listed with ids.

    If the options have a list, no other list counts.
    """
    if _DECODER in options:
        by_id = typed(options[_DECODER], dict[int, AddedToken], _DECODER)
    else:
        path, special = files / _OLDER_ADDED, {one.content for one in _special_tokens(options)}
        older = read_typed(path, dict[str, int]) if path.exists() else {}
        by_id = {
            number: AddedToken(text, special=text in special) for text, number in older.items()
        }
        by_id |= {token.id: token for token in defined if token.id is not None}
    for number, token in by_id.items():
        token.id = number
    return [by_id[number] for number in sorted(by_id)]


def _special_tokens(options: Mapping[str, Any]) -> Iterator[AddedToken]:
    names = [f"{role}_token" for role in _ROLES]
    names += [name for name in options if name.endswith("_token") and name not in names]
    extra = options.get(_EXTRA) or options.get(_OLDER_EXTRA) or []
    given = [one for one in map(options.get, names) if isinstance(one, str | dict)]
    given += extra.values() if isinstance(extra, dict) else typed(extra, list[Any], _EXTRA)
    for one in given:
        fields = {"content": one, "normalized": False} if isinstance(one, str) else one
        token = typed(fields, AddedToken, "a special token")
        token.special, token.id = True, None
        yield token


def _add_around(tokenizer: Tokenizer, options: Mapping[str, Any], has_definition: bool) -> None:
    """Add the start and end tokens that the options ask for, unless there is a tokenizer.json.

    Earlier releases of transformers may follow the options even then, so a conflict is warned of.
    """
    for role, side in {"bos": tokenizer.before, "eos": tokenizer.after}.items():
        is_wanted = options.get(f"add_{role}_token")
        disagrees = isinstance(is_wanted, bool) and is_wanted != bool(side)
        if has_definition and disagrees:
            warn(f"{TOKENIZER} and {OPTIONS} disagree on add_{role}_token; it will be {bool(side)}")
        elif not has_definition and is_wanted and role in tokenizer.roles:
            side.append(tokenizer.roles[role])
