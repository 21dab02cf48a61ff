"""The evaluator on eight devices: one training step of a transformer, sharded four by two.

`python -m benchmarks.sharded_evaluation` compares it with XLA:CPU on as many devices, and with
eight runs of one device's work, in which each collective is a local copy of the same size.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from xlarray import hlo
from xlarray.hlo.evaluator.evaluation import Evaluation

from . import measure
from .labels import label, over_peer
from .peers import import_jax

DEVICES = 8


class Size(NamedTuple):
    layers: int
    batch: int
    tokens: int
    width: int
    heads: int


SIZES = {"tiny": Size(3, 8, 16, 32, 4), "large": Size(2, 16, 128, 512, 8)}


def compiled_step(size):
    jax = import_jax()
    jnp, spec = jax.numpy, jax.sharding.PartitionSpec
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:DEVICES]).reshape(4, 2), ("x", "y"))
    layers, batch, tokens, width, heads = size
    rng = np.random.default_rng(0)

    def placed(dimensions, *axes):
        values = rng.standard_normal(dimensions, np.float32) / width**0.5
        return jax.device_put(values, jax.NamedSharding(mesh, spec(*axes)))

    def layer(x, w):
        query, key, value = jnp.einsum("btd,dchk->cbthk", jax.nn.standardize(x), w["attend"])
        scores = jnp.einsum("bthk,bshk->bhts", query, key) * (heads / width) ** 0.5
        shares = jax.nn.softmax(jnp.where(jnp.tri(tokens, dtype=bool), scores, -jnp.inf))
        x += jnp.einsum("bhts,bshk,hkd->btd", shares, value, w["merge"])
        x += jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"]
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec("x"))), None

    def step(weights, x):
        slopes = jax.grad(lambda w: jnp.square(jax.lax.scan(layer, x, w)[0]).mean())(weights)
        return jax.tree.map(jnp.subtract, weights, slopes)

    weights = {
        "attend": placed((layers, width, 3, heads, width // heads), None, "x", None, "y"),
        "merge": placed((layers, heads, width // heads, width), None, "y", None, "x"),
        "up": placed((layers, width, 4 * width), None, "x", "y"),
        "down": placed((layers, 4 * width, width), None, "y", "x"),
    }
    arguments = weights, placed((batch, tokens, width), "x")
    return jax.jit(step).lower(*arguments).compile(), arguments


def local_work(module):
    """The module for one device, and functions that stand in for its collectives."""
    calls = {each.instruction for each in hlo.collectives(module)}
    calls |= {op for op in module.instructions() if op.opcode == "partition-id"}
    text = str(replace(module, attributes={}))
    for op in calls:
        stand_in = replace(op, opcode="custom-call", attributes={"custom_call_target": '"local"'})
        text = text.replace(str(op), str(stand_in))

    def local(op, *operands):
        shapes = op.shape.elements or [op.shape]
        results = [np.resize(x, each.dimensions) for x, each in zip(operands, shapes, strict=False)]
        return tuple(results) if op.shape.is_tuple else results[0] if results else 0

    return hlo.parse(text), {"local": local}


def contenders(name):
    """All start from a prepared program and arguments in memory. Ours must agree with XLA."""
    jax = import_jax()
    compiled, arguments = compiled_step(SIZES[name])
    module = hlo.parse(compiled)
    alone, functions = local_work(module)
    shards = [[np.array(s.data) for s in x.addressable_shards] for x in jax.tree.leaves(arguments)]
    # With functions of the user's, `evaluate` would prepare the module again for each call.
    one_device = Evaluation(alone, functions)
    calls = {
        "ours": lambda: hlo.evaluate_sharded(module, *shards),
        "local": lambda: [one_device.result(list(own), 1) for own in zip(*shards, strict=True)],
        "XLA": lambda: jax.block_until_ready(compiled(*arguments)),
    }
    for ours, theirs in zip(
        calls["ours"]()[0].leaves(), jax.tree.leaves(calls["XLA"]()), strict=True
    ):
        np.testing.assert_allclose(ours, theirs.addressable_shards[0].data, atol=1e-3)
    return calls


class TransformerStep:
    params = (list(SIZES),)
    param_names = ("size",)
    timeout = 300

    def setup(self, name):
        try:
            self.calls = contenders(name)
        except ImportError:
            raise NotImplementedError("JAX is not installed") from None

    def time_evaluate(self, name):
        self.calls["ours"]()

    def track_over_xla(self, name):
        seconds = measure.best_seconds(self.calls)
        return seconds["ours"] / seconds["XLA"]

    label(time_evaluate, "Evaluate a training step on 8 devices")
    label(track_over_xla, "Evaluate a step on 8 devices, beside XLA", over_peer("XLA:CPU"))


def row(name):
    ours, local, theirs = measure.best_seconds(contenders(name)).values()
    return name, f"{ours * 1e3:.3g}", f"{ours / local:.2f}x", f"{ours / theirs:.1f}x"


if __name__ == "__main__":
    headings = "model", "ms", "over 8 runs of local work", "over XLA:CPU"
    print(tabulate(map(row, SIZES), headings, "github", disable_numparse=True))
