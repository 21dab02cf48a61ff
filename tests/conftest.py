import os
import zlib

import numpy as np
import pytest

import xlarray as xl
from xlarray.engine import executor, planner, threads
from xlarray.literal import moves, reshaping, stored
from xlarray.runtime import tasks

pytest.register_assert_rewrite("support")


@pytest.fixture
def rng(request):
    """Seeded by the test's name. Set XLARRAY_SEED to draw other inputs."""
    seed = int(os.environ.get("XLARRAY_SEED", 0))
    return np.random.default_rng([seed, zlib.crc32(request.node.name.encode())])


def _forget_plans():
    executor.executable.cache_clear()
    moves.prepare.cache_clear()
    reshaping._prepare_join.cache_clear()
    stored.prepared_copy.cache_clear()
    tasks._join.cache_clear()


@pytest.fixture
def as_if_large(monkeypatch):
    """Small arrays take the paths of large ones: streaming stores and several threads."""
    monkeypatch.setattr(planner, "STREAMING_BYTES", 0)
    monkeypatch.setattr(threads, "_BYTES_PER_THREAD", 1)
    xl.set_num_threads(3)
    _forget_plans()
    yield
    xl.set_num_threads(None)
    _forget_plans()


@pytest.fixture(params=["small", "large"])
def either_size(request):
    if request.param == "large":
        request.getfixturevalue("as_if_large")
