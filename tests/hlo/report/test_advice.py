"""Each piece of advice is followed, and XLA:CPU must then allocate less."""

import ast
import re

import jax
import jax.numpy as jnp
import pytest

from xlarray import hlo

import training
from training import allocated

pytestmark = pytest.mark.slow


def first_advice(compiled):
    return hlo.memory(hlo.parse(compiled)).findings[0].advice.split("\n")[0]


def options_in(advice):
    return ast.literal_eval(re.search(r"compiler_options=(\{.*?\})", advice)[1])


def test_a_checkpoint_around_each_layer():
    before = training.lowered().compile()
    tip = first_advice(before)
    assert "jax.checkpoint around the code of each layer_* scope" in tip
    after = training.lowered(checkpoint=True).compile(options_in(tip))
    assert allocated(after) < 0.6 * allocated(before)


def test_no_checkpoint_around_layers_that_only_save_their_input():
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    lowered = jax.jit(jax.grad(loss)).lower([jnp.ones((64, 64))] * 8, jnp.ones((4096, 64)))
    saved = hlo.memory(hlo.parse(lowered.compile())).findings[0]
    assert "little but its input" in saved.reason
    assert not saved.advice


def test_a_schedule_that_keeps_recomputation_late():
    lowered = training.lowered(checkpoint=True)
    tip = first_advice(before := lowered.compile())
    assert tip.startswith("On a CPU, ask XLA")
    assert allocated(lowered.compile(options_in(tip))) < 0.6 * allocated(before)


def test_a_checkpoint_in_a_scan_and_then_one_head_at_a_time():
    first = training.lowered(scan=True).compile()
    assert "jax.lax.scan(jax.checkpoint(body), ...)" in first_advice(first)
    second = training.lowered(scan=True, checkpoint=True).compile()
    assert allocated(second) < 0.6 * allocated(first)
    assert "one head at a time" in first_advice(second)
    third = training.lowered(scan=True, checkpoint=True, by_head=True).compile()
    assert allocated(third) < 0.6 * allocated(second)


def test_a_cache_in_the_carry():
    def attend(x, keys):
        return jax.nn.softmax(keys @ x) @ keys

    def stacked(cache, x, at):
        def layer(x, keys):
            keys = keys.at[at].set(x)
            return attend(x, keys), keys

        return jax.lax.scan(layer, x, cache)

    def carried(cache, x, at):
        def layer(state, number):
            x, cache = state
            cache = cache.at[number, at].set(x)
            return (attend(x, cache[number]), cache), None

        return jax.lax.scan(layer, (x, cache), jnp.arange(len(cache)))[0]

    before, after = (
        jax.jit(step, donate_argnames="cache")
        .lower(jnp.ones((8, 512, 16)), jnp.ones(16), 3)
        .compile()
        for step in (stacked, carried)
    )
    assert "in the scan's carry" in first_advice(before)
    copies = [each for each in hlo.explain(hlo.parse(before)).movements if each.kind == "plain"]
    assert "in the scan's carry" in copies[0].advice
    assert allocated(after) < 0.6 * allocated(before)
    assert "scan's carry" not in str(hlo.memory(hlo.parse(after)))
