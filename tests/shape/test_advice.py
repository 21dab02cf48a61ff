"""A newcomer's first guesses at shapes fail with the way that works."""

from collections.abc import Iterable

import numpy as np
import pytest

import xlarray as xl


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (xl.Shape, "f32[2,3]"),
        (xl.Shape, "(f32[2], s32[])"),
        (xl.Shape, "()"),
        (xl.Layout, "{1,0:T(8,128)}"),
        (xl.HloSharding, "{replicated}"),
    ],
)
def test_text_given_to_a_constructor_points_to_parse(kind, text):
    with pytest.raises(xl.Error, match=rf"{kind.__name__}\.parse"):
        kind(text)
    assert isinstance(kind.parse(text), kind)


@pytest.mark.parametrize(("text", "name"), [("f32[2,3]", "dimensions"), ("(f32[2])", "elements")])
@pytest.mark.parametrize("habit", [lambda shape: shape[0], lambda shape: shape[:1], tuple])
def test_indexing_a_shape_points_to_its_parts(text, name, habit):
    with pytest.raises(TypeError, match=name):
        habit(xl.Shape.parse(text))


def test_a_shape_is_still_one_truthy_value():
    shape = xl.Shape.parse("f32[2,3]")
    assert shape
    assert not isinstance(shape, Iterable)
    assert np.array([shape, shape]).shape == (2,)
