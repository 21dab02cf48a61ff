import numpy as np
import pytest

from xlarray.shape.boxes import Box
from xlarray.shape.sharding.overlaps import Boxes, Piece, cover, overlaps


def random_box(rng, rank):
    start, limit = np.sort(rng.integers(0, 7, (2, rank)), axis=0).tolist()
    return Box.between(tuple(start), tuple(limit))


def mask(box):
    result = np.zeros((6,) * len(box.start), int)
    result[box.slices] = 1
    return result


@pytest.mark.parametrize("rank", range(4))
def test_overlaps_are_the_common_elements_of_each_pair(rng, rank):
    for _ in range(40):
        first, second = ([random_box(rng, rank) for _ in range(rng.integers(9))] for _ in "12")
        found = list(overlaps(Boxes.of(first, rank), Boxes.of(second, rank)).listed())
        common = {(i, j): box for i, j, box in found}
        assert len(common) == len(found)
        for i, j in np.ndindex(len(first), len(second)):
            expected = mask(first[i]) & mask(second[j])
            assert ((i, j) in common) == expected.any()
            assert (i, j) not in common or (mask(common[i, j]) == expected).all()


@pytest.mark.parametrize("rank", range(4))
def test_a_cover_takes_each_element_once_from_the_first_box_that_has_it(rng, rank):
    for _ in range(100):
        box, *candidates = (random_box(rng, rank) for _ in range(rng.integers(1, 8)))
        parts, missing = cover(box, candidates)
        left = mask(box)
        for index, candidate in enumerate(candidates):
            taken = sum(mask(part) for source, part in parts if source == index)
            assert np.all(taken == left & mask(candidate))
            left = left & ~mask(candidate)
        assert np.all(sum(map(mask, missing)) == left)


def test_a_piece_places_its_parts_in_the_shard():
    piece = Piece(Box((8, 0), (2, 5)), (4, 0))
    assert piece.locate(Box((9, 1), (1, 3))) == Box((5, 1), (1, 3))
