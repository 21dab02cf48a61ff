"""Reading and copying GGUF files, against the gguf package."""

import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

from llama_cpp import kind, noise, read, write
from servers import serving
from support import assert_same, survives_mutations

pytestmark = pytest.mark.usefixtures("in_empty_folder")

X = noise(0, 2, 5, 512)
PLAIN = {
    "f32": X[0],
    "f16": X.astype(np.float16),
    "s8": np.int8([1, -2, 3]),
    "s64": np.int64([[5]]),
}


def stored():
    rare = np.resize(np.arange(60, dtype=np.uint8), (3, 132))
    blocks = {name: (np.asarray(xl.encode(X, name)), name) for name in ("q4_k", "q8_0")}
    return PLAIN | blocks | {"iq2_xxs": (rare, "iq2_xxs")}


def values(tensors):
    return {
        name: gguf.dequantize(one[0], kind(one[1])) if isinstance(one, tuple) else one
        for name, one in tensors.items()
    }


def every_type(writer):
    for bits in 8, 16, 32, 64:
        for name in f"uint{bits}", f"int{bits}", *([f"float{bits}"] if bits > 16 else []):
            getattr(writer, f"add_{name}")(f"a.{name}", 100)
    writer.add_bool("a.flag", True)
    writer.add_string("a.text", "naïve\n")
    writer.add_array("a.words", ["é", "", "a b"])
    writer.add_array("a.numbers", [0.5, 2.0])
    writer.add_array("a.vocabulary", [str(number) * 9 for number in range(9000)])


def test_load_gives_values_and_metadata_as_text():
    loaded = xl.load(write("in.gguf", stored(), prepare=every_type))
    for name, expected in values(stored()).items():
        assert_same(loaded[name], expected)
    shown = {
        key: loaded.metadata[f"a.{key}"]
        for key in ("flag", "int8", "words", "numbers", "vocabulary")
    }
    assert list(shown.values()) == [
        "true",
        "100",
        '["é", "", "a b"]',
        "[0.5, 2.0]",
        "[9,000 x string]",
    ]


def test_inspect_lists_block_types_and_hashes_values():
    listed = {
        one.name: one for one in checkpoint.inspect(write("in", stored()), hashes=True).tensors
    }
    assert (str(listed["q4_k"].shape), listed["q4_k"].byte_size) == ("q4_k[2,5,512]", 20 * 144)
    for name, expected in values(stored()).items():
        assert listed[name].hash == xl.asliteral(expected).hash()


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_a_copy_has_the_same_bytes(alignment):
    def prepare(writer):
        every_type(writer)
        writer.add_file_type(15)
        if alignment:
            writer.add_custom_alignment(alignment)

    write("in.gguf", dict(sorted(stored().items())), prepare=prepare)
    plan = checkpoint.convert("in.gguf", "out.gguf")
    assert Path("out.gguf").read_bytes() == Path("in.gguf").read_bytes()
    assert plan.byte_size == os.path.getsize("out.gguf")


def test_dequantising_to_safetensors_and_to_gguf():
    write("in.gguf", stored(), prepare=lambda writer: writer.add_file_type(15))
    checkpoint.convert(
        "in.gguf", "out.safetensors", dequantize=True, element_type="f32", exclude="f16"
    )
    assert xl.load("out.safetensors").metadata == {}
    assert not checkpoint.diff("in.gguf", "out.safetensors", dequantize=True, exclude="f16")
    (found,) = checkpoint.diff("in.gguf", "out.safetensors", only="q4_k")
    assert (str(found.first), str(found.second), found.changed) == (
        "q4_k[2,5,512]",
        "f32[2,5,512]",
        0,
    )
    checkpoint.convert("in.gguf", "out.gguf", dequantize=True)
    assert read("out.gguf")[0]["general.file_type"] == gguf.LlamaFileType.ALL_F32
    assert_same(read("out.gguf")[1]["q4_k"].data, values(stored())["q4_k"])  # it is no weight


def test_devices_read_boxes_that_cut_records():
    write("in.gguf", stored())
    with xl.Client(8) as client:
        sharding = xl.NamedSharding(xl.Mesh(client.devices, {"x": 8}), [None, None, "x"])
        array = checkpoint.load_sharded("in.gguf", {"q4_k": sharding})["q4_k"]
        assert_same(array, values(stored())["q4_k"])


