"""Random bits, linear algebra and the other things that JAX leaves to a library."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

import xlarray as xl
from xlarray import hlo


@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm), ids=lambda each: each.name)
def test_random_bits_are_xlas(algorithm, like_xla, rng):
    cases = [
        ((), "u4"),
        ((3, 5), "u4"),
        ((3, 4, 2), "u1"),
        ((7,), "u2"),
        ((3, 3), "u8"),
        ((), "u8"),
    ]

    def function(state):
        return [lax.rng_bit_generator(state, *case, algorithm) for case in cases]

    like_xla(function, np.uint64([rng.integers(2**63), 2**64 - 3]))  # the counter wraps


def test_philox_with_all_of_its_counter(run):
    """A short state has the key for the counter's upper half."""
    line = "y = (u64[{}], u32[9]) rng-bit-generator(a), algorithm=rng_philox"
    _, expected = run(line.format(2), np.uint64([5, 2**64 - 2]))
    state, bits = run(line.format(3), np.uint64([5, 2**64 - 2, 5]))
    assert (state.tolist(), bits.tolist()) == ([5, 1, 6], expected.tolist())


def test_threefry_as_a_gpus_kernel(run, rng):
    from jax.extend.random import threefry2x32_p

    words = rng.integers(0, 2**32, (4, 5), np.uint32)
    lines = 'y = (u32[5], u32[5]) custom-call(a, b, c, d), custom_call_target="cu_threefry2x32_ffi"'
    np.testing.assert_array_equal(run(lines, *words), threefry2x32_p.bind(*words))


@pytest.mark.parametrize("kind", ["f4", "f8", "c8"])
@pytest.mark.slow
def test_lapack(kind, like_xla, rng):
    """Where a sign or a phase is free, the factors are multiplied out again."""

    def adjoint(x):
        return x.conj().mT

    def function(square, tall):
        positive = square @ adjoint(square) + jnp.eye(4)
        values, vectors = jnp.linalg.eigh(positive)
        u, singular, vh = jnp.linalg.svd(tall, full_matrices=False)
        roots, right = jnp.linalg.eig(square)
        return {
            "cholesky": jnp.linalg.cholesky(positive),
            "not positive": jnp.isnan(jnp.linalg.cholesky(-positive)),
            "solve": jnp.linalg.solve(positive, square),
            "lu": lax.linalg.lu(tall),
            "singular": jnp.linalg.det(square * jnp.arange(4)),
            "qr": (jnp.linalg.qr(tall), jnp.linalg.qr(tall, "complete"), jnp.linalg.qr(tall.mT)),
            "eigh": (values, vectors * values[..., None, :] @ adjoint(vectors)),
            "svd": (singular, u * singular[..., None, :] @ vh, abs(jnp.linalg.svd(tall)[2])),
            "norm": jnp.linalg.norm(tall, 2, (1, 2)),
            "eig": (jnp.sort(abs(roots)), square @ right - right * roots[..., None, :]),
            "tridiagonal": lax.linalg.tridiagonal_solve(*tall[0, :3], square[0]),
        }

    def drawn(*sizes):
        x = rng.normal(size=(*sizes, 2)) @ [1, 1j]
        return (x if kind == "c8" else x.real).astype(kind)

    like_xla(function, drawn(2, 4, 4), drawn(2, 6, 4), tolerance=1e-9 if kind == "f8" else 2e-3)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_every_triangular_solve(platform, rng):
    """A TPU has opcodes where a CPU calls LAPACK."""
    keys = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"

    def function(a, b):
        options = (dict(zip(keys, map(bool, bits), strict=True)) for bits in np.ndindex((2,) * 5))
        solved = [lax.linalg.triangular_solve(a, b, **each) for each in options]
        return [*solved, jnp.linalg.cholesky(a @ a.conj().T)]

    a, b = (rng.normal(size=(2, 3, 3, 2)) @ [1, 1j] + 3 * np.eye(3)).astype("c8")
    module = hlo.parse(jax.jit(function).trace(a, b).lower(lowering_platforms=(platform,)))
    np.testing.assert_allclose(hlo.evaluate(module, a, b).leaves(), function(a, b), 1e-4, 1e-4)


def test_ragged_dots(rng):
    def function(x, y, sizes):
        product, pull_back = jax.vjp(lambda x, y: lax.ragged_dot(x, y, sizes), x, y)
        return product, *pull_back(product)

    x, y = (rng.normal(size=sizes).astype("f4") for sizes in [(7, 3), (3, 3, 2)])
    arguments = x, y, np.int32([2, 0, 4])
    module = hlo.parse(jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)))
    assert sum(op.opcode == "ragged-dot" for op in module.instructions()) == 3
    for ours, theirs in zip(
        hlo.evaluate(module, *arguments).leaves(), function(*arguments), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4)


