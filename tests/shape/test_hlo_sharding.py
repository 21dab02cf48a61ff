import copy
import itertools
import pickle
import tracemalloc
from math import prod

import numpy as np
import pytest

import xlarray as xl
from xlarray.shape.proto import messages
from xlarray.shape.sharding.hlo_sharding import (
    HloSharding,
    device_tiles,
    maximal_device,
    mesh_sharding,
    read_sharding,
)
from xlarray.shape.text.scanner import Scanner

from support import mutations

parse = HloSharding.parse
SUBGROUPS = {"replicated": 0, "manual": 4, "unreduced": 6}
EVERYTHING = (
    "{{devices=[2,1,4]<=[2,4]T(1,0) last_tile_dim_replicate shard_as 3}, {maximal device=7}, "
    '{devices=[1,2,2]3,1,0,2 last_tile_dims={replicated, manual} metadata={op_name="a"}}, {manual}}'
)


@pytest.fixture
def hlo():
    return pytest.importorskip("jaxlib._hlo")


def joined(numbers):
    return ",".join(map(str, numbers))


def random_sizes(rng, factors, count):
    sizes = [1] * count
    for factor in factors:
        sizes[rng.integers(count)] *= factor
    return sizes


def random_fields(rng, kinds=tuple(SUBGROUPS)):
    """A tiled OpSharding of two or more devices, seldom in normal form."""
    factors = rng.choice([2, 2, 2, 3, 3, 5], rng.integers(1, 6)).tolist()
    subgroups = [SUBGROUPS[kind] for kind in rng.choice(kinds, rng.integers(0, 4))]
    dimensions = random_sizes(rng, factors, int(rng.integers(1, 4)) + len(subgroups))
    fields = {"type": 3, "tile_assignment_dimensions": dimensions}
    if rng.random() < 0.2:
        fields["tile_assignment_devices"] = rng.permutation(prod(factors)).tolist()
    else:
        fields["iota_reshape_dims"] = sizes = random_sizes(rng, factors, rng.integers(1, 5))
        fields["iota_transpose_perm"] = rng.permutation(len(sizes)).tolist()
    if subgroups == [0] and rng.random() < 0.5:
        return fields | {"replicate_on_last_tile_dim": True}
    return fields | {"last_tile_dims": subgroups}


def text_of(fields):
    text = f"devices=[{joined(fields['tile_assignment_dimensions'])}]"
    if sizes := fields.get("iota_reshape_dims"):
        text += f"<=[{joined(sizes)}]"
        text += f"T({joined(fields['iota_transpose_perm'])})" * (len(sizes) > 1)
    else:
        text += joined(fields["tile_assignment_devices"])
    if "replicate_on_last_tile_dim" in fields:
        return f"{{{text} last_tile_dim_replicate}}"
    names = {number: name for name, number in SUBGROUPS.items()}
    return f"{{{text} last_tile_dims={{{joined(map(names.get, fields['last_tile_dims']))}}}}}"


def random_leaf(rng):
    plain = ["{replicated}", "{manual}", "{unknown}", "{unreduced}"]
    plain.append(f"{{maximal device={rng.integers(300)}}}")
    text = str(rng.choice(plain)) if rng.random() < 0.15 else text_of(random_fields(rng))
    if rng.random() < 0.1:
        return f"{text[:-1]} {rng.choice(['shard_as', 'shard_like'])} {rng.integers(3)}}}"
    return text


def assert_as_in_xla(hlo, ours, theirs):
    # XLA needs a second reading to see that a lone unreduced subgroup is {unreduced}.
    if "{unreduced}" in repr(theirs):
        theirs = hlo.HloSharding.from_string(repr(theirs))
    assert str(ours) == repr(theirs)
    assert ours.to_proto() == theirs.to_proto().SerializeToString()


def assert_round_trips(sharding):
    assert parse(str(sharding)) == sharding == HloSharding.from_proto(sharding.to_proto())


def test_text_is_read_as_xla_reads_it(rng, hlo):
    texts = [random_leaf(rng) for _ in range(3000)]
    texts += [f"{{{joined(random_leaf(rng) for _ in range(count))}}}" for count in range(13)]
    texts += [
        "{devices=[1,1]<=[1]}",
        "{devices=[1,1]<=[1] last_tile_dims={manual}}",
        "{devices=[1,1,1]<=[1] last_tile_dims={manual, replicated}}",
        "{devices=[2,2]<=[4] last_tile_dims={replicated, manual}}",
        "{shard_as 1 last_tile_dim_replicate devices=[2,2]9,7,5,3}",
    ]
    for text in texts:
        assert_as_in_xla(hlo, parse(text), hlo.HloSharding.from_string(text))
        assert_round_trips(parse(text))


