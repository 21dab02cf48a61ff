"""Random chains into every sink. Set XLARRAY_SEED to draw others."""

import numpy as np
import pytest
from graph.chains import Pair, cast, check_twice, scattered, type_of

import xlarray as xl

from support import TYPES, assert_same

pytestmark = pytest.mark.usefixtures("either_budget")


def is_computed_into_any_target(chains):
    pair = chains.chain()
    pair.check(np.asarray(pair.lazy))
    row, saturate = chains.type_for(pair), chains.chance(0.15)
    target, _, check = chains.target(row, pair.values.shape)
    chains.log.append(f"copyto saturate={saturate}")
    xl.copyto(target, pair.lazy, saturate)
    is_computed = pair.is_computed or saturate or row.dtype != pair.values.dtype
    check(Pair(None, cast(pair.values, row, saturate), is_computed))


def is_hashed_and_compared(chains):
    pair = chains.chain()
    computed = pair.lazy.compute()
    pair.check(computed)
    assert pair.lazy.hash() == computed.hash()
    assert pair.lazy == computed

    new = np.array(computed)
    others = chains.values(type_of(new), new.shape)
    np.copyto(new, others, where=chains.rng.random(new.shape) < chains.pick([0.001, 0.1, 1]))
    old_bytes, new_bytes = (
        np.frombuffer(np.asarray(one).tobytes(), f"V{new.itemsize}") for one in (computed, new)
    )
    differing = np.flatnonzero(old_bytes != new_bytes)
    stored = (chains.literal if new.size and chains.chance(0.3) else chains.strided)(new)[0]
    assert (pair.lazy == xl.lazy(stored)) == (not differing.size)
    for sides, latest in ((pair.lazy, stored), new), ((stored, pair.lazy), np.asarray(computed)):
        positions, values = xl.changes(*sides)
        assert_same(positions, differing)
        assert_same(values, latest.ravel()[differing])


def is_scattered_through_any_selection(chains):
    row = chains.pick(chains.types)
    array, before, check = chains.target(row, chains.dimensions(), may_misfit=False)
    place = chains.selection(array)
    own = chains.pick([one for one in chains.types if row.is_complex or not one.is_complex])
    sizes = place.values.shape
    pair = chains.source(sizes[1:] if chains.chance(0.2) else sizes, own)
    if chains.chance(0.5) and not (row.is_floating and row.bits < 8):
        pair = chains.arithmetic(pair, [pair])
    xl.copyto(place.lazy, pair.lazy)
    after = scattered(before, place.values, cast(pair.values, row))
    check(Pair(None, after, pair.is_computed or own is not row))


def may_overlap_its_target(chains):
    row = chains.pick(chains.types)
    array, before, check = chains.target(row, chains.dimensions(), may_misfit=False)
    place, pair = chains.selection(array), chains.selection(array)
    if chains.chance(0.4) or pair.values.size < place.values.size:
        pair = place
    if pair.values.shape != place.values.shape:
        flat, count = chains.reshape(pair, (pair.values.size,)), place.values.size
        pair = chains.reshape(Pair(flat.lazy[:count], flat.values[:count]), place.values.shape)
    pair = Pair(pair.lazy, before.ravel()[pair.values.ravel()].reshape(pair.values.shape))
    if not (row.is_floating and row.bits < 8):
        earlier = [pair]
        for _ in range(chains.below(4)):
            earlier.append(pair := chains.arithmetic(pair, earlier))
    xl.copyto(place.lazy, pair.lazy)
    check(Pair(None, scattered(before, place.values, cast(pair.values, row)), pair.is_computed))


CASES = [
    is_computed_into_any_target,
    is_hashed_and_compared,
    is_scattered_through_any_selection,
    may_overlap_its_target,
]


@pytest.mark.parametrize("case", CASES)
def test_a_chain(rng, case):
    for seed in rng.integers(2**32, size=15).tolist():
        check_twice(case, seed, ["bf16", "f32"])


@pytest.mark.slow
@pytest.mark.parametrize("types", ["u8 f32 f64", "s4 u2 f32", "pred s64 c128 f16"])
@pytest.mark.parametrize("case", CASES)
def test_a_chain_of_other_widths(rng, case, types):
    for seed in rng.integers(2**32, size=100).tolist():
        check_twice(case, seed, types.split())


@pytest.mark.slow
@pytest.mark.parametrize("row", TYPES, ids=str)
@pytest.mark.parametrize("either_budget", ["usual"], indirect=True)
def test_a_chain_of_any_type(rng, row):
    for seed in rng.integers(2**32, size=3).tolist():
        for case in CASES:
            check_twice(case, seed, [str(row), "f32"])
