import numpy as np
import pytest

import xlarray as xl
from xlarray.runtime import plans

from placements import random_sharding
from support import assert_same, random_array

CLIENT = xl.Client(8)


def holdings(sharding, dimensions):
    masks = np.zeros((8, *dimensions), int)
    for device, domain in zip(sharding.devices, sharding.index_domains(dimensions), strict=True):
        masks[(device.id, *domain)] = 1
    return masks


def test_each_element_is_copied_once_and_crosses_only_if_it_must(rng):
    for _ in range(300):
        dimensions = tuple(rng.integers(0, 12, rng.integers(0, 4)).tolist())
        source, target = (random_sharding(rng, CLIENT, dimensions) for _ in range(2))
        held, wanted = holdings(source, dimensions), holdings(target, dimensions)
        plan = xl.plan_reshard(xl.Shape("f32", dimensions), source, target, element_type="bf16")
        written = np.zeros_like(wanted)
        for transfer in plan.transfers:
            assert held[(transfer.source, *transfer.index_domain)].all()
            written[(transfer.target, *transfer.index_domain)] += 1
        assert (written == wanted).all()
        assert plan.bytes_crossing == 2 * (wanted & ~held).sum()
        assert plan.bytes_local == 2 * (wanted & held).sum()
        assert sum(transfer.byte_size for transfer in plan.transfers) == 2 * wanted.sum()


def test_replicas_share_the_sending():
    source = xl.GspmdSharding(CLIENT.devices[:2], "{replicated}")
    target = xl.GspmdSharding(CLIENT.devices[4:], "{devices=[4]<=[4]}")
    plan = xl.plan_reshard("u8[8]", source, target)
    assert [transfer.source for transfer in plan.transfers] == [0, 1, 0, 1]
    assert plan is xl.plan_reshard("u8[8]", source, target)
    assert str(plan).splitlines()[:2] == [
        "4 copies: 8 bytes cross devices, 0 stay",
        "  0 -> 4  [0:2]  2 bytes",
    ]


def test_a_gap_is_an_error_only_where_it_is_read():
    source = xl.ConcreteSharding(CLIENT.devices[:2], [9], [np.s_[:3,], np.s_[5:,]])
    inside = xl.ConcreteSharding(CLIENT.devices[:1], [9], [np.s_[6:8,]])
    assert xl.plan_reshard("u8[9]", source, inside).bytes_crossing == 2
    with pytest.raises(xl.Error, match=r"no device holds the elements \[3:5\]"):
        xl.plan_reshard("u8[9]", source, CLIENT.devices[0])


def test_thousands_of_devices_need_no_more_copies_than_overlaps():
    devices = xl.Client(4096).devices
    source = xl.GspmdSharding(devices, "{devices=[64,64]<=[4096]}")
    target = xl.GspmdSharding(devices, "{devices=[32,128]<=[4096]}")
    assert len(xl.plan_reshard("f32[65536,65536]", source, target).transfers) == 8192


def test_totals_need_no_list_of_the_copies(monkeypatch):
    monkeypatch.setattr(plans, "routes", None)
    mesh = xl.Mesh(xl.Client(4096).devices, {"x": 4096})
    rows, columns = (xl.NamedSharding(mesh, spec) for spec in (["x"], [None, "x"]))
    plan = xl.plan_reshard("f32[4096,8192]", rows, columns)
    assert (plan.bytes_local, plan.bytes_crossing) == (8 * 4096, 8 * 4096 * 4095)


@pytest.mark.parametrize("layout", ["C", "F", "{1,0:T(2,4)}", "{0,1:E(4)}"])
def test_many_devices_exchange_ragged_boxes(rng, layout):
    x = random_array(rng, "s4", (131, 173))
    with xl.Client(24) as client:
        mesh = xl.Mesh(client.devices, {"x": 24})
        rows, columns = (xl.NamedSharding(mesh, spec) for spec in (["x"], [None, "x"]))
        moved = xl.device_put(x, rows, layout=layout).reshard(columns)
        for shard, box in zip(moved.disassemble(), columns.index_domains(x.shape), strict=True):
            assert_same(shard, x[box])


def test_a_plan_from_sharding_text():
    rows, columns = "{devices=[4,1]<=[4]}", "{mesh['x'=4], [{}, {'x'}]}"
    with xl.Client(num_devices=4) as client:
        placed = [xl.GspmdSharding(client.devices, text) for text in (rows, columns)]
        expected = xl.plan_reshard("f32[8,8]", *placed).transfers
        assert xl.plan_reshard("f32[8,8]", rows, columns).transfers == expected
        assert (
            xl.plan_reshard("f32[8,8]", placed[0], xl.HloSharding.parse(columns)).transfers
            == expected
        )
        assert xl.plan_reshard("f32[8,8]", client.devices[1], rows).bytes_crossing == 192
    assert xl.plan_reshard("f32[8,8]", rows, "{maximal device=2}").bytes_local == 64
    for target, message in (
        ("{devices=[1,2]<=[2]}", "for 2 devices; got 4"),
        ("{manual}", "not say"),
    ):
        with pytest.raises(xl.Error, match=message):
            xl.plan_reshard("f32[8,8]", rows, target)
