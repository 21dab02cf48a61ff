"""What `explain` says of plain copies, loops, fusions and layers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from xlarray import hlo

TABLE = np.arange(64 * 32, dtype="f4").reshape(64, 32) % 5
ROWS, AT = TABLE[:4], np.int32(3)


def causes(function, *arguments, **options):
    explanation = hlo.explain(hlo.parse(jax.jit(function, **options).lower(*arguments).compile()))
    return [each for each in explanation.movements if each.kind == "plain" and each.byte_size > 999]


def put(table, rows, at):
    return lax.dynamic_update_slice(table, rows, (at, 0))


def in_a_loop(table, rows, at):
    return lax.fori_loop(0, at, lambda i, table: put(table, rows * i, i), table)


@pytest.mark.parametrize(
    "function",
    [
        put,
        in_a_loop,
        lambda table, rows, at: table.at[at + jnp.arange(4) ** 2].add(rows),
        lambda table, rows, at: (table, -rows),
    ],
)
def test_donating_as_advised_removes_the_copy(function):
    (found,) = causes(function, TABLE, ROWS, AT)
    assert found.cause == "not donated"
    name = re.fullmatch(r'Donate it with jax.jit\(f, donate_argnames="(\w+)"\).', found.advice)[1]
    assert causes(function, TABLE, ROWS, AT, donate_argnames=name) == []


def test_a_donation_needs_a_result_to_go_to():
    (found,) = causes(lambda table, *rest: in_a_loop(table, *rest).sum(), TABLE, ROWS, AT)
    assert found.advice.startswith("Return its updated value too")

    def advised(table, *rest):
        return (new := in_a_loop(table, *rest)).sum(), new

    assert causes(advised, TABLE, ROWS, AT, donate_argnames="table") == []


@pytest.mark.parametrize("donated", [(), (0,)])
def test_an_old_value_that_is_still_needed(donated):
    def update(uses_old):
        def function(table, rows, at):
            new = put(table, rows, at)
            return new, jnp.tanh(rows @ new.T) @ (table if uses_old else new)

        return function

    found = causes(update(True), TABLE, ROWS, AT, donate_argnums=donated)
    assert {each.cause for each in found} == {"still needed"}
    assert causes(update(False), TABLE, ROWS, AT, donate_argnums=0) == []


def test_a_constant_and_a_duplicate():
    assert [each.cause for each in causes(lambda *rest: put(TABLE, *rest), ROWS, AT)] == [
        "constant"
    ]
    assert causes(put, TABLE, ROWS, AT, donate_argnums=0) == []
    assert [each.cause for each in causes(lambda x: (x @ x.T,) * 2, TABLE)] == ["duplicate"]
    assert causes(lambda x: x @ x.T, TABLE) == []


def scheduled(body, before="", header=", is_scheduled=true"):
    return hlo.parse(
        f"HloModule m{header}\n{before}\nENTRY main {{ x = f32[8,8] parameter(0)\n{body} }}"
    )


ADD = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }"
TURN = "t = f32[8,8] transpose(p), dimensions={1,0}"


@pytest.mark.parametrize(
    ("inside", "result", "moved"),
    [
        (TURN, "f32[8,8]", 256),
        (f"{TURN}  h = bf16[8,8] convert(t)", "bf16[8,8]", 128),
        (
            f"{TURN}  u = f32[8,8] transpose(p), dimensions={{1,0}}  s = f32[8,8] add(t, u)",
            "f32[8,8]",
            256,
        ),
        (
            f"{TURN}  r = f32[8] reduce(t, f32[] constant(0)), dimensions={{0}}, to_apply=add",
            "f32[8]",
            0,
        ),
        (f"{TURN}  s = f32[1,8] slice(t), slice={{[0:1], [0:8]}}", "f32[1,8]", 0),
        ("n = f32[8,8] negate(p)  c = f32[8,8] copy(n)", "f32[8,8]", 0),
    ],
)
def test_a_fusion_is_charged_only_for_what_it_writes(inside, result, moved):
    fused = f"{ADD} fused {{ p = f32[8,8] parameter(0)  {inside} }}"
    explanation = hlo.explain(scheduled(f"y = {result} fusion(x), kind=kLoop, calls=fused", fused))
    assert sum(each.byte_size for each in explanation.movements) == moved


def test_layers_are_one_finding():
    lines = [
        f"""w.{n} = f32[8,8]{{0,1}} parameter({n})  copy.{n} = f32[8,8] copy(w.{n})
        dot.{n} = f32[8,8] dot(x, copy.{n}),
          lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"""
        for n in range(1, 13)
    ]
    explanation = hlo.explain(scheduled("\n".join(lines)))
    assert len(explanation.movements) == 12
    assert str(explanation).count("because") == 1
    assert "copy.2, copy.3, copy.4 and 8 more. Together: 3.00 KiB" in str(explanation)


@pytest.mark.parametrize(
    ("config", "total", "runs"),
    [
        (
            '{"known_trip_count":{"n":"8"}}',
            "at most 2.00 KiB (2,048 bytes) over all runs",
            "at most 8 times",
        ),
        ("{}", "at most 256 bytes, counting one trip", "at most once on each trip of a loop"),
    ],
)
def test_totals_count_trips_and_admit_branches(config, total, runs):
    before = f"""turn {{ p = f32[8,8] parameter(0)  {TURN} }}
        keep {{ p = f32[8,8] parameter(0) }}
        test {{ p = f32[8,8] parameter(0)  on = pred[] constant(true) }}
        step {{ p = f32[8,8] parameter(0)  on = pred[] constant(true)
          c = f32[8,8] conditional(on, p, p), true_computation=turn, false_computation=keep }}"""
    loop = f"y = f32[8,8] while(x), body=step, condition=test, backend_config={config}"
    headline, _, title, *_ = str(hlo.explain(scheduled(loop, before))).splitlines()
    assert total in headline
    assert f"runs {runs}" in title


def test_the_two_demands_differ_and_have_the_same_axes(rng):
    def layout(rank):
        return ",".join(map(str, rng.permutation(rank)))

    sizes = ["4,6,2", "24,2", "2,2,12", "4,1,12", "2,2,3,2,2", "6,8"]
    for _ in range(200):
        old, new = rng.choice(sizes, 2)
        before, after = (f"f32[{each}]{{{layout(each.count(',') + 1)}}}" for each in (old, new))
        text = f"main {{ x = {before} parameter(0)  y = {after} reshape(x) }}"
        for movement in hlo.explain(hlo.parse(text), as_written=True).movements:
            if (common := movement.dimensions) is None:
                assert all(" on [" in demand.text for demand in movement.demands)
                continue
            values, orders = np.arange(48), []
            for demand, side in zip(
                movement.demands, (movement.before, movement.after), strict=True
            ):
                orders.append([*map(int, re.search(r"is \{([\d,]+)", demand.text)[1].split(","))])
                stated = values.reshape(common).transpose(orders[-1][::-1])
                real = values.reshape(side.dimensions).transpose(side.layout.minor_to_major[::-1])
                assert stated.ravel().tolist() == real.ravel().tolist()
            assert orders[0] != orders[1]


def test_a_copy_that_only_carries_a_sharding_costs_nothing():
    body = """a = f32[8,8] negate(x)  sharding_constraint.1 = f32[8,8] copy(a)
        b = f32[8,8] copy(sharding_constraint.1), metadata={op_name="jit(f)/sharding_constraint"}
        y = f32[8,8] sine(b)"""
    module = scheduled(body, header="")
    assert (hlo.explain(module).movements, hlo.memory(module).peak_bytes) == ((), 512)
    assert len(hlo.explain(scheduled(body)).movements) == 2


def test_a_loops_state_is_padded_once():
    shape = "f32[8,8]{1,0:T(8,128)}"
    before = f"""test {{ p = {shape} parameter(0)  on = pred[] constant(true) }}
        step {{ p = {shape} parameter(0)  n = {shape} negate(p) }}"""
    module = scheduled(
        f"c = {shape} copy(x)  y = {shape} while(c), body=step, condition=test", before
    )
    assert [each.instruction.name for each in hlo.explain(module).paddings] == ["c"]


@pytest.mark.parametrize("simplifies", [False, True])
def test_assigned_layouts_are_trusted_after_a_round_trip(simplifies):
    body = "y = f32[8,8] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    module = hlo.assign_layouts(
        scheduled(body, header=", entry_computation_layout={(f32[8,8]{0,1})->f32[8,8]}")
    )
    again = hlo.explain(hlo.parse(str(hlo.simplify(module) if simplifies else module)))
    assert (again.is_reassigned, again.movements) == (False, ())


@pytest.mark.parametrize("ends", [("{0,1:S(5)}", "{1,0}"), ("{0,1}", "{1,0:S(5)}")])
@pytest.mark.parametrize("body", ["", "y = f32[8,8] copy(x)"])
def test_no_copy_changes_a_layout_on_its_way_to_or_from_the_host(ends, body):
    header = ", entry_computation_layout={{(f32[8,8]{})->f32[8,8]{}}}".format(*ends)
    module = hlo.assign_layouts(scheduled(body, header=header))
    assert str(module.entry.root.shape.layout) == ends[1]
    for op in module.entry.instructions[1:]:
        old, new = op.operands[0].shape.layout, op.shape.layout
        assert old.memory_space == new.memory_space or old.minor_to_major == new.minor_to_major


def test_no_copy_comes_between_a_start_and_its_done():
    body = """s = f32[8,8]{0,1} all-reduce-start(x), to_apply=add, constrain_layout=true
        y = f32[8,8] all-reduce-done(s)"""
    module = hlo.assign_layouts(scheduled(body, ADD, header=""))
    start, done = module.instruction("s"), module.instruction("y")
    assert (done.operands, done.shape) == ((start,), start.shape)


def test_a_mutable_buffer_is_not_copied():
    body = """b = b(f32[8,8]) custom-call(x), custom_call_target="Pin"
        y = f32[8,8] custom-call(b), custom_call_target="Unpin", operand_layout_constraints={f32[8,8]{0,1}}"""  # noqa: E501
    with pytest.raises(ValueError, match="no copy can come between"):
        hlo.assign_layouts(scheduled(body, header=""))


def test_a_donation_that_would_go_to_another_result():
    def function(table, other):
        return other * 2, put(table, ROWS, AT)

    assert "return the updated ones first" in causes(function, TABLE, TABLE)[0].advice
    found = causes(function, TABLE, TABLE, donate_argnames="table")
    assert any("donated to another result" in each.reason for each in found if each.reason)
    assert causes(lambda table, x: function(table, x)[::-1], TABLE, TABLE, donate_argnums=0) == []
