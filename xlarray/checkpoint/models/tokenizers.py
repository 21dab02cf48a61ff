"""Chooses among several folders' files of a tokenizer, its templates and a generation config.

A loader combines whichever files it finds. So a later folder replaces whole sets of them, or a file
that is left over from an earlier one would override it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import Checkpoint, Origin
from xlarray.checkpoint.storage.files import Location
from xlarray.checkpoint.storage.json_files import read_optional

TOKENIZER, OPTIONS = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, GENERATION = "special_tokens_map.json", "generation_config.json"
TEMPLATES = "additional_chat_templates"  # a subfolder


class _FileSet(NamedTuple):
    signs: Sequence[str]  # a folder has the set if it has one of these
    others: str  # an expression for the names of the set's other files
    option: str | None = None  # the key under which the options may hold it instead

    def includes(self, name: str) -> bool:
        return name in self.signs or bool(re.fullmatch(self.others, name))


_VOCABULARIES = TOKENIZER, "vocab.json", "vocab.txt", "tekken.json", "tokenizer.model"
_VOCABULARY = _FileSet(
    (*_VOCABULARIES, "spiece.model", "sentencepiece.bpe.model", "tiktoken.model"),
    r"merges\.txt|added_tokens\.json|tokenizer\.model\.v\w+|.+\.(tiktoken|spm)",
)
_SETS = (
    _VOCABULARY,
    _FileSet((OPTIONS,), re.escape(SPECIAL_TOKENS)),
    _FileSet(("chat_template.jinja", "chat_template.json"), TEMPLATES, "chat_template"),
)
# These replace only the file of the same name.
_SINGLE = re.compile(
    r"(generation|processor|(video_)?preprocessor)_config\.json|tokenization_\w+\.py"
)


def is_tokenizer_file(name: str) -> bool:
    return bool(_SINGLE.fullmatch(name)) or any(one.includes(name) for one in _SETS)


def has_vocabulary(folder: Location) -> bool:
    return _has_set(folder, _VOCABULARY)


def _has_set(folder: Location, files: _FileSet) -> bool:
    if any((folder / name).exists() for name in files.signs):
        return True
    return files.option is not None and bool(read_optional(folder / OPTIONS).get(files.option))


class TokenizerFiles:
    """Several folders are seen as one: `files / name` is the file that counts, which need not
    exist.
    """

    def __init__(self, folders: Sequence[Location]) -> None:
        """Later folders override earlier ones."""
        self._folders, self._has_set = folders, functools.cache(self._folder_has_set)

    @classmethod
    def of(cls, source: Origin, adapters: Sequence[Origin]) -> TokenizerFiles:
        own = [source.own_folder] if source.is_folder or not source.config_folder else []
        supplied = [source.config_folder] if source.config_folder else []
        return cls([*own, *supplied, *(adapter.own_folder for adapter in adapters)])

    def home(self, name: str) -> Location:
        """Return the folder that decides what the result has under this name."""
        return self._folders[self._position(name)]

    def is_replaced(self, name: str) -> bool:
        """Tell whether a later folder decides on a file of the first one's tokenizer."""
        return is_tokenizer_file(name) and self._position(name) > 0

    def _position(self, name: str) -> int:
        sets = [one for one in _SETS if one.includes(name)]
        for at in reversed(range(1, len(self._folders))):
            if any(self._has_set(at, one) for one in sets) or (self._folders[at] / name).exists():
                return at
        return 0

    def __truediv__(self, name: str) -> Location:
        return self.home(name) / name

    def _folder_has_set(self, at: int, files: _FileSet) -> bool:
        return _has_set(self._folders[at], files)


def tuned_end_token(checkpoint: Checkpoint) -> int | None:
    """Return the end token's id, if an adapter's folder brings the tokenizer that names it."""
    if not any((adapter.own_folder / OPTIONS).exists() for adapter in checkpoint.adapters):
        return None
    files = TokenizerFiles.of(checkpoint.origin, checkpoint.adapters)
    text = token_text(read_options(files), "eos")
    match read_optional(files / TOKENIZER) if text else {}:
        case {"added_tokens": list(added), "model": {"vocab": vocabulary}}:
            ids = [t.get("id") for t in added if isinstance(t, dict) and t.get("content") == text]
            ids += [vocabulary.get(text)] if isinstance(vocabulary, dict) else []
            return next((number for number in ids if type(number) is int), None)
    return None


def read_options(files: TokenizerFiles) -> dict[str, Any]:
    """Read the tokenizer's options.

    As in transformers, special_tokens_map.json overrides them unless they list the added tokens.
    """
    options = read_optional(files / OPTIONS)
    is_complete = "added_tokens_decoder" in options
    return options if is_complete else options | read_optional(files / SPECIAL_TOKENS)


def token_text(options: Mapping[str, Any], role: str) -> str | None:
    """Return the text of the token that has a role, such as "eos"."""
    text = options.get(f"{role}_token")
    text = text.get("content") if isinstance(text, dict) else text
    return text if isinstance(text, str) else None
