"""What `evaluate` takes, gives and refuses, and the memory that it holds."""

import weakref

import numpy as np
import pytest

import xlarray as xl
from xlarray import hlo
from xlarray.hlo.evaluator.machine import arrays
from xlarray.hlo.evaluator.rules import RULES
from xlarray.hlo.opcodes import is_known

from support import assert_same

X = np.arange(6, dtype="f").reshape(2, 3)
FILL = """
more {
    state = (s32[], f32[50]) parameter(0)  i = s32[] get-tuple-element(state), index=0
    end = s32[] constant(50)  r = pred[] compare(i, end), direction=LT
}
step {
    state = (s32[], f32[50]) parameter(0)  i = s32[] get-tuple-element(state), index=0
    old = f32[50] get-tuple-element(state), index=1
    one = s32[] constant(1)  next = s32[] add(i, one)
    number = f32[] convert(next)  piece = f32[1] reshape(number)
    new = f32[50] dynamic-update-slice(old, piece, i)
    r = (s32[], f32[50]) tuple(next, new)
}"""
LOOP = """
    zero = s32[] constant(0)  start = (s32[], f32[50]) tuple(zero, a)
    r = (s32[], f32[50]) while(start), condition=more, body=step"""


def test_every_rule_is_for_a_real_opcode():
    assert all(map(is_known, RULES))


@pytest.mark.parametrize(
    "given",
    [
        X.tolist(),
        np.asfortranarray(X),
        X.astype(">f4"),
        np.repeat(X, 2, 1)[:, ::2],
        np.frombuffer(b"\0" + X.tobytes(), "f", offset=1).reshape(2, 3),
        xl.asliteral(X).relayout("{0,1:T(2,2)}"),
        xl.asliteral(X).to_bounded_dynamic("f32[<=5,3]"),
    ],
    ids=["list", "column-major", "big-endian", "strided", "unaligned", "tiled", "dynamic"],
)
def test_an_argument_may_be_stored_in_any_way(module_of, given):
    assert_same(hlo.evaluate(module_of("r = f32[2,3] negate(a)", X), given), -X)


def test_the_result_is_new_memory_in_the_entry_layout():
    module = hlo.parse("""
        HloModule m, entry_computation_layout={(f32[2,3])->(f32[2,3]{0,1:T(2,2)}, f32[2,3])}
        ENTRY e { a = f32[2,3] parameter(0)  r = (f32[2,3], f32[2,3]) tuple(a, a) }""")
    result = hlo.evaluate(module, X)
    assert result.shape == module.entry_layout.result
    assert not np.shares_memory(result[1], X)
    assert_same(result[0], X)


def test_writing_to_a_result_changes_no_constant(module_of):
    module = module_of("r = s32[2] constant({1, 2})")
    hlo.evaluate(module)[0] = 9
    assert list(hlo.evaluate(module)) == [1, 2]


def test_a_tuple_parameter_takes_a_sequence_or_a_literal(module_of):
    module = module_of(
        "p = (s32[], f32[2,3]) parameter(0)  r = f32[2,3] get-tuple-element(p), index=1"
    )
    for given in (1, X), xl.Literal.from_elements([np.int32(1), X]):
        assert_same(hlo.evaluate(module, given), X)
    with pytest.raises(
        xl.Error, match=r"member 0 of .* parameter 0 \(%p\) must be s32\[\]; got 1.5"
    ):
        hlo.evaluate(module, (1.5, X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([X.T], r"parameter 0 \(%a\) must be f32\[2,3\]; got f32\[3,2\]"),
        ([X.astype(float)], r"must be f32\[2,3\]; got f64\[2,3\]"),
        (["text"], r"parameter 0 \(%a\) must be f32\[2,3\], but"),
        ([], r"takes 1 argument \(%a: f32\[2,3\]\); got 0"),
    ],
)
def test_a_wrong_argument_is_named(module_of, arguments, message):
    with pytest.raises(xl.Error, match=message):
        hlo.evaluate(module_of("r = f32[2,3] negate(a)", X), *arguments)


