"""Partitioned modules, against what XLA computes on each of eight devices."""

import gc
import os
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xlarray as xl
from xlarray import hlo

SIZES = {"x": 4, "y": 2, ("x", "y"): 8, ("y", "x"): 8}
ADD = "add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }"
GLOBAL = "channel_id=1, use_global_device_ids=true"


@pytest.fixture(scope="module")
def mesh():
    return Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("x", "y"))


def random_step(rng, depth=0):
    """A function from an s32[8,8] to another, inside a shard_map."""
    axes = list(SIZES)[rng.integers(len(SIZES))]
    size, (one, other) = SIZES[axes], rng.integers(2, size=2).tolist()
    order = rng.permutation(size).tolist()
    pairs = list(enumerate(order))[: rng.integers(1, size + 1)]

    def gathered(x):
        part = lax.slice_in_dim(x, 0, 8 // size, axis=one)
        return lax.all_gather(part, axes, axis=one, tiled=True)

    def scattered(x):
        part = lax.psum_scatter(x, axes, scatter_dimension=one, tiled=True)
        return jnp.concatenate([part] * size, one)

    steps = [
        gathered,
        scattered,
        lambda x: lax.psum(x, axes) - x,
        lambda x: sum(lax.pmax((x, x.T), axes)) + x,
        lambda x: lax.all_to_all(x, axes, one, other, tiled=True).reshape(8, 8),
        lambda x: lax.ppermute(x, tuple(sorted(axes)), pairs) + x.T,
        lambda x: x * (1 + lax.axis_index(axes)) % 101,
        # Devices go their own ways in these two, but meet nobody there.
        lambda x: lax.cond(x[0, 0] % 2 == 0, jnp.flipud, jnp.negative, x),
        lambda x: lax.fori_loop(0, lax.axis_index(axes), lambda i, x: x.at[i].add(i), x),
    ]
    if depth < 2:
        first, second = (random_step(rng, depth + 1) for _ in range(2))
        steps += [
            lambda x: lax.fori_loop(0, 3, lambda _, x: first(x) % 1009, x),
            lambda x: lax.cond(lax.psum(x[0, 0], ("x", "y")) % 2 == 0, first, second, x),
            lambda x: jax.jit(second)(first(x)),
        ]
    return steps[rng.integers(len(steps))]


def shards_of(array, mesh):
    held = {shard.device: np.asarray(shard.data) for shard in array.addressable_shards}
    return [held[device] for device in mesh.devices.flat]


@pytest.mark.parametrize("number", range(12))
@pytest.mark.slow
def test_random_shard_maps(number, mesh, rng):
    steps = [random_step(rng) for _ in range(4)]
    spec = [P("x", "y"), P("y", "x"), P(("y", "x"))][number % 3]

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    def function(x):
        for step in steps:
            x = step(x)
        return x

    sizes = [8 * SIZES.get(axes, 1) for axes in (*spec, None)[:2]]
    whole = rng.integers(-50, 50, sizes, np.int32)
    x = jax.device_put(whole, NamedSharding(mesh, spec))
    lowered = jax.jit(function, keep_unused=True).lower(x)
    compiled = lowered.compile({"xla_backend_optimization_level": 0})
    expected = compiled(x)
    for module in hlo.parse(compiled), hlo.parse(compiled.as_text()):
        results = hlo.evaluate_sharded(module, shards_of(x, mesh))
        np.testing.assert_array_equal([*map(np.asarray, results)], shards_of(expected, mesh))
    for module in hlo.parse(lowered), hlo.parse(lowered.as_text("hlo")):
        np.testing.assert_array_equal(hlo.evaluate(module, whole), expected)


@pytest.mark.parametrize("shardy", [True, False])
def test_shard_maps_over_some_axes_and_inside_each_other(shardy, mesh, rng):
    def inner(x):
        return lax.psum(x, "y") * 2

    def outer(x):
        summed = jax.shard_map(inner, in_specs=P(None, "y"), out_specs=P(), axis_names={"y"})(x)
        return lax.ppermute(summed, "x", [(0, 1), (1, 2), (2, 3), (3, 0)])

    function = jax.shard_map(outer, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    x = rng.integers(0, 9, (8, 6), np.int32)
    jax.config.update("jax_use_shardy_partitioner", shardy)
    try:
        module = hlo.parse(jax.jit(lambda x: function(x) + 1).lower(x))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    expected = np.roll(2 * (x[:, :3] + x[:, 3:]), 2, 0) + 1
    np.testing.assert_array_equal(hlo.evaluate(module, x), expected)


@pytest.fixture(scope="module")
def layer(mesh):
    def step(w, x):
        return jnp.tanh(x @ w), {"total": x.sum()}

    w, x = (np.random.default_rng(0).normal(size=s).astype("f4") for s in [(8, 6), (4, 8)])
    specs = [NamedSharding(mesh, spec) for spec in (P("y"), P("x", "y"))]
    compiled = jax.jit(step, in_shardings=specs).lower(w, x).compile()
    return compiled, w, x


def test_arrays_give_arrays_with_the_results_shardings(layer):
    compiled, w, x = layer
    with xl.Client(num_devices=8) as client:
        ours = xl.Mesh(client.devices, {"x": 4, "y": 2})
        placed = (
            xl.device_put(w, xl.NamedSharding(ours, ["y"])),
            xl.device_put(x, xl.NamedSharding(ours, ["x", "y"])),
        )
        results = hlo.evaluate_sharded(hlo.parse(compiled), *placed)
        for result, expected in zip(results, jax.tree.leaves(compiled(w, x)), strict=True):
            np.testing.assert_allclose(result, expected, 1e-5, 1e-6)
            shapes = [shard.dimensions for shard in result.disassemble()]
            assert shapes == [shard.data.shape for shard in expected.addressable_shards]
            assert result.sharding.devices == tuple(client.devices)

        with pytest.warns(RuntimeWarning, match="first axis for the devices"):
            stacked, _ = hlo.evaluate_sharded(hlo.parse(compiled.as_text()), *placed)
        assert stacked.dimensions == (8, *results[0].disassemble()[0].dimensions)

        turned = placed[1].reshard(xl.GspmdSharding(client.devices, "{devices=[4,2]<=[2,4]T(1,0)}"))
        with pytest.raises(xl.Error, match=r"parameter 1 .* must be sharded as"):
            hlo.evaluate_sharded(hlo.parse(compiled), placed[0], turned)


def test_whole_arrays_are_cut_by_the_parameters_shardings(layer, mesh):
    compiled, w, x = layer
    results = hlo.evaluate_sharded(hlo.parse(compiled), w, x)
    expected = shards_of(compiled(w, x)[0], mesh)
    np.testing.assert_allclose([result.leaves()[0] for result in results], expected, 1e-5, 1e-6)
    with pytest.raises(xl.Error, match=r"runs on 8 devices; use hlo.evaluate_sharded"):
        hlo.evaluate(hlo.parse(compiled), w, x)


def test_a_nan_is_traced_to_its_device_through_collectives(mesh):
    @jax.shard_map(mesh=mesh, in_specs=P(("x", "y")), out_specs=P(), check_vma=False)
    def function(x):
        masked = jnp.where(x > 0, jnp.log(x), 0)
        passed = lax.ppermute(jnp.sqrt(x + 2), "x", [(2, 0), (0, 1)])
        return lax.psum(masked + passed, ("x", "y"))

    x = np.ones(16, np.float32)
    x[[2, 11, 14]] = -1, -3, -3  # on device 1 it is masked, and device 7 sends nothing
    lowered = jax.jit(function).lower(x)
    for module in hlo.parse(lowered), hlo.parse(lowered.compile()):
        found = hlo.find_non_finite(module, x)
        assert (found.instruction.opcode, found.device, found.index) == ("sqrt", 5, (1,))
        assert "on device 5" in str(found)


def test_a_sum_over_devices_may_overflow(mesh):
    function = jax.shard_map(lambda x: lax.psum(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P())
    x = np.full(4, 1e38, np.float32)
    found = hlo.find_non_finite(hlo.parse(jax.jit(function).lower(x).compile()), x)
    assert found.instruction.opcode == "all-reduce"


def module_with(body, header="num_partitions=4", before=""):
    entry = f"ENTRY main {{ x = s32[2] parameter(0)\n{body} }}"
    return hlo.parse(f"HloModule small, {header}\n{ADD}\n{before}\n{entry}")


def results_of(module, count=4, **options):
    shards = [np.int32([10 * device, 10 * device + 1]) for device in range(count)]
    return [np.asarray(x).tolist() for x in hlo.evaluate_sharded(module, shards, **options)]


@pytest.mark.parametrize(
    ("mode", "groups"),
    [
        ("replica_groups={{1,0}}", [(3, 0), (4, 1), (5, 2)]),
        ("replica_groups={}, channel_id=1", [(0, 1, 2, 3, 4, 5)]),
        ("replica_groups={{1},{0}}, channel_id=1", [(3, 4, 5), (0, 1, 2)]),
        (f"replica_groups={{{{5,0}},{{1,2}},{{4,3}}}}, {GLOBAL}", [(5, 0), (1, 2), (4, 3)]),
    ],
)
def test_each_mode_of_groups(mode, groups):
    body = f"y = s32[{2 * len(groups[0])}] all-gather(x), dimensions={{0}}, {mode}"
    module = module_with(body, "replica_count=2, num_partitions=3")
    expected = {
        d: [n for m in group for n in (10 * m, 10 * m + 1)] for group in groups for d in group
    }
    assert results_of(module, 6) == [expected[device] for device in range(6)]
    assert sorted(hlo.collectives(module)[0].groups) == sorted(groups)


def test_partitions_meet_within_each_replica():
    body = """moved = s32[2] collective-permute(x), source_target_pairs={{0,1}}, channel_id=1
        r = u32[] replica-id()  p = u32[] partition-id()
        both = u32[2] concatenate(u32[1] reshape(r), u32[1] reshape(p)), dimensions={0}
        y = s32[4] concatenate(moved, s32[2] convert(both)), dimensions={0}"""
    assert results_of(module_with(body, "replica_count=2, num_partitions=2")) == [
        [0, 0, 0, 0], [0, 1, 0, 1], [0, 0, 1, 0], [20, 21, 1, 1],
    ]  # fmt: skip


def test_a_broadcast_gives_zeros_outside_its_groups():
    module = module_with(
        "y = s32[2] collective-broadcast(x), replica_groups={{2,0,3}}, channel_id=1"
    )
    assert results_of(module) == [[20, 21], [0, 0], [20, 21], [20, 21]]


def test_ragged_rows_go_where_their_sender_says():
    module = hlo.parse("""HloModule m, replica_count=2 ENTRY main {
        data = s32[3] parameter(0)  sizes = s32[2] parameter(1)  places = s32[2] parameter(2)
        out = s32[4] constant({-1, -1, -1, -1})  starts = s32[2] constant({0, 1})
        y = s32[4] ragged-all-to-all(data, out, starts, sizes, places, sizes) }""")
    given = [[1, 2, 3], [4, 5, 6]], [[1, 2], [1, 1]], [[0, 0], [2, 3]]
    results = hlo.evaluate_sharded(module, *given)
    assert [np.asarray(x).tolist() for x in results] == [[1, -1, 4, -1], [2, 3, -1, 5]]


def test_each_spelling_of_a_start_and_a_done():
    wrapped = f"""part {{ p = s32[4] parameter(0)
        ROOT r = s32[2] reduce-scatter(p), dimensions={{0}}, to_apply=add, {GLOBAL} }}"""
    body = f"""
        a = (s32[2], s32[4]) all-gather-start(x), dimensions={{0}}, replica_groups={{{{1,0}}}}, {GLOBAL}
        b = (s32[2], s32[2], u32[], u32[]) collective-permute-start(x), source_target_pairs={{{{0,1}}}}, channel_id=2
        all = s32[4] all-gather-done(a)
        c = ((s32[4]), s32[2]) async-start(all), calls=part
        later = ((s32[4]), s32[2]) async-update(c)
        d = ((s32[2], s32[2]), s32[2], s32[]) subtract-start(s32[2] async-done(later), s32[2] collective-permute-done(b))
        y = s32[2] subtract-done(d)"""  # noqa: E501
    assert results_of(module_with(body, "num_partitions=2", wrapped), 2) == [[20, 22], [0, 1]]


def summing(name, groups):
    return f"""{name}_branch {{ p = s32[2] parameter(0)
        ROOT {name} = s32[2] all-reduce(p), replica_groups={groups}, to_apply=add, {GLOBAL} }}"""


CHOICE = """low = pred[] compare(u32[] partition-id(), u32[] constant(2)), direction=LT
    chosen = s32[2] conditional(low, x, x), true_computation=one_branch, false_computation=other_branch"""  # noqa: E501


def test_groups_may_take_different_branches():
    before = summing("one", "{{0,1},{2,3}}") + "other_branch { p = s32[2] parameter(0) }"
    assert results_of(module_with(CHOICE, before=before)) == [
        [10, 12],
        [10, 12],
        [20, 21],
        [30, 31],
    ]


@pytest.mark.parametrize(
    ("other", "after", "message"),
    [
        (summing("other", "{}"), "", "device 0 waits in %one .* device 2, which waits in %other"),
        ("", f"y = s32[2] all-reduce(chosen), to_apply=add, {GLOBAL}", "%one .* waits in %y"),
        ("", "", "%one .* device 2, which has ended"),
    ],
    ids=["in the other branch", "after the branch", "never"],
)
def test_devices_that_disagree_are_told(other, after, message):
    before = summing("one", "{}") + (other or "other_branch { p = s32[2] parameter(0) }")
    with pytest.raises(xl.Error, match=message):
        results_of(module_with(f"{CHOICE}\n{after}", before=before))


def test_teams_may_meet_in_one_instruction_by_different_ways():
    call = "{ p = s32[2] parameter(0)  ROOT c = s32[2] call(p), to_apply=sum_branch }"
    before = f"{summing('sum', '{}')} one_branch {call} other_branch {call}"
    assert results_of(module_with(CHOICE, before=before)) == [[60, 64]] * 4


def test_an_observer_is_told_the_device():
    seen = []
    module = module_with(f"y = s32[2] all-reduce(x), to_apply=add, {GLOBAL}")
    results_of(module, observe=lambda op, x, device: seen.append((op.name, device, x[0])))
    assert seen == [*(("x", d, 10 * d) for d in range(4)), *(("y", d, 60) for d in range(4))]


def test_256_devices_need_no_threads_and_share_what_is_alike():
    module = hlo.parse(f"""HloModule wide, num_partitions=256 {ADD} ENTRY main {{
        x = s32[256] parameter(0)
        turned = s32[256] all-to-all(x), dimensions={{0}}, replica_groups={{}}, channel_id=1
        sum = s32[256] all-reduce(x), replica_groups=[1,256]<=[256], to_apply=add, {GLOBAL}
        same = s32[256] custom-call(sum), custom_call_target="count"
        y = s32[256] add(turned, same) }}""")
    x, threads = np.arange(256 * 256, dtype=np.int32).reshape(256, 256), []
    before = set(threading.enumerate())
    count = {"count": lambda op, x: threads.append(set(threading.enumerate()) - before) or x}
    results = hlo.evaluate_sharded(module, list(x), custom_calls=count)
    np.testing.assert_array_equal([*map(np.asarray, results)], x.T + x.sum(0))
    assert len(threads) == 1
    assert len(threads[0]) <= os.cpu_count()  # the kernels' helpers, if this job was their first


def test_a_reduction_folds_in_the_order_of_its_group():
    text = f"""HloModule m, replica_count=3 {ADD.replace("s32", "f32")} ENTRY main {{
        x = f32[] parameter(0)
        y = f32[] all-reduce(x), replica_groups={{{{GROUP}}}}, to_apply=add }}"""
    for group, expected in ("0,1,2", 0), ("0,2,1", 1):
        results = hlo.evaluate_sharded(hlo.parse(text.replace("GROUP", group)), [1e9, 1, -1e9])
        assert [result[()] for result in results] == [expected] * 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            f"y = s32[2] all-reduce(x), replica_groups={{{{0,1}}}}, to_apply=add, {GLOBAL}",
            "device 2 is in none",
        ),
        (
            f"y = s32[2] all-reduce(x), replica_groups={{{{0,7}}}}, to_apply=add, {GLOBAL}",
            "names device 7",
        ),
        (
            "y = s32[2] all-to-all(x), dimensions={0}, replica_groups={}, channel_id=1",
            "split among 4",
        ),
        (
            "y = s32[2] collective-permute(x), source_target_pairs={{0,1},{2,1}}, channel_id=1",
            "only once",
        ),
        (
            f"y = s32[6] all-gather(x), dimensions={{0}}, replica_groups={{}}, {GLOBAL}",
            r"must be s32\[8\]",
        ),
    ],
)
def test_bad_collectives_are_refused(body, message):
    with pytest.raises(xl.Error, match=f"%y .*{message}"):
        results_of(module_with(body))


