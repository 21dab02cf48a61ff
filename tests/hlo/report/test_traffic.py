"""Collectives and flops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlarray as xl
from xlarray import hlo

MESHES = 'frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["data"=4, "model"=2]>}}'


def gathering(groups, header=""):
    return hlo.parse(f"""HloModule m, replica_count=8{header}
        ENTRY main {{ x = s32[1] parameter(0)
          y = s32[1] all-to-all(x), replica_groups={groups}, metadata={{source_file="a.py"}} }}""")


@pytest.mark.parametrize(
    ("spelling", "groups"),
    [
        ("{{6,4,2,0},{1,3,5,7}}", "6420 1357"),
        ("[4,2]<=[2,2,2]T(2,0,1)", "02 46 13 57"),
        ("mesh['x'=2,'y'=2,'z'=2] {'y','x'}", "0426 1537"),
        ("mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)) {'x'}", "01 23 45 67"),
        ("mesh['x'=2,'y'=4], device_ids=(7,6,5,4,0,1,2,3) {'y':(2)2,'x'}", "7061 5243"),
    ],
)
def test_spellings_of_groups(spelling, groups):
    (found,) = hlo.collectives(hlo.parse(str(gathering(spelling))))
    assert found.groups == tuple(tuple(map(int, group)) for group in groups.split())


@pytest.mark.parametrize(
    ("groups", "header", "axes"),
    [
        ("[4,2]<=[8]", "", None),
        ("[4,2]<=[8]", f", {MESHES}", ("model",)),
        ("mesh['axis_0'=4,'axis_1'=2] {'axis_0'}", "", None),
        ("mesh['axis_0'=4,'axis_1'=2] {'axis_0'}", f", {MESHES}", ("data",)),
        ("{}", f", {MESHES}", ("data", "model")),
        ("mesh['x'=4,'y'=2] {'y','x':(2)2}", "", ("y", "x:(2)2")),
    ],
)
def test_mesh_axes_where_they_are_known(groups, header, axes):
    assert hlo.collectives(gathering(groups, header))[0].axes == axes


@pytest.mark.parametrize(
    "groups", ["[2,3]<=[8]", "[8]<=[8]", "mesh['x'=8] {'y'}", "[9999999,2]<=[8]"]
)
def test_bad_groups_name_their_instruction(groups):
    with pytest.raises(xl.Error, match=r"%y \(all-to-all\): in replica_groups"):
        hlo.collectives(gathering(groups))


def test_the_flops_of_convolutions_are_xlas(rng):
    for _ in range(60):
        strides, base, window = (rng.integers(1, 4, 2).tolist() for _ in range(3))
        padding, groups = rng.integers(-1, 4, (2, 2)).tolist(), int(rng.integers(1, 3))
        shapes = (3, 2 * groups, *rng.integers(9, 14, 2)), (4, 2, *rng.integers(1, 4, 2))
        options = strides, padding, base, window, None, groups
        lowered = jax.jit(
            lambda x, y, options=options: lax.conv_general_dilated(x, y, *options)
        ).lower(*(jax.ShapeDtypeStruct(shape, "f4") for shape in shapes))
        assert hlo.flops(hlo.parse(lowered)) == lowered.cost_analysis().get("flops", 0)


def test_trips_are_counted_before_xla_has_done_so():
    def function(x, layers):
        def layer(x, w):
            return lax.fori_loop(2, 7, lambda _, x: jnp.einsum("bij,bjk->bik", x, w), x), None

        return lax.scan(layer, x, layers)[0]

    lowered = jax.jit(function).lower(np.ones((2, 4, 6), "f4"), np.ones((3, 2, 6, 6), "f4"))
    expected = 3 * 5 * (2 * 2 * 4 * 6 * 6)
    assert hlo.flops(hlo.parse(lowered)) == hlo.flops(hlo.parse(lowered.compile())) == expected
