"""Each shape rule accepts a right instruction, and refuses it once one thing is changed."""

import re
from contextlib import nullcontext

import jax
import pytest
from hlo.graphs import SUM, entry
from jaxlib import _hlo, _jax

import xlarray as xl
from xlarray import hlo

CALLEES = f"""{SUM}
less {{ a = f32[] parameter(0)  b = f32[] parameter(1)  c = pred[] compare(a, b), direction=LT }}
same {{ a = f32[4,6] parameter(0) }}
stop {{ a = f32[4,6] parameter(0)  b = pred[] constant(false) }}
"""
VALUES = {
    "x": "f32[4,6]", "row": "f32[6]", "one": "f32[]", "yes": "pred[]", "i": "s32[]",
    "rows": "s32[3,1]", "three": "f32[3,6]", "pair": "(f32[6], s32[])", "tok": "token[]",
    "image": "f32[1,8,2]", "kernel": "f32[3,2,5]", "pooled": "f32[2,3]",
}  # fmt: skip
POOL = "window={size=2x2 stride=2x2}"
GATHER = "offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1"
SCATTER = "inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"
OVER = 'custom_call_target="f", output_to_operand_aliasing={{}: (1, {0})}'

# An instruction, then a piece of its text and a wrong replacement for that.
CASES = [
    ("f32[4,6] negate(x)", "4,6", "6,4"),
    ("f32[4,6] negate(x)", "f32", "f16"),
    ("f32[4,6] negate(x)", "(x)", "(x, x)"),
    ("f32[4,6] negate(x)", "negate", "negative"),
    ("f32[4,6] add(x, x)", "x, x", "x, row"),
    ("f32[] add(one, one)", "one)", "pair)"),
    ("s32[] not(i)", "s32[] not(i)", "f32[] not(one)"),
    ("f32[] floor(one)", "f32[] floor(one)", "s32[] floor(i)"),
    ("c64[] complex(one, one)", "c64", "c128"),
    ("pred[4,6] compare(x, x), direction=LT", "LT", "LESS"),
    ("pred[4,6] compare(x, x), direction=LT", "pred", "f32"),
    ("pred[4,6] compare(x, x), direction=LT, type=TOTALORDER", "TOTALORDER", "TOTAL"),
    ("s8[4,6] convert(x)", "4,6", "24"),
    ("u8[6,4] bitcast-convert(row)", "6,4", "6"),
    ("f32[24] bitcast(x)", "24", "25"),
    ("f32[4,6] select(yes, x, x)", "yes", "one"),
    ("f32[4,6] clamp(one, x, x)", "one", "row"),
    ("f32[4,6] map(x, x), dimensions={0,1}, to_apply=sum", "sum", "less"),
    ("f32[4,6] broadcast(row), dimensions={1}", "{1}", "{0}"),
    ("f32[4,6] broadcast(row), dimensions={1}", "{1}", "{3}"),
    ("s32[4,6] iota(), iota_dimension=1", "=1", "=2"),
    ("f32[3,8] reshape(x)", "8", "9"),
    ("f32[6,4] transpose(x), dimensions={1,0}", "{1,0}", "{0,1}"),
    ("f32[6,4] transpose(x), dimensions={1,0}", "{1,0}", "{1,x}"),
    ("f32[4,6] reverse(x), dimensions={1}", "{1}", "{1,1}"),
    ("f32[4,6] reverse(x), dimensions={1}", "dimensions", "dimension"),
    ("f32[2,3] slice(x), slice={[1:3], [0:6:2]}", "1:3", "3:5"),
    ("f32[2,3] slice(x), slice={[1:3], [0:6:2]}", "6:2", "6:0"),
    ("f32[2,6] dynamic-slice(x, i, i), dynamic_slice_sizes={2,6}", "i, i", "i"),
    ("f32[4,6] dynamic-update-slice(x, three, i, i)", "x, three", "three, x"),
    ("f32[7,6] concatenate(x, three), dimensions={0}", "7", "8"),
    ("f32[7,10] pad(x, one), padding=1_2x0_-1_1", "_-1_1", "_-1"),
    ("s32[] get-dimension-size(x), dimensions={1}", "{1}", "{2}"),
    ("f32[4] reduce(x, one), dimensions={1}, to_apply=sum", "{1}", "{0}"),
    ("f32[4] reduce(x, one), dimensions={1}, to_apply=sum", "=sum", "=less"),
    (f"f32[2,3] reduce-window(x, one), {POOL}, to_apply=sum", " stride=2x2", ""),
    (f"f32[4,6] select-and-scatter(x, pooled, one), {POOL}, select=less, scatter=sum",
     "2x2", "3x3"),
    ("f32[4] dot(x, row), lhs_contracting_dims={1}, rhs_contracting_dims={0}", "{1}", "{0}"),
    ("f32[1,6,5] convolution(image, kernel), window={size=3}, dim_labels=b0f_0io->b0f", "io", "oi"),
    ("f32[4,6] sort(x), dimensions={1}, to_apply=less", "less", "sum"),
    ("(f32[4,2], s32[4,2]) topk(x), k=2", "k=2", "k=3"),
    (f"f32[3,6] gather(x, rows), {GATHER}, slice_sizes={{1,6}}", "{1,6}", "{2,6}"),
    (f"f32[4,6] scatter(x, rows, three), update_window_dims={{1}}, {SCATTER}, to_apply=sum",
     "three", "x"),
    ("(f32[], s32[]) tuple(one, i)", "one, i", "i, one"),
    ("s32[] get-tuple-element(pair), index=1", "=1", "=2"),
    ("s32[] get-tuple-element(pair), index=1", ", index=1", ""),
    ("f32[4,6] call(x), to_apply=same", "(x)", "(three)"),
    ("f32[4,6] while(x), condition=stop, body=same", "stop", "same"),
    ("f32[4,6] conditional(yes, x, x), true_computation=same, false_computation=same",
     "yes", "one"),
    ("f32[4,6] conditional(i, x), branch_computations={same}", "same", "same, same"),
    ("token[] outfeed(row, tok), outfeed_shape=f32[6]{0}", "[6]", "[7]"),
    ("(f32[6], u32[], token[]) send(row, tok), channel_id=1", "[6]", "[7]"),
    ('f32[] custom-call(row), custom_call_target="f", operand_layout_constraints={f32[6]{0}}',
     "6", "7"),
    (f"f32[6] custom-call(row, pair), {OVER}", "(1,", "(2,"),
    (f"f32[6] custom-call(row, pair), {OVER}", "{0})", "{2})"),
    (f"f32[6] custom-call(row, pair), {OVER}", "{}:", "{0}:"),
    (f"f32[6] custom-call(row, pair), {OVER}", "f32", "s32"),
    ("f32[4,6] fusion(x), kind=kLoop, calls=same, output_to_operand_aliasing={{}: (0, {})}",
     "(0,", "(1,"),
    ("f32[6] all-reduce(row), to_apply=sum", "6", "12"),
]  # fmt: skip


