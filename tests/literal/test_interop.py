import base64
import ctypes
import gc
import pickle

import numpy as np
import pytest

import xlarray as xl

from support import assert_same, dtype_of

X = np.arange(1, 7).reshape(2, 3)
NAMES = ["pred", "s8", "u16", "f16", "bf16", "f32", "f8e4m3fn", "f8e5m2fnuz", "f8e8m0fnu", "c64"]


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


@pytest.mark.parametrize("name", [*NAMES, "f8e3m4", "f8e4m3b11fnuz"])
def test_dlpack_out_and_in_shares_memory(name):
    x = X.astype(dtype_of(name)).T
    result = np.asarray(xl.asliteral(OnlyDlpack(xl.asliteral(x))))
    assert_same(result, x)
    assert np.shares_memory(result, x)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_jax_and_torch_take_our_memory(name):
    a, expected = xl.asliteral(X).convert(name), X.astype(dtype_of(name))
    address = np.asarray(a).ctypes.data
    array = pytest.importorskip("jax.dlpack").from_dlpack(a)
    assert array.unsafe_buffer_pointer() == address
    assert_same(array, expected)

    torch = pytest.importorskip("torch")
    tensor = torch.from_dlpack(a)
    del a, array
    gc.collect()
    assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, expected.dtype.name), address)
    assert tensor.view(torch.uint8).numpy().tobytes() == expected.tobytes()


def test_read_only_memory_is_copied_or_refused():
    memory = bytes([1, 2])
    a = xl.Literal.from_buffer(memory, "u8[2]")
    np.from_dlpack(a)[0] = 9
    assert list(memory) == [1, 2]
    with pytest.raises(BufferError, match=r"use np\.asarray"):
        np.from_dlpack(a, copy=False)


def test_torch_is_not_given_memory_that_a_write_would_crash_on(tmp_path):
    torch = pytest.importorskip("torch")
    np.save(tmp_path / "a.npy", X)
    mapped = xl.asliteral(np.load(tmp_path / "a.npy", mmap_mode="r"))
    for a in mapped, xl.asliteral(np.asarray(mapped)), xl.Literal.from_buffer(b"12", "u8[2]"):
        with pytest.raises(BufferError, match="leave out copy=False"):
            torch.from_dlpack(a, copy=False)
    assert torch.from_dlpack(mapped).mul_(2).tolist() == (2 * X).tolist()
    assert torch.from_dlpack(xl.asliteral(X[:, ::2]), copy=False).tolist() == X[:, ::2].tolist()


def test_a_copy_is_flagged():
    def flags(a, copy):
        capsule = a.__dlpack__(max_version=(1, 0), copy=copy)
        find = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = find(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        return ctypes.c_uint64.from_address(address + 24).value

    dense, tiled = xl.asliteral(X), xl.asliteral(X).relayout("{1,0:T(2,2)}")
    assert [flags(dense, None), flags(dense, True), flags(tiled, None)] == [0, 2, 2]


def test_torchs_pairs_of_fp4():
    torch = pytest.importorskip("torch")
    stored = torch.tensor([[0x21, 0xF7], [0x9C, 0x05]], dtype=torch.uint8)
    pairs, values = stored.view(torch.float4_e2m1fn_x2), [[0.5, 1, 6, -6], [-2, -0.5, 3, 0]]
    a = xl.asliteral(pairs, copy=False)
    assert np.asarray(a.convert("f32")).tolist() == values
    assert np.asarray(xl.asliteral(pairs[:, 1:], element_type="f32")).tolist() == [[6, -6], [3, 0]]
    assert torch.from_dlpack(a).data_ptr() == stored.data_ptr()
    unpacked = xl.asliteral(np.asfortranarray(values)).convert("f4e2m1fn")
    assert torch.from_dlpack(unpacked).dtype == torch.float4_e2m1fn_x2
    assert torch.equal(torch.from_dlpack(unpacked).view(torch.uint8), stored)
    with pytest.raises(BufferError, match="rows must be even"):
        torch.from_dlpack(xl.Literal("f4e2m1fn[2,3]"))


def test_what_dlpack_cannot_describe():
    tiled = xl.asliteral(X).relayout("{1,0:T(2,2)}")
    assert_same(np.from_dlpack(tiled), X)
    for call in (
        lambda: np.from_dlpack(tiled, copy=False),
        lambda: np.from_dlpack(tiled.convert("s4")),
        lambda: tiled.__dlpack__(dl_device=(2, 0)),
    ):
        with pytest.raises(BufferError) as caught:
            call()
        assert isinstance(caught.value, xl.Error)


def test_pickle_sends_memory_out_of_band():
    tree = xl.Literal.from_elements([xl.Literal("bf16[100,100]{0,1}"), xl.Literal("token[]"), X])
    buffers = []
    data = pickle.dumps(tree, 5, buffer_callback=buffers.append)
    result = pickle.loads(data, buffers=buffers)
    assert (result, result.shape, len(buffers)) == (tree, tree.shape, 2)
    assert len(data) < 500
    assert np.shares_memory(np.asarray(result[2]), X)


def test_a_stored_pickle_still_opens():
    data = base64.b64decode(
        "gASVnAEAAAAAAACMCGJ1aWx0aW5zlIwHZ2V0YXR0cpSTlIwXeGxhcnJheS5saXRlcmFsLmxpdGVyYWyUjAdMaXRl"
        "cmFslJOUjA1mcm9tX2VsZW1lbnRzlIaUUpRoAmgFjAtmcm9tX2J1ZmZlcpSGlFKUjAhidWlsdGluc5SMCWJ5dGVh"
        "cnJheZSTlEMCBQCUhZRSlIwKczhbPD0yXXswfZSGlFKUSwGFlGJoBYwHdG9rZW5bXZSFlFKUhpSFlFKUaAKME3hs"
        "YXJyYXkuc2hhcGUuc2hhcGWUjAVTaGFwZZSTlGgGhpRSlIwJZnVuY3Rvb2xzlIwHcGFydGlhbJSTlGgehZRSlCho"
        "Hil9lIwMZHluYW1pY19heGVzlEsAhZRzTnSUYowbeGxhcnJheS5zaGFwZS5lbGVtZW50X3R5cGVzlIwNUHJpbWl0"
        "aXZlVHlwZZSTlEsLhZRSlEsChZSMFHhsYXJyYXkuc2hhcGUubGF5b3V0lIwGTGF5b3V0lJOUKYGUXZQoSwCFlEsE"
        "hZSFlEsBSyBLAEsAZWKHlFKUhZSFlFKUhpQu"
    )
    literal, shape = pickle.loads(data)
    assert literal.to_string(oneline=True) == "( s8[<=2](1) {5}, token )"
    assert shape == xl.Shape.parse("(f32[<=2]{0:T(4)E(32)})")


def test_what_load_gives_for_a_proto_pickles_with_its_values(tmp_path):
    xl.save(tmp_path / "x.pb", X)
    assert_same(pickle.loads(pickle.dumps(xl.load(tmp_path / "x.pb")))["x"], X)
