"""Dumps that the installed JAX writes now, against XLA's own answers about them.

The workflow also runs this file with the newest JAX, so it must not depend on one version.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from xlarray import hlo
from xlarray.hlo.report.page import page
from xlarray.hlo.report.profile import Profile

DUMPED = "xla_dump_hlo_as_text", "xla_dump_hlo_as_proto", "xla_dump_large_constants"


def training(mesh):
    def loss(layers, x):
        x, _ = lax.scan(lambda x, w: (x + jnp.tanh(x @ w[0]) @ w[1], None), x, layers)
        return jnp.mean(x * x)

    def step(layers, x):
        return jax.tree.map(jnp.subtract, layers, jax.grad(loss)(layers, x))

    layers = [((3, 32, 64), P(None, "x", "y")), ((3, 64, 32), P(None, "y", "x"))]
    return step, (layers, ((64, 32), P("x"))), [0]


def ring(mesh):
    @jax.shard_map(mesh=mesh, in_specs=P("x", "y"), out_specs=P("x", "y"), check_vma=False)
    def attend(query, keys):
        def step(state, _):
            total, keys = state
            total += jax.nn.softmax(lax.psum(query @ keys.T, "y")) @ keys
            return (total, lax.ppermute(keys, "x", [(n, (n + 1) % 4) for n in range(4)])), None

        return lax.scan(step, (jnp.zeros_like(query), keys), length=4)[0][0]

    return attend, (((128, 64), P("x", "y")),) * 2, []


def recurrence(mesh):
    def run(a, b):
        def step(_, pair):
            return pair[1], lax.cond(pair[0].sum() > 0, jnp.matmul, jnp.add, *pair) / 8

        return lax.fori_loop(0, 5, step, (a, b))

    return run, (((48, 48), P()),) * 2, [0, 1]


def images(mesh):
    def loss(kernel, x):
        return jnp.sort(lax.conv(x, kernel, (2, 1), "SAME"))[..., -2:].mean()

    return jax.grad(loss), (((8, 4, 3, 3), P()), ((16, 4, 12, 12), P(("x", "y")))), []


class Dump:
    def __init__(self, program, folder):
        self.mesh, rng = (
            Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("x", "y")),
            np.random.default_rng(0),
        )
        function, described, donated = program(self.mesh)

        def placed(pair):
            return jax.device_put(
                rng.normal(0, 0.2, pair[0]).astype("f4"), NamedSharding(self.mesh, pair[1])
            )

        arguments = jax.tree.map(placed, described, is_leaf=lambda x: isinstance(x[-1], P))
        options = dict.fromkeys(DUMPED, True) | {"xla_dump_to": str(folder)}
        self.folder, self.lowered = (
            folder,
            jax.jit(function, donate_argnums=donated).lower(*arguments),
        )
        self.compiled = self.lowered.compile(options)
        self.arguments = [np.array(x) for x in jax.tree.leaves(arguments)]
        self.results = jax.tree.leaves(self.compiled(*arguments))

    def path(self, ending):
        return next(self.folder.glob(f"*after_optimizations{ending}"))

    def live_bytes(self):
        """Arguments always, and the most bytes that XLA's other live ranges cover at once."""
        listed = re.findall(
            r"(?m)^ +(\S+?)(?:\{\})?:(\d+)-(\d+)$", self.path("-live-range.txt").read_text()
        )
        ranges = {name: range(int(first), int(last) + 1) for name, first, last in listed}
        total, used = 0, {}
        for allocation in (
            self.path("-buffer-assignment.txt").read_text().split("\nallocation ")[1:]
        ):
            head, _, values = allocation.partition("\n")
            if " parameter " in head:
                total += int(re.search(r"size (\d+)", head)[1])
            elif not re.search("constant|thread-local", head):
                for name, size, offset in re.findall(
                    r"<\d+ (\S+) .*size=(\d+),offset=(\d+)\): \w", values
                ):
                    for step in ranges[name]:
                        used.setdefault(step, set()).add((head, int(offset), int(size)))
        return total + max(sum(size for *_, size in slices) for slices in used.values())


@pytest.fixture(scope="module", params=[training, ring, recurrence, images])
def dump(request, tmp_path_factory):
    return Dump(request.param, tmp_path_factory.mktemp("dump"))


@pytest.mark.slow
def test_every_module_is_read_and_printed(dump):
    for path in [*dump.folder.glob("*_optimizations.txt"), *dump.folder.glob("*.hlo.pb")]:
        module = hlo.load(path)
        hlo.verify(module)
        assert str(hlo.parse(str(module))) == str(module)
        assert module.name in page(Profile(module, path))


def test_memory_is_xlas(dump):
    found, known = hlo.memory(hlo.load(dump.folder)), dump.compiled.memory_analysis()
    assert found.argument_bytes == known.argument_size_in_bytes
    assert found.aliased_bytes == known.alias_size_in_bytes
    assert found.peak_bytes == pytest.approx(dump.live_bytes(), rel=0.06)
    assert found.peak_bytes == max(found.timeline) == sum(each.byte_size for each in found.buffers)


def test_text_proto_and_jax_give_the_same_answers(dump):
    def answers(module):
        sent = sorted((*each[1:6], each.instruction.name) for each in hlo.collectives(module))
        return (
            sent,
            hlo.flops(module),
            hlo.memory(module).peak_bytes,
            hlo.explain(module).total_bytes,
        )

    expected = answers(hlo.load(dump.folder))
    assert answers(hlo.load(dump.path(".hlo.pb"))) == answers(hlo.parse(dump.compiled)) == expected


def test_mesh_axes_are_named_with_the_help_of_the_folder(dump):
    devices = np.arange(8).reshape(4, 2)
    along = {("x",): devices.T, ("y",): devices}
    for each in Profile(hlo.load(dump.folder), dump.path(".txt")).collectives:
        lines = [set(line) for line in along.get(each.axes, [devices.ravel()])]
        assert each.axes
        assert all(any(set(group) <= line for line in lines) for group in each.groups)


def test_it_runs_as_under_xla(dump):
    whole = hlo.evaluate(hlo.parse(dump.lowered), *dump.arguments)
    for ours, theirs in zip(whole.leaves(), dump.results, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-5)
    on_devices = hlo.evaluate_sharded(hlo.load(dump.path(".hlo.pb")), *dump.arguments)
    for number, theirs in enumerate(dump.results):
        for shard in theirs.addressable_shards:
            np.testing.assert_allclose(
                on_devices[shard.device.id].leaves()[number], shard.data, 1e-3, 1e-5
            )
