"""Reduce, reduce-window and select-and-scatter, against XLA:CPU and brute force."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from xlarray.hlo.evaluator.machine.program import SlotProgram

from support import assert_same

# Composing x -> a * x + b is associative but not commutative, so it shows any change of order.
COMPOSE = """
compose {
    a = s32[] parameter(0)  b = s32[] parameter(1)  c = s32[] parameter(2)  d = s32[] parameter(3)
    ac = s32[] multiply(a, c)  bc = s32[] multiply(b, c)  sum = s32[] add(bc, d)
    r = (s32[], s32[]) tuple(ac, sum)
}"""
GREATER_AND_ADD = """
ge { a = f32[] parameter(0)  b = f32[] parameter(1)  r = pred[] compare(a, b), direction=GE }
add { a = f32[] parameter(0)  b = f32[] parameter(1)  r = f32[] add(a, b) }"""


def composed(factors, terms):
    a, b = 1, 0
    for c, d in zip(factors, terms, strict=True):
        a, b = a * int(c) % 2**32, (b * int(c) + int(d)) % 2**32
    return np.uint32([a, b]).view("i4").tolist()


def affine_maps(rng, dimensions):
    factors, terms = rng.integers(0, 50, (2, *dimensions), "i4")
    return 2 * factors + 1, terms, np.int32(1), np.int32(0)


def test_reductions(like_xla, rng):
    def function(x, n):
        floats = [f(x, axes) for f in (jnp.sum, jnp.max, jnp.min) for axes in (0, (1, 2), None)]
        bits = [f.reduce(n, 2) for f in (jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor)]
        searches = jnp.argmax(x, 2), jnp.argmin(n), (n > 0).any(2), (n > -9).all()
        return floats, bits, searches, n.prod(2, "int32"), x[:0].sum(0), x.sum(())

    x = rng.standard_normal((3, 4, 70), "f")
    x[0, 0, 5], x[1, 1, 9] = np.nan, np.inf
    like_xla(function, x, rng.integers(-9, 9, x.shape, "i4") | 1, tolerance=1e-5)


def test_several_arrays_may_each_have_their_own_opcode(like_xla, rng):
    def function(x, y):
        zeros = np.int32(0), np.int32(0)
        own = lax.reduce((x, y), zeros, lambda a, b: (a[0] + b[0], lax.max(b[1], a[1])), (1,))
        mixed = lax.reduce((x, y), (np.int32(1), np.int32(0)), times, (1,))
        return own, mixed

    def times(a, b):
        """Of complex integers, which mixes the arrays."""
        return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]

    x, y = rng.integers(0, 99, (2, 3, 50), "i4")
    like_xla(function, 2 * x + 1, 2 * y)


def test_narrow_sums_round_as_xlas_do(like_xla, rng):
    def function(x):
        return [lax.reduce_sum(x[:count], (0,)) for count in (31, 33, 64, 203, 1500)]

    like_xla(function, rng.standard_normal((1500, 5)).astype(jnp.bfloat16))


@pytest.mark.parametrize("count", [2, 100])
def test_zero_is_greater_than_negative_zero(like_xla, count):
    x = np.zeros((4, count), "f")
    x[1], x[2, 0], x[3, 1:] = -0.0, -0.0, -0.0
    like_xla(lambda x: (x.max(1), x.min(1)), x)


@pytest.mark.parametrize("count", [0, 1, 7, 33, 1001])
def test_a_reducer_sees_elements_in_their_order(run, rng, count):
    operands = affine_maps(rng, (count, 2, 3))
    line = "r = (s32[2], s32[2]) reduce(a, b, c, d), dimensions={2,0}, to_apply=compose"
    expected = [composed(*(x[:, i].flat for x in operands[:2])) for i in range(2)]
    assert np.transpose(run(line, *operands, before=COMPOSE)).tolist() == expected


def random_window(rng, dimensions, most_size):
    """Its text, the result's dimensions, and for each window the indices of its real elements."""
    fields, per_axis = [], []
    for length in dimensions:
        size, stride, base, dilation = rng.integers(1, [most_size + 1, 4, 3, 3]).tolist()
        low, high = rng.integers(-2, most_size, 2).tolist()
        fields.append((size, stride, f"{low}_{high}", base, dilation))
        real = {low + at * base: at for at in range(length)}
        end, span = low + (length - 1) * base + 1 + high, (size - 1) * dilation + 1
        starts = range(0, end - span + 1, stride)
        per_axis.append(
            [[real[p] for p in range(s, s + span, dilation) if p in real] for s in starts]
        )
    keys = "size", "stride", "pad", "lhs_dilate", "rhs_dilate"
    columns = zip(keys, zip(*fields, strict=True), strict=True)
    text = " ".join(f"{key}={'x'.join(map(str, values))}" for key, values in columns)
    windows = [list(itertools.product(*each)) for each in itertools.product(*per_axis)]
    return f"window={{{text}}}", [*map(len, per_axis)], windows


