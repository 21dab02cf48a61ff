"""A GGUF gives the tokens that transformers gives for its source, and for the folder made of it.

A slow test has llama.cpp and transformers confirm the stored digests.
"""

import io
import json
import sys
from pathlib import Path

import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.llama_cpp.tokenizers import classes

import llama_cpp
from gguf_models import (
    PROSE,
    TOKENS,
    added,
    as_bytes,
    byte_level,
    config_of,
    digest_of,
    numbered,
    trained,
    word_pieces,
    write_family,
    write_json,
)

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

# As the families' own files have them.
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN, LLAMA_3 = WORDS % r"\p{N}", WORDS % r"\p{N}{1,3}"
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+%s"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*%s"
    r"|%s| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = CASED % ("", "", r"\p{N}")
GPT_OSS = CASED % (*["(?i:'s|'t|'re|'ve|'m|'ll|'d)?"] * 2, r"\p{N}{1,3}")
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
SPACE = "\u2581"
ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE}, ESCAPE]}
FREE = len(byte_level()["model"]["vocab"]) + 1  # the first id that no token has
TEXT = PROSE + "<|endoftext|> the<|a|>\n<|b|> 42 <s>tide</s>  ferry[MASK]x 🙂\n\n\nend"


def cutting(*patterns, ignore_merges=False, behavior="Isolated"):
    way = {"behavior": behavior, "invert": behavior == "Removed"}
    splits = [{"type": "Split", "pattern": {"Regex": one}, **way} for one in patterns]
    found = byte_level()
    found["model"]["ignore_merges"] = ignore_merges
    return found | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes(False)]}
    }


def starting_with(text, number):
    single = [{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokens = {text: {"id": text, "ids": [number], "tokens": [text]}}
    template = {"type": "TemplateProcessing", "single": single, "pair": single}
    return {"post_processor": template | {"special_tokens": tokens}}


def pieces(is_complete=True, stripping=(), **steps):
    """If it `is_complete`, any two tokens that make a third are merged, as in SentencePiece."""
    special = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|a|>"]
    lines = [list(line.replace(" ", SPACE)) for line in [*PROSE.split("\n"), "\n" * 4, "aab", "ab"]]
    letters, merges = sorted({one for line in lines for one in line}), trained(lines, 90)
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    vocabulary = numbered([*tokens, *map("".join, merges), *([] if is_complete else ["de", "ti"])])
    if is_complete:
        cuts = ((text[:at], text[at:]) for text in vocabulary for at in range(len(text), 0, -1))
        merges = [cut for cut in cuts if cut[0] in vocabulary and cut[1] in vocabulary]
    listed = [added(at, text, rstrip=text in stripping) for at, text in enumerate(special)]
    listed.append(added(vocabulary[SPACE * 2], SPACE * 2, special=False))
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True}
    return (
        {"added_tokens": listed, "normalizer": ESCAPE, "model": model}
        | starting_with("<s>", 1)
        | steps
    )


def without_type():
    model = byte_level()["model"]
    return byte_level() | {
        "model": {"vocab": model["vocab"], "merges": list(map(" ".join, model["merges"]))}
    }


def sentencepiece_model(**options):
    sentencepiece, trained = pytest.importorskip("sentencepiece"), io.BytesIO()
    usual = {
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "model_type": "bpe",
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.split("\n") * 3), model_writer=trained, vocab_size=380,
        hard_vocab_limit=False, byte_fallback=True, minloglevel=2, **usual | options,
    )  # fmt: skip
    return trained.getvalue()


def lines(items):
    return "".join(f"{item}\n" for item in items).encode()


