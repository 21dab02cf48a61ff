"""The line of JAX that is offered for a change of layout is run, and XLA:CPU compiles again."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.layout import Format, Layout

from xlarray import hlo

NAMES = {"jax": jax, "Format": Format, "Layout": Layout}
CUBE, SQUARE = (8, 8, 8), (16, 16)


def followed(advice, function, x, y):
    """Compile a function as some advice says."""
    line, names = advice.splitlines()[1], {"f": function, "x": x, "y": y, "sharding": x.sharding}
    if found := re.fullmatch(r"Pass ((\w).*), and begin the function with \w = (.*)", line):
        passed, name, begun = found.groups()
        names[name] = eval(passed, NAMES, names)

        def jitted(x, y):
            given = {"x": x, "y": y}
            return function(**given | {name: eval(begun, NAMES, given)})

        jitted = jax.jit(jitted)
    else:
        names["jitted"] = jax.jit(function)
        code = line.partition(": ")[2].replace("jax.jit(", "jitted = jax.jit(")
        exec(code, NAMES, names)
        jitted = names["jitted"]
    return jitted.lower(names["x"], names["y"]).compile()


def count_remedies(function, x, y):
    """Follow each remedy, which must save the bytes of its copy."""
    before = hlo.explain(hlo.parse(jax.jit(function, keep_unused=True).lower(x, y).compile()))
    offered = [each for each in before.movements if each.advice.startswith("To remove it")]
    for movement in offered:
        after = hlo.explain(hlo.parse(followed(movement.advice, function, x, y)))
        assert after.moved_bytes <= before.moved_bytes - movement.byte_size, movement.advice
    return len(offered)


def ones(sizes, axes=None):
    layout = Layout(tuple(range(len(sizes)) if axes is None else map(int, axes)))
    x = jnp.ones(sizes)
    return jax.device_put(x, Format(layout, x.sharding))


@pytest.mark.parametrize(
    ("function", "x", "y", "count"),
    [
        (lambda x, y: jnp.einsum("bhk,bshk->bhs", y, x), [(2, 16, 4, 8)], [(2, 4, 8)], 1),
        (lambda x, y: jax.lax.conv(x, y, (1, 1), "SAME"), [(2, 4, 8, 8)], [(4, 4, 3, 3)], 3),
        (lambda x, y: jnp.linalg.cholesky(x, symmetrize_input=False), [SQUARE], [SQUARE], 1),
        (lambda x, y: x @ y, [SQUARE, (1, 0)], [SQUARE], 1),
        (lambda x, y: x.T + y, [SQUARE], [SQUARE], 1),
        (lambda x, y: x.T + x, [SQUARE], [SQUARE], 0),
    ],
)
def test_remedies_for_common_programs(function, x, y, count):
    assert count_remedies(function, ones(*x), ones(*y)) == count


def random_program(rng):
    steps = [(rng.integers(5), rng.permutation(3)) for _ in range(rng.integers(1, 5))]

    def function(x, y):
        for choice, axes in steps:
            turned = x.transpose(axes)
            x = [turned, jnp.sin(turned), turned + y, turned @ y, jnp.sort(x, axes[0])][choice]
        return x

    return function


def test_remedies_for_random_programs(rng):
    def argument():
        return ones(CUBE, rng.permutation(3) if rng.random() < 0.3 else None)

    assert sum(count_remedies(random_program(rng), argument(), argument()) for _ in range(15)) > 3


def test_it_is_said_when_there_is_no_remedy():
    compiled = jax.jit(lambda x: x.T + x).lower(ones(SQUARE)).compile()
    assert "We know of no change" in str(hlo.explain(hlo.parse(compiled)))


def test_it_is_said_when_a_plain_copy_would_remain():
    for function, remains in (jnp.transpose, True), (lambda x: jnp.sin(x).T, False):
        text = str(hlo.explain(hlo.parse(jax.jit(function).lower(ones(SQUARE)).compile())))
        assert "To remove it" in text
        assert ("A plain copy then takes its place" in text) == remains