def test_protos_are_read_as_xla_reads_them(rng, hlo):
    lone = {"tile_assignment_dimensions": [1], "tile_assignment_devices": [5]}
    cases = [random_fields(rng) for _ in range(1000)]
    cases += [{"type": 1} | lone, {"type": 3} | lone, {"tile_assignment_dimensions": [0]}]
    for fields in cases:
        data, message = messages.serialize("OpSharding", fields), hlo.OpSharding()
        message.ParseFromString(data)
        assert_as_in_xla(hlo, HloSharding.from_proto(data), hlo.HloSharding.from_proto(message))


def test_devices_hold_the_pieces_that_xla_gives_them(rng, hlo):
    for _ in range(300):
        fields = random_fields(rng, ["replicated"])
        dimensions = fields["tile_assignment_dimensions"]
        rank = len(dimensions) - len(fields.get("last_tile_dims", [0]))
        theirs = hlo.HloSharding.from_string(text_of(fields))
        expected = [(0,) * rank] * prod(dimensions)
        if not theirs.is_replicated():
            places = np.ndindex(*theirs.tile_assignment_dimensions())
            for device, place in zip(theirs.tile_assignment_devices(), places, strict=True):
                expected[device] = place[:rank]
        tiles = device_tiles(parse(text_of(fields)), prod(dimensions), rank)
        assert tiles == (tuple(dimensions[:rank]), expected)


def random_meshes(rng):
    for _ in range(300):
        sizes = tuple(rng.integers(1, 5, rng.integers(0, 5)).tolist())
        axes = [[] for _ in range(rng.integers(0, 4))]
        for axis in rng.permutation(len(sizes)).tolist():
            if axes and rng.random() < 0.7:
                axes[rng.integers(len(axes))].append(axis)
        yield sizes, tuple(map(tuple, axes))


def test_a_mesh_gives_each_device_the_piece_at_its_coordinates(rng):
    for sizes, axes in random_meshes(rng):
        expected = []
        for place in itertools.product(*map(range, sizes)):
            index = [0] * len(axes)
            for dimension, group in enumerate(axes):
                for axis in group:
                    index[dimension] = index[dimension] * sizes[axis] + place[axis]
            expected.append(tuple(index))
        pieces = tuple(prod(sizes[axis] for axis in group) for group in axes)
        tiles = device_tiles(mesh_sharding(sizes, axes), prod(sizes), len(axes))
        assert tiles == (pieces, expected)


def test_a_mesh_lowers_as_in_jax(rng):
    jax = pytest.importorskip("jax")
    for sizes, axes in random_meshes(rng):
        mesh = jax.sharding.AbstractMesh(sizes, tuple(map(str, range(len(sizes)))))
        spec = jax.P(*(tuple(map(str, group)) or None for group in axes))
        theirs = jax.NamedSharding(mesh, spec)._to_xla_hlo_sharding(len(axes))
        assert str(mesh_sharding(sizes, axes)) == repr(theirs)


def test_it_is_a_value():
    sharding = parse(EVERYTHING)
    for other in eval(repr(sharding)), pickle.loads(pickle.dumps(sharding)), copy.copy(sharding):
        assert other == sharding
        assert hash(other) == hash(sharding)
    texts = ["{devices=[2]0,1}", "{devices=[2]<=[2]}", "{devices=[2]<=[2] shard_as 0}"]
    texts += ["{replicated}", "{{replicated}}", "{}", "{maximal device=0}"]
    assert all(parse(a) != parse(b) for a, b in itertools.combinations(texts, 2))
    with pytest.raises(AttributeError):
        sharding._form = ()
    with pytest.raises(xl.Error, match="parse"):
        HloSharding("{replicated}")


def test_tuples_have_elements():
    sharding = parse("{{manual}, {maximal device=2}}")
    assert sharding.elements == (parse("{manual}"), parse("{maximal device=2}"))
    assert sharding.is_tuple
    assert parse("{}").is_tuple
    assert (parse("{manual}").is_tuple, parse("{manual}").elements) == (False, ())


@pytest.mark.parametrize(
    "metadata",
    [
        "{}",
        r'{op_type="Add" op_name="jit(f)/{a}}\"//b" source_file="/a/b.py" source_line=3}',
        '{{op_name="a"}, /* } */ {op_name="b\\\\"}}',
    ],
)
def test_metadata_and_comments_are_dropped(hlo, metadata):
    text = f"{{devices=[2, 1] /* rows */ 1, 0 // list\n metadata={metadata} shard_like 4 }}"
    expected = parse("{devices=[2,1]1,0 shard_like 4}")
    data = hlo.HloSharding.from_string(text).to_proto().SerializeToString()
    assert parse(text) == expected == HloSharding.from_proto(data)


def test_reading_stops_after_the_sharding():
    scanner = Scanner("{devices=[2]0,1}, metadata={}")
    assert str(read_sharding(scanner)) == "{devices=[2]0,1}"
    assert scanner.sees(", metadata")