def module_with(instruction):
    lines = [f"{name} = {shape} parameter({n})" for n, (name, shape) in enumerate(VALUES.items())]
    return hlo.parse(f"{CALLEES} ENTRY main {{ {' '.join(lines)} it = {instruction} }}")


@pytest.mark.parametrize(("right", "piece", "wrong"), CASES, ids=lambda text: text[:30])
def test_shapes(right, piece, wrong):
    hlo.verify(module_with(right))
    module = module_with(right.replace(piece, wrong))
    with pytest.raises(xl.Error, match=r"^%it \("):
        hlo.verify(module)


def test_a_shape_that_is_left_out_is_inferred_or_asked_for():
    asked = set()
    for right, _, _ in CASES:
        written = module_with(right).entry.root
        try:
            inferred = module_with(right[right.index(f" {written.opcode}(") :]).entry.root
            assert inferred.shape.without_layout() == written.shape.without_layout()
        except xl.Error:
            asked.add(written.opcode)
    assert " ".join(sorted(asked)) == (
        "bitcast bitcast-convert broadcast convert custom-call iota map outfeed reshape send topk"
    )


def test_an_inferred_shape_keeps_its_operands_layout_and_dynamic_axes():
    body = "x = f32[<=4,6]{0,1} parameter(0)  y = transpose(is-finite(x)), dimensions={1,0}"
    shapes = [str(op.shape) for op in entry(body).instructions()]
    assert shapes == ["f32[<=4,6]{0,1}", "pred[<=4,6]{0,1}", "pred[6,<=4]{1,0}"]


def test_the_message_has_the_rule_and_the_offender():
    with pytest.raises(xl.Error) as caught:
        hlo.verify(module_with("f32[6,4] negate(x)"))
    assert str(caught.value) == "%it (negate): the result must be f32[4,6]; got f32[6,4]"


