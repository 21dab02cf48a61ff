"""The hash against the reference in docs/specifications/hash.md, which uses the xxhash package."""

import re
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray.graph.sinks import hashing
from xlarray.shape.boxes import Grid

from support import TYPES, permutation, random_array, random_dimensions

PAGE = (Path(__file__).parents[2] / "docs" / "specifications" / "hash.md").read_text()
exec(re.search(r"```python\n(from math.*?)```", PAGE, re.DOTALL)[1], definitions := {})
reference_hash, term = definitions["reference_hash"], definitions["term"]


@pytest.mark.parametrize("row", TYPES, ids=str)
@pytest.mark.slow
def test_every_type_in_any_layout(rng, row):
    for _ in range(10):
        x = random_array(rng, row, random_dimensions(rng))
        a = xl.asliteral(x).relayout(xl.Layout(permutation(rng, x.ndim)))
        assert a.hash() == reference_hash(str(row), x)


def test_every_length_of_leaf(rng):
    x = random_array(rng, "u8", 2100)
    for length in range(len(x)):
        assert xl.asliteral(x[:length]).hash() == reference_hash("u8", x[:length])


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("dimensions", [(1_500_001,), (3, 700_001), (1501, 1003), (9, 50_000, 3)])
@pytest.mark.parametrize("order", "CF")
def test_many_blocks_on_threads(rng, dimensions, order):
    x = np.asarray(random_array(rng, "f32", dimensions), order=order)
    assert xl.asliteral(x).hash() == reference_hash("f32", x)


@pytest.mark.parametrize("dimensions", [(0,), (0, 3), (3, 0), (2000, 0, 2000)])
def test_empty_arrays(dimensions):
    x = np.zeros(dimensions, np.int16)
    assert xl.asliteral(x).hash() == reference_hash("s16", x)


def test_tuples_and_tokens():
    def of(name, hashes):
        terms = (term(value.to_bytes(8, "little"), index) for index, value in enumerate(hashes))
        return term(name, sum(terms) % 2**64)

    x, token = np.arange(3), xl.Literal("token[]")
    nested = xl.Literal.from_elements([x, xl.Literal.from_elements([token])])
    assert nested.hash() == of(
        b"tuple", [reference_hash("s64", x), of(b"tuple", [of(b"token", [])])]
    )


def test_shards_can_be_hashed_apart_and_added(rng):
    x = random_array(rng, "f32", (40, 1000))
    shards, total = Grid(x.shape, (13, 512), (1, 0)), 0
    for start, sizes in map(shards.box, range(len(shards))):
        shard = xl.asliteral(x).slice(start, np.add(start, sizes), layout="F")
        total += hashing.sum_of_leaves(shard._stored.node, start, x.shape)
    assert hashing.finish(total, xl.PrimitiveType.F32, (40, 1000)) == xl.asliteral(x).hash()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.float32(1), 0x237D093FC073971A),
        (np.arange(6, dtype=np.int32).reshape(2, 3), 0x234F801EFCCE1B82),
        (np.arange(30_000, dtype=np.uint16).reshape(10, 1000, 3), 0x0E1BEAB8C8314FA5),
    ],
)
def test_values_that_users_may_have_stored(values, expected):
    assert xl.asliteral(values).hash() == expected