@pytest.mark.parametrize(
    ("text", "device", "tiles"),
    [
        ("{replicated}", None, ((1,), [(0,)] * 4)),
        ("{maximal device=0}", 0, ((1,), [(0,)] * 4)),
        ("{manual}", None, None),
        ("{unknown}", None, None),
        ("{unreduced}", None, None),
        ("{devices=[2,2]<=[4] last_tile_dims={manual}}", None, None),
        ("{devices=[2,2]<=[4] last_tile_dims={unreduced}}", None, None),
        (
            "{devices=[2,2]3,0,1,2 last_tile_dim_replicate}",
            None,
            ((2,), [(0,), (1,), (1,), (0,)]),
        ),
    ],
)
def test_what_each_kind_says_about_devices(text, device, tiles):
    sharding = parse(text)
    assert maximal_device(sharding) == device
    assert device_tiles(sharding, 4, 1) == tiles


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{{replicated}}", "not the tuple"),
        ("{devices=[2,2]<=[4]}", "rank 2; got rank 1"),
        ("{devices=[8]<=[8]}", "8 devices; got 4"),
        ("{devices=[4]0,1,4,2}", "names device 4"),
    ],
)
def test_a_sharding_must_fit_the_array_and_the_devices(text, message):
    with pytest.raises(xl.Error, match=message):
        device_tiles(parse(text), 4, 1)


def test_the_highest_rank_works_with_subgroups():
    ones = "1," * 63
    sharding = parse(
        f"{{devices=[{ones}2,2,2]0,1,2,3,4,5,6,7 last_tile_dims={{replicated,manual}}}}"
    )
    expected = f"{{devices=[{ones}2,2,2]0,2,1,3,4,6,5,7 last_tile_dims={{manual, replicated}}}}"
    assert str(sharding) == expected


BAD_TEXTS = {
    "replicated": "column 1: expected '{'",
    "{replicated} x": "end of the text",
    "{replicatedx}": "got 'replicatedx'",
    "{replicated manual}": "'manual' cannot be in a sharding that has 'replicated'",
    "{replicated devices=[2]0,1}": "'devices' cannot be",
    "{manual shard_as 1 shard_like 1}": "'shard_like' cannot be",
    "{shard_as 1}": "needs one of",
    "{maximal}": "go together",
    "{replicated device=1}": "go together",
    "{maximal device=-1}": "from 0 to",
    "{manual last_tile_dim_replicate}": "needs 'devices='",
    "{{{manual}}}": "column 2: a tuple of shardings is flat",
    "{mesh['a'=2], [{'b'}]}": "no axis 'b'",
    "{mesh['a'=2], [{'a'}, {'a'}]}": "used twice",
    "{mesh['a'=6], [{'a':(1)2}, {'a':(3)2}]}": "do not divide",
    "{mesh['a'=4], [{'a':(2)3}]}": "no part",
    "{mesh['a'=2], device_ids=(0,0), [{'a'}]}": "only once",
    '{manual metadata={op_name="a}}': "rest of the metadata",
    "{devices=[2,2]0,1,2}": "needs 4 devices; got 3",
    "{devices=[3]1,0,1}": "device 1 2 times",
    "{devices=[1]3}": "maximal device=3",
    "{devices=[0]<=[0]}": "positive",
    "{devices=[4]<=[8]}": r"the iota \[8\] has 8",
    "{devices=[4]<=[2,2]}": "expected 'T'",
    "{devices=[4]<=[2,2]T(0,0)}": "each of 2 axes once",
    "{devices=[4]<=[4] last_tile_dims={maximal}}": "got 'maximal'",
    "{devices=[4]<=[4] last_tile_dims={manual, manual}}": "cannot end in 2 subgroups",
    "{devices=[2,2]<=[4] last_tile_dims={manual} last_tile_dim_replicate}": "cannot be",
    "{devices=[4294967296,4294967296]<=[1]}": "at most 1,048,576 devices",
    "{devices=[" + "1," * 64 + "2]0,1}": "at most 64; got 65",
}


@pytest.mark.parametrize("text", BAD_TEXTS)
def test_bad_text_is_refused(text):
    with pytest.raises(xl.Error, match=BAD_TEXTS[text]):
        parse(text)


