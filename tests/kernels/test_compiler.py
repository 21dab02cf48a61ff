"""What the compiler tells the author of a kernel."""

import pytest

from xlarray.kernels.compiler import kernel


def no_result(x: int):
    return x


def no_parameter(x) -> int:
    return x


@pytest.mark.parametrize("function", [no_result, no_parameter])
def test_a_missing_annotation_is_named(function):
    with pytest.raises(TypeError, match=f"{function.__name__} needs a type"):
        kernel(lambda name: function)(function.__name__)
