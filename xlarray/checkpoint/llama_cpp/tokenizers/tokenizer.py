"""Defines a tokenizer as transformers has it once loaded, and the kinds that llama.cpp runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from gguf import TokenType

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.config import GgufModel
from xlarray.checkpoint.llama_cpp.family import Family
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import AddedToken, Definition, Model
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_BATCH = 1024  # merges


class Tokenizer:
    def __init__(self, definition: Definition, scores: list[float] | None, has_steps: bool) -> None:
        self.model, self.scores = definition.model, scores
        self.has_steps = has_steps  # which a bare vocabulary lacks, until a class builds them
        if not isinstance(vocabulary := self.model.vocab, dict):
            raise unsupported("xlarray converts BPE and WordPiece tokenizers, and not Unigram")
        self.vocabulary = vocabulary
        # Older files have no `type`, so their fields decide it.
        self.model.type = self.model.type or ("WordPiece" if self.model.merges is None else "BPE")
        self.merges = _joined(self.model.merges or [])
        self.model.merges = None
        self.normalizers = list(_steps(definition.normalizer))
        self.pre_tokenizers = list(_steps(definition.pre_tokenizer))
        self.before, self.after = _added_around(definition.post_processor)
        self.added: dict[str, AddedToken] = {}  # by their texts, each with its id
        self.roles: dict[str, str] = {}  # such as the text of "eos"
        self._next_id = len(vocabulary)

    def rebuild(
        self,
        kind: str,
        normalizers: list[Any],
        pre_tokenizers: list[Any],
        byte_fallback: bool = False,
    ) -> None:
        """Take a class's steps in place of the file's."""
        if self.model.type != kind:
            raise InvalidValueError(f"its class is for {kind}, and it is {brief(self.model.type)}")
        self.model = Model(self.vocabulary, kind, byte_fallback=byte_fallback)
        self.normalizers, self.pre_tokenizers = normalizers, pre_tokenizers

    def add(self, token: AddedToken) -> None:
        """Add a token. A new one gets the next id, and a file that lists another is refused."""
        if not token.content:
            return
        if (number := self.id_of(token.content)) is None:
            number, self._next_id = self._next_id, self._next_id + 1
        if token.id not in (None, number):
            raise InvalidValueError(
                f"the token {brief(token.content)} is listed with the id {token.id:,}, but "
                f"transformers would give it {number:,}"
            )
        self._next_id, token.id = max(self._next_id, number + 1), number
        self.added[token.content] = token

    def id_of(self, text: str) -> int | None:
        return self.added[text].id if text in self.added else self.vocabulary.get(text)

    def is_plain_bpe(self) -> bool:
        model = self.model
        extras = model.dropout, model.continuing_subword_prefix, model.end_of_word_suffix
        return model.type == "BPE" and not any(extras)


class Kind(Protocol):
    """A kind is a module that knows one kind of tokenizer, in both directions."""

    @property
    def NAMES(self) -> Sequence[str]:
        """Return the names that a GGUF may have for this kind."""

    def takes(self, tokenizer: Tokenizer) -> bool: ...

    def write(
        self, tokenizer: Tokenizer, tokens: list[str], types: list[int], family: Family
    ) -> dict[str, Any]:
        """Return this kind's properties or refuse, and respell `tokens` as llama.cpp does."""

    def read(self, model: GgufModel, tokens: list[str], types: list[int]) -> dict[str, Any]:
        """Return the steps of a tokenizer.json, and change the tokens to their spelling there."""


def is_added(kind: int) -> bool:
    return kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


def check_not_normalized(tokenizer: Tokenizer) -> None:
    """Refuse tokens that are matched in normalised text, since llama.cpp matches the raw text."""
    for token in tokenizer.added.values():
        is_normalized = not token.special if token.normalized is None else token.normalized
        if is_normalized:
            raise unsupported(
                f"llama.cpp would not look for the token {brief(token.content)} in normalised text"
            )


def _joined(merges: list[str | tuple[str, str]]) -> list[str]:
    """Write each pair as llama.cpp does. It happens in place, since there may be half a million."""
    for first in range(0, len(merges), _BATCH):
        batch = slice(first, first + _BATCH)
        merges[batch] = texts = [
            one if type(one) is str else " ".join(one) for one in merges[batch]
        ]
        if "".join(texts).count(" ") != len(texts):
            wrong = next(text for text in texts if text.count(" ") != 1)
            raise InvalidValueError(f"a merge is two tokens without spaces; got {brief(wrong)}")
    return merges  # type: ignore[return-value]


def _steps(step: Any) -> Iterator[Any]:
    """Yield the steps of a normalizer, a pre-tokenizer or a post-processor."""
    match step:
        case (
            {"type": "Sequence", "normalizers": list(steps)}
            | {"type": "Sequence", "pretokenizers": list(steps)}
            | {"type": "Sequence", "processors": list(steps)}
        ):
            yield from steps
        case _ if step is not None:
            yield step


def _added_around(post_processor: Any) -> tuple[list[str], list[str]]:
    """Return the tokens that are put before a text, and those that are put after it."""
    sides: list[list[str]] = [[]]
    for step in _steps(post_processor):
        match step:
            case {"type": "ByteLevel"}:
                continue
            case {"type": "BertProcessing", "cls": [str(first), _], "sep": [str(last), _]} if (
                sides == [[]]
            ):
                sides = [[first], [last]]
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
    after = sides[1] if len(sides) > 1 else []
    return sides[0], after
