"""The HLO evaluator beside XLA:CPU, on one transformer block of GPT-2's size.

`python -m benchmarks.evaluation` prints the comparison as a table.
"""

import numpy as np
from tabulate import tabulate

from xlarray import hlo

from . import measure
from .labels import label, over_peer

TOKENS, WIDTH, HEADS = 512, 768, 12
STAGES = "before optimization", "optimized"


def block(x, weights):
    import jax
    import jax.numpy as jnp

    def normalized(x, scale, bias):
        return jax.nn.standardize(x, epsilon=1e-5) * scale + bias

    def dense(x, matrix, bias):
        return x @ matrix + bias

    fused = dense(normalized(x, *weights["norm_1"]), *weights["attention"])
    query, key, value = (part.reshape(TOKENS, HEADS, -1) for part in jnp.split(fused, 3, -1))
    scores = jnp.einsum("qhd,khd->hqk", query, key) * (WIDTH / HEADS) ** -0.5
    shares = jax.nn.softmax(jnp.where(jnp.tri(TOKENS, dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("hqk,khd->qhd", shares, value).reshape(TOKENS, WIDTH)
    x += dense(mixed, *weights["projection"])
    hidden = jax.nn.gelu(dense(normalized(x, *weights["norm_2"]), *weights["up"]))
    return x + dense(hidden, *weights["down"])


def block_weights(rng):
    def layer(*dimensions):
        return [rng.standard_normal(each, np.float32) / 32 for each in (dimensions, dimensions[-1])]

    return {
        "norm_1": [part + 1 for part in layer(WIDTH)],
        "attention": layer(WIDTH, 3 * WIDTH),
        "projection": layer(WIDTH, WIDTH),
        "norm_2": [part + 1 for part in layer(WIDTH)],
        "up": layer(WIDTH, 4 * WIDTH),
        "down": layer(4 * WIDTH, WIDTH),
    }


def contenders(stage):
    """Both start from a prepared program and arguments in memory. Their results must agree."""
    import jax

    rng = np.random.default_rng(0)

    arguments = rng.standard_normal((TOKENS, WIDTH), np.float32), block_weights(rng)
    placed = jax.device_put(arguments, jax.devices("cpu")[0])
    lowered = jax.jit(block).lower(*placed)
    compiled = lowered.compile()
    module = hlo.parse(compiled.as_text() if stage == "optimized" else lowered.as_text("hlo"))
    leaves = jax.tree.leaves(arguments)
    calls = {
        "ours": lambda: hlo.evaluate(module, *leaves),
        "XLA": lambda: compiled(*placed).block_until_ready(),
    }
    np.testing.assert_allclose(*(np.asarray(call()) for call in calls.values()), atol=1e-3)
    return calls


class TransformerBlock:
    params = (STAGES,)
    param_names = ("stage",)
    timeout = 300

    def setup(self, stage):
        try:
            self.calls = contenders(stage)
        except ImportError:
            raise NotImplementedError("JAX is not installed") from None

    def time_evaluate(self, stage):
        self.calls["ours"]()

    def track_over_xla(self, stage):
        seconds = measure.best_seconds(self.calls)
        return seconds["ours"] / seconds["XLA"]

    label(time_evaluate, "Evaluate a transformer block")
    label(track_over_xla, "Evaluate a transformer block, beside XLA", over_peer("XLA:CPU"))


def row(stage):
    ours, theirs = measure.best_seconds(contenders(stage), rounds=10).values()
    return stage, f"{ours * 1e3:.3g}", f"{theirs * 1e3:.3g}", f"{ours / theirs:.1f}x"


if __name__ == "__main__":
    headings = "module", "ms", "XLA:CPU, ms", "our time over XLA's"
    print(tabulate(map(row, STAGES), headings, "github", disable_numparse=True))
