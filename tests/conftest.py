import os
import sys
import zlib

import numpy as np
import pytest

import xlarray as xl
from xlarray.engine import budgets, threads
from xlarray.engine.caches import SizedCache
from xlarray.engine.execution import executor
from xlarray.literal import shortcuts

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
pytest.register_assert_rewrite("support")


@pytest.fixture
def rng(request):
    """Seeded by the test's name. Set XLARRAY_SEED to draw other inputs."""
    seed = int(os.environ.get("XLARRAY_SEED", 0))
    return np.random.default_rng([seed, zlib.crc32(request.node.name.encode())])


_PLANNING_ROOMS = "engine", "graph", "literal", "runtime"


def forget_plans():
    """Empty the caches of the rooms that prepare work for the engine."""
    for name, module in list(sys.modules.items()):
        if name.startswith(tuple(f"xlarray.{room}." for room in _PLANNING_ROOMS)):
            for value in list(vars(module).values()):
                if isinstance(value, type(executor.executable) | SizedCache):
                    value.cache_clear()
    shortcuts._table.clear()


@pytest.fixture
def as_if_large(monkeypatch):
    """Small arrays take the paths of large ones: streaming stores and several threads."""
    monkeypatch.setattr(executor, "PROCESSOR", executor.PROCESSOR._replace(streaming_bytes=0))
    monkeypatch.setattr(budgets, "BYTES_PER_THREAD", 1)
    monkeypatch.setattr(threads, "cpu_count", lambda: 8)
    monkeypatch.setattr(threads, "_LIMITS_SECONDS", -1)
    xl.set_num_threads(3)
    forget_plans()
    yield
    xl.set_num_threads(None)
    forget_plans()


@pytest.fixture(params=["small", "large"])
def either_size(request):
    if request.param == "large":
        request.getfixturevalue("as_if_large")
