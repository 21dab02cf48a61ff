import array

import numpy as np
import pytest

import xlarray as xl

from support import assert_same, dtype_of, permutation, random_array, random_dimensions

X = np.arange(35, dtype=np.float32).reshape(5, 7)


def in_records(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


AWKWARD = {
    "reversed": X[::-1, ::-1],
    "strided": X[::2, 1::3],
    "repeated": np.broadcast_to(X[0], (3, 7)),
    "overlapping": np.lib.stride_tricks.sliding_window_view(X[0], 3),
    "big-endian": X.astype(">f4").T,
    "big-endian complex": (X + 1j).astype(">c8")[:, ::-2],
    "big-endian scalar": np.array(3, ">i2"),
    "field of a record": in_records(X),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_array_becomes_a_read_only_copy(name):
    x = AWKWARD[name]
    literal = xl.asliteral(x)
    assert_same(literal, x.astype(x.dtype.newbyteorder("=")))
    assert_same(xl.asliteral(x, element_type="c128"), x.astype(np.complex128))
    assert literal.data.readonly
    assert not xl.asliteral(x, copy=True).data.readonly
    with pytest.raises(ValueError, match="cannot be shared"):
        xl.asliteral(x, copy=False)


def test_an_array_that_is_dense_in_any_order_is_shared(rng):
    for _ in range(100):
        x = random_array(rng, "f8e5m2", random_dimensions(rng, 500))
        x = x.transpose(permutation(rng, x.ndim))
        literal = xl.asliteral(x, copy=False)
        assert_same(literal, x)
        assert np.asarray(literal).ctypes.data == x.ctypes.data


def test_unaligned_and_empty_arrays_and_other_buffers():
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1)
    assert_same(xl.asliteral(unaligned, copy=False).convert("f16"), X.ravel().astype(np.float16))
    assert str(xl.asliteral(X[:0, ::2], copy=False).shape) == "f32[0,4]{1,0}"
    assert str(xl.asliteral(X[:, None]).shape) == "f32[5,1,7]{2,1,0}"
    assert_same(xl.asliteral(array.array("h", [1, 2])), np.int16([1, 2]))


def test_a_literal_is_returned_as_it_is():
    literal = xl.asliteral(X)
    assert xl.asliteral(literal) is literal
    assert not np.shares_memory(np.asarray(xl.asliteral(literal, copy=True)), X)


@pytest.mark.parametrize(
    ("numbers", "element_type", "expected"),
    [
        (True, None, np.True_),
        ([[1, 2]], None, np.int64([[1, 2]])),
        ([2**64 - 1, 1], None, np.uint64([2**64 - 1, 1])),
        ([2**63, 1], None, np.uint64([2**63, 1])),
        ([2**60, 0.5], None, np.float64([2**60, 0.5])),
        (range(2), "u8", np.uint8([0, 1])),
        ([], "s8", np.int8([])),
        (1 + 2**-8 + 2**-40, "bf16", np.array(1.0078125, dtype_of("bf16"))),
        (np.float16(2), None, np.float16(2)),
    ],
)
def test_python_numbers(numbers, element_type, expected):
    literal = xl.asliteral(numbers, element_type=element_type)
    assert_same(literal, expected)
    assert not literal.data.readonly


@pytest.mark.parametrize(
    ("value", "element_type", "message"),
    [
        ([300], "u8", "u8 holds 0 to 255; got 300"),
        ([-9, 0], "s4", "s4 holds -8 to 7; got -9"),
        ([2**64], None, "within 64 bits"),
        ([2**53 + 1, 0.5], None, "exactly"),
        ([[1], [2, 3]], None, "do not form an array"),
        ([1j], "f32", "imaginary"),
        (["a"], None, "expected numbers"),
        ("text", None, "got a str"),
        (None, None, "got a NoneType"),
        (np.zeros(2, "M8[s]"), None, "no element type"),
        (np.ma.masked_less(X, 3), None, "mask"),
    ],
)
def test_what_cannot_be_held_is_refused(value, element_type, message):
    with pytest.raises(xl.Error, match=message):
        xl.asliteral(value, element_type=element_type)


@pytest.mark.parametrize(
    "name", ["bool", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_torch_and_jax(name):
    x = X.astype(dtype_of(name))
    if name != "int64":
        assert_same(xl.asliteral(pytest.importorskip("jax.numpy").asarray(x)), x)
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(x.view(np.uint8)).view(getattr(torch, name))
    assert np.shares_memory(np.asarray(xl.asliteral(tensor.T)), x)
    assert_same(xl.asliteral(tensor.T), x.T)
    assert_same(xl.asliteral(tensor[1:, ::2]), x[1:, ::2])


def test_torch_parameters_and_lazy_views():
    torch = pytest.importorskip("torch")
    assert_same(xl.asliteral(torch.nn.Parameter(torch.from_numpy(X))), X)
    conjugate = torch.tensor([1 + 2j]).conj()
    assert np.asarray(xl.asliteral(conjugate)).tolist() == [1 - 2j]
    assert np.asarray(xl.asliteral(conjugate.imag)).tolist() == [-2]
    assert xl.asliteral(conjugate).data.readonly
    for tensor in torch.empty(2, device="meta"), torch.eye(2).to_sparse():
        with pytest.raises(xl.Error, match=r"host memory|to_dense"):
            xl.asliteral(tensor)