PAIR = {"type": 3, "tile_assignment_dimensions": [2], "tile_assignment_devices": [0, 1]}
IOTA = {"type": 3, "tile_assignment_dimensions": [2], "iota_reshape_dims": [2]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": 9}, "number 9"),
        ({"type": 1}, "one device; got 0"),
        ({"type": 1, "tile_assignment_devices": [-1]}, "negative"),
        ({"type": 2, "tuple_shardings": [{"type": 2}]}, "flat"),
        ({"type": 2, "is_shard_group": True}, "cannot have is_shard_group"),
        ({"type": 3}, "axes; got 0"),
        ({"named_sharding": {"manual_axes": [{"axis": 1}]}}, "no axis 1"),
        ({"is_shard_group": True, "shard_group_type": 2}, "shard group has the number 2"),
        ({"is_shard_group": True, "shard_group_id": -1}, "negative"),
        (PAIR | {"type": 0}, "replicated cannot have tile_assignment_devices"),
        (PAIR | {"tile_assignment_devices": [0, -1]}, "negative"),
        (PAIR | {"tile_assignment_dimensions": [-1, -2]}, "positive"),
        (PAIR | {"last_tile_dims": [1]}, "got maximal"),
        (PAIR | {"last_tile_dims": [4] * 200}, "at most 128"),
        (PAIR | {"last_tile_dims": [4], "replicate_on_last_tile_dim": True}, "cannot go with"),
        (PAIR | IOTA, "both"),
        (IOTA, "transposition"),
        (IOTA | {"tile_assignment_dimensions": [2**62]}, "at most 1,048,576 devices"),
    ],
)
def test_bad_protos_are_refused(fields, message):
    with pytest.raises(xl.Error, match=message):
        HloSharding.from_proto(messages.serialize("OpSharding", fields))


def test_arguments_of_the_wrong_type_are_refused():
    with pytest.raises(xl.Error, match="expected text"):
        parse(b"{manual}")
    with pytest.raises(xl.Error, match="is bytes"):
        HloSharding.from_proto("{manual}")


def test_a_large_iota_is_not_listed():
    text = "{devices=[64,128,128]<=[1024,1024]T(1,0) last_tile_dims={replicated, manual}}"
    tracemalloc.start()
    try:
        assert_round_trips(parse(text))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_short_tuple_cannot_turn_into_endless_lists():
    member = {
        "type": 3,
        "tile_assignment_dimensions": [200_001, 2],
        "iota_reshape_dims": [200_001, 2],
        "iota_transpose_perm": [1, 0],
        "replicate_on_last_tile_dim": True,
    }
    with pytest.raises(xl.Error, match="member 2 goes over"):
        parse(f"{{{joined([text_of(member)] * 9)}}}")
    data = messages.serialize("OpSharding", {"type": 2, "tuple_shardings": [member] * 9})
    with pytest.raises(xl.Error, match="member 2 goes over"):
        HloSharding.from_proto(data)


@pytest.mark.parametrize("reader", ["text", "proto"])
def test_damaged_input_is_refused_or_valid(rng, reader):
    if reader == "text":
        inputs = map(bytes.decode, mutations(rng, EVERYTHING.encode(), b'{}[]()<=,T" /*-01249'))
    else:
        inputs = mutations(rng, parse(EVERYTHING).to_proto(), bytes([*range(12), *b'"*0BJRX\xff']))
    accepted = 0
    for damaged in inputs:
        try:
            sharding = (parse if reader == "text" else HloSharding.from_proto)(damaged)
        except xl.Error:
            continue
        accepted += 1
        assert_round_trips(sharding)
    assert 0 < accepted < 1000


@pytest.mark.parametrize(
    "text",
    [
        "{mesh['x'=4,'y'=2], [{'y'}, {'x', ?}]}",
        "{mesh['x'=8], [{'x':(4)2}, {'x':(1)2}]}",
        "{mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)), [{'y'}, {}], replicated={'x'}}",
        "{mesh['x'=2,'y'=4], device_ids=(3,1,0,2,7,5,4,6), [{}, {'y', 'x'}]}",
    ],
)
def test_a_named_mesh_gives_each_device_the_tile_that_xla_does(text):
    from jaxlib import _hlo

    theirs = _hlo.HloSharding.from_string(text)
    ours = xl.HloSharding.parse(text)
    assert xl.HloSharding.from_proto(theirs.to_proto().SerializeToString()) == ours
    tiled = _hlo.HloSharding.v3_to_v2_sharding(theirs)
    assert device_tiles(ours, 8, 2) == device_tiles(xl.HloSharding.parse(repr(tiled)), 8, 2)


@pytest.mark.parametrize(
    ("named", "plain"),
    [
        ("{mesh[], [{}, {}]}", "{replicated}"),
        ("{mesh['x'=2], manual}", "{manual}"),
        ("{maximal_mesh[device_id=3]}", "{maximal device=3}"),
        ("{{single_device[device_id=3]}}", "{{maximal device=3}}"),
        (
            "{mesh['x'=2,'y'=2], [{'y'}], manual={'x'}}",
            "{devices=[2,2]<=[2,2]T(1,0) last_tile_dims={manual}}",
        ),
    ],
)
def test_other_forms_over_a_mesh(named, plain):
    assert str(xl.HloSharding.parse(named)) == plain
