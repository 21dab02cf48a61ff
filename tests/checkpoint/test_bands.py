"""Tensors that are written side by side behave as if they were written in turn."""

import threading

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.graph.bands import Job, run_jobs
from xlarray.graph.nodes import Source

pytestmark = pytest.mark.usefixtures("as_if_large")


def test_the_earliest_job_that_fails_is_the_one_reported():
    second_has_failed = threading.Event()
    tensor = Source.of_numbers(np.zeros((256, 1024), np.float32))

    def first(box, band):
        assert second_has_failed.wait(60)
        raise ValueError("first")

    def second(box, band):
        second_has_failed.set()
        raise ValueError("second")

    with pytest.raises(ValueError, match="first"):
        run_jobs([Job([tensor], visit, held_bytes=4) for visit in (first, second)])


def test_a_refusal_names_every_spoilt_tensor_in_order_and_leaves_no_result(tmp_path):
    sizes = {"w.2": 3_000_000, "w.10": 1, "w.11": 50_000}
    xl.save(tmp_path / "a", {name: np.full(size, 1e9, np.float32) for name, size in sizes.items()})
    with pytest.raises(xl.Error, match=r"'w.2': 3,000,000 values .* also spoil 'w.10', 'w.11'$"):
        checkpoint.convert(tmp_path / "a", tmp_path / "b", element_type="f16")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
