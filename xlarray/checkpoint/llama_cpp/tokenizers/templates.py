"""Translates chat templates between a folder's files and a GGUF's properties."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import Keys

from xlarray.checkpoint.llama_cpp.config import GgufModel
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import read_text
from xlarray.checkpoint.models.tokenizers import TEMPLATES, TokenizerFiles
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_DEFAULT = "chat_template.jinja"


def chat_templates(folder: TokenizerFiles, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the templates as properties.

    A .jinja file overrides the options, as in transformers.
    """
    given = options.get("chat_template") or read_optional(folder / "chat_template.json").get(
        "chat_template"
    )
    templates: dict[str, str] = {}
    if (path := folder / _DEFAULT).exists():
        templates["default"] = read_text(path)
        if (others := folder / TEMPLATES).exists():
            names = sorted(name for name in others.list() if name.endswith(".jinja"))
            templates |= {name.removesuffix(".jinja"): read_text(others / name) for name in names}
    elif given:
        for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
            match entry:
                case {"name": str(name), "template": str(text)}:
                    templates[name] = text
                case _:
                    raise InvalidValueError(f"a chat template is text; got {brief(entry)}")
    named = {_as_word(name): text for name, text in templates.items()}
    found: dict[str, Any] = {}
    if "default" in named:
        found[Keys.Tokenizer.CHAT_TEMPLATE] = named.pop("default")
    for name, text in named.items():
        found[Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)] = text
    if named:
        found[Keys.Tokenizer.CHAT_TEMPLATES] = list(named)
    return found


def template_files(model: GgufModel) -> dict[str, bytes]:
    """Return a GGUF's chat templates, by their paths in a folder."""
    names = model.get(Keys.Tokenizer.CHAT_TEMPLATES, [])
    keys = {_DEFAULT: Keys.Tokenizer.CHAT_TEMPLATE}
    for name in (_as_word(str(name)) for name in (names if isinstance(names, list) else [])):
        keys[f"{TEMPLATES}/{name}.jinja"] = Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)
    texts = {path: model.get(key) for path, key in keys.items()}
    return {path: text.encode() for path, text in texts.items() if isinstance(text, str)}


def _as_word(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)
