"""Works out what adapters change in the properties of a GGUF that they are merged into.

The GGUF keeps its own way of cutting text. It gains the tokens that the adapter's tokenizer added,
and takes that tokenizer's special tokens and templates.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import Keys, TokenType

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.llama_cpp.sampling import sampling_properties
from xlarray.checkpoint.llama_cpp.tokenizers import ends, stripping, writing
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import SPACE, Definition, read_typed
from xlarray.checkpoint.llama_cpp.tokenizers.loading import listed_tokens
from xlarray.checkpoint.llama_cpp.tokenizers.templates import chat_templates
from xlarray.checkpoint.models.tokenizers import (
    GENERATION,
    TOKENIZER,
    TokenizerFiles,
    read_options,
    token_text,
)
from xlarray.checkpoint.properties import NUMBERS, Property
from xlarray.checkpoint.schemes.mixes import EMBEDDINGS
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.naming import naming
from xlarray.shape.arguments import brief

_LIST, _TYPES, _SCORES = Keys.Tokenizer.LIST, Keys.Tokenizer.TOKEN_TYPE, Keys.Tokenizer.SCORES


def tuned_properties(
    properties: Mapping[str, Property], tensors: Mapping[str, Node], adapters: Sequence[Origin]
) -> dict[str, Property]:
    files = TokenizerFiles([adapter.own_folder for adapter in adapters])
    options, result = read_options(files), dict(properties)
    values = sampling_properties(read_optional(files / GENERATION))
    if templates := chat_templates(files, options):
        result = {k: v for k, v in result.items() if not k.startswith(Keys.Tokenizer.CHAT_TEMPLATE)}
    if _LIST in properties and _TYPES in properties and EMBEDDINGS[0] in tensors:
        size = tensors[EMBEDDINGS[0]].dimensions[0]
        with naming(files.home(TOKENIZER)):
            values |= _tokens(properties, files, options, size)
        if scores := properties.get(_SCORES):
            count = size * NUMBERS[scores.kind].itemsize
            result[_SCORES] = Property(scores.kind, size, scores.data[:count].ljust(count, b"\0"))
        values |= {key: size for key in properties if key.endswith(".vocab_size")}
    return result | {key: Property.of(value) for key, value in (values | templates).items()}


def _tokens(
    properties: Mapping[str, Property], files: TokenizerFiles, options: Mapping[str, Any], size: int
) -> dict[str, Any]:
    old = list(zip(properties[_LIST].items(), map(int, properties[_TYPES].items()), strict=False))
    spare = [(writing.spare_token(at), TokenType.UNUSED.value) for at in range(len(old), size)]
    rows = old[:size] + spare
    path, title = files / TOKENIZER, str(properties.get(Keys.General.NAME))
    defined = read_typed(path, Definition).added_tokens if path.exists() else []
    for token in *defined, *listed_tokens(files, options, defined):
        if (number := token.id) is None or not 0 <= number < size:
            raise writing.out_of_range(token.content, number, size)
        if rows[number][0].replace(" ", SPACE) != token.content.replace(" ", SPACE):
            stripping.check_matching(token, stripping.strips(title, token.content))
            rows[number] = token.content, writing.type_of(token)
    texts = [text for text, _ in rows]
    found: dict[str, Any] = {}
    if rows != old:
        if len(set(texts)) < len(texts):
            raise InvalidValueError("its tokenizer gives other ids to tokens that the GGUF has")
        found = {_LIST: texts, _TYPES: [kind for _, kind in rows]}
    for role, key in writing.SPECIAL_IDS.items():
        if (text := token_text(options, role)) is not None:
            if text not in texts:
                raise InvalidValueError(f"the GGUF lacks its {role} token, {brief(text)}")
            found[key] = texts.index(text)
    if stops := ends.end_ids([read_optional(files / GENERATION)], size):
        found |= ends.end_properties(texts, found.get(Keys.Tokenizer.EOS_ID, stops[0]), stops)
    return found