def test_a_module_that_has_run_is_still_freed():
    module = module_with(
        "a = s32[2] all-reduce-start(x), to_apply=add  y = s32[2] all-reduce-done(a)"
    )
    results_of(module)
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None


def test_a_donated_parameter_says_nothing_of_the_results_sharding(mesh):
    x = np.arange(128, dtype="f4").reshape(16, 8)
    placed = jax.device_put(x, NamedSharding(mesh, P("x", "y")))
    compiled = jax.jit(lambda x: x.T * 2, donate_argnums=0).lower(placed).compile()
    sharding = xl.GspmdSharding(xl.Client(8).devices, xl.HloSharding.parse("{devices=[4,2]<=[8]}"))
    array = xl.device_put(x, sharding)
    np.testing.assert_array_equal(hlo.evaluate_sharded(hlo.parse(compiled), array), x.T * 2)
    with pytest.warns(RuntimeWarning, match="first axis for the devices"):
        assert hlo.evaluate_sharded(hlo.parse(compiled.as_text()), array).dimensions == (8, 4, 4)


def test_unreduced_axes_are_refused_before_partitioning():
    def partial_sums(x):
        pieces = P("x", None, unreduced={"y"})
        return jax.shard_map(lambda x: lax.pcast(x, "y", to="unreduced"), out_specs=pieces)(x)

    x = np.ones((4, 2), "f4")
    with jax.set_mesh(jax.make_mesh((4, 2), ("x", "y"))):
        placed = jax.device_put(x, P("x", "y"))
        lowered = jax.jit(lambda x: jax.reshard(partial_sums(x), P("x"))).lower(placed)
    with pytest.raises(xl.Error, match="unreduced axes"):
        hlo.evaluate(hlo.parse(lowered), x)
