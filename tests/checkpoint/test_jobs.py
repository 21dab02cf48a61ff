"""Tensors that are written side by side behave as if they were written in turn."""

import threading
import warnings

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.jobs import Job, run_jobs

pytestmark = pytest.mark.usefixtures("as_if_large")
SHAPES = {"w": xl.Shape.parse("f32[256,1024]")}


def test_warnings_keep_the_order_of_the_jobs_though_a_later_one_ends_first():
    second_has_ended = threading.Event()

    def first(file, entries):
        assert second_has_ended.wait(60)
        return "first"

    def second(file, entries):
        second_has_ended.set()
        return "second"

    with pytest.warns(RuntimeWarning) as caught:
        run_jobs([Job(SHAPES, first), Job(SHAPES, second)], None, {})
    assert [str(warning.message) for warning in caught] == ["first", "second"]


def test_the_earliest_job_that_fails_is_the_one_reported():
    second_has_failed = threading.Event()

    def first(file, entries):
        assert second_has_failed.wait(60)
        raise ValueError("first")

    def second(file, entries):
        second_has_failed.set()
        raise ValueError("second")

    with pytest.raises(ValueError, match="first"):
        run_jobs([Job(SHAPES, first), Job(SHAPES, second)], None, {})


def test_a_warning_that_is_made_an_error_leaves_no_result(tmp_path):
    xl.save(tmp_path / "a.safetensors", {name: np.full(9, 1e9, np.float32) for name in "abcd"})
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="'a'"):
        checkpoint.convert(tmp_path / "a.safetensors", tmp_path / "b", element_type="f16")
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]
