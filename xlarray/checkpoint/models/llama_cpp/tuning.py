"""What adapters change in the properties of a GGUF that they are merged into.

The GGUF keeps its own way of cutting text. It gains the tokens that the adapter's tokenizer added,
and takes that tokenizer's special tokens and templates.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import Keys

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.models.llama_cpp import tokenizer
from xlarray.checkpoint.models.llama_cpp.settings import sampling_properties
from xlarray.checkpoint.models.tokenizers import (
    GENERATION,
    TOKENIZER,
    TokenizerFiles,
    read_options,
    token_text,
)
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.properties import NUMBERS, Property
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief

_LIST, _TYPES, _SCORES = Keys.Tokenizer.LIST, Keys.Tokenizer.TOKEN_TYPE, Keys.Tokenizer.SCORES
_EMBEDDING = "token_embd.weight"


def tuned_properties(
    properties: Mapping[str, Property], tensors: Mapping[str, Node], adapters: Sequence[Origin]
) -> dict[str, Property]:
    files = TokenizerFiles([adapter.own_folder for adapter in adapters])
    options, result = read_options(files), dict(properties)
    values = sampling_properties(read_optional(files / GENERATION))
    if templates := tokenizer.chat_templates(files, options):
        result = {k: v for k, v in result.items() if not k.startswith(Keys.Tokenizer.CHAT_TEMPLATE)}
    if _LIST in properties and _TYPES in properties and _EMBEDDING in tensors:
        size = tensors[_EMBEDDING].dimensions[0]
        with naming(files.home(TOKENIZER)):
            values |= _tokens(properties, read_optional(files / TOKENIZER), options, size)
        if scores := properties.get(_SCORES):
            count = size * NUMBERS[scores.kind].itemsize
            result[_SCORES] = Property(scores.kind, size, scores.data[:count].ljust(count, b"\0"))
        values |= {key: size for key in properties if key.endswith(".vocab_size")}
    return result | {key: Property.of(value) for key, value in (values | templates).items()}


def _tokens(
    properties: Mapping[str, Property],
    tuned: Mapping[str, Any],
    options: Mapping[str, Any],
    size: int,
) -> dict[str, Any]:
    old = list(zip(properties[_LIST].items(), map(int, properties[_TYPES].items()), strict=False))
    rows = old[:size] + [tokenizer.spare_token(number) for number in range(len(old), size)]
    for token in tokenizer.added_tokens(tuned, options):
        number, text = token.get("id"), token.get("content")
        tokenizer.check_token(number, text, size)
        if rows[token["id"]][0] != text:
            rows[token["id"]] = token["content"], tokenizer.type_of_added(token)
    texts = [text for text, _ in rows]
    found: dict[str, Any] = {}
    if rows != old:
        if len(set(texts)) < len(texts):
            raise InvalidValueError("its tokenizer gives other ids to tokens that the GGUF has")
        found = {_LIST: texts, _TYPES: [int(kind) for _, kind in rows]}
    for role, key in tokenizer.SPECIAL_IDS.items():
        if (text := token_text(options, role)) is not None:
            if text not in texts:
                raise InvalidValueError(f"the GGUF lacks its {role} token, {brief(text)}")
            found[key] = texts.index(text)
    return found
