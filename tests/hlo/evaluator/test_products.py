"""Dot, convolution and the Fourier transform, against XLA:CPU and exact arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from xlarray.engine import budgets

from support import assert_same, dtype_of, permutation, random_array


def whole_numbers(rng, dimensions, name="f32"):
    """Their sums are exact, in any order."""
    return rng.integers(-4, 5, dimensions).astype(dtype_of(name))


def random_dot(rng):
    batch, summed, *free = (rng.integers(1, 5, rng.integers(3)).tolist() for _ in range(4))
    operands, summed_axes, batch_axes = [], [], []
    for own in free:
        x = whole_numbers(rng, batch + summed + own)
        places = permutation(rng, x.ndim)
        operands.append(np.moveaxis(x, range(x.ndim), places))
        batch_axes.append(places[: len(batch)])
        summed_axes.append(places[len(batch) : len(batch) + len(summed)])
    return operands, (summed_axes, batch_axes)


def test_dots_with_any_axes(like_xla, rng):
    operands, numbers = zip(*(random_dot(rng) for _ in range(15)), strict=True)

    def function(*operands):
        return [lax.dot_general(*pair, each) for pair, each in zip(operands, numbers, strict=True)]

    like_xla(function, *operands, tolerance=1e-9)


def test_dots_of_other_types(like_xla, rng):
    def function(small, narrow, flags, waves):
        return (
            jnp.dot(small, small.T, preferred_element_type="int32"),
            small @ small.T,
            narrow @ narrow.T,
            jnp.dot(narrow, narrow.T, preferred_element_type="f"),
            flags @ flags.T,
            waves @ waves.T,
            narrow[:, :0] @ narrow[:, :0].T,
        )

    small, narrow = random_array(rng, "s8", (4, 300)), whole_numbers(rng, (4, 300), "bf16")
    waves = whole_numbers(rng, (3, 8)).view(np.complex64)
    like_xla(function, small, narrow, rng.random((6, 3)) < 0.4, waves, tolerance=1e-9)


@pytest.mark.parametrize("name", ["s32", "s64", "u64"])
def test_integer_dots_wrap(run, rng, name):
    x, y = random_array(rng, name, (3, 50)), random_array(rng, name, (50, 2))
    line = f"r = {name}[3,2] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
    exact = x.astype(object) @ y.astype(object) % 2**64
    assert_same(run(line, x, y), exact.astype("u8").astype(x.dtype))


def random_convolution(rng):
    rank, groups = int(rng.integers(3)), [1, int(rng.integers(1, 4))]
    feature_groups, batch_groups = rng.permutation(groups).tolist()
    batch, inputs, outputs = rng.integers(1, 3, 3).tolist()
    image = [batch * batch_groups, inputs * feature_groups, *rng.integers(4, 8, rank)]
    kernel = [outputs * max(groups), inputs, *rng.integers(1, 4, rank)]
    places = [permutation(rng, rank + 2) for _ in range(3)]
    operands = [
        np.moveaxis(whole_numbers(rng, sizes), range(rank + 2), own)
        for sizes, own in zip((image, kernel), places, strict=False)
    ]
    options = {
        "window_strides": rng.integers(1, 4, rank).tolist(),
        "padding": rng.integers(-1, 4, (rank, 2)).tolist(),
        "lhs_dilation": rng.integers(1, 3, rank).tolist(),
        "rhs_dilation": rng.integers(1, 3, rank).tolist(),
        "dimension_numbers": lax.ConvDimensionNumbers(*places),
        "feature_group_count": feature_groups,
        "batch_group_count": batch_groups,
    }
    return operands, options


@pytest.mark.parametrize("at_once", [1 << 22, 20], ids=["whole", "in parts"])
def test_convolutions_with_groups_dilation_and_negative_padding(
    like_xla, rng, monkeypatch, at_once
):
    monkeypatch.setattr(budgets, "WINDOW_ELEMENTS", at_once)
    operands, options = zip(*(random_convolution(rng) for _ in range(8)), strict=True)

    def function(*operands):
        cases = zip(operands, options, strict=True)
        return [lax.conv_general_dilated(*pair, **each) for pair, each in cases]

    like_xla(function, *operands, tolerance=1e-9)


def test_the_gradient_of_a_grouped_convolution(like_xla, rng):
    def loss(x, kernel):
        return (
            lax.conv_general_dilated(x, kernel, (2, 1), "SAME", None, (1, 2), None, 2) ** 2
        ).sum()

    x, kernel = whole_numbers(rng, (2, 4, 6, 5)), whole_numbers(rng, (6, 2, 3, 2))
    like_xla(jax.grad(loss, (0, 1)), x, kernel, tolerance=1e-9)


def test_a_reversed_window_makes_a_true_convolution(run, rng):
    x, kernel = whole_numbers(rng, (1, 1, 9)), whole_numbers(rng, (1, 1, 3))
    line = (
        "r = f32[1,1,7] convolution(a, b), window={size=3 rhs_reversal=1}, dim_labels=bf0_oi0->bf0"
    )
    assert (
        run(line, x, kernel)[0, 0].tolist() == np.convolve(x[0, 0], kernel[0, 0], "valid").tolist()
    )


def test_fourier_transforms(like_xla, rng):
    def function(x):
        spectrum = jnp.fft.rfft2(x)
        return spectrum, jnp.fft.irfft2(spectrum, (4, 7)), jnp.fft.fftn(x), jnp.fft.ifft(x, axis=0)

    like_xla(function, rng.standard_normal((3, 4, 7), "f"), tolerance=1e-5)
