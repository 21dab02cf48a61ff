"""Comparisons, trees, edits of axes and the order of types."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import xlarray as xl
from xlarray import algebra

from support import REAL, TYPES, permutation, run_python

TREE = xl.Shape.parse("(f32[2], (s8[], (), token[]), u8[3,4]{0,1})")
ASPECTS = "layout", "element_type", "float_precision", "dynamic_axes", "dimensions"


@pytest.mark.parametrize(
    ("other", "any_of"),
    [
        ("f32[2,3]{0,1}", {"layout"}),
        ("f32[2,3]{1,0:T(2)}", {"layout"}),
        ("bf16[2,3]", {"element_type", "float_precision"}),
        ("c64[2,3]", {"element_type"}),
        ("f32[2,<=3]", {"dynamic_axes"}),
        ("f32[2,?]", {"dynamic_axes"}),
        ("f32[2,4]", {"dimensions"}),
        ("f32[6]", set()),
        ("token[]", set()),
    ],
)
def test_a_difference_is_overlooked_only_when_asked(other, any_of):
    pair = "(s8[], (f32[2,3]))", f"(s8[], ({other}))"
    for count in range(len(ASPECTS) + 1):
        for ignore, (a, b) in itertools.product(
            itertools.combinations(ASPECTS, count), [pair, pair[::-1]]
        ):
            assert algebra.equal(a, b, ignore=ignore) == bool(any_of & {*ignore})
            loose = {*ignore, "layout", "dynamic_axes"}
            assert algebra.compatible(a, b, ignore=ignore) == bool(any_of & loose)
    assert algebra.equal(*pair, ignore="leaves")


def test_nesting_is_never_overlooked():
    shapes = ["s8[]", "()", "(s8[])", "(s8[], (s8[], s8[]))", "((s8[], s8[]), s8[])"]
    for a, b in itertools.product(shapes, repeat=2):
        assert algebra.equal(a, b, ignore="leaves") == algebra.fits_within(a, b) == (a == b)


def test_fitting_within_bounds():
    fitting = ["f32[0,3]", "s8[<=4,3]", "f32[4,2]"]
    for text in [*fitting, "f32[5,3]", "f32[4,4]", "f32[?,3]", "f32[4]", "token[]"]:
        assert algebra.fits_within(f"({text})", "(f32[<=4,3])") == (text in fitting)
    assert algebra.fits_within("f32[?,9]", "f32[?,?]")


def test_walks_and_paths_agree():
    walked = dict(algebra.subshapes(TREE))
    assert list(walked) == [(), (0,), (1,), (1, 0), (1, 1), (1, 2), (2,)]
    assert list(dict(algebra.subshapes(TREE, leaves_only=True))) == [(0,), (1, 0), (1, 2), (2,)]
    for index, shape in walked.items():
        assert algebra.subshape(TREE, index) == shape
        changed = algebra.replace_subshape(TREE, index, "c64[7]")
        assert algebra.subshape(changed, index) == xl.Shape("c64", [7])
        assert algebra.replace_subshape(changed, index, shape) == TREE
        assert changed == algebra.map_subshapes(
            TREE, lambda at, node, index=index: "c64[7]" if at == index else node
        )


def test_deleting_axes_keeps_the_order_of_the_others(rng):
    for _ in range(100):
        shape = xl.Shape("f32", [2, 3, 4, 5, 6], xl.Layout(permutation(rng, 5)), dynamic_axes=[2])
        gone = [axis for axis in range(5) if rng.random() < 0.4]
        result = algebra.delete_axes(shape, [axis - 5 * rng.integers(2) for axis in gone])
        assert result == algebra.filter_axes(shape, lambda axis, gone=gone: axis not in gone)
        assert result.dimensions == tuple(np.delete(shape.dimensions, gone))
        assert [result.dimensions[axis] for axis in result.dynamic_axes] == [4] * (2 not in gone)
        in_memory = [n for n in algebra.physical_shape(shape).dimensions if n - 2 not in gone]
        assert list(algebra.physical_shape(result).dimensions) == in_memory


def test_appending_and_moving_axes():
    shape = xl.Shape.parse("f32[<=2,3]{0,1:T(2)}")
    assert str(algebra.append_axis(shape, 5)) == "f32[<=2,3,5]{0,1,2:T(2)}"
    assert str(algebra.append_axis(shape, 5, minor=True)) == "f32[<=2,3,5]{2,0,1:T(2)}"
    assert algebra.append_axis(shape.without_layout(), 5).layout is None
    moved = algebra.move_axis_to_major("(f32[2,3,4]{1,2,0:S(1)}, s8[2,3], token[])", 1)
    assert str(moved) == "(f32[2,3,4]{2,0,1:S(1)}, s8[2,3]{0,1}, token[])"


def test_precision_is_a_total_order():
    wins = {a: sum(algebra.higher_precision_type(a, b) is a for b in TYPES) for a in TYPES}
    assert sorted(wins.values()) == list(range(1, len(TYPES) + 1))
    rising = [
        "pred",
        "u8",
        "s8",
        "u16",
        "s64",
        "f8e4m3fn",
        "f8e5m2",
        "f16",
        "bf16",
        "f32",
        "f64",
        "c64",
        "c128",
    ]
    for low, high in itertools.combinations(rising, 2):
        assert algebra.can_upcast(low, f"{high}[2]")
        assert not algebra.can_upcast(xl.Shape(high), low)


def telling_values(row):
    """Every value of a narrow type; of a wide one, those that are the hardest to hold."""
    if row.bits <= 16:
        return np.arange(1 << row.bits, dtype=f"u{row.dtype.itemsize}").view(row.dtype)
    if row.is_integer:
        return np.array([0, np.iinfo(row.dtype).min, np.iinfo(row.dtype).max], row.dtype)
    limits = ml_dtypes.finfo(row.dtype)
    return np.array([limits.max, limits.smallest_subnormal, -0.0, np.inf, np.nan], row.dtype)


def test_a_lossless_upcast_keeps_every_value():
    def exact(values):
        numbers = values.tolist()
        return {"-0" if str(x) == "-0.0" else "nan" if x != x else x for x in numbers}

    with np.errstate(all="ignore"):
        held = {row: exact(telling_values(row)) for row in REAL}
        for source, target in itertools.product(REAL, repeat=2):
            if target.bits <= 16:
                expected = held[source] <= held[target]
            else:
                values = telling_values(source)
                expected = exact(values.astype(target.dtype)) == held[source]
            assert algebra.can_upcast(source, target, lossless=True) == expected, (source, target)
    pairs = ("f32", "c64"), ("c64", "c128"), ("f64", "c64"), ("c64", "f64")
    assert [algebra.can_upcast(*p, lossless=True) for p in pairs] == [True, True, False, False]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("subshape", (TREE, (0, 0)), "has no member 0"),
        ("replace_subshape", (TREE, (-1,), "s8[]"), "has no member -1"),
        ("permute_axes", ("f32[2,3]", (0, 0)), "each of 2 axes once"),
        ("delete_axes", ("f32[2,3]", [2]), "no axis 2"),
        ("delete_axes", (TREE, [0]), "shape of an array"),
        ("append_axis", (xl.Shape("s8", [1] * 64), 1), "highest rank"),
        ("offset_of", ("f32[2,3]", (0, 3)), "outside"),
        ("offset_of", ("f32[2,3]", (0,)), "each axis"),
        ("offset_of", ("f32[?]", (0,)), "unbounded"),
        ("index_at", ("f32[3]{0:T(4)}", 4), "stores 4 elements"),
        ("byte_strides", ("f32[3]{0:T(4)}",), "tiled or packed"),
        ("byte_strides", ("s4[3]{0:E(4)}",), "tiled or packed"),
        ("data_byte_size", ("f32[3]{0:T(2)(*,3)}",), "first tile only"),
        ("indices", ("f32[3]", [0], [4]), "limit <= size"),
        ("indices", ("f32[3]", [0], [3], [0]), "strides must be"),
        ("reshape_is_bitcast", ("f32[3]", "f32[4]"), "number of elements"),
        ("transpose_is_bitcast", ("f32[2,3]", "f32[2,3]", (1, 0)), "does not give"),
        ("higher_precision_type", ("token", "f32"), "not a type that an array can hold"),
    ],
)
def test_refusals_name_the_rule(name, arguments, message):
    with pytest.raises(xl.Error, match=message):
        getattr(algebra, name)(*arguments)


@pytest.mark.parametrize("name", algebra.__all__)
def test_any_arguments_give_a_value_or_an_error(name):
    function = getattr(algebra, name)
    required = function.__code__.co_argcount - len(function.__defaults__ or ())
    shapes = ["f32[2,3]{0,1:T(2,2)}", "f32[6]", "f32[0,2]", "f32[]", "f32[?,2]", TREE, "token[]"]
    odd = [xl.Shape("f32", [3, 2], None), None, -1, 1.5, 10**5000, (1, 0), (10**5000, 0), (), "x"]
    for arguments in itertools.product(shapes + odd, repeat=required):
        try:
            function(*arguments)
        except xl.Error as error:
            assert len(str(error)) < 600  # noqa: PT017


def test_an_unknown_aspect_is_refused():
    with pytest.raises(xl.Error, match="got 'layouts'"):
        algebra.compatible("f32[]", "f32[]", ignore=["layouts"])


def test_the_algebra_loads_nothing_heavy():
    code = """
        import sys
        from xlarray import algebra
        from xlarray.shape.text import report
        algebra.align_layouts("bf16[4,6]{0,1:T(2,2)}", "bf16[2,2,6]")
        algebra.can_upcast("f8e5m2", "bf16", lossless=True)
        algebra.visit_in_parallel("bf16[3]", len)
        report.explain(xl.ProgramShape.parse("() -> bf16[3]{0:T(2)}").result)
        print({"numba", "llvmlite", "ml_dtypes", "google.protobuf"} & set(sys.modules))
    """
    assert run_python(code) == "set()"