BYTE_MODEL = byte_level()["model"]
# By name: the family, tokenizer.json, the options, and other files.
CASES = {
    "gpt-2 without a type": ("llama", without_type(), {}),
    "qwen 2 by its class": ("qwen2", cutting(LLAMA_3), {}),
    "qwen 3 by its file": (
        "qwen3",
        cutting(LLAMA_3, ignore_merges=True),
        {"tokenizer_class": "PreTrainedTokenizerFast"},
    ),
    "qwen 3.5": ("qwen3_5_moe_text", cutting(QWEN), {"tokenizer_class": "Qwen2Tokenizer"}),
    "granite 4": (
        "granitemoehybrid",
        cutting(LLAMA_3, behavior="Removed"),
        {"tokenizer_class": "GPT2Tokenizer"},
    ),
    "tekken": (
        "mistral",
        cutting(TEKKEN, ignore_merges=True) | starting_with("<|endoftext|>", FREE - 1),
        {},
    ),
    "gpt-oss": ("gpt_oss", cutting(GPT_OSS, ignore_merges=True), {}),
    "deepseek": (
        "deepseek_v3",
        cutting(*DEEPSEEK),
        {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True},
    ),
    "a space that only a class would add": ("llama", byte_level(), {"add_prefix_space": True}),
    "tokens of the options": (
        "llama",
        byte_level(),
        {
            "image_token": "<|b|>",
            "additional_special_tokens": ["<|a|>", "tide"],
            "pad_token": {"content": "<s>", "__type": "AddedToken"},
        },
    ),
    "tokens of a class": (
        "llama",
        byte_level() | {"added_tokens": []},
        {"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>"},
    ),
    "added_tokens.json": (
        "llama",
        byte_level(),
        {},
        {"added_tokens.json": json.dumps({"<|b|>": FREE + 1, "<|a|>": FREE}).encode()},
    ),
    "stale files": (
        "llama",
        byte_level(),
        {"added_tokens_decoder": {str(FREE): {"content": "<|b|>"}}},
        {
            "added_tokens.json": json.dumps({"<|a|>": FREE}).encode(),
            "special_tokens_map.json": b'{"eos_token": "</s>"}',
        },
    ),
    "vocab.json": (
        "qwen2",
        None,
        {"add_bos_token": True, "bos_token": "<s>"},
        {
            "vocab.json": json.dumps(BYTE_MODEL["vocab"]).encode(),
            "merges.txt": lines(["#version: 0.2", *map(" ".join, BYTE_MODEL["merges"])]),
        },
    ),
    "llama 2": ("mistral", pieces(normalizer=PREPEND), {"eos_token": "</s>"}),
    "llama 2 without a space": (
        "llama",
        pieces(normalizer=PREPEND),
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
    ),
    "phi 3": ("phi3", pieces(normalizer=PREPEND, stripping=["</s>", "<|a|>"]), {}),
    "gemma 3": ("gemma3_text", pieces(normalizer=PREPEND), {"bos_token": "<s>"}),
    "gemma 4": ("gemma4_text", pieces(is_complete=False), {}),
    "gemma 4 without a start": ("gemma4_text", pieces(post_processor=None), {}),
    "bert": ("bert", word_pieces(), {"eos_token": None}),
    "vocab.txt": (
        "bert",
        None,
        {"eos_token": None},
        {"vocab.txt": lines(word_pieces()["model"]["vocab"])},
    ),
}
CASES["phi 3"][1]["added_tokens"].pop()
DIGESTS = {
    "gpt-2 without a type": "8825804c5fb4443b",
    "qwen 2 by its class": "2ff46a1609bec28b",
    "qwen 3 by its file": "862883e6b72f4837",
    "qwen 3.5": "43548f637921a574",
    "granite 4": "380a4a097af91992",
    "tekken": "42ae20b9f35d2f46",
    "gpt-oss": "e23a7d83973f2be2",
    "deepseek": "078417b1aaece97d",
    "a space that only a class would add": "8825804c5fb4443b",
    "tokens of the options": "8505cb7d3030586e",
    "tokens of a class": "15c079a51bbea2ce",
    "added_tokens.json": "183cdd25e4a14a43",
    "stale files": "48f4b4a03f9bc2d1",
    "vocab.json": "ddeabb786ef2582f",
    "llama 2": "4ea9d643afa3d3e8",
    "llama 2 without a space": "9b0ae1c521a0a7d4",
    "phi 3": "90b8a1429d58e52a",
    "gemma 3": "d85ca7f0bc1101a5",
    "gemma 4": "07e3e4d91a50f3e3",
    "gemma 4 without a start": "e0eb34f842be500f",
    "bert": "22bf55688b565acf",
    "vocab.txt": "22bf55688b565acf",
}


def write_case(family, tokenizer, options, files=None, folder="model"):
    write_family(family, folder)
    write_json(
        folder, tokenizer=tokenizer, tokenizer_config={"eos_token": "<|endoftext|>"} | options
    )
    if tokenizer is None:
        Path(folder, "tokenizer.json").unlink()
    for name, contents in (files or {}).items():
        Path(folder, name).write_bytes(contents)


def fields_of(source="model", **options):
    checkpoint.convert(source, "model.gguf", overwrite=True, **options)
    fields = llama_cpp.read("model.gguf")[0]
    return {
        key.removeprefix("tokenizer.").removeprefix("ggml."): one for key, one in fields.items()
    }


def tokens_in_llama_cpp(text):
    words = "-m", "model.gguf", "-p", text, "--no-escape", "--ids", "--log-disable"
    return json.loads(llama_cpp.run("tokenize", *words))


