"""From a byte-level BPE tokenizer's files to llama.cpp's properties.

GGUF cannot hold the rule by which text is cut into words. It names one that llama.cpp has built
in, so the tokenizer's own must be exactly one of those.
"""

import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gguf import Keys, TokenType

from xlarray.checkpoint.models.llama_cpp import unsupported
from xlarray.checkpoint.models.tokenizers import (
    OPTIONS,
    TEMPLATES,
    TOKENIZER,
    TokenizerFiles,
    read_options,
    token_text,
)
from xlarray.checkpoint.naming import naming, warn
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES, Location, check_size
from xlarray.checkpoint.storage.json_files import read_json, read_optional
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
)
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BYTES, _WORDS_AND_BYTES, _DIGITS = "bytes", "GPT-2's words, then bytes", "single digits"
# By the steps of the pre-tokenizer, and whether a word in the vocabulary is taken without merging.
_RULES = {
    ((_WORDS_AND_BYTES,), False): "gpt-2",
    ((_DIGITS, _WORDS_AND_BYTES), False): "smollm",
    ((rf"{_LETTERS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}", _BYTES), False): "qwen2",
    (
        (rf"{_LETTERS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}", _BYTES),
        True,
    ): "llama-bpe",
    ((rf"{_CASED}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}", _BYTES), True): "tekken",
}
SPECIAL_IDS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "pad": Keys.Tokenizer.PAD_ID,
}
# llama.cpp ends a turn at such tokens only if they are marked as control, which some models omit.
_CONTROL = re.compile(r"<[|\uff5c].*[|\uff5c]>")


def tokenizer_properties(
    folder: TokenizerFiles, config: Mapping[str, Any], size: int
) -> dict[str, Any]:
    """`size` is the number of rows in the model's embedding."""
    if not (folder / TOKENIZER).exists():
        raise unsupported(f"a GGUF holds the model's tokenizer, and there is no {TOKENIZER}")
    tokenizer = read_json((folder / TOKENIZER).open())
    options = read_options(folder)
    with naming(TOKENIZER):
        found: dict[str, Any] = {Keys.Tokenizer.MODEL: "gpt2", Keys.Tokenizer.PRE: _rule(tokenizer)}
        tokens, types = _vocabulary(tokenizer, options, size)
        found[Keys.Tokenizer.LIST], found[Keys.Tokenizer.TOKEN_TYPE] = tokens, types
        found[Keys.Tokenizer.MERGES] = list(map(_merge, _list(tokenizer["model"], "merges")))
        found |= _special_tokens(tokenizer, options, config, tokens)
    return found | chat_templates(folder, options)


