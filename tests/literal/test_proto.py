"""LiteralProto, and the one-line text, against XLA itself."""

import itertools

import numpy as np
import pytest
from google.protobuf import descriptor_pool, empty_pb2, unknown_fields
from google.protobuf.message import DecodeError

import xlarray as xl
from xlarray.literal.formats import wire
from xlarray.shape.proto.descriptors import MESSAGES

from support import TYPES, assert_same, mutations, permutation, random_array


def field(data, *path):
    for number in path:
        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))
        data = next(entry.data for entry in fields if entry.field_number == number)
    return data


def message(shape, **fields):
    shape = MESSAGES["ShapeProto"].FromString(xl.Shape.parse(shape).to_proto())
    return MESSAGES["LiteralProto"](shape=shape, **fields).SerializeToString()


def as_xla_has_it(literal):
    """XLA's proto and text for the constant that it parses from our text."""
    hlo = pytest.importorskip("jaxlib._hlo")
    constant = f"{literal.shape} constant({literal.to_string(shape=False)})"
    module = hlo.hlo_module_from_text(f"HloModule m\nENTRY e {{ ROOT c = {constant} }}")
    options = hlo.HloPrintOptions()
    options.print_large_constants = True
    text = module.to_string(options).partition("constant(")[2].rpartition(")")[0]
    return field(module.as_serialized_hlo_module_proto(), 3, 2, 8), text


# XLA has no literals of the 6-bit floats.
@pytest.mark.parametrize("row", [row for row in TYPES if row.bits != 6], ids=str)
def test_bytes_and_text_are_xlas(rng, row):
    for rank in 0, 1, 2, 3, 4, 5:
        x = random_array(rng, row, rng.choice([0, 1, 2, 3, 3, 4, 4], rank))
        if row.is_floating or row.is_complex:
            # XLA's parser changes -0, NaNs and the smallest power of two.
            with np.errstate(all="ignore"):
                x[~(np.abs(x.astype(np.complex128)) > 1e-37) | (x != x)] = 1
        layout = xl.Layout(permutation(rng, rank), tiles=[(2, 3)] * (rank == 3))
        a = xl.asliteral(x).relayout(layout)
        proto, text = as_xla_has_it(a)
        assert a.to_string(shape=False, oneline=True) == text
        assert a.to_proto() == proto
        assert xl.Literal.from_proto(proto).shape == a.shape
        assert_same(xl.Literal.from_proto(proto), x)


def test_tuples_are_xlas():
    a = xl.Literal.parse("(s64[2] {-1, 300}, (pred[] true, ()), f32[0] {})")
    assert as_xla_has_it(a) == (a.to_proto(), a.to_string(shape=False, oneline=True))


@pytest.mark.parametrize("row", TYPES, ids=str)
def test_any_bits_survive(rng, row):
    x = random_array(rng, row, (70, 100))
    assert_same(xl.Literal.from_proto(xl.asliteral(x.T).to_proto()), x.T)


@pytest.mark.parametrize("name", ["s32", "u32", "s64", "u64"])
def test_varints_of_every_length_are_protobufs(name):
    dtype = xl.PrimitiveType(name).dtype
    x = np.array(
        [(sign << k) + d & 2**64 - 1 for k in range(64) for d in (-1, 0) for sign in (1, -1)],
        np.uint64,
    )
    x = x.astype(dtype)
    assert xl.asliteral(x).to_proto() == message(f"{name}[{x.size}]", **{f"{name}s": x.tolist()})