@pytest.mark.slow
@llama_cpp.needed
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_and_transformers_give_the_same_tokens_both_ways(name):
    loaded = pytest.importorskip("transformers").AutoTokenizer.from_pretrained
    write_case(*CASES[name])
    fields_of()
    checkpoint.convert("model.gguf", "back/")
    assert tokens_in_llama_cpp(TEXT) == loaded("model")(TEXT).input_ids
    assert tokens_in_llama_cpp(TEXT) == loaded("back")(TEXT).input_ids
    assert digest_of("model.gguf", "tokenizer", with_tensors=False) == DIGESTS[name]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_the_properties_are_the_confirmed_ones_also_after_a_round_trip(name):
    write_case(*CASES[name])
    before = fields_of()
    assert digest_of("model.gguf", "tokenizer", with_tensors=False) == DIGESTS[name]
    checkpoint.convert("model.gguf", "back/")
    after = fields_of("back")
    keys = (
        "model",
        "pre",
        "tokens",
        "token_type",
        "merges",
        "add_bos_token",
        "add_space_prefix",
        "eos_token_id",
    )
    assert [after.get(key) for key in keys] == [before.get(key) for key in keys]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["vocab.json", "vocab.txt", "added_tokens.json"])
def test_files_may_have_a_byte_order_mark_and_crlf(name):
    write_case(*CASES[name])
    for path in Path("model").glob("*.[jt][sx][ot]*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    fields_of()
    assert digest_of("model.gguf", "tokenizer", with_tensors=False) == DIGESTS[name]


@pytest.mark.parametrize("adds_space", [False, True])
def test_a_model_of_sentencepiece_on_its_own(adds_space):
    model = sentencepiece_model(add_dummy_prefix=adds_space, user_defined_symbols=["<a>"])
    write_case(
        "mistral", None, {"eos_token": "</s>", "add_bos_token": True}, {"tokenizer.model": model}
    )
    theirs, fields = (
        pytest.importorskip("sentencepiece").SentencePieceProcessor(model_proto=model),
        fields_of(),
    )
    numbers = range(len(theirs))
    assert fields["tokens"][: len(theirs)] == list(map(theirs.id_to_piece, numbers))
    assert fields["scores"][: len(theirs)] == list(map(theirs.get_score, numbers))
    assert fields["token_type"][:5] == [3, 3, 3, 4, 6]
    assert (fields["add_space_prefix"], fields["add_bos_token"]) == (adds_space, True)
    if llama_cpp.PREFIX.name:
        assert tokens_in_llama_cpp(PROSE) == theirs.encode(PROSE, add_bos=True)


def test_runs_of_spaces_that_are_added_tokens_survive_a_round_trip():
    """llama.cpp's converter writes Gemma 3's in this way."""
    write_case(*CASES["gemma 3"])
    fields = fields_of()
    runs = [
        at for at, text in enumerate(fields["tokens"]) if len(text) > 1 and not text.strip(SPACE)
    ]
    assert runs
    for at in runs:
        fields["tokens"][at], fields["token_type"][at] = " " * len(fields["tokens"][at]), 4
    keys = "tokens", "token_type"
    changes = {f"tokenizer.ggml.{key}": fields[key] for key in keys}
    checkpoint.convert("model.gguf", "other.gguf", metadata=changes)
    checkpoint.convert("other.gguf", "back/")
    after = fields_of("back")
    assert [after[key] for key in keys] == [fields[key] for key in keys]


def test_sentencepiece_is_an_extra(monkeypatch):
    write_case("mistral", None, {}, {"tokenizer.model": b""})
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(xl.Error, match=r"xlarray\[sentencepiece\]"):
        fields_of()


def test_mistrals_rule_is_swapped_as_its_options_say(monkeypatch):
    write_case("mistral", cutting(LLAMA_3, ignore_merges=True), {"fix_mistral_regex": True})
    assert fields_of()["pre"] == "llama-bpe"  # transformers leaves a small vocabulary alone
    monkeypatch.setattr(classes, "_LEAST_MISTRAL_TOKENS", 100)
    with pytest.warns(RuntimeWarning, match="combining marks"):
        assert fields_of()["pre"] == "tekken"
    write_json("model", config=config_of("mistral") | {"transformers_version": "5.1.0"})
    assert fields_of()["pre"] == "llama-bpe"


def test_differences_that_no_gguf_can_avoid_are_warned_of():
    write_case("llama", pieces(), {"tokenizer_class": "LlamaTokenizer"})
    with pytest.warns(RuntimeWarning, match="adds a space to a text that follows a special token"):
        assert fields_of()["add_space_prefix"]
    write_case("llama", cutting(QWEN), {"tokenizer_class": "GPT2Tokenizer"})
    with pytest.warns(RuntimeWarning, match="transformers 5 takes GPT-2's rule"):
        assert fields_of()["pre"] == "qwen2"


@pytest.mark.parametrize(
    ("folder", "case", "expected"),
    [
        ("phi3", "llama 2", "Phi 3"),
        ("Phi-3-mini", "phi 3", "Phi-3 Mini"),
        ("tuned", "phi 3", "Tuned (Phi-3)"),
    ],
)
def test_the_name_tells_llama_cpp_whether_tokens_swallow_spaces(folder, case, expected):
    write_case(*CASES[case], folder=folder)
    assert fields_of(folder)["general.name"] == expected


def test_every_end_token_reaches_the_gguf_and_comes_back():
    extra = ["<|a|>", "<|im_end|>", "<|b|>", "<|c|>"]
    write_case("llama", byte_level(), {"extra_special_tokens": extra})
    ends = [FREE - 1, FREE, FREE + 1, FREE + 2]
    write_json("model", generation_config={"eos_token_id": ends, "temperature": 0.6})
    fields = fields_of()
    assert [fields[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [
        FREE - 1,
        FREE,
        FREE + 2,
    ]
    checkpoint.convert("model.gguf", "back/")
    generation = json.loads(Path("back/generation_config.json").read_text())
    assert (sorted(generation["eos_token_id"]), generation["temperature"]) == (ends, 0.6)
    write_json("model", generation_config={"eos_token_id": [*ends, FREE + 3]})
    with pytest.raises(xl.Error, match="room for three end tokens"):
        fields_of()


def test_only_the_token_for_images_may_lack_a_row():
    listed = {str(number): {"content": f"<{number}>"} for number in range(FREE, TOKENS)}
    listed[str(TOKENS)] = {"content": "<image>"}
    write_case("llama", byte_level(), {"added_tokens_decoder": listed, "image_token": "<image>"})
    assert fields_of()["tokens"][-1] == f"<{TOKENS - 1}>"
    write_case("llama", byte_level(), {"added_tokens_decoder": listed})
    with pytest.raises(xl.Error, match="'<image>' has the id 512, but the model has 512"):
        fields_of()


def with_vocabulary(tokenizer, vocabulary):
    return tokenizer | {"added_tokens": [], "model": tokenizer["model"] | {"vocab": vocabulary}}


UNREACHABLE = with_vocabulary(
    cutting(GPT_OSS, ignore_merges=True), numbered([*BYTE_MODEL["vocab"], "sea"])
)
METASPACE = {"type": "Metaspace", "replacement": SPACE, "split": True}
REFUSALS = {
    "add_prefix_space": ("qwen2", byte_level(), {"add_prefix_space": True}),
    "splits special tokens": ("llama", byte_level(), {"split_special_tokens": True}),
    "tokenizer_class 'CodeLlamaTokenizer'": (
        "llama",
        pieces(),
        {"tokenizer_class": "CodeLlamaTokenizer"},
    ),
    "tokenizer's own code": ("llama", byte_level(), {"auto_map": {"AutoTokenizer": ["a.B", None]}}),
    "cut 'sea' differently": ("gpt_oss", UNREACHABLE, {}),
    "would give it": ("llama", byte_level(), {"added_tokens_decoder": {"500": {"content": "<x>"}}}),
    "not Unigram": ("llama", {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, {}),
    "has no merge": ("mistral", pieces(is_complete=False, normalizer=PREPEND), {}),
    "splits at every space": ("mistral", pieces(normalizer=None, pre_tokenizer=METASPACE), {}),
    "no token for the byte 0": ("mistral", with_vocabulary(pieces(), {"<s>": 0}), {}),
    "since it has rstrip": ("phi3", pieces(stripping=["<|a|>"]), {}),
    "always makes text lower case": ("bert", word_pieces(), {"do_lower_case": False}),
    "in normalised text": (
        "bert",
        word_pieces(),
        {},
        {"added_tokens.json": b'{"ferry": %d}' % word_pieces()["model"]["vocab"]["ferry"]},
    ),
    "not a model of SentencePiece": ("llama", None, {}, {"tokenizer.model": b"IQ== 0\n"}),
    "no tokenizer.json or tokenizer.model": ("llama", None, {}),
    "would not stop at the end token '</s>'": (
        "llama",
        pieces(),
        {"eos_token": "</s>", "pad_token": "<|tool_response>"},
    ),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_llama_cpp_would_cut_differently_is_refused(cause):
    write_case(*REFUSALS[cause])
    with pytest.raises(xl.Error, match=cause):
        fields_of()


@pytest.mark.parametrize("options", [{"model_type": "unigram"}, {"remove_extra_whitespaces": True}])
def test_other_models_of_sentencepiece_are_refused(options):
    write_case("mistral", None, {}, {"tokenizer.model": sentencepiece_model(**options)})
    with pytest.raises(xl.Error, match=r"SentencePiece's BPE|changes text"):
        fields_of()
