"""Tiled storage against its definition."""

import numpy as np
import pytest

import xlarray as xl
from xlarray.engine import budgets
from xlarray.engine.planning.pieces import pieces
from xlarray.engine.views import View

from support import (
    assert_same,
    guarded,
    permutation,
    random_array,
    random_dimensions,
    random_layout,
    stored_elements,
)


@pytest.mark.parametrize("name", ["u8", "f32"])
def test_any_tiling_to_any_other(rng, name, monkeypatch):
    monkeypatch.setattr(budgets, "RETILING_BYTES", 2000)
    for _ in range(120):
        x = random_array(rng, name, random_dimensions(rng, 1500, 4))
        first, second = random_layout(rng, x.ndim), random_layout(rng, x.ndim)
        a = xl.asliteral(x).relayout(first)
        assert bytes(a.data) == stored_elements(x, first).tobytes(), a.shape
        assert_same(a, x)

        expected = stored_elements(x, second).tobytes()
        memory = guarded(len(expected), at_end=True)
        memory[:] = 0xFF
        a.relayout(second, out=xl.Literal.from_buffer(memory, xl.Shape(name, x.shape, second)))
        assert memory.tobytes() == expected, (a.shape, second)


def test_every_operation_reads_tiled_values(rng):
    for _ in range(120):
        x = random_array(rng, "u16", random_dimensions(rng, 1500, 4))
        a = xl.asliteral(x).relayout(random_layout(rng, x.ndim))
        start = [int(rng.integers(0, size)) for size in x.shape]
        steps = rng.choice([1, 1, 2, 3, 7], x.ndim).tolist()
        assert_same(a.slice(start, x.shape, steps), x[(*map(slice, start, x.shape, steps), ...)])
        axes = permutation(rng, x.ndim)
        assert_same(a.transpose(axes, element_type="s32"), x.transpose(axes).astype(np.int32))
        assert bytes(a.transpose(axes, layout="K").data) == bytes(a.data)
        assert_same(a.broadcast((*x.shape, 2), range(x.ndim)), np.stack([x, x], -1))
        assert a == xl.asliteral(x)
        assert a.hash() == xl.asliteral(x).hash()


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("dimensions", [(64, 512), (67, 389), (3, 9, 130), (0, 5)])
def test_tpu_tiles(rng, dimensions):
    x = random_array(rng, "bf16", dimensions)
    layout = xl.Layout(range(x.ndim)[::-1], tiles=[(8, 128), (2, 1)])
    a = xl.asliteral(x).relayout(layout)
    assert bytes(a.data) == stored_elements(x, layout).tobytes()
    assert_same(a, x)


@pytest.mark.parametrize(
    ("dimensions", "count"), [("8000000,12800000", 1), ("8000003,12800000", 3), ("8000003,1290", 6)]
)
def test_the_number_of_pieces_does_not_grow_with_the_array(dimensions, count):
    plain, tiled = (f"bf16[{dimensions}]{layout}" for layout in ("", "{1,0:T(8,128)(2,1)}"))
    views = (View.of(xl.Shape.parse(text)) for text in (plain, tiled))
    assert len(list(pieces(*views))) == count
