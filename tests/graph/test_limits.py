"""Deep and wide graphs. Each would take years if its shared steps were followed one by one."""

import pickle

import numpy as np
import pytest

import xlarray as xl
from xlarray.graph import rewrites
from xlarray.literal.lazy import MAX_DEPTH

from support import assert_same

START = np.linspace(0.1, 0.9, 12, dtype=np.float32).reshape(3, 4)


def repeated(step, count, x):
    for _ in range(count):
        x = step(x)
    return x


def join(parts):
    return (xl.concatenate if isinstance(parts[0], xl.Lazy) else np.concatenate)(parts, 0)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * (1.5 - x * x),
        lambda x: x.T.reshape((3, 4)),
        lambda x: join([x, START])[[2, 0, 4]],
    ],
    ids=["shared", "reshaped", "taken"],
)
def test_the_deepest_array_works_and_a_deeper_one_is_refused(step):
    x, expected, refusal = xl.lazy(START), START, ""
    for _ in range(MAX_DEPTH + 1):
        try:
            x = step(x)
        except xl.Error as error:
            refusal = str(error)
            break
        expected = step(expected)
    assert f"nests at most {MAX_DEPTH} steps" in refusal
    assert_same(pickle.loads(pickle.dumps(x)), expected)


@pytest.mark.parametrize(
    "step",
    [lambda x: 1 - x / 2, lambda x: x[::-1].T, lambda x: x[[1, 0, 1]], lambda x: x[:1][[0, 0]]],
    ids=["arithmetic", "views", "takes", "takes of one row"],
)
def test_steps_that_fuse_may_go_far_past_that_depth(step):
    assert_same(repeated(step, 600, xl.lazy(START)), repeated(step, 600, START))


def test_a_padded_operand_may_be_shared_many_times():
    def step(x):
        return x * (1.5 - x * x)

    x = repeated(step, 20, xl.lazy(START).pad(1)).pad(1)
    assert_same(x, np.pad(repeated(step, 20, np.pad(START, 1)), 1))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + x[::-1],
        lambda x: x.pad(1) + x.pad(1),
        lambda x: join([x, x]),
        lambda x: join([x] * 17)[[0, 49, 2]],
    ],
    ids=["views", "pads", "joins", "takes of joins"],
)
def test_work_that_doubles_with_each_step_is_refused(monkeypatch, step):
    monkeypatch.setattr(rewrites, "MOST_NODES", 1000)
    with pytest.raises(xl.Error, match="at most 1,000 steps"):
        repeated(step, 14, xl.lazy(START))


def test_blocks_shrink_until_all_operands_fit_in_scratch(rng):
    parts = rng.normal(size=(40, 300, 450)).astype(np.float32).transpose(0, 2, 1)
    assert_same(sum(map(xl.lazy, parts)), sum(parts))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.pad(2**62),
        lambda x: x.pad(10**30),
        lambda x: x.broadcast((2**61, 3, 4), (1, 2)),
        lambda x: x.broadcast((2**55, 3, 4), (1, 2)).compute(),
        lambda x: x[(None,) * 63],
    ],
)
def test_impossible_dimensions_are_refused(make):
    with pytest.raises(xl.Error):
        make(xl.lazy(START))