REFUSALS = {
    "only a GGUF holds; `convert --dequantize`": lambda: checkpoint.convert(
        "in.gguf", "out.safetensors"
    ),
    "only a GGUF holds": lambda: checkpoint.split("in.gguf", "out", ways=2, rules={"q4_k": 0}),
    r"quantised \(it is iq2_xxs\)": lambda: checkpoint.convert(
        "in.gguf", "out/", element_type="f16", by_names=True
    ),
    "cannot be transposed": lambda: checkpoint.convert("in.gguf", "out.gguf", transpose="iq2*"),
    "only `convert` writes one": lambda: xl.save("out.gguf", xl.load("in.gguf")),
    "opened by its own path; give one of 'in.gguf'": lambda: xl.load("."),
    "names of up to 63 bytes": lambda: checkpoint.convert(
        "in.gguf", "out.gguf", rename={"s8": "x" * 64}
    ),
    "would both give": lambda: checkpoint.convert("in.gguf", "out.gguf", rename={"s8": "s64"}),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_done_is_refused(cause):
    write("in.gguf", stored())
    with pytest.raises(xl.Error, match=cause):
        REFUSALS[cause]()
    assert os.listdir() == ["in.gguf"]


def write_parts():
    write("whole.gguf", stored(), prepare=every_type)
    write("model.gguf", stored(), prepare=every_type, split_max_tensors=3)
    return sorted(Path().glob("model-*"))


def test_any_part_opens_the_whole_model():
    parts = write_parts()
    assert checkpoint.inspect(parts[1]).files == [part.name for part in parts]
    checkpoint.convert(parts[2], "joined.gguf")
    checkpoint.convert("whole.gguf", "copied.gguf")
    assert Path("joined.gguf").read_bytes() == Path("copied.gguf").read_bytes()


def test_no_part_is_replaced():
    parts = write_parts()
    with pytest.raises(xl.Error, match="one of the files that are read"):
        checkpoint.convert(parts[0], parts[1])
    assert not checkpoint.diff(parts[0], "whole.gguf")


def test_a_gguf_without_a_suffix_stays_one():
    write("blob", {"blk.0.attn_q.weight": X[0]}, prepare=every_type)
    checkpoint.convert("blob", "blob", element_type="f16")
    fields, tensors = read("blob")
    assert (fields["a.int8"], tensors["blk.0.attn_q.weight"].data.dtype) == (100, np.float16)


def test_parts_behind_a_url():
    first, *_ = write_parts()
    with serving(Path()) as server:
        assert not checkpoint.diff(f"{server.url}/{first}", "whole.gguf")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda parts: parts[2].unlink(), "00003-of-00003.gguf"),
        (lambda parts: parts[2].write_bytes(parts[1].read_bytes()), "not part 3 of this model"),
        (lambda parts: os.truncate(parts[1], 900), "00002-of-00003.gguf: the file is cut short"),
        (lambda parts: parts.__setitem__(0, parts[0].rename("a.gguf")), "one of 3 parts"),
    ],
    ids=["missing", "stale", "cut", "renamed"],
)
def test_parts_that_do_not_make_a_model_are_refused(damage, cause):
    damage(parts := write_parts())
    with pytest.raises(xl.Error, match=cause):
        xl.load(parts[0])


def header(tensors=0, properties=0, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, properties)


def entry(name, layout, *numbers):
    return struct.pack(f"<Q{len(name)}s{layout}", len(name), name, *numbers)


BAD = {
    "not a GGUF file": b"",
    "got version 1": header(version=1),
    "big-endian": header(version=3 << 24),
    "the limit is 1,048,576": header(tensors=2**60),
    "'k': the file is cut short": header(0, 1) + entry(b"k", "IIQ", 9, 8, 2**60),
    "'n': the file is cut short": header(0, 1) + entry(b"n", "IIQ", 9, 4, 2**60),
    "got type 9": header(0, 1) + entry(b"k", "IIQ", 9, 9, 1),
    "'k' appears more than once": header(0, 2) + 2 * entry(b"k", "IB", 0, 1),
    "must be UTF-8": header(0, 1) + entry(b"\xff", "IB", 0, 1),
    "a power of two": header(0, 1) + entry(b"general.alignment", "II", 4, 48),
    "at most 4 dimensions": header(1) + entry(b"w", "I", 2**31),
    "no GGUF type with the number 4": header(1) + entry(b"w", "IQIQ", 1, 32, 4, 0),
    "multiple of 32 values": header(1) + entry(b"w", "IQIQ", 1, 33, 2, 0),
    "overlaps": header(2) + entry(b"a", "IQIQ", 1, 16, 0, 0) + entry(b"b", "IQIQ", 1, 1, 0, 32),
    "it has 57 of": header(1) + entry(b"w", "IQIQ", 1, 2**40, 0, 0),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_damaged_file_is_refused_with_the_cause(cause):
    Path("in.gguf").write_bytes(BAD[cause])
    with pytest.raises(xl.Error, match=f"in.gguf: .*{cause}"):
        xl.load("in.gguf")


def test_mutated_files_give_a_result_or_a_refusal(rng):
    def prepare(writer):
        writer.add_custom_alignment(4)
        writer.add_array("words", ["a", "bc"])
        writer.add_array("numbers", [1, 2])

    tensors = {"a": X[0, :2, :2], "b": (np.asarray(xl.encode(X[0, :1, :32], "q4_0")), "q4_0")}
    survives_mutations(rng, write("in.gguf", tensors, prepare=prepare), "in.gguf")
