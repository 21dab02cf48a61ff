import warnings

import pytest


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_advice():
    """For tests of other things, on a few made-up tensors that are no model."""
    warnings.filterwarnings(
        "ignore", ".*(by their names alone|partial blocks|no tensor has a rule)"
    )


@pytest.fixture
def peer():
    """Give `tiny_models`, or skip the test without transformers. Our own warnings stay errors."""
    for kind in DeprecationWarning, UserWarning, FutureWarning:
        warnings.filterwarnings("ignore", category=kind)
    return pytest.importorskip("tiny_models")