def test_every_obstacle_is_reported_before_anything_runs(run):
    lines = """
        fine = f32[2,3] negate(a)
        table = f32[99] constant({...})
        noise = f32[2,3] rng(a, a)
        odd = f32[2,3] custom-call(a), custom_call_target="my_kernel"
    """
    seen = []
    with pytest.raises(xl.Error) as refusal:
        run(lines, X, observe=lambda op, value: seen.append(op))
    assert not seen
    for words in "%table: the constant was printed as {...}", "%noise: rng", "%odd", "'my_kernel'":
        assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("r = f32[3,2] negate(a)", r"%r \(negate\): the result must be f32\[2,3\]"),
        ("p = pred[] constant(true)  r = pred[] subtract(p, p)", "%r .* not defined on pred"),
        ("r = f32[2,3] reduce-precision(a), exponent_bits=0, mantissa_bits=1", "%r .* 1 or more"),
        ("r = c64[2,3] fft(a), fft_type=RFFT, fft_length={3}", r"spectrum must be c64\[2,2\]"),
        ("r = f32[<=2,3] copy(a)", "%r: dynamic dimensions"),
        ("r = f32[999999999,999999999] iota(), iota_dimension=0", r"2\*\*48 elements"),
    ],
)
def test_a_wrong_instruction_is_named(run, line, message):
    with pytest.raises(xl.Error, match=message):
        run(line, X)


@pytest.mark.parametrize("depth", [64, 65])
def test_calls_nest_up_to_a_limit(run, depth):
    calls = ["c0 { a = s32[] parameter(0)  r = s32[] negate(a) }"]
    for n in range(1, depth):
        calls.append(f"c{n} {{ a = s32[] parameter(0)  r = s32[] map(a), to_apply=c{n - 1} }}")
    line, before = f"r = s32[] call(a), to_apply=c{depth - 1}", "\n".join(calls)
    if depth == 64:
        assert run(line, np.int32(4), before=before) == -4
    else:
        with pytest.raises(xl.Error, match="at most 64 deep"):
            run(line, np.int32(4), before=before)


CUSTOM = 'r = (f32[2,3], s32[]) custom-call(a), custom_call_target="scale", backend_config="3"'


def test_a_custom_call_runs_the_users_function(run):
    def scale(op, x):
        assert not x.flags.writeable
        return x * op.integer("factor", 1) * int(op.string("backend_config")), x.size

    scaled, size = run(CUSTOM, X, custom_calls={"scale": scale})
    assert_same(scaled, X * 3)
    assert_same(size, np.int32(6))


def test_a_custom_calls_result_is_checked(run):
    with pytest.raises(xl.Error, match=r"'scale' in %r must be f32\[2,3\]; got f32\[3,2\]"):
        run(CUSTOM, X, custom_calls={"scale": lambda op, x: (x.T, 0)})
    with pytest.raises(xl.Error, match="must be callable"):
        run(CUSTOM, X, custom_calls={"scale": 3})


def test_an_observer_sees_each_value_in_its_layout_and_may_keep_it(run):
    seen = []
    run(LOOP, np.zeros(50, "f"), before=FILL, observe=lambda *pair: seen.append(pair))
    assert all(value.shape == op.shape for op, value in seen)
    buffers = [np.asarray(value) for op, value in seen if op.name == "new"]
    assert [np.count_nonzero(each) for each in buffers] == list(range(1, 51))
    assert not any(each.flags.writeable for each in buffers)


def test_a_loop_fills_its_buffer_in_place_but_never_an_argument(run, monkeypatch):
    sizes, original = [], arrays.empty
    monkeypatch.setattr(
        arrays, "empty", lambda row, size: sizes.append(size) or original(row, size)
    )
    x = np.zeros(50, "f")
    assert run(LOOP, x, before=FILL)[1].tolist() == list(range(1, 51))
    assert sizes.count((50,)) == 1
    assert not x.any()


def test_an_update_spares_what_still_sees_the_old_values(run):
    lines = """
        own = f32[6] concatenate(a, a), dimensions={0}
        view = f32[2,3] reshape(own)
        zero = s32[] constant(0)  negated = f32[3] negate(a)
        new = f32[6] dynamic-update-slice(own, negated, zero)
        r = (f32[2,3], f32[6]) tuple(view, new)
    """
    view, new = run(lines, np.float32([1, 2, 3]))
    assert (view.tolist(), new.tolist()) == ([[1, 2, 3]] * 2, [-1, -2, -3, 1, 2, 3])


def test_a_value_is_freed_after_its_last_use(run):
    watched, alive = [], []

    def look(op, x):
        alive.append(sum(each() is not None for each in watched))
        watched.append(weakref.ref(x.base))
        return x

    call = 'v{} = f32[2,3] custom-call(v{}), custom_call_target="look"'
    lines = ["v0 = f32[2,3] negate(a)", *(call.format(n + 1, n) for n in range(5))]
    run("\n".join(lines), X, custom_calls={"look": look})
    assert alive == [0] * 5
    kept = "r = (f32[2,3], f32[2,3]) tuple(v0, v5)"
    run("\n".join([*lines, kept]), X, custom_calls={"look": look})
    assert alive[5:] == [0, 1, 1, 1, 1]
