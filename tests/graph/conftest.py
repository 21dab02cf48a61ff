import sys

import pytest

from xlarray.engine import budgets
from xlarray.engine.caches import SizedCache
from xlarray.graph.sinks import changes, targets


def forget_graph_plans():
    for name, module in list(sys.modules.items()):
        if name.startswith("xlarray.graph."):
            for value in list(vars(module).values()):
                if isinstance(value, SizedCache):
                    value.cache_clear()


@pytest.fixture
def small_budgets(as_if_large, monkeypatch):
    """A small array is cut into several bands, windows and blocks, and is streamed by threads."""
    monkeypatch.setattr(budgets, "BLOCK_BYTES", 2 << 10)
    monkeypatch.setattr(budgets, "BAND_BYTES", 8 << 10)
    monkeypatch.setattr(budgets, "WINDOW_BYTES", 2 << 10)
    monkeypatch.setattr(changes, "_BLOCK_BYTES", 1 << 10)
    monkeypatch.setattr(targets, "_LISTED_ELEMENTS", 1000)
    forget_graph_plans()
    yield
    forget_graph_plans()


@pytest.fixture(params=["usual", "small"])
def either_budget(request):
    if request.param == "small":
        request.getfixturevalue("small_budgets")
