"""The text and protos of Shape and ProgramShape: against XLA itself, and under mutation."""

import contextlib
import pickle
from dataclasses import replace

import pytest

import xlarray as xl
from xlarray.shape.proto.descriptors import MESSAGES

from support import TYPES, random_dimensions, random_layout


@pytest.fixture
def hlo():
    return pytest.importorskip("jaxlib._hlo")


def random_shape(rng, depth=2):
    if depth and rng.random() < 0.25:
        return xl.Shape.from_elements(random_shape(rng, depth - 1) for _ in range(rng.integers(8)))
    if rng.random() < 0.1:
        return xl.Shape(str(rng.choice(["token", "opaque"])))
    row, sizes = TYPES[rng.integers(len(TYPES))], random_dimensions(rng)
    layout = replace(
        random_layout(rng, len(sizes)),
        element_size_in_bits=rng.choice([0, 0, row.bits]),
        memory_space=rng.choice([0, 0, 5]),
        dynamic_shape_metadata_prefix_bytes=rng.choice([0, 0, 16]),
    )
    sizes = [xl.Shape.UNBOUNDED if rng.random() < 0.05 else size for size in sizes]
    dynamic_axes = [axis for axis in range(len(sizes)) if rng.random() < 0.2]
    return xl.Shape(row, sizes, layout, dynamic_axes=dynamic_axes)


def random_program(rng):
    count = rng.integers(8)
    names = [f"arg-{n}.x" * (rng.random() < 0.8) for n in range(count)]
    parameters = [random_shape(rng, 1) for _ in range(count)]
    return xl.ProgramShape(parameters, random_shape(rng), names if rng.random() < 0.5 else None)


def test_shapes_match_xla_byte_for_byte(rng, hlo):
    for _ in range(300):
        shape = random_shape(rng)
        theirs = hlo.Shape(str(shape))
        assert repr(theirs) == str(shape)
        assert theirs.to_serialized_proto() == shape.to_proto()
        assert xl.Shape.from_proto(theirs.to_serialized_proto()) == shape


def test_unnamed_parameters_print_as_in_xla(rng, hlo):
    for _ in range(50):
        program = random_program(rng)
        *parameters, result = (hlo.Shape(str(s)) for s in (*program.parameters, program.result))
        unnamed = xl.ProgramShape(program.parameters, program.result)
        assert unnamed.to_string(layout=False) == repr(hlo.ProgramShape(parameters, result))
        assert xl.ProgramShape.parse(unnamed.to_string()) == unnamed


def test_a_modules_signature_matches_xla(hlo):
    shapes = ["f32[2,3]{0,1}", "s8[]", "(bf16[<=4]{0:T(2)}, token[])", "u4[8]{0:E(4)}"] * 2
    names = [f"x.{n}" for n in range(len(shapes))]
    body = "".join(f"{names[n]} = {shape} parameter({n})\n" for n, shape in enumerate(shapes))
    module = hlo.hlo_module_from_text(
        f"HloModule m\nENTRY e {{ {body} ROOT r = f32[3,2]{{0,1}} reshape(x.0) }}"
    )
    program = xl.ProgramShape(shapes, "f32[3,2]{0,1}", names)
    assert f"entry_computation_layout={{{program.to_string(names=False)}}}" in module.to_string()
    assert f"ENTRY %e {program.to_string(layout=False)} {{" in module.to_string()
    data = program.to_proto()
    assert 128 <= len(data) < 128**2
    field = bytes([4 << 3 | 2, len(data) % 128 + 128, len(data) // 128]) + data
    assert field in module.as_serialized_hlo_module_proto()


def test_program_shapes_round_trip(rng):
    for _ in range(100):
        program = random_program(rng)
        copies = (
            xl.ProgramShape.parse(str(program)),
            xl.ProgramShape.from_proto(program.to_proto()),
            pickle.loads(pickle.dumps(program)),
            eval(repr(program), vars(xl)),
        )
        assert {program, *copies} == {program}


def test_the_deepest_tuple_survives_a_proto():
    shape = xl.Shape.parse("(" * 64 + "f32[2]{0:T(2)}" + ")" * 64)
    program = xl.ProgramShape([shape], shape)
    assert xl.ProgramShape.from_proto(program.to_proto()) == program


def test_names_may_have_a_percent_sign_or_be_a_types():
    program = xl.ProgramShape.parse("(%a.1: f32[2], f32 : s8[], (s8[]))->()")
    assert program.parameter_names == ("a.1", "f32", "")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xl.ProgramShape.parse("(f32[])"), "column 8: expected '->'"),
        (lambda: xl.ProgramShape("f32[]", "f32[]"), "sequence of shapes"),
        (lambda: xl.ProgramShape(["f32[]"], "f32[]", ["a", "b"]), "cannot have 2 names"),
        (lambda: xl.ProgramShape(["f32[]"], "f32[]", "a"), "sequence of strings"),
        (lambda: xl.ProgramShape(["f32[]"], "f32[]", [1]), "is a string"),
        (lambda: xl.ProgramShape(["f32[]"], "f32[]", ["\ud800"]), "printable"),
        (lambda: xl.ProgramShape.from_proto(b""), "needs a result"),
        (lambda: xl.ProgramShape.from_proto("text"), "is bytes"),
    ],
)
def test_bad_program_shapes_are_refused(call, message):
    with pytest.raises(xl.Error, match=message):
        call()


def test_a_sparse_proto_is_refused():
    layout = {"minor_to_major": [0], "dim_level_types": [1]}
    message = MESSAGES["ShapeProto"](element_type=11, dimensions=[2], layout=layout)
    with pytest.raises(xl.Error, match="sparse"):
        xl.Shape.from_proto(message.SerializeToString())


def mutated(rng, data, pieces):
    for _ in range(rng.integers(1, 4)):
        start, other = rng.integers(len(data) + 1, size=2)
        insert = [pieces[rng.integers(len(pieces))], data[other : other + 6], data[:0]]
        data = data[:start] + insert[rng.integers(3)] + data[start + rng.integers(3) :]
    return data


KINDS = [(xl.Shape, random_shape), (xl.ProgramShape, random_program)]


@pytest.mark.parametrize(("kind", "make"), KINDS, ids=["shape", "program"])
def test_mutated_text_gives_a_value_or_an_error(rng, kind, make):
    pieces = [*"()[]{},:*?-0179TLESM%\n\0é²\ud800", "<=", "->", "/*", "//", "9" * 19, "tuple"]
    for _ in range(100):
        text = str(make(rng))
        for _ in range(20):
            try:
                value = kind.parse(mutated(rng, text, pieces))
            except xl.Error:
                continue
            assert kind.parse(str(value)) == value


@pytest.mark.parametrize(("kind", "make"), KINDS, ids=["shape", "program"])
def test_mutated_protos_give_a_value_or_an_error(rng, kind, make):
    pieces = [bytes([byte]) for byte in (*range(60), 127, 128, 255)] + [b"\xff" * 9 + b"\x01"]
    for _ in range(100):
        data = make(rng).to_proto()
        for _ in range(40):
            value = None
            with contextlib.suppress(xl.Error):
                value = kind.from_proto(mutated(rng, data, pieces))
            assert value is None or kind.from_proto(value.to_proto()) == value
