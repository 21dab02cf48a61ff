"""Tensors that are written side by side behave as if they were written in turn."""

import threading
import warnings

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.jobs import Job, run_jobs
from xlarray.checkpoint.tensors.base import InMemory

pytestmark = pytest.mark.usefixtures("as_if_large")


def test_the_earliest_job_that_fails_is_the_one_reported():
    second_has_failed = threading.Event()
    tensor = InMemory.of(xl.Literal("f32[256,1024]")._stored)

    def first(box):
        assert second_has_failed.wait(60)
        raise ValueError("first")

    def second(box):
        second_has_failed.set()
        raise ValueError("second")

    with pytest.raises(ValueError, match="first"):
        run_jobs([Job([tensor], first), Job([tensor], second)])


def test_warnings_come_in_the_order_of_the_names(tmp_path):
    sizes = {"w.2": 3_000_000, "w.10": 1, "w.11": 50_000}
    xl.save(tmp_path / "a", {name: np.full(size, 1e9, np.float32) for name, size in sizes.items()})
    with pytest.warns(RuntimeWarning) as caught:
        checkpoint.convert(tmp_path / "a", tmp_path / "b", element_type="f16")
    assert [str(warning.message).split("'")[1] for warning in caught] == list(sizes)


def test_a_warning_that_is_made_an_error_leaves_no_result(tmp_path):
    xl.save(tmp_path / "a.safetensors", {name: np.full(9, 1e9, np.float32) for name in "abcd"})
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="'a'"):
        checkpoint.convert(tmp_path / "a.safetensors", tmp_path / "b", element_type="f16")
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]
