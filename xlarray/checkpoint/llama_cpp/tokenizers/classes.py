"""Mimics transformers' tokenizer classes.

Most take only the vocabulary and the merges from a file, and build the other steps themselves.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.family import AS_NAMED, TokenizerClass
from xlarray.checkpoint.llama_cpp.tokenizers import byte_level, word_pieces
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import ESCAPE_SPACES, SPACE
from xlarray.checkpoint.llama_cpp.tokenizers.tokenizer import Tokenizer
from xlarray.checkpoint.models.tokenizers import OPTIONS, TOKENIZER
from xlarray.naming import warn
from xlarray.shape.arguments import brief

PLAIN = AS_NAMED.name
_SYNONYMS = dict.fromkeys(["PreTrainedTokenizer", "PythonBackend"], PLAIN)
_SYNONYMS["DistilBertTokenizer"] = "BertTokenizer"
_END = "<|endoftext|>"
_LEAST_MISTRAL_TOKENS = 100_000

Options = Mapping[str, Any]


def _as_stored(tokenizer: Tokenizer, options: Options) -> None:
    if not tokenizer.has_steps:
        raise unsupported(
            f"there is no {TOKENIZER}, and {OPTIONS} names no class that does without"
        )


def _with_rule(tokenizer: Tokenizer, options: Options, rule: str) -> None:
    tokenizer.rebuild("BPE", [], byte_level.steps_of(rule, bool(options.get("add_prefix_space"))))


def _gpt_2(tokenizer: Tokenizer, options: Options) -> None:
    """Keep the file's rule if it has one, since models name this class for any byte-level BPE."""
    if options.get("add_prefix_space") or not tokenizer.has_steps:
        _with_rule(tokenizer, options, "gpt-2")
    elif byte_level.rules_like(tokenizer.pre_tokenizers) not in ([], ["gpt-2"]):
        warn(
            f"the GGUF cuts words as {TOKENIZER} says, where transformers 5 takes GPT-2's rule "
            f"because of tokenizer_class"
        )


def _llama(tokenizer: Tokenizer, options: Options) -> None:
    scheme = "always" if options.get("legacy") else "first"
    if options.get("add_prefix_space") is False:
        scheme = "never"
    step = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    tokenizer.rebuild("BPE", [], [step], byte_fallback=True)


def _gemma(tokenizer: Tokenizer, options: Options) -> None:
    tokenizer.rebuild("BPE", [ESCAPE_SPACES], [], byte_fallback=True)


def _bert(tokenizer: Tokenizer, options: Options) -> None:
    normalizer = word_pieces.NORMALIZER | {
        "lowercase": options.get("do_lower_case", True),
        "handle_chinese_chars": options.get("tokenize_chinese_chars", True),
        "strip_accents": options.get("strip_accents"),
    }
    tokenizer.rebuild("WordPiece", [normalizer], [word_pieces.PRE_TOKENIZER])
    tokenizer.model.unk_token = tokenizer.roles.get("unk")
    tokenizer.before, tokenizer.after = ([tokenizer.roles.get(role, "")] for role in ("cls", "sep"))


class Class(NamedTuple):
    build: Callable[[Tokenizer, Options], None]
    tokens: Mapping[str, str] = {}  # by role, unless the options say otherwise
    rule: str | None = None  # by which it cuts words, whatever the file says


def _qwen(rule: str) -> Class:
    tokens = dict.fromkeys(["unk", "eos", "pad"], _END)
    return Class(lambda tokenizer, options: _with_rule(tokenizer, options, rule), tokens, rule)


CLASSES = {
    PLAIN: Class(_as_stored),
    "GPT2Tokenizer": Class(_gpt_2, dict.fromkeys(["unk", "bos", "eos"], _END)),
    "Qwen2Tokenizer": _qwen("qwen2"),
    "Qwen3_5Tokenizer": _qwen("qwen35"),
    "LlamaTokenizer": Class(_llama, {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}),
    "GemmaTokenizer": Class(
        _gemma, {role: f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")}
    ),
    "BertTokenizer": Class(
        _bert, {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
    ),
}


def class_name(
    tokenizer: Tokenizer, options: Options, config: Options, usual: TokenizerClass
) -> str:
    """Name the class that `AutoTokenizer` takes."""
    if usual.is_forced:
        return usual.name
    if options.get("auto_map"):
        raise unsupported("auto_map names the tokenizer's own code, which llama.cpp would not run")
    given = options.get("tokenizer_class") or config.get("tokenizer_class") or usual.name
    name = str(given).removesuffix("Fast")
    if name == "LlamaTokenizer" and "ByteLevel" in str(tokenizer.pre_tokenizers):
        return PLAIN
    if (name := _SYNONYMS.get(name, name)) not in CLASSES:
        raise unsupported(f"xlarray does not know how the tokenizer_class {brief(given)} cuts text")
    return name


def fix_mistrals_rule(tokenizer: Tokenizer, options: Options, config: Options) -> None:
    """Apply `fix_mistral_regex`, for Mistral's folders whose rule differs from the trained one."""
    is_old = re.match(r"[0-4]\.", str(config.get("transformers_version") or "4."))
    is_large = len(tokenizer.vocabulary) + len(tokenizer.added) > _LEAST_MISTRAL_TOKENS
    is_mistral = config.get("model_type") in ("mistral", "mistral3")
    if options.get("fix_mistral_regex") and is_old and is_large and is_mistral:
        split, as_bytes = byte_level.steps_of("tekken")
        tokenizer.pre_tokenizers = [split, *(tokenizer.pre_tokenizers[1:] or [as_bytes])]
