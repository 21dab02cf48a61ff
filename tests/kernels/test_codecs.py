"""ggml's block types, against ggml itself, digests that it has confirmed, and the gguf package."""

import gguf
import numpy as np
import pytest

import xlarray as xl
from xlarray.graph.codecs.records import DECODED, ENCODED, block_type, needs_importance

import llama_cpp
from llama_cpp import noise
from support import assert_same, dtype_of, guarded

COLUMNS = 512
GRIDS = "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"
# Of `awkward(0)`, without importance and with each of `importances(0)`.
DIGESTS = {
    "q4_0": "99f1043af4831859",
    "q4_1": "52e2b248abeae17f",
    "q5_0": "8015baaface39fa6",
    "q5_1": "1d2584133c7b7a8c",
    "q8_0": "5208d3076abc0c81",
    "q2_k": "5f9978a442ea357a",
    "q3_k": "55f7b7c0e3a59edd",
    "q4_k": "56ae5998491afe04",
    "q5_k": "457a090b7e7e3695",
    "q6_k": "3ac63b992c16dcf0",
    "iq4_nl": "696b5a923ab203e9",
    "iq4_xs": "a76123530408c404",
    "iq1_s": "755e97e1997d2d89",
    "iq1_m": "b5378102dd7937ef",
    "iq2_xxs": "84aa725cc7c945f2",
    "iq2_xs": "4dfb30262cc422dc",
    "iq2_s": "c7ca5784d6cacca0",
    "iq3_xxs": "34b8d34cc691341e",
    "iq3_s": "dbc866a52d0a46a0",
    "mxfp4": "a998bbe150be7593",
}


