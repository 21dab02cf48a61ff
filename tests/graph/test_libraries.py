"""Arrays of torch and JAX as sources, indices and targets."""

import ml_dtypes
import numpy as np
import pytest

import xlarray as xl

from support import assert_same


def test_a_view_of_a_tensor_is_a_source_and_a_target(rng):
    torch = pytest.importorskip("torch")
    source = torch.from_numpy(rng.normal(size=(6, 40)).astype(np.float32))
    indices = torch.tensor([5, 0, 2])
    x = (xl.lazy(source.T)[::2, indices] / 3).convert(torch.bfloat16)
    expected = torch.zeros(3, 40, dtype=torch.bfloat16)
    expected[:, 1::2] = (source[indices, ::2] / 3).bfloat16()

    whole = torch.zeros_like(expected)
    out = whole.T[1::2]
    assert x.compute(out=out) is out
    assert torch.equal(whole, expected)
    assert torch.equal(torch.from_dlpack(x), out)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: xl.copyto(x, 5),
        lambda x: xl.copyto(xl.lazy(x)[[1]], 5),
        lambda x: xl.asliteral([5.0, 5.0]).convert("f32", out=x),
    ],
)
def test_autograd_refuses_a_gradient_whose_input_was_written(write):
    torch = pytest.importorskip("torch")
    weight, batch = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * batch).sum()
    write(batch)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_of_inference_mode_is_a_target():
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        target = torch.zeros(2)
    xl.copyto(target, 3)
    assert target.tolist() == [3, 3]


def test_a_tensor_of_one_truth_value_is_no_index():
    torch = pytest.importorskip("torch")
    with pytest.raises(xl.Error, match="an index is made of"):
        xl.lazy([1, 2])[torch.tensor(True)]


def test_a_tensor_that_cannot_be_written_in_place_is_refused():
    torch = pytest.importorskip("torch")
    for target in torch.zeros(1).expand(3), torch.zeros(3, dtype=torch.complex64).conj():
        with pytest.raises(xl.Error, match="the target"):
            xl.copyto(target, 1)
        assert not target.any()


@pytest.mark.parametrize("axes", [(), ("a",), (None, "b"), ("b", "a")], ids=str)
def test_a_jax_array_is_read_from_its_shards(rng, either_budget, axes):
    jax = pytest.importorskip("jax")
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("a", "b"))
    values = rng.normal(size=(60, 100)).astype(ml_dtypes.bfloat16)
    array = jax.device_put(values, jax.NamedSharding(mesh, jax.P(*axes)))

    def chain(x):
        return x[[59, 3, 31], ::-1].T.reshape((30, 10))

    assert_same(chain(xl.lazy(array)) * 2, chain(values.astype(np.float32)) * 2)
    assert xl.lazy(array).hash() == xl.asliteral(values).hash()
    new = values.copy()
    new[[0, 45], [70, 2]] = 100
    assert_same(xl.changes(array, new)[0], np.int64([70, 4502]))
    with pytest.raises(xl.Error, match="target"):
        xl.copyto(array, 0)
