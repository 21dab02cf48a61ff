"""Whose memory and traffic it is."""

import jax
import jax.numpy as jnp
import pytest

from xlarray import hlo
from xlarray.hlo.analysis.op_names import phase_of, scope_of

import training
from training import LAYERS, SCORES_BYTES, WIDTH, line_of


@pytest.mark.parametrize(
    ("op_name", "scope", "phase"),
    [
        ("jit(f)/add", None, None),
        ("state['a/b']", None, None),
        ("jit(f)/update/sub", "update", None),
        ("jit(f)/transpose", None, None),
        ("jit(f)/jvp(net(v2))/h/0/0/x[k=3]/add", "net(v2)/h/0/0/x[k=3]", "forward"),
        ("jit(f)/jvp(head)/jit(log_softmax)/exp", "head", "forward"),
        ("jit(f)/transpose(jvp(jit(take)))/gather", None, "backward"),
        ("jit(f)/jvp(vmap(a))/while/body/closed_call/body/ij,jk->ik/dot", "a/body", "forward"),
        ("jit(f)/cond/branch_1_fun/shard_map/a/psum", "a", None),
        ("jit(f)/transpose(jvp(a))/b/jvp(a)/b/checkpoint/c/mul", "a/b/c", "backward"),
        (
            "jit(f)/transpose(jvp(l_1))/jvp(l_1)/checkpoint/rematted_computation/mlp/tanh",
            "l_1/mlp",
            "rematerialised",
        ),
        ("pjit(f)/jit(main)/jvp(a)/pjit[name=x/y shardings=(None,)]", "a", "forward"),
        ("jit(f)/a/add;jit(f)/transpose(jvp(b))/mul", "a", "backward"),
    ],
)
def test_scopes_and_phases(op_name, scope, phase):
    assert (scope_of(op_name), phase_of(op_name)) == (scope, phase)


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("as_text", [False, True])
def test_saved_scores_are_charged_to_the_softmax(scan, as_text):
    compiled = training.lowered(scan=scan).compile()
    use = hlo.memory(hlo.parse(compiled.as_text() if as_text else compiled))
    largest = use.buffers[0]
    assert (largest.source, largest.function) == (line_of(training.attend, 1), "attend")
    assert largest.caller == f"{line_of(training.block, 3)} in block"
    assert largest.scope.endswith("attention")
    assert bool(largest.stacked_by) == scan
    assert LAYERS * SCORES_BYTES <= use.saved_bytes < use.peak_bytes
    assert {buffer.phase for buffer in use.buffers if buffer.is_saved} == {"forward"}
    fields = use.to_dict()
    assert fields["scopes"][0]["name"] == ("attention" if scan else "layer_*/attention")
    for way in "scopes", "phases", "callers", "lines":
        assert sum(each["byte_size"] for each in fields[way]) == use.peak_bytes


def test_two_scans_of_the_same_shapes_each_keep_their_own_arrays():
    first = jax.named_scope("first")(lambda x, w: (jnp.tanh(x @ w), None))
    second = jax.named_scope("second")(lambda x, w: (jnp.sin(x @ w), None))

    def loss(weights, x):
        x = jax.lax.scan(first, x, weights)[0]
        return jax.lax.scan(second, x, weights)[0].sum()

    lowered = jax.jit(jax.grad(loss)).lower(jnp.ones((8, 4, 4)), jnp.ones((999, 4)))
    buffers = hlo.memory(hlo.parse(lowered.compile())).buffers
    stacks = [each for each in buffers if each.is_saved and each.stacked_by]
    assert {(each.scope, each.stacked_by) for each in stacks} == {
        ("first", line_of(loss, 1)),
        ("second", line_of(loss, 2)),
    }


def test_a_call_that_is_not_yet_inlined_takes_the_phase_of_its_caller():
    use = hlo.memory(hlo.parse(training.lowered(scan=True)))
    assert use.saved_bytes >= LAYERS * SCORES_BYTES


