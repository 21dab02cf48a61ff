"""The peak of small modules, worked out by hand. test_fresh_dumps.py compares with XLA's."""

import jax
import jax.numpy as jnp
import pytest

import xlarray as xl
from xlarray import hlo

K = "f32[256]"  # a kibibyte
MAKE = 'custom_call_target="f"'
OVER_OPERAND = "output_to_operand_aliasing={{}: (0, {})}"


def scheduled(body, header="", before=""):
    entry = f"ENTRY main {{ x = {K} parameter(0)\n{body} }}"
    return hlo.parse(f"HloModule m, is_scheduled=true{header}\n{before}\n{entry}")


@pytest.mark.parametrize(
    ("body", "kibibytes"),
    [
        (f"a = {K} negate(x)  b = {K} sine(a)  c = {K} custom-call(b), {MAKE}", 3),
        (
            f"a = {K} negate(x)  b = {K} sine(a)  c = {K} cosine(b)  d = {K} custom-call(), {MAKE}",
            2,
        ),
        (f"a = {K} negate(x)  b = {K} reverse(a), dimensions={{0}}", 3),
        (f"a = {K} negate(x)  b = {K} sine(a)  c = {K} add(a, b)", 3),
        (f"a = {K} negate(x)  b = f32[16,16] bitcast(a)  c = ({K}, f32[16,16]) tuple(a, b)", 2),
        (
            f"a = {K} copy(x)  b = {K} custom-call(a), {MAKE}, {OVER_OPERAND}",
            2,
        ),
        (
            f"a = {K} negate(x)  s = ({K}, f32[512]) all-gather-start(a) "
            f"b = {K} sine(x)  c = f32[512] all-gather-done(s)",
            5,
        ),
    ],
    ids=["chain", "in place", "reversed", "read twice", "views", "aliased", "in flight"],
)
def test_peaks(body, kibibytes):
    assert hlo.memory(scheduled(body)).peak_bytes == 1024 * kibibytes


def test_each_call_of_a_computation_counts_beside_what_is_live_then():
    before = f"""wide {{ p = {K} parameter(0)  w = f32[1024] custom-call(p), {MAKE}
        ROOT r = {K} custom-call(w), {MAKE} }}"""
    body = f"a = {K} call(x), to_apply=wide  b = {K} call(x), to_apply=wide  c = {K} add(a, b)"
    found = hlo.memory(scheduled(body, before=before))
    assert [each.instruction.name for each in found.buffers] == ["w", "x", "r", "r"]


def test_calls_that_multiply_are_refused_at_once():
    levels = [f"f0 {{ p = {K} parameter(0) }}"] + [
        f"f{n + 1} {{ p = {K} parameter(0) "
        f"a = {K} call(p), to_apply=f{n}  b = {K} call(a), to_apply=f{n} }}"
        for n in range(40)
    ]
    with pytest.raises(xl.Error, match="at most 5,000,000"):
        hlo.memory(scheduled(f"y = {K} call(x), to_apply=f40", before="\n".join(levels)))


def test_memory_spaces_and_padding():
    found = hlo.memory(
        scheduled(f"""
        host = f32[1024]{{0:S(5)}} custom-call(x), {MAKE}
        y = f32[8,32]{{1,0:T(8,128)}} custom-call(host), {MAKE},
          metadata={{source_file="a.py" source_line=3}}""")
    )
    assert (found.peak_bytes, found.padding_bytes) == (5 * 1024, 3 * 1024)
    assert [(use.memory_space, use.peak_bytes) for use in found.other_spaces] == [(5, 4096)]
    assert found.to_dict()["lines"][0] == {
        "source": "a.py:3", "byte_size": 4096, "padding_bytes": 3072, "buffer_count": 1,
    }  # fmt: skip
    assert "3.00 KiB (60%) of that is padding" in str(found)
    assert "Peak of host memory S(5)" in str(found)


def test_donations_give_the_peak_that_they_promise():
    def step(state, kept, rate):
        return jax.tree.map(lambda w: w - rate * jnp.tanh(w), state), jnp.cumsum(kept)[::-1] + kept[
            0
        ]

    def peak(**options):
        arrays = [jax.ShapeDtypeStruct((size,), "f4") for size in (4000, 5000, 10)]
        lowered = jax.jit(step, **options).lower({"a": arrays[0], "b": arrays[1]}, arrays[2], 0.5)
        return hlo.memory(hlo.parse(lowered.compile()))

    before = peak()
    names = list({each.argument: None for each in before.donations})
    assert names[0] == "state"
    assert 'donate_argnames=["state"' in str(before)
    assert peak(donate_argnames=names).peak_bytes == pytest.approx(
        before.donated_peak_bytes, abs=100
    )
    assert before.donated_peak_bytes < before.peak_bytes - 35_000


def test_an_argument_that_is_read_after_the_result_is_made_is_not_worth_donating():
    body = (
        f"y = {K} negate(x)  z = f32[] custom-call(x, y), {MAKE}  ROOT r = ({K}, f32[]) tuple(y, z)"
    )
    assert hlo.memory(scheduled(body)).donations == ()


def test_an_unscheduled_module_does_not_update_its_arguments():
    body = "y = f32[256] dynamic-update-slice(x, f32[1] constant({1}), s32[] constant(0))"
    found = hlo.memory(hlo.parse(f"main {{ x = {K} parameter(0)  {body} }}"))
    assert (found.peak_bytes, found.constant_bytes) == (2048, 8)
    assert "rough guide" in str(found)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ b, jnp.tanh(b)),
        lambda a, b: (b * 2, a.at[0].set(1)),
        lambda a, b: (a.at[0].set(1), b + 1),
        lambda a, b: (b.at[0].set(1), a.at[1].set(2)),
    ],
)
def test_advised_donations_save_what_they_promise(function):
    def use(**options):
        x = jnp.ones((256, 256), "f4")
        return hlo.memory(hlo.parse(jax.jit(function, **options).lower(x, x).compile()))

    before = use()
    after = use(donate_argnames=[each.argument for each in before.donations])
    assert after.peak_bytes == before.donated_peak_bytes


def test_an_asynchronous_update_is_in_place():
    module = scheduled(
        f"a = f32[1024] custom-call(), {MAKE}  i = s32[] constant(0)"
        f"s = ((f32[1024], {K}, s32[]), f32[1024]) dynamic-update-slice-start(a, x, i) "
        "d = f32[1024] dynamic-update-slice-done(s)"
    )
    assert hlo.memory(module).peak_bytes == 5 * 1024


def test_an_operand_that_feeds_two_results_of_a_fusion_keeps_its_memory():
    pair = f"({K}, {K})"
    fused = f"f {{ p = {K} parameter(0)  n = {K} sine(p)  m = {K} abs(p)  t = {pair} tuple(n, m) }}"
    module = scheduled(f"a = {K} negate(x)  b = {pair} fusion(a), kind=kLoop, calls=f", "", fused)
    assert hlo.memory(module).peak_bytes == 4 * 1024


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = f32[?] custom-call(), " + MAKE, "unbounded"),
        (f"y = {K} all-gather-start(x), dimensions={{0}}", "must be a tuple"),
        (f"y = {K} ragged-all-to-all(x)", "number of operands"),
    ],
)
def test_what_has_no_peak_is_refused(body, cause):
    with pytest.raises(xl.Error, match=cause):
        hlo.memory(scheduled(body))