@pytest.mark.parametrize("run", [hlo.assign_layouts, hlo.simplify, hlo.explain])
def test_passes_refuse_wrong_shapes_but_not_mixed_precision(run):
    with pytest.raises(xl.Error, match="%it"):
        run(module_with("f32[6,4] negate(x)"))
    assert run(module_with("bf16[4,6] negate(x)"))


@pytest.mark.parametrize("header", ["()->f32[2]{0}", "(f32[3]{0})->f32[2]{0}", "(f32[2]{0})->s8[]"])
def test_the_header_must_fit_the_entry_computation(header):
    with pytest.raises(xl.Error, match="entry_computation_layout has"):
        hlo.verify(entry("x = f32[2] parameter(0)", header))


@pytest.mark.parametrize(
    ("body", "header", "message"),
    [
        ("y = f32[2,3]{1,0} abs(x)", "", r"operand 0 of y is \{0,1\} and y is \{1,0\}"),
        ("y = (f32[2,3]{1,0}) tuple(x)", "", r"y passes it on as \{1,0\}"),
        ("", "(f32[2,3]{1,0})->f32[2,3]{0,1}", r"parameter 0 is \{0,1\}, but must be \{1,0\}"),
        ('y = s8[] custom-call(x), custom_call_target="f"', "", "custom-call is row-major"),
    ],
)
def test_layouts_are_checked_on_request(body, header, message):
    module = entry(f"x = f32[2,3]{{0,1}} parameter(0) {body}", header)
    hlo.verify(module)
    with pytest.raises(xl.Error, match=message):
        hlo.verify(module, layouts=True)


def test_a_back_ends_constraints_are_checked():
    module = entry("x = f32[2,3]{0,1} parameter(0)  y = f32[2,3]{0,1} abs(x)")
    hlo.verify(module, [hlo.RowMajor()])
    with pytest.raises(xl.Error, match="by RowMajor"):
        hlo.verify(module, [hlo.RowMajor({"abs"})])


DONATING = """HloModule m, {}
ENTRY main {{
    x = f32[2,3] parameter(0)
    y = f32[5] parameter(1)
    counts = s32[6] iota(), iota_dimension=0
    ROOT all = (f32[2,3], s32[6], f32[5]) tuple(negate(x), counts, y)
}}"""


def xla_compiles(text):
    device = jax.devices("cpu")[0]
    try:
        proto = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
        program, devices = _jax.mlir.hlo_to_stablehlo(proto), _jax.DeviceList((device,))
        device.client.compile_and_load(program, devices, _jax.CompileOptions())
    except jax.errors.JaxRuntimeError:
        return False
    return True


@pytest.mark.parametrize(
    ("aliases", "message"),
    [
        ("{0}: (0, {}, may-alias), {2}: (1, {}, must-alias)", None),
        ("{1}: (0, {})", None),
        ("{0}: (2, {})", "there is no parameter 2"),
        ("{0}: (0, {0})", "there is no member {0} of parameter 0"),
        ("{3}: (0, {})", "there is no member {3} of the result"),
        ("{}: (0, {})", "the result must be an array"),
        ("{2}: (0, {})", "member {2} of the result and parameter 0 must have one size"),
        ("{0}: (0, {}), {1}: (0, {})", "parameter 0 is donated twice"),
    ],
)
def test_an_alias_is_refused_if_xla_refuses_it(aliases, message):
    text = DONATING.format(f"input_output_alias={{ {aliases} }}")
    assert xla_compiles(text) == (message is None)
    for run in hlo.verify, hlo.assign_layouts:
        with pytest.raises(xl.Error, match=re.escape(message)) if message else nullcontext():
            run(hlo.parse(text))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("input_output_alias={ {0}: (0, {}), {0}: (1, {}) }", "result has two aliases"),
        ("buffer_donor={ (0, {}), (2, {}) }", "in buffer_donor, there is no parameter 2"),
        ("buffer_donor={ (1, {0}) }", "of parameter 1"),
        ("buffer_donor={ (0, {}) }, input_output_alias={ {0}: (0, {}) }", "donated twice"),
    ],
)
def test_other_bad_donations(header, message):
    with pytest.raises(xl.Error, match=message):
        hlo.verify(hlo.parse(DONATING.format(header)))


def test_the_padding_of_an_alias_counts_once_layouts_do():
    module = hlo.parse("""HloModule m, input_output_alias={ {}: (0, {1}) }
        main { x = (s8[], f32[3]{0:T(4)}) parameter(0)  y = f32[3] iota(), iota_dimension=0 }""")
    hlo.verify(module)
    with pytest.raises(xl.Error, match="must have one size"):
        hlo.verify(module, layouts=True)