def _list(fields: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(found := fields.get(key, []), list):
        raise InvalidValueError(f"{key} is a list; got {brief(found)}")
    return found


def _steps(step: Any) -> Iterator[Any]:
    """Those of a normalizer, pre-tokenizer or post-processor."""
    match step:
        case {"type": "Sequence"}:
            for key in "normalizers", "pretokenizers", "processors":
                yield from _list(step, key)
        case _ if step is not None:
            yield step


def _rule(tokenizer: Mapping[str, Any]) -> str:
    extras = "byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"
    model: Any = tokenizer.get("model")
    match model:
        case {"type": "BPE", "vocab": dict(), "merges": [_, *_]} if not any(map(model.get, extras)):
            pass
        case _:
            raise unsupported("xlarray converts only byte-level BPE tokenizers")
    # Qwen's composes accents, which llama.cpp leaves out. Nearly all text has them composed.
    if any(step != {"type": "NFC"} for step in _steps(tokenizer.get("normalizer"))):
        raise unsupported(
            "this tokenizer changes text before it cuts it, which llama.cpp would not"
        )
    steps = tuple(map(_describe, _steps(tokenizer.get("pre_tokenizer"))))
    if (name := _RULES.get((steps, bool(model.get("ignore_merges"))))) is None:
        raise unsupported(
            f"this tokenizer cuts words by none of the rules {', '.join(_RULES.values())}"
        )
    if name == "tekken":
        warn("llama.cpp cuts words at combining marks, as in Hindi, where this tokenizer does not")
    return name


def _describe(step: Any) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _WORDS_AND_BYTES if step.get("use_regex", True) else _BYTES
        case {"type": "Digits", "individual_digits": True}:
            return _DIGITS
        case {
            "type": "Split",
            "pattern": {"Regex": str(pattern)},
            "behavior": "Isolated",
            "invert": False,
        }:
            return pattern
    return "another"


def _vocabulary(
    tokenizer: Mapping[str, Any], options: Mapping[str, Any], size: int
) -> tuple[list[str], list[int]]:
    found: dict[int, tuple[str, TokenType]] = {}

    def add(number: Any, text: Any, kind: TokenType) -> None:
        check_token(number, text, size)
        if found.get(number, (text,))[0] != text:
            raise InvalidValueError(f"{brief(found[number][0])} and {brief(text)} have the same id")
        found[number] = text, kind

    for text, number in tokenizer["model"]["vocab"].items():
        add(number, text, TokenType.NORMAL)
    for token in added_tokens(tokenizer, options):
        add(token.get("id"), token.get("content"), type_of_added(token))
    rows = [found.get(number) or spare_token(number) for number in range(size)]
    if len({text for text, _ in rows}) < size:
        raise unsupported("this tokenizer has one token under two ids, which llama.cpp refuses")
    return [text for text, _ in rows], [kind.value for _, kind in rows]


def check_token(number: Any, text: Any, size: int) -> None:
    if type(number) is not int or not 0 <= number < size or not isinstance(text, str):
        raise InvalidValueError(
            f"the token {brief(text)} has the id {brief(number)}, but the model has {size:,} tokens"
        )


def type_of_added(token: Mapping[str, Any]) -> TokenType:
    text = token.get("content")
    if any(map(token.get, ("lstrip", "rstrip", "single_word"))):
        raise unsupported(f"llama.cpp would match the token {brief(text)} differently")
    is_control = token.get("special") or _CONTROL.fullmatch(str(text))
    return TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def spare_token(number: int) -> tuple[str, TokenType]:
    """Name a row of the embedding that no token has."""
    return f"[PAD{number}]", TokenType.UNUSED


def added_tokens(tokenizer: Mapping[str, Any], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """transformers adds those of the options that the tokenizer lacks."""
    own, more = _list(tokenizer, "added_tokens"), options.get("added_tokens_decoder") or {}
    if not isinstance(more, dict) or not all(
        isinstance(one, dict) for one in (*own, *more.values())
    ):
        raise InvalidValueError("each added token is a JSON object")
    texts = {str(token.get("content")) for token in own}
    missing = {key: one for key, one in more.items() if str(one.get("content")) not in texts}
    return own + [
        {**one, "id": int(key) if re.fullmatch("[0-9]{1,9}", key) else key}
        for key, one in missing.items()
    ]


def _merge(pair: Any) -> str:
    match pair:
        case str():
            return pair
        case [str(first), str(second)] if " " not in first + second:
            return f"{first} {second}"
    raise InvalidValueError(f"a merge is two tokens without spaces; got {brief(pair)}")


def _special_tokens(
    tokenizer: Mapping[str, Any],
    options: Mapping[str, Any],
    config: Mapping[str, Any],
    tokens: list[str],
) -> dict[str, Any]:
    numbers = {text: number for number, text in enumerate(tokens)}
    ids: dict[str, int] = {}
    for role in SPECIAL_IDS:
        text, given = token_text(options, role), config.get(f"{role}_token_id")
        given = given[0] if isinstance(given, list) and given else given
        if text in numbers:
            ids[role] = numbers[text]
        elif type(given) is int and 0 <= given < len(tokens):
            ids[role] = given

    before, after = _added_around(tokenizer)
    if any(text not in numbers for text in before + after) or len(before) > 1 or len(after) > 1:
        raise unsupported("this tokenizer adds tokens to a text that llama.cpp would not")
    if before:
        ids["bos"] = numbers[before[0]]
    if "eos" not in ids:
        raise InvalidValueError(f"neither {OPTIONS} nor the model's config names an eos token")
    if after and numbers[after[0]] != ids["eos"]:
        raise unsupported("this tokenizer ends a text with another token than its eos")
    ids.setdefault("bos", ids["eos"])  # or llama.cpp would take an ordinary token for it
    flags = {
        Keys.Tokenizer.ADD_BOS: _is_added("bos", bool(before), options),
        Keys.Tokenizer.ADD_EOS: _is_added("eos", bool(after), options),
    }
    return {SPECIAL_IDS[role]: number for role, number in ids.items()} | flags


def _is_added(role: str, by_tokenizer: bool, options: Mapping[str, Any]) -> bool:
    """Follow the tokenizer, as transformers 5 does. Earlier releases may follow the options."""
    if options.get(f"add_{role}_token") is (not by_tokenizer):
        warn(f"{TOKENIZER} and {OPTIONS} disagree on add_{role}_token; it will be {by_tokenizer}")
    return by_tokenizer


def _added_around(tokenizer: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The tokens that are put before a text, and after it."""
    sides: list[list[str]] = [[]]
    for step in _steps(tokenizer.get("post_processor")):
        match step:
            case {"type": "ByteLevel"}:
                continue
            case {"type": "TemplateProcessing", "single": list(items)} if sides == [[]]:
                for item in items:
                    match item:
                        case {"SpecialToken": {"id": str(text)}}:
                            sides[-1].append(text)
                        case _:
                            sides.append([])
                if len(sides) == 2:
                    continue
        raise unsupported("llama.cpp does not have this tokenizer's post-processor")
    return sides[0], sides[1] if sides[1:] else []


def chat_templates(folder: TokenizerFiles, options: Mapping[str, Any]) -> dict[str, Any]:
    """A file of its own goes before the options, as in transformers."""
    given = options.get("chat_template") or read_optional(folder / "chat_template.json").get(
        "chat_template"
    )
    templates: dict[str, str] = {}
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = _read_text(path)
        if (others := folder / TEMPLATES).exists():
            names = sorted(name for name in others.list() if name.endswith(".jinja"))
            templates |= {name.removesuffix(".jinja"): _read_text(others / name) for name in names}
    elif given:
        for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
            match entry:
                case {"name": str(name), "template": str(text)}:
                    templates[name] = text
                case _:
                    raise InvalidValueError(f"a chat template is text; got {brief(entry)}")
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in templates.items()}
    found: dict[str, Any] = (
        {Keys.Tokenizer.CHAT_TEMPLATE: named.pop("default")} if "default" in named else {}
    )
    found |= {
        Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): text for name, text in named.items()
    }
    return found | ({Keys.Tokenizer.CHAT_TEMPLATES: list(named)} if named else {})


def _read_text(path: Location) -> str:
    file = path.open()
    with naming(path.name):
        check_size(file.size, MAX_HEADER_BYTES, "the template")
        try:
            return io.TextIOWrapper(io.BytesIO(file.read_bytes(0, file.size)), "utf-8-sig").read()
        except UnicodeDecodeError:
            raise InvalidValueError("this is not UTF-8") from None
