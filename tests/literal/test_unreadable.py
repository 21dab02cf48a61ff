"""Foreign arrays whose values are not where they point, by every way in."""

import collections
import ctypes
import types
import warnings

import numpy as np
import pytest

import xlarray as xl
from xlarray import hlo

from support import assert_same

X = np.arange(64, dtype=np.float32).reshape(2, 32)


def ways_in(folder):
    module = hlo.parse("HloModule m ENTRY main { x = f32[2,32] parameter(0) }")

    def filled(x):
        with xl.Client() as client:
            return xl.Array.from_callback("f32[2,32]", client.devices[0], lambda _: x).to_literal()

    return [
        xl.asliteral,
        filled,
        lambda x: xl.device_put(x, xl.Client().devices[0]),
        lambda x: xl.save(folder / "a.safetensors", {"w": x}),
        lambda x: xl.quantize(x, "s8"),
        lambda x: xl.encode(x, "q8_0"),
        lambda x: xl.concatenate([X, x], 0),
        lambda x: xl.Literal("f32[2,32]").copy_from(x),
        lambda x: hlo.evaluate(module, x),
    ]


@pytest.fixture
def refused(tmp_path):
    def check(x, message):
        for call in ways_in(tmp_path):
            with pytest.raises(xl.Error, match=message):
                call(x)
        assert not list(tmp_path.iterdir())

    return check


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these kinds of tensor are prototypes, or deprecated
        yield torch


def test_every_way_in_takes_a_sound_array(tmp_path):
    for call in ways_in(tmp_path):
        call(X)
    assert_same(xl.load(tmp_path / "a.safetensors")["w"], X)


def described(**fields):
    interface = {"version": 3, "shape": X.shape, "typestr": "<f4"} | fields
    return types.SimpleNamespace(__array_interface__=interface)


def test_an_array_interface_is_checked(refused):
    data = X.tobytes()
    assert_same(xl.asliteral(described(data=data)), X)
    assert_same(xl.asliteral(described(data=data, strides=(-128, 4), offset=128)), X[::-1])
    refused(described(data=(0, False)), "cannot read")
    refused([described(data=(0, False))], "cannot read")
    refused(described(data=data, mask=X > 3), "lose its mask")
    for fields in {"data": data[:-1]}, {"offset": 4}, {"strides": (-128, 4)}, {"strides": (132, 4)}:
        refused(described(**{"data": data} | fields), "beyond its buffer")


def test_a_dlpack_tensor_with_a_null_pointer_is_refused(refused):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))

    def export(**_):
        capsule = X.__dlpack__()
        ctypes.c_void_p.from_address(pointer(capsule, b"dltensor")).value = None
        return capsule

    refused(types.SimpleNamespace(__dlpack__=export), "pointer is null")


def test_a_dlpack_capsule_is_used_once(refused):
    capsule = X.__dlpack__()
    producer = types.SimpleNamespace(__dlpack__=lambda **_: capsule)
    assert_same(xl.asliteral(producer), X)
    refused(producer, "used already")


def test_a_list_does_not_hide_a_mask(refused):
    refused([X[0], np.ma.masked_greater(X[1], 40)], "lose its mask")


@pytest.mark.parametrize("kept_bytes", [0, 4, X.nbytes + 12])
def test_storage_that_was_freed_or_shrunk_is_refused(torch, refused, kept_bytes):
    tensor = torch.ones(X.size + 4)[4:].view(X.shape)
    rows = list(tensor)
    negated = tensor._neg_view()
    tensor.untyped_storage().resize_(kept_bytes)
    for given in tensor, negated, rows, collections.deque(rows):
        refused(given, "freed or too short")


def test_the_advice_for_each_kind_of_tensor_gives_its_values(torch, refused):
    plain = torch.tensor(X)
    masked = torch.masked.masked_tensor(plain, plain > 0)
    quantised = torch.quantize_per_tensor(plain, 1, 0, torch.qint8)
    nested = [torch.nested.nested_tensor(list(plain), layout=k) for k in (None, torch.jagged)]
    for tensor, method, arguments in [
        (masked, "to_tensor", [0]),
        (plain.to_sparse(), "to_dense", []),
        (plain.to_sparse_csr(), "to_dense", []),
        (quantised, "dequantize", []),
        *((one, "to_padded_tensor", [0]) for one in nested),
    ]:
        refused(tensor, f"pass x.{method}")
        assert_same(xl.asliteral(getattr(tensor, method)(*arguments)), X)
    refused(zeros := torch._efficientzerotensor(X.shape), "x.clone")
    assert_same(xl.asliteral(zeros.clone()), 0 * X)


def test_tensors_without_values_are_refused(torch, refused):
    from torch._subclasses import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    plain = torch.tensor(X)
    refused(plain.to("meta"), "no values")
    refused(FakeTensorMode().from_tensor(plain), "no values")
    refused(torch.nn.UninitializedParameter(), "lazy")
    refused(TwoTensor(plain, plain.clone()), "its class computes")
    refused(torch._to_functional_tensor(plain), "storage is missing")
    torch.vmap(lambda x: refused(x, "vmap") or x)(plain[None])
    with pytest.raises(xl.Error, match="grad"):
        torch.func.grad(xl.asliteral)(plain)


def test_a_dtensor_is_refused_until_it_is_gathered(torch, refused):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        tensor = DTensor.from_local(torch.tensor(X), init_device_mesh("cpu", (1,)), [Shard(0)])
        refused(tensor, "full_tensor")
        assert_same(xl.asliteral(tensor.full_tensor()), X)
        assert_same(xl.asliteral(tensor.to_local()), X)
    finally:
        torch.distributed.destroy_process_group()


def test_subclasses_and_views_with_storage_are_taken(torch):
    class Tagged(torch.Tensor):
        pass

    plain = torch.tensor(X)
    for tensor in torch.nn.Parameter(plain), plain.as_subclass(Tagged):
        assert np.shares_memory(xl.asliteral(tensor, copy=False), plain.numpy())
    for view in plain[1, -1], plain[:, 3::7].T, plain[1].expand(5, 32), plain[:0], torch.empty(0):
        assert_same(xl.asliteral(view), view.numpy())


def test_jax_arrays_without_values_are_refused(refused):
    jax = pytest.importorskip("jax")
    (deleted := jax.numpy.array(X)).delete()
    refused(deleted, "deleted")
    with pytest.raises(xl.Error, match="key_data"):
        xl.asliteral(jax.random.key(0))
    jax.make_jaxpr(lambda x: refused(x, "traced"))(X)


def test_copy_false_refuses_whatever_makes_a_copy():
    class Careless:
        def __array__(self, dtype=None, copy=None):
            return X.copy()

    class Viewing:
        def __array__(self, dtype=None, copy=None):
            return X[:]

    exports_a_copy = types.SimpleNamespace(
        __dlpack__=lambda **options: X.__dlpack__(**options | {"copy": True})
    )
    array = xl.device_put(X, xl.Client().devices[0])
    for given in array, Careless(), exports_a_copy:
        with pytest.raises(xl.Error, match="leave out copy=False"):
            xl.asliteral(given, copy=False)
        assert_same(xl.asliteral(given), X)
    for given in Viewing(), memoryview(X), described(data=(X.ctypes.data, False)):
        assert np.shares_memory(xl.asliteral(given, copy=False), X)
