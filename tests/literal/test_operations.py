import copy
import pickle

import numpy as np
import pytest

import xlarray as xl

from support import WIDTHS, assert_same, permutation, random_array, random_dimensions


@pytest.mark.parametrize("name", ["pred", "s4", *WIDTHS])
def test_operations_match_numpy_in_any_layout(rng, name):
    for _ in range(40):
        x = random_array(rng, name, random_dimensions(rng))
        order, axes = permutation(rng, x.ndim), permutation(rng, x.ndim)
        a = xl.asliteral(x).relayout(xl.Layout(order))
        assert bytes(a.data) == x.transpose(order[::-1]).tobytes()
        assert bytes(a.transpose(axes).data) == x.transpose(axes).tobytes()
        assert bytes(a.transpose(axes, layout="K").data) == bytes(a.data)

        start = [int(rng.integers(0, size + 1)) // 2 for size in x.shape]
        limit = [int(rng.integers(low, size + 1)) for low, size in zip(start, x.shape, strict=True)]
        steps = rng.choice([1, 1, 2, 3, 2**62], x.ndim).tolist()
        assert_same(a.slice(start, limit, steps), x[(*map(slice, start, limit, steps), ...)])

        places = permutation(rng, x.ndim + 1)
        expected = np.stack([x] * 3, -1).transpose(np.argsort(places))
        assert_same(a.broadcast(expected.shape, places[:-1]), expected)


@pytest.mark.parametrize(
    ("operation", "shape"),
    [
        (lambda a: a.convert("f16"), "f16[4,6]{0,1}"),
        (lambda a: a.convert("f16", layout="K"), "f16[4,6]{0,1:T(2,2)}"),
        (lambda a: a.relayout("C"), "f32[4,6]{1,0}"),
        (lambda a: a.slice((1, 0), (4, 5)), "f32[3,5]{0,1}"),
        (lambda a: a.transpose((1, 0), layout="F"), "f32[6,4]{0,1}"),
        (lambda a: a.transpose((0, 1), element_type=np.int8), "s8[4,6]{1,0}"),
        (lambda a: a.broadcast((4, 2, 6), (0, 2)), "f32[4,2,6]{2,1,0}"),
        (lambda a: a.broadcast((4, 2, 6), (0, 2), layout="K"), "f32[4,2,6]{0,1,2:T(2,2)}"),
    ],
)
def test_the_layout_of_a_result(operation, shape):
    assert str(operation(xl.Literal("f32[4,6]{0,1:T(2,2)}")).shape) == shape


def test_an_axis_of_size_one_stretches():
    assert np.asarray(xl.asliteral([[1], [2]]).broadcast((2, 2), (0, 1))).tolist() == [
        [1, 1],
        [2, 2],
    ]


def test_rank_64():
    x = np.arange(2**10, dtype=np.int32).reshape((2,) * 10 + (1,) * 54)
    assert_same(xl.asliteral(x).transpose(range(64)[::-1]), x.T)


def test_out_keeps_its_layout_and_is_returned():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    memory = np.zeros((4, 3), np.int8, order="F")
    out = xl.asliteral(memory)
    assert xl.asliteral(x).transpose((1, 0), element_type="s8", out=out) is out
    assert_same(memory, x.T.astype(np.int8))


@pytest.mark.parametrize("shift", [0, 1, -4, 5000])
def test_out_may_overlap_its_source(rng, shift):
    memory = random_array(rng, "u8", 60_000)
    source, target = memory[10:][:40_000], memory[10 + shift :][:40_000]
    expected = source.view(np.uint32).reshape(100, 100).T.copy()
    out = xl.Literal.from_buffer(target, "u32[100,100]")
    xl.Literal.from_buffer(source, "u32[100,100]").transpose((1, 0), out=out)
    assert_same(out, expected)


@pytest.mark.parametrize("layout", ["C", "F", "{1,0:T(8,128)}"])
def test_equality_sees_every_element(rng, layout):
    x = random_array(rng, "f32", (1200, 1100))
    other = xl.asliteral(x).relayout(layout)
    assert xl.asliteral(x) == other
    for place in (0, 0), (1199, 1099), tuple(rng.integers(0, 1100, 2)):
        x.view(np.uint32)[place] ^= 1
        assert xl.asliteral(x) != other
        x.view(np.uint32)[place] ^= 1


def test_equality_and_hash_see_type_dimensions_and_bits_only():
    zero = np.zeros(4, np.float32)
    different = [zero, -zero, zero + np.nan, zero.view(np.int32), zero.reshape(2, 2), zero[:0]]
    for i, x in enumerate(map(xl.asliteral, different)):
        for j, y in enumerate(xl.asliteral(y.copy()) for y in different):
            assert (x == y) is (x.hash() == y.hash()) is (i == j)
    clean = xl.Literal.from_buffer(b"\x0f\x00", "s4[1]{0:T(2)}")
    dirty = xl.Literal.from_buffer(b"\xff\x77", "s4[1]{0:T(2)}")
    assert clean == dirty
    assert clean.hash() == dirty.hash()
    assert clean != "s4[1]"
    with pytest.raises(TypeError):
        hash(clean)


def test_numpy_gets_a_view_or_else_a_read_only_copy():
    plain, tiled = xl.Literal("f32[2,3]{0,1}"), xl.Literal("f32[2,3]{1,0:T(2,2)}")
    np.asarray(plain)[1, 0] = 1
    assert plain.data.cast("f")[1] == 1
    assert not np.asarray(tiled).flags.writeable
    assert np.array(tiled).flags.writeable
    assert not np.shares_memory(np.array(plain), np.asarray(plain))
    assert np.asarray(plain, np.int8).tolist() == [[0, 0, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(tiled, copy=False)


def test_read_only_memory_stays_read_only():
    literal = xl.Literal.from_buffer(bytes(4), "f32[1]")
    assert literal.data.readonly
    with pytest.raises(ValueError, match="WRITEABLE"):
        np.asarray(literal).flags.writeable = True


def test_a_borrowed_buffer_cannot_be_resized_under_us():
    memory = bytearray(4)
    literal = xl.Literal.from_buffer(memory, "u8[4]")
    with pytest.raises(BufferError):
        memory.clear()
    assert bytes(literal.data) == bytes(4)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, *(lambda a, p=p: pickle.loads(pickle.dumps(a, p)) for p in (2, 5))],
)
def test_copies_are_independent(duplicate):
    original = xl.asliteral([[1, 2, 3]]).relayout("{0,1:T(2)}")
    result = duplicate(original)
    assert (result, result.shape) == (original, original.shape)
    result.data[0] = 9
    assert result != original


REFUSALS = [
    (lambda a: a.slice((0, 0), (3, 3)), IndexError, "axis 0 has start 0, limit 3 and size 2"),
    (lambda a: a.slice((-1, 0), (2, 3)), IndexError, "start -1"),
    (lambda a: a.slice((0, 0), (2, 10**5000)), IndexError, "an integer of"),
    (lambda a: a.slice((0,), (2,)), ValueError, "each of 2 axes"),
    (lambda a: a.slice((0, 0), (2, 3), (1, 0)), ValueError, "positive"),
    (lambda a: a.slice((0.0, 0), (2, 3)), TypeError, "integers"),
    (lambda a: a.transpose((0, 0)), ValueError, "each of 2 axes once"),
    (lambda a: a.transpose({0, 1}), TypeError, "sequence"),
    (lambda a: a.transpose(None), TypeError, "sequence"),
    (lambda a: a.transpose(range(10**12)), ValueError, "highest rank"),
    (lambda a: a.relayout((1, 0)), TypeError, "a layout is"),
    (lambda a: a.relayout([1, 0]), TypeError, "a layout is"),
    (lambda a: a.relayout(None), TypeError, "a layout is"),
    (lambda a: a.relayout("{0}"), ValueError, "rank"),
    (lambda a: a.broadcast((2, 4), (0, 1)), ValueError, "size 3"),
    (lambda a: a.broadcast((2, 3), (0, 2)), ValueError, "own place"),
    (lambda a: a.broadcast((-1, 2, 3), (1, 2)), ValueError, "negative"),
    (lambda a: a.broadcast((xl.Shape.UNBOUNDED, 2, 3), (1, 2)), ValueError, "unbounded|static"),
    (lambda a: a.broadcast((2**62, 2, 3), (1, 2)), ValueError, "2\\*\\*63"),
    (lambda a: a.convert(None), TypeError, "an element type is"),
    (lambda a: a.convert("token"), TypeError, "array can hold"),
    (lambda a: a.convert("c64").convert("pred"), TypeError, "imaginary"),
    (lambda a: a.convert("f16", out=a), ValueError, "but out is f32"),
    (lambda a: a.convert("f32", out=np.zeros((2, 3))), ValueError, "but out is f64"),
    (lambda a: a.relayout("F", out=a), ValueError, "result is f32.2,3..0,1."),
    (lambda a: a.relayout("C", out=a.from_buffer(bytes(24), a.shape)), ValueError, "read-only"),
    (lambda a: a.from_buffer(bytes(25), a.shape), ValueError, "24 bytes"),
    (lambda a: a.from_buffer(np.zeros(12, "f")[::2], a.shape), ValueError, "contiguous"),
    (lambda a: a.from_buffer(np.zeros(3, object), a.shape), TypeError, "objects"),
    (lambda a: a.from_buffer("text", a.shape), TypeError, "buffer of bytes"),
    (lambda a: xl.Literal((2, 3)), TypeError, "a shape is"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS)
def test_a_bad_call_is_refused_with_the_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(xl.Literal("f32[2,3]"))
    assert isinstance(caught.value, xl.Error)