@pytest.mark.parametrize("name", ["s32", "u32", "s64", "u64"])
@pytest.mark.usefixtures("either_size")
def test_many_varints_are_protobufs_in_both_directions(rng, name):
    for count, most_bits in itertools.product([1024, 4096, 20_001], [7, 8, 22, 64]):
        bits = rng.integers(0, 2**64, count, np.uint64)
        x = bits >> rng.integers(64 - most_bits, 64, count).astype(np.uint64)
        x[count // 3 : count // 2] %= 128  # so that some blocks have only single bytes
        x = x.astype(xl.PrimitiveType(name).dtype)
        data = message(f"{name}[{count}]", **{f"{name}s": x.tolist()})
        assert xl.asliteral(x).to_proto() == data
        again = xl.Literal.from_proto(data)
        assert_same(again, x)
        again[0] = 1


@pytest.mark.parametrize("name", ["pred", "s32", "u64"])
@pytest.mark.parametrize(
    "odd",
    ["8000", "ffffffffff7f", "ff" * 9 + "01", "ff" * 9 + "7f", "80" * 10 + "00", "80" * 5000],
    ids=lambda text: text[:22],
)
def test_an_unusual_varint_is_read_as_protobuf_reads_it(name, odd):
    for before, after in (0, 9000), (2043, 7000), (2047, 7000), (9000, 0):
        payload = b"\1" * before + bytes.fromhex(odd) + b"\2" * after
        field = b"".join(wire.delimited(xl.PrimitiveType(name)._proto_field, [payload]))
        try:
            values = getattr(MESSAGES["LiteralProto"].FromString(field), f"{name}s")
        except DecodeError:
            with pytest.raises(xl.Error, match="not a whole"):
                xl.Literal.from_proto(message(f"{name}[9001]") + field)
        else:
            read = xl.Literal.from_proto(message(f"{name}[{len(values)}]") + field)
            assert_same(read, np.array(values, read.dtype))


def test_values_that_change_after_they_were_measured_give_a_whole_message(monkeypatch):
    x, join = np.arange(5000, dtype=np.int32), wire.join

    def change_and_join(pieces):
        x[:] = -1
        return join(pieces)

    monkeypatch.setattr(wire, "join", change_and_join)
    assert xl.asliteral(x).to_proto() == message("s32[5000]", s32s=[-1] * 5000)


def test_packed_elements_are_written_unpacked_so_that_xla_can_load_them():
    a = xl.asliteral([1, -2, 3], element_type="s4")
    assert a.relayout("{0:E(4)}").to_proto() == a.to_proto()
    assert bytes(xl.Literal.from_proto(message("u4[2]{0:E(4)}", u4s=b"\1\xf2")).data) == b"\x21"


def test_numbers_need_not_be_packed_on_the_wire():
    data = message("f32[2]") + b"".join(b"\x45" + np.float32(v).tobytes() for v in (1, 2))
    assert_same(xl.Literal.from_proto(bytearray(data)), np.float32([1, 2]))


def test_missing_values_are_zeros_only_if_allowed():
    assert xl.Literal.from_proto(message("f32[3]"), allow_empty=True) == xl.Literal("f32[3]")
    with pytest.raises(xl.Error, match="declares a literal of"):
        xl.Literal.from_proto(message("f32[100000000000]"), allow_empty=True)


BAD = {
    "no shape": b"",
    "not a whole": message("s8[1]", s8s=b"a")[:-1],
    "is bytes": "text",
    "no values": message("f32[100000000000]"),
    "needs 3 entries in f32s; got 1": message("f32[3]", f32s=[1]),
    "needs 4 entries": message("s16[2]", s16s=b"abc"),
    "has s32 values": message("f32[1]", s32s=[1]),
    "declares a literal of": message("f32[1]{0:T(100000000000)}", f32s=[1]),
    "do not fit": message("s8[<=1]", s8s=b"a", dynamic_sizes=[2]),
    "unbounded": message("s8[?]"),
    "opaque": message("opaque[]"),
    "has 1 members": message("(token[])"),
    "needs a layout": b"\x0a\x02\x10\x0b",
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_message_is_refused_with_the_cause(cause):
    with pytest.raises(xl.Error, match=cause):
        xl.Literal.from_proto(BAD[cause])


@pytest.mark.parametrize(
    "shape", ["f32[536870912]", "(u8[1500000000], u8[1500000000])", "s32[2147483648]"]
)
def test_two_gibibytes_are_refused(shape):
    with pytest.raises(xl.Error, match="under 2 GiB"):
        xl.Literal(shape).to_proto()


def test_mutated_messages_give_a_value_or_a_refusal(rng):
    text = "(s64[<=3,2]{0,1:T(2)L(3)}(1,2) {{-1, 5}}, (token, c64[] (1, 2)), s4[1] {-8})"
    for original in xl.Literal.parse(text), xl.Literal.parse(text)[0]:
        accepted = 0
        for data in mutations(rng, original.to_proto(), bytes(range(256))):
            try:
                literal = xl.Literal.from_proto(data)
            except xl.Error:
                continue
            accepted += 1
            assert xl.Literal.from_proto(literal.to_proto()) == literal
        assert accepted > 20


def large_tuple(rng):
    rows = "f32", "bf16", "s32", "c128", "pred", "s4"
    arrays = [xl.asliteral(random_array(rng, xl.PrimitiveType(row), (150, 190))) for row in rows]
    arrays[0] = arrays[0].relayout("{0,1:T(8,128)}")
    inner = xl.Literal.from_elements([arrays[0], xl.Literal.parse("s8[<=3](1) {5}"), arrays[1]])
    return xl.Literal.from_elements([arrays[2], inner, *arrays[3:]])


def test_a_large_message_is_as_protobuf_writes_it_and_reads_back(rng):
    a = large_tuple(rng)
    data = a.to_proto()
    parsed = MESSAGES["LiteralProto"].FromString(data)
    assert parsed.SerializeToString() == data
    assert parsed.tuple_literals[1].tuple_literals[2].bf16s == bytes(a[1][2].data)
    again = xl.Literal.from_proto(data)
    assert (again, bytes(again[1][0].data)) == (a, bytes(a[1][0].data))


def test_large_values_may_come_in_several_fields():
    x = np.arange(20_000, dtype=np.float32)
    rest = MESSAGES["LiteralProto"](f32s=x[9000:]).SerializeToString()
    assert_same(xl.Literal.from_proto(message("f32[20000]", f32s=x[:9000]) + rest), x)


@pytest.mark.parametrize(
    ("cause", "data"),
    [
        ("not a whole", message("f32[9000]", f32s=[1] * 9000)[:-1]),
        ("not a whole", message("f32[4096]") + b"\x42\x81\x80\x01" + bytes(16385)),
        ("needs 9,001 entries in f32s; got 9,000", message("f32[9001]", f32s=[1] * 9000)),
        ("has f32 values", message("s32[9000]", f32s=[1] * 9000)),
    ],
    ids=["cut", "ragged", "short", "other type"],
)
def test_a_large_bad_message_is_refused_with_the_cause(cause, data):
    with pytest.raises(xl.Error, match=cause):
        xl.Literal.from_proto(data)


def test_a_large_message_is_refused_past_protobufs_nesting():
    data = message("u8[50000]", u8s=bytes(50_000))
    for _ in range(2000):
        data = b"".join(wire.delimited(10, [data]))
    with pytest.raises(xl.Error, match="not a whole"):
        xl.Literal.from_proto(data)


def test_the_default_pool_is_left_to_tensorflow():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("xla.LiteralProto")