@pytest.mark.parametrize("is_reverse", [False, True])
def test_scan(is_reverse, run, rng):
    x, start = rng.integers(0, 9, (3, 4), np.int32), np.int32([1, 2, 3])
    body = """step { x = s32[3] parameter(0)  sum = s32[3] parameter(1)
        new = s32[3] add(x, sum)  ROOT both = (s32[3], s32[3]) tuple(new, new) }"""
    options = (
        f"dimensions={{1}}, num_carries=1, is_reverse={str(is_reverse).lower()}, to_apply=step"
    )
    sums, total = run(f"y = (s32[3,4], s32[3]) scan(a, b), {options}", x, start, before=body)
    order = slice(None, None, -1 if is_reverse else 1)
    np.testing.assert_array_equal(sums, x[:, order].cumsum(1)[:, order] + start[:, None])
    np.testing.assert_array_equal(total, x.sum(1) + start)


def test_the_smallest_fourier_transforms(like_xla, rng):
    def function(x):
        halves = jnp.fft.rfftn(x[:1, :1]), jnp.fft.irfftn(x[:, :1] + 0j, (3, 1))
        return halves, jnp.fft.fft(x[:0] + 0j), jnp.fft.irfft(x + 0j, 9), jnp.fft.ifft(x + 0j, 1)

    like_xla(function, rng.normal(size=(3, 4)), tolerance=1e-12)


def test_a_product_by_cublas(module_of, rng):
    x, y, matrix, vector = (rng.normal(size=s).astype("f4") for s in [(4, 3), (4, 5), (3, 5), 5])
    numbers = {"lhs_contracting_dimensions": ["0"], "rhs_contracting_dimensions": ["0"]}
    config = {
        "alpha_real": 0.5,
        "beta": 1,
        "dot_dimension_numbers": numbers,
        "epilogue": "BIAS_RELU",
    }
    line = f"""y = (f32[3,5], s8[64]) custom-call(a, b, c, d),
        custom_call_target="__cublas$lt$matmul",
        backend_config={json.dumps({"gemm_backend_config": config})}"""
    module = module_of(line, x, y, matrix, vector)
    result, _ = hlo.evaluate(module, x, y, matrix, vector).leaves()
    np.testing.assert_allclose(result, np.maximum(x.T @ y / 2 + matrix + vector, 0), 1e-5, 1e-6)
    assert hlo.flops(module) == 2 * 3 * 4 * 5


def test_a_debug_print_is_skipped_with_a_note():
    def function(x):
        jax.debug.print("{}", x)
        return -x

    compiled = jax.jit(function).lower(1.0).compile()
    with pytest.warns(RuntimeWarning, match="skipped %debug_print"):
        assert hlo.evaluate(hlo.parse(compiled), 2.0)[()] == -2


def test_a_callback_with_a_result_is_not_skipped():
    lowered = jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(np.float32(1))
    with pytest.raises(xl.Error, match="no function is given"):
        hlo.evaluate(hlo.parse(lowered), 1.0)


@pytest.mark.parametrize(
    ("target", "reference"), [("lgamma", scipy.special.gammaln), ("digamma", scipy.special.digamma)]
)
def test_the_special_functions_of_newer_jax(target, reference, run, rng):
    x = np.concatenate([rng.normal(size=99) * 20, [1e-30, 1, 2, -3, 1e30, np.inf, np.nan]])
    found = run(f'y = f64[106] custom-call(a), custom_call_target="cpu_{target}_ffi"', x)
    np.testing.assert_allclose(found, reference(x), rtol=1e-11, atol=1e-14)


def test_the_opcodes_of_newer_jax(run):
    x = np.float32([1 + 2**-12, 8])
    assert run("y = f32[2] fma(a, a, b)", x, np.float32([-1, 1])).tolist() == [2**-11 + 2**-24, 65]
    assert (run("y = f32[2] exp2(a)", x)[1], run("y = f32[2] log2(a)", x)[1]) == (256, 3)


def test_a_tridiagonal_system_that_needs_swaps(rng):
    below, diagonal, above = rng.standard_normal((3, 40), "f4")
    below[0] = diagonal[0] = diagonal[7] = above[-1] = 0
    arguments = below, diagonal, above, rng.standard_normal((40, 2), "f4")
    matrix = np.diag(diagonal) + np.diag(below[1:], -1) + np.diag(above[:-1], 1)
    module = hlo.parse(jax.jit(lax.linalg.tridiagonal_solve).lower(*arguments))
    solved = np.asarray(hlo.evaluate(module, *arguments))
    np.testing.assert_allclose(matrix @ solved, arguments[3], atol=1e-3)
