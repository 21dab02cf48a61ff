"""Many copies as one job, against NumPy's slicing."""

from itertools import pairwise

import numpy as np
import pytest

from xlarray.engine.buffers import Buffer
from xlarray.engine.joins import Join, Link
from xlarray.engine.views import View
from xlarray.kernels.formats import INT32
from xlarray.shape.boxes import Box


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.usefixtures("either_size")
def test_row_bands_become_columns_of_any_width_and_order(rng, streams):
    for _ in range(10):
        rows = np.cumsum([0, *rng.integers(1, 400, 3)]).tolist()
        columns = np.cumsum([0, *rng.choice([1, 40, 256, 300, 1100, 5000], 4)]).tolist()
        whole = rng.integers(0, 2**31, (rows[-1], columns[-1]), np.int32)
        sources = [whole[low:high].copy() for low, high in pairwise(rows)]
        targets, links = [], []
        for index, (left, right) in enumerate(pairwise(columns)):
            order, minor_to_major = ("F", (0, 1)) if rng.random() < 0.25 else ("C", (1, 0))
            targets.append(np.full((rows[-1], right - left), -1, np.int32, order))
            target = View.dense(INT32, targets[-1].shape, minor_to_major)
            for position, band in enumerate(sources):
                sizes = len(band), right - left
                source = View.dense(INT32, band.shape, (1, 0)).sliced(Box((0, left), sizes))
                place = target.sliced(Box((rows[position], 0), sizes))
                links.append(Link(position, source, index, place))
        Join(links, False, streams).run(*([*map(Buffer.borrow, s)] for s in (sources, targets)))
        assert np.array_equal(np.concatenate(targets, axis=1), whole)
