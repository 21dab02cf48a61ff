"""A small transformer's training step, with each of the changes that a report may advise."""

import functools

import jax
import jax.numpy as jnp

BATCH, TOKENS, HEADS, WIDTH, LAYERS = 4, 256, 4, 32, 4
SCORES_BYTES = 4 * BATCH * HEADS * TOKENS * TOKENS


def dense(x, w):
    return x @ w


def attend(q):
    scores = jax.nn.softmax(q @ q.swapaxes(-1, -2))
    return scores @ q


def block(x, w, by_head):
    with jax.named_scope("attention"):
        heads = dense(x, w[0]).reshape(-1, TOKENS, HEADS, WIDTH // HEADS).transpose(2, 0, 1, 3)
        heads = jax.lax.map(jax.checkpoint(attend), heads) if by_head else attend(heads)
        x += heads.transpose(1, 2, 0, 3).reshape(x.shape)
    with jax.named_scope("mlp"):
        return x + jnp.tanh(dense(x, w[1]))


def lowered(*, scan=False, checkpoint=False, by_head=False, devices=1):
    layer = functools.partial(block, by_head=by_head)
    layer = jax.checkpoint(layer) if checkpoint else layer

    def loss(weights, x):
        if scan:
            return jax.lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0].sum()
        for number, w in enumerate(weights):
            with jax.named_scope(f"layer_{number}"):
                x = layer(x, w)
        return x.sum()

    mesh = jax.sharding.Mesh(jax.devices()[:devices], "data")

    def array(sizes, *axes):
        sharding = jax.NamedSharding(mesh, jax.P(*axes))
        return jax.ShapeDtypeStruct(sizes, jnp.float32, sharding=sharding)

    weights = (
        [array((LAYERS, WIDTH, WIDTH))] * 2 if scan else [[array((WIDTH, WIDTH))] * 2] * LAYERS
    )
    return jax.jit(jax.grad(loss)).lower(weights, array((BATCH, TOKENS, WIDTH), "data"))


def allocated(compiled):
    use = compiled.memory_analysis()
    parts = use.argument_size_in_bytes, use.output_size_in_bytes, use.temp_size_in_bytes
    return sum(parts) - use.alias_size_in_bytes


def line_of(function, offset):
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno + offset}"
