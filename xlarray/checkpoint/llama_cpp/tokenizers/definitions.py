"""Reads a tokenizer's own files: tokenizer.json, or an older form that transformers takes."""

from __future__ import annotations

import codecs
import io
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import DecodeError

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.models.tokenizers import TOKENIZER, TokenizerFiles
from xlarray.checkpoint.storage.extras import import_extra
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES, Location, check_fetched, check_size
from xlarray.errors import InvalidValueError
from xlarray.naming import naming

Value = TypeVar("Value")

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # which stands for one in SentencePiece's tokens
ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
PIECES = "tokenizer.model"


class AddedToken(msgspec.Struct):
    """An added token is found in a text before the text is cut into words."""

    content: str
    id: int | None = None
    special: bool = False
    normalized: bool | None = None  # whether it is looked for after the normalizer has run
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any] = {}  # Unigram's is a list
    type: str | None = None
    merges: list[str | tuple[str, str]] | None = None
    byte_fallback: bool | None = False
    ignore_merges: bool | None = False  # whether a word in the vocabulary is taken as it is
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    unk_token: str | None = None


class Definition(msgspec.Struct):
    """A definition holds the fields of tokenizer.json that decide a text's tokens."""

    model: Model = msgspec.field(default_factory=Model)
    added_tokens: list[AddedToken] = []
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None


def read_definition(files: TokenizerFiles) -> tuple[str, Definition, list[float] | None]:
    """Return the name of the file that counts, what it defines, and any scores of its tokens."""
    if (files / TOKENIZER).exists():
        return TOKENIZER, read_typed(files / TOKENIZER, Definition), None
    if (files / PIECES).exists():
        with naming(PIECES):
            return PIECES, *_read_pieces(_read_bytes(files / PIECES))
    if (files / "vocab.json").exists() and (files / "merges.txt").exists():
        lines = read_text(files / "merges.txt").split("\n")
        merges: list[Any] = [line for line in lines if line and not line.startswith("#version")]
        model = Model(read_typed(files / "vocab.json", dict[str, int]), "BPE", merges)
        return "vocab.json", Definition(model), None
    if (files / "vocab.txt").exists():
        lines = read_text(files / "vocab.txt").removesuffix("\n").split("\n")
        model = Model({line.rstrip(): at for at, line in enumerate(lines)}, "WordPiece")
        return "vocab.txt", Definition(model), None
    raise unsupported(
        f"a GGUF holds the model's tokenizer, and there is no {TOKENIZER} or {PIECES}"
    )


def read_typed(path: Location, kind: type[Value]) -> Value:
    """Read JSON straight into its types. A large vocabulary then takes half the memory."""
    with naming(path.name):
        try:
            return msgspec.json.decode(_read_bytes(path).removeprefix(codecs.BOM_UTF8), type=kind)
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(str(error)) from None


def typed(value: object, kind: type[Value], subject: str) -> Value:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except ValueError as error:
        raise InvalidValueError(f"{subject}: {error}") from None


def read_text(path: Location) -> str:
    with naming(path.name):
        try:
            return io.TextIOWrapper(io.BytesIO(_read_bytes(path)), "utf-8-sig").read()
        except UnicodeDecodeError:
            raise InvalidValueError("this is not UTF-8") from None


def _read_bytes(path: Location) -> bytes:
    file = path.open()
    check_size(file.size, MAX_HEADER_BYTES, "this")
    check_fetched(data := file.read_bytes(0, file.size))
    return data


def _read_pieces(data: bytes) -> tuple[Definition, list[float]]:
    purpose = f"a {PIECES} without a {TOKENIZER}"
    proto = import_extra("sentencepiece.sentencepiece_model_pb2", "sentencepiece", purpose)
    try:
        found = proto.ModelProto.FromString(data)
    except DecodeError:
        raise unsupported("this is not a model of SentencePiece") from None
    trained, normalizer, kinds = found.trainer_spec, found.normalizer_spec, found.SentencePiece
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        raise unsupported(
            "this tokenizer changes text before it cuts it, which llama.cpp would not"
        )
    if trained.model_type != trained.BPE or trained.treat_whitespace_as_suffix:
        raise unsupported("xlarray converts SentencePiece's BPE, with spaces before the words")
    pieces = list(found.pieces)
    if not all(isinstance(piece.piece, str) for piece in pieces):
        raise InvalidValueError("its pieces are not UTF-8")
    added = [
        AddedToken(piece.piece, at, piece.type != kinds.USER_DEFINED, normalized=False)
        for at, piece in enumerate(pieces)
        if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
    ]
    model = Model(
        {piece.piece: at for at, piece in enumerate(pieces)}, "BPE", [], trained.byte_fallback
    )
    steps = [PREPEND_SPACE, ESCAPE_SPACES] if normalizer.add_dummy_prefix else [ESCAPE_SPACES]
    definition = Definition(model, added, {"type": "Sequence", "normalizers": steps})
    return definition, [piece.score for piece in pieces]