def test_a_combined_all_reduce_is_charged_to_each_of_its_gradients():
    found = hlo.collectives(hlo.parse(training.lowered(devices=4).compile()))
    parts = [part for each in found for part in each.parts]
    assert len(found) < len(parts)
    assert sorted(part.scope for part in parts) == [
        f"layer_{number}/{name}" for number in range(LAYERS) for name in ("attention", "mlp")
    ]
    assert {part.caller for part in parts} == {
        f"{line_of(training.block, offset)} in block" for offset in (2, 6)
    }
    assert {(part.phase, part.sent_bytes) for part in parts} == {("backward", 6 * WIDTH * WIDTH)}


def test_a_caller_lies_outside_installed_libraries():
    module = hlo.parse("""HloModule m, is_scheduled=true
    FileNames 1 "model.py" 2 "/lib/site-packages/layers.py"
    FunctionNames 1 "net.<locals>.<lambda>" 2 "apply" 3 "dense"
    FileLocations 1 {file_name_id=1 function_name_id=1 line=3}
      2 {file_name_id=2 function_name_id=2 line=40} 3 {file_name_id=2 function_name_id=3 line=50}
    StackFrames 1 {file_location_id=1 parent_frame_id=1} 2 {file_location_id=2 parent_frame_id=2}
      3 {file_location_id=3 parent_frame_id=3} 4 {file_location_id=3 parent_frame_id=5}
    ENTRY main {
      x = f32[2] parameter(0)
      y = f32[8] custom-call(x), custom_call_target="f", metadata={stack_frame_id=3}
      z = f32[4] custom-call(y), custom_call_target="f", metadata={stack_frame_id=4}
    }""")
    y, own_parent, _ = hlo.memory(module).buffers
    assert (y.source, y.caller) == ("/lib/site-packages/layers.py:50", "model.py:3 in net")
    assert own_parent.caller is None


def test_a_module_without_source_lines_says_so_and_groups_its_buffers():
    made = "".join(f't{n} = f32[64] custom-call(), custom_call_target="f" ' for n in range(5))
    root = 'y = f32[99] custom-call(t0, t1, t2, t3, t4), custom_call_target="f"'
    use = hlo.memory(hlo.parse(f"HloModule m, is_scheduled=true ENTRY e {{ {made} {root} }}"))
    text = use.to_string(1)
    assert text.startswith("This module has no source lines")
    assert text.splitlines()[-2].split()[:5] == ["1.25", "KiB", "76%", "5", "temporary"]


@pytest.mark.parametrize(
    ("instruction", "sent"),
    [
        ("f32[256] all-gather(x), dimensions={0}, GROUPS", 3 * 256),
        ("f32[16] reduce-scatter(x), dimensions={0}, to_apply=add, GROUPS", 3 * 64),
        ("f32[64] all-reduce(x), to_apply=add, GROUPS", 6 * 64),
        ("f32[64] all-reduce(x), to_apply=add, replica_groups={}", 14 * 32),
        ("f32[64] all-reduce(x), to_apply=add, replica_groups=[8,1]<=[8]", 0),
        ("f32[64] all-to-all(x), dimensions={0}, GROUPS", 3 * 64),
        ("f32[64] collective-broadcast(x), GROUPS", 256),
        ("f32[64] collective-permute(x), source_target_pairs={{0,1}}", 256),
        ("f32[64] collective-permute(x), source_target_pairs={{1,1}}", 0),
    ],
)
def test_what_a_device_sends_around_a_ring(instruction, sent):
    module = hlo.parse(f"""HloModule m, replica_count=8
    add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }}
    ENTRY main {{
      x = f32[64] parameter(0)
      y = {instruction.replace("GROUPS", "replica_groups=[2,4]<=[8]")}
    }}""")
    assert [each.sent_bytes for each in hlo.collectives(module)] == [sent]


def test_shapes_count_the_devices_where_the_header_does_not():
    module = hlo.parse("""e { x = f32[8] parameter(0)
      y = f32[32] all-gather(x), dimensions={0}, replica_groups={} }""")
    assert hlo.collectives(module)[0].sent_bytes == 3 * 32


def test_traffic_is_unknown_until_a_module_is_partitioned():
    lowered = training.lowered(devices=4)
    for module in hlo.parse(lowered), hlo.parse(lowered.as_text("hlo")):
        with pytest.raises(ValueError, match=r"yet to partition.*\.compile\(\)"):
            hlo.collectives(module)
    assert hlo.collectives(hlo.parse(training.lowered())) == []