def awkward(seed, rows=421):
    """Ordinary weights, and rows that take the searches down their rare branches."""
    x, draw = noise(seed, rows, COLUMNS), np.random.RandomState(seed).randint

    def powers(low, high, run):
        return np.ldexp(1.0, draw(low, high, COLUMNS // run, np.int64)).repeat(run)

    changes = [
        lambda row: 0 * row,
        lambda row: row[::16].repeat(16),
        np.abs,
        lambda row: -np.abs(row),
        lambda row: np.where(draw(0, 90, COLUMNS, np.int64), row, 30),
        lambda row: np.where(draw(0, 10, COLUMNS, np.int64), 0, row),
        lambda row: np.stack([row[::2], -row[::2]], 1).ravel(),
        lambda row: np.round(row * 64) / 64,
        lambda row: row * powers(-150, 0, COLUMNS),
        lambda row: row * powers(-70, 10, 16),
        lambda row: row * powers(-24, 0, COLUMNS) - 1,
        lambda row: row * powers(-24, 0, COLUMNS) + 1,
        lambda row: powers(-140, 12, 32) * (1 - draw(0, 40, COLUMNS, np.int64) / 2**24),
        lambda row: -np.abs(row[::32]).repeat(32) * (1 + draw(0, 3, COLUMNS, np.int64) / 2**22),
        lambda row: row,
    ]
    return np.float32([changes[at % len(changes)](row) for at, row in enumerate(x)])


def importances(seed, name="q4_0"):
    usual, draw = noise(seed + 1, COLUMNS) ** 2, np.random.RandomState(seed).randint
    sparse = np.where(draw(0, 7, COLUMNS, np.int64), np.float32(0), usual)
    given = usual, sparse, np.ldexp(usual, draw(-20, 30, COLUMNS, np.int64))
    return given if needs_importance(name) else (None, *given)


@pytest.mark.parametrize("name", ENCODED)
def test_the_bytes_are_those_that_ggml_confirmed(name):
    blocks = [xl.encode(awkward(0), name, importance=one).data for one in importances(0, name)]
    assert llama_cpp.digest(*blocks) == DIGESTS[name]


@llama_cpp.needed
@pytest.mark.parametrize("name", ENCODED)
def test_the_bytes_are_ggmls(rng, name):
    blocks = [llama_cpp.encode(awkward(0), name, one) for one in importances(0, name)]
    assert llama_cpp.digest(*blocks) == DIGESTS[name]
    x = awkward(seed := int(rng.integers(1, 2**31)))
    for importance in importances(seed, name):
        assert_same(
            xl.encode(x, name, importance=importance), llama_cpp.encode(x, name, importance)
        )


def far_outliers():
    """A nearly flat group with an outlier, whose code overflows ggml's rounding and wraps."""
    draw = np.random.RandomState(0).randint

    def powers():
        return np.ldexp(1.0, draw(-20, 0, COLUMNS // 32, np.int64)).repeat(32)

    rows = noise(0, 300, COLUMNS)
    return np.float32(
        [
            np.where(draw(0, 16, COLUMNS, np.int64), (row * powers() - 1) * powers(), -3)
            for row in rows
        ]
    )


@pytest.mark.parametrize("oracle", [False, pytest.param(True, marks=llama_cpp.needed)])
def test_rounding_wraps_as_in_ggml(oracle):
    encode = llama_cpp.encode if oracle else xl.encode
    blocks = encode(far_outliers(), "q4_k", importance=importances(0)[-1])
    assert llama_cpp.digest(blocks.data) == "e5c83edbdb281395"


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"])
def test_direct_types_are_the_gguf_packages(name):
    x = noise(3, 50, 96)
    assert_same(xl.encode(x, name.upper()), gguf.quantize(x, llama_cpp.kind(name)))


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("name", ["q4_0", "q6_k"])
@pytest.mark.parametrize("source", ["f16", "bf16", "f64", "f8e4m3fn"])
def test_any_floats_in_any_layout_give_the_bytes_of_their_values(name, source):
    x = noise(4, 3, 23, COLUMNS).astype(dtype_of(source))
    for importance in importances(4)[:2]:
        rows = [xl.encode(row, name, importance=importance) for row in x.astype(np.float32)[1]]
        whole = xl.encode(x, name, importance=importance)
        assert_same(np.asarray(whole)[1], rows)
        for layout in "F", "{2,1,0:T(8,128)}":
            assert xl.encode(xl.asliteral(x).relayout(layout), name, importance=importance) == whole


def test_a_large_view_is_encoded_in_parts():
    x = np.resize(noise(5, 999), (COLUMNS, 3, 1500)).T
    assert xl.encode(x, "q8_0") == xl.encode(x.copy(), "q8_0")


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("name", [name for name in DECODED if name not in ("q1_0", "q8_1", "q8_k")])
@pytest.mark.slow
def test_any_bytes_decode_as_in_the_gguf_package(rng, name):
    blocks = rng.integers(0, 256, (37, 3 * block_type(name).size), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, llama_cpp.kind(name))
        narrow = expected.astype(dtype_of("bf16")).astype(np.float32)
    np.testing.assert_array_equal(xl.decode(np.asfortranarray(blocks), name), expected)
    found = np.asarray(xl.decode(blocks, name, element_type="bf16"))
    np.testing.assert_array_equal(found.astype(np.float32), narrow)


@pytest.mark.parametrize("name", ["q5_k", "iq1_m", "iq3_xxs"])
@pytest.mark.parametrize("target", ["f16", "bf16", "f64", "f8e5m2", "f4e2m1fn"])
def test_decoding_to_another_type_rounds_the_f32_values(name, target):
    blocks = xl.encode(noise(6, 9, 256) * 40, name)
    assert xl.decode(blocks, name, element_type=target) == xl.decode(blocks, name).convert(target)


def test_the_types_that_the_gguf_package_does_not_decode(rng):
    codes, scale = rng.integers(-128, 128, 256, np.int8), np.float16(0.3)
    records = {
        "q8_1": (scale.tobytes() + b"??" + codes[:32].tobytes(), codes[:32]),
        "q8_k": (np.float32(scale).tobytes() + codes.tobytes() + b"?" * 32, codes),
        "q1_0": (
            scale.tobytes() + np.packbits(codes[:128] < 0, bitorder="little").tobytes(),
            np.where(codes[:128] < 0, 1, -1),
        ),
    }
    for name, (record, levels) in records.items():
        assert_same(
            xl.decode(np.frombuffer(record, np.uint8), name), np.float32(levels) * np.float32(scale)
        )


@pytest.mark.parametrize("name", ENCODED)
@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_is_read_beyond_the_input(name, at_end):
    x = guarded(3 * 256 * 4, at_end).view(np.float32).reshape(3, 256)
    x[:], importance = noise(7, 3, 256), guarded(256 * 4, at_end).view(np.float32)
    importance[:] = 1
    blocks = np.asarray(xl.encode(x, name, importance=importance))
    stored = guarded(blocks.size, at_end).reshape(blocks.shape)
    stored[:] = blocks
    error = np.linalg.norm(np.asarray(xl.decode(stored, name)) - x)
    assert error < (0.7 if name in GRIDS else 0.4) * np.linalg.norm(x)


def test_empty_arrays():
    for dimensions, stored in ((0, 256), (0, 144)), ((3, 0), (3, 0)):
        blocks = xl.encode(np.zeros(dimensions, np.float32), "q4_k")
        assert (blocks.shape.dimensions, xl.decode(blocks, "q4_k").shape.dimensions) == (
            stored,
            dimensions,
        )


@pytest.mark.parametrize("name", ENCODED)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e12])
def test_a_value_that_cannot_be_held_is_named(rng, name, value):
    x, index = noise(8, 40, COLUMNS), [int(rng.integers(40)), int(rng.integers(COLUMNS))]
    x[tuple(index)] = value
    if (name, value) == ("mxfp4", 1e12):
        assert np.asarray(xl.decode(xl.encode(x, name), name)).max() > 7e11
        return
    with pytest.raises(xl.Error) as refusal:
        xl.encode(x, name, importance=importances(0, name)[0])
    assert f"{name} cannot hold the value {value:g} at {index}" in str(refusal.value)


def comes_back_or_is_refused(x, name, importance):
    try:
        blocks = xl.encode(x, name, importance=importance)
    except xl.Error:
        return False
    exact = x.astype(np.float64)
    error = np.linalg.norm(np.asarray(xl.decode(blocks, name)) - exact)
    assert error < (0.8 if name in GRIDS else 0.5) * np.linalg.norm(exact)
    return True


@pytest.mark.parametrize("name", ENCODED)
def test_no_magnitude_of_a_value_or_its_importance_gives_zeros(name):
    x, ones = noise(9, 1, 256), np.ones(256, np.float32)
    x /= np.abs(x).max()
    for importance in [ones] if needs_importance(name) else [None, ones]:
        for peak in *np.ldexp(np.float32(1.5), range(128)), np.finfo(np.float32).max:
            outlier = np.where(np.arange(256) == 5, -peak, x)
            for values in [x * peak] if name in GRIDS else [x * peak, outlier]:  # grids clip it
                assert comes_back_or_is_refused(values, name, importance) or peak > 6e4
    for weight in np.ldexp(np.float32(1), range(-150, 128)):
        is_usual = 1e-15 < weight < 1e7 if name in GRIDS else 1e-20 < weight < 1e20
        for values in x / 100, x * 1e4:
            assert comes_back_or_is_refused(values, name, ones * weight) or not is_usual


ONES = np.ones((2, 256), np.float32)
BAD = {
    "multiple of 256 values": lambda: xl.encode(ONES[:, :96], "q4_k"),
    r"got the dimensions \[\]": lambda: xl.encode(np.float32(1), "q4_0"),
    "floating type": lambda: xl.encode(ONES.astype(int), "q4_0"),
    "encodes the block types q4_0 .* got 'tq1_0'": lambda: xl.encode(ONES, "tq1_0"),
    "iq2_xs needs an importance": lambda: xl.encode(ONES, "iq2_xs"),
    "each of the 256 columns": lambda: xl.encode(ONES, "q4_k", importance=ONES),
    "got -1 at index 0": lambda: xl.encode(ONES, "q4_k", importance=-ONES[0]),
    "got nan at index 0": lambda: xl.encode(ONES, "q8_0", importance=np.nan * ONES[0]),
    "largest importance is 0, ": lambda: xl.encode(ONES, "q4_0", importance=0 * ONES[0]),
    "blocks are u8": lambda: xl.decode(ONES, "q4_0"),
    "multiple of 18 bytes": lambda: xl.decode(np.zeros(20, np.uint8), "q4_0"),
    "decodes the block types": lambda: xl.decode(np.zeros(18, np.uint8), None),
    "need a floating type": lambda: xl.decode(np.zeros(18, np.uint8), "q4_0", element_type="s8"),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_arguments_are_refused_with_the_cause(cause):
    with pytest.raises(xl.Error, match=cause):
        BAD[cause]()
