import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from xlarray import hlo


def search(function, *arguments, **options):
    module = hlo.parse(jax.jit(function).lower(*arguments).as_text("hlo", debug_info=True))
    return hlo.find_non_finite(module, *arguments, **options)


@pytest.mark.parametrize("kind", [np.float32, jnp.bfloat16])
def test_the_first_nan_is_told_with_its_operands_and_source(kind):
    found = search(lambda x: jnp.sqrt(x - 2).sum(), np.array([[3, 2], [1, 0]], kind))
    assert (found.instruction.opcode, found.index) == ("sqrt", (1, 0))
    assert found.operands[0][1, 0] == -1
    assert np.isnan(found.value[1, 0])
    assert "test_non_finite.py:" in found.source
    assert "nan at [1, 0]" in str(found)
    assert found.source in str(found)


def test_masks_and_initial_values_are_not_blamed():
    def masked(x):
        return jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))

    assert search(masked, np.float32([1, -1])) is None
    assert search(masked, np.float32([-1, -1])).instruction.opcode == "subtract"


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_constant_that_spoils_the_result_is_blamed(value):
    module = hlo.parse(f"""ENTRY e {{
      x = f32[] parameter(0)  folded = f32[] constant({value})
      y = f32[] custom-call(x), custom_call_target="same"  ROOT both = tuple(y, folded) }}""")
    found = hlo.find_non_finite(module, 1.0, custom_calls={"same": lambda op, x: x})
    assert (found.instruction.name, found.in_result) == ("folded", True)


def test_infinities_can_be_passed_over():
    def function(x):
        return jnp.exp(x) * 0

    x = np.float32([1, 100])
    assert search(function, x).instruction.opcode == "exponential"
    assert search(function, x, infinities=False).instruction.opcode == "multiply"


def test_an_overflow_inside_a_loop_tells_the_turn():
    found = search(lambda x: lax.fori_loop(0, 20, lambda _, x: x * 1e10, x), np.float32(1))
    assert (found.instruction.opcode, found.earlier_runs) == ("multiply", 3)
    assert "in run 4" in str(found)


def test_an_overflow_of_a_sum_is_the_reductions():
    assert search(jnp.sum, np.float32([3e38, 3e38])).instruction.opcode == "reduce"


def test_a_bad_argument_is_blamed_on_its_parameter():
    found = search(jnp.add, np.float32([1, 2]), np.float32([1, np.nan]))
    assert (found.instruction.parameter_number, found.index) == (1, (1,))
    assert "is given nan at [1]" in str(found)


def test_a_discarded_nan_does_not_hide_the_one_in_the_result():
    def function(x):
        return jnp.where(x > 0, jnp.log(x), 0) + x / x

    found = search(function, np.float32([-1, 0, 2]), infinities=False)
    assert (found.instruction.opcode, found.index, found.in_result) == ("divide", (1,), True)
    assert search(function, np.float32([-1, 2])) is None


@pytest.mark.parametrize("row", [0, 1, 2])
@pytest.mark.parametrize("optimized", [False, True])
def test_each_element_is_followed_through_products_moves_and_loops(row, optimized):
    def function(x, chosen):
        logs, roots = jnp.log(x[0]), jnp.sqrt(x[1])
        rows = jnp.stack([logs, roots, jnp.ones(3)]) @ jnp.ones((3, 4))
        _, turned = lax.scan(lambda _, row: (None, row[::-1] * 2), None, rows.T)
        return jnp.where(jnp.arange(3) == 2 - chosen, turned, 0).sum()

    arguments = np.float32([[1, -1, 1], [1, 1, -1]]), np.int32(row)
    lowered = jax.jit(function).lower(*arguments)
    found = hlo.find_non_finite(hlo.parse(lowered.compile() if optimized else lowered), *arguments)
    assert (found and (found.instruction.opcode, found.index[-1])) == [
        ("log", 1),
        ("sqrt", 2),
        None,
    ][row]


def test_the_element_that_is_reported_is_one_that_was_kept():
    found = search(lambda x: jnp.where(x > -2, jnp.log(x), 0), np.float32([-3, 1, -1]))
    assert (found.instruction.opcode, found.index) == ("log", (2,))


def test_a_nan_that_decides_something_is_found_too():
    found = search(lambda x: (jnp.log(x) > 0).sum(), np.float32([2, -1]))
    assert (found.instruction.opcode, found.absorbed_by.opcode) == ("log", "compare")
    assert not found.in_result
    assert "ordinary value" in str(found)


def test_a_loop_that_a_nan_keeps_from_ending():
    def converge(x):
        return lax.while_loop(lambda x: ~(x < 1), lambda x: x / 2, jnp.sqrt(x))

    with pytest.warns(RuntimeWarning, match="stops before the result"):
        assert search(converge, np.float32(-1)).instruction.opcode == "sqrt"


def test_a_nan_that_is_tested_for_and_made_again():
    def function(x):
        y = jnp.sqrt(x)
        return jnp.where(jnp.isnan(y), jnp.nan, 1.0)

    assert search(function, np.float32([1, -1])).instruction.opcode == "sqrt"
    assert search(lambda x: jnp.nan_to_num(jnp.sqrt(x)), np.float32([1, -1])) is None


@pytest.mark.parametrize(
    "rows", [lambda x: x.sum(1), lambda x: x @ jnp.ones(3), lambda x: (jnp.ones((2, 3)) @ x.T)[0]]
)
def test_a_masked_row_is_not_blamed_after_a_sum(rows):
    x = np.ones((4, 3), "f4")
    x[0, 0], x[3, 2] = -7, -2
    found = search(lambda x: jnp.where(jnp.arange(4) > 0, rows(jnp.log(x)), 0), x)
    assert (found.instruction.opcode, found.index) == ("log", (3, 2))


@pytest.mark.parametrize("factor", [lambda a: jnp.linalg.svd(a)[0], jnp.linalg.eigvals])
def test_a_nan_is_followed_through_lapack(factor):
    found = search(lambda a: factor(jnp.log(a)), np.float32([[1, 2], [-3, 4]]))
    assert (found.instruction.opcode, found.index) == ("log", (1, 0))


def test_a_cholesky_that_only_fails_in_f32():
    x = 1 + 5 * 2**-14  # its square rounds up in f32
    a = np.float32([[1, x], [x, x * x]])
    assert np.isfinite(np.linalg.cholesky(a.astype("f8"))).all()
    found = search(jnp.linalg.cholesky, a)
    assert "potrf" in found.instruction.attributes["custom_call_target"]


def test_a_long_loop_of_known_length_is_searched_to_its_end():
    def function(x):
        x = lax.fori_loop(0, 1100, lambda _, x: jnp.where(jnp.log(x - 10) > 0, 0, x), x)
        return jnp.sqrt(x - 5)

    found = search(function, np.float32(1))
    assert (found.instruction.opcode, found.in_result) == ("sqrt", True)


def test_a_nan_that_xla_has_folded_into_a_constant():
    x = np.ones(1, "f4")
    module = hlo.parse(jax.jit(lambda x: x.std(ddof=1), keep_unused=True).lower(x).compile())
    assert "constant holds nan" in str(hlo.find_non_finite(module, x))


def test_an_arrays_last_element_is_not_blamed_on_the_next_origin():
    module = hlo.parse("""ENTRY e {
      x = f32[2] parameter(0)  first = f32[2] log(x)  second = f32[2] sqrt(x)
      ROOT both = f32[4] concatenate(first, second), dimensions={0} }""")
    found = hlo.find_non_finite(module, np.float32([1, -1]))
    assert (found.instruction.name, found.index) == ("first", (1,))