@pytest.mark.parametrize(("dimensions", "most_size"), [((6, 7), 3), ((20, 15), 10), ((150,), 70)])
def test_windows_skip_padding_and_holes(run, rng, dimensions, most_size):
    for _ in range(12):
        operands = affine_maps(rng, dimensions)
        window, counts, windows = random_window(rng, dimensions, most_size)
        line = (
            f"r = (s32{counts}, s32{counts}) reduce-window(a, b, c, d), {window}, to_apply=compose"
        )
        results = np.stack(run(line, *operands, before=COMPOSE), -1).reshape(-1, 2)
        expected = [composed(*([x[i] for i in each] for x in operands[:2])) for each in windows]
        assert results.tolist() == expected, window


@pytest.mark.parametrize(("dimensions", "most_size"), [((6, 7), 3), ((20, 15), 10)])
def test_select_and_scatter_picks_the_first_greatest_element(run, rng, dimensions, most_size):
    for _ in range(12):
        window, counts, windows = random_window(rng, dimensions, most_size)
        x, source = (rng.integers(0, 6, each).astype("f") for each in (dimensions, counts))
        expected = np.full_like(x, 100)
        for indices, value in zip(windows, source.flat, strict=True):
            if indices:
                expected[max(indices, key=x.__getitem__)] += value
        line = (
            f"r = f32{[*dimensions]} select-and-scatter(a, b, c), {window}, select=ge, scatter=add"
        )
        assert_same(run(line, x, source, np.float32(100), before=GREATER_AND_ADD), expected)


def test_pooling_its_gradient_and_cumulative_sums(like_xla, rng):
    def pooled(x):
        return lax.reduce_window(x, -np.inf, lax.max, (2, 3), (2, 2), "SAME")

    def function(x):
        dilated = lax.reduce_window(
            x, 0.0, lax.add, (2, 3), (1, 2), [(1, 0), (2, 2)], (2, 1), (1, 3)
        )
        gradient = jax.grad(lambda x: (pooled(x) ** 2).sum())(x)
        return pooled(x), gradient, dilated, x.cumsum(1), lax.cummax(x, 0, reverse=True)

    like_xla(function, rng.standard_normal((7, 90), "f"), tolerance=1e-5)


def by_sign(x, kind):
    return jnp.zeros(2, kind).at[(x > 0) * 1].add(x.astype(kind))


@pytest.mark.parametrize(
    "function",
    [
        jnp.argmax,
        jnp.cumsum,
        jnp.argsort,
        partial(by_sign, kind="f"),
        partial(by_sign, kind="bfloat16"),
    ],
    ids=["reduce", "reduce-window", "sort", "scatter", "narrow scatter"],
)
def test_a_body_runs_on_whole_arrays(like_xla, rng, monkeypatch, function):
    runs, original = [], SlotProgram.run
    monkeypatch.setattr(SlotProgram, "run", lambda *given: runs.append(1) or original(*given))
    like_xla(function, rng.integers(-99, 99, 20_000).astype(float), tolerance=1e-12, emitters=True)
    assert len(runs) < 1000
