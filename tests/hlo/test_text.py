"""Reading and printing HLO text."""

import contextlib
import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from hlo.graphs import entry, opcodes, tree

import xlarray as xl
from xlarray import hlo

from support import mutations

DUMP = r"""HloModule jit_step, is_scheduled=true, input_output_alias={ {0}: (0, {}, may-alias) }, entry_computation_layout={(bf16[8,3]{1,0:T(8,128)(2,1)}, s32[])->(bf16[8,3]{1,0:T(8,128)(2,1)}, f32[])}, num_partitions=2, frontend_attributes={note="a, b}"}

FileNames
1 "caf\303\251/model.py"

FunctionNames
1 "step"

FileLocations
1 {file_name_id=1 function_name_id=1 line=12 end_line=12 column=4 end_column=9}

StackFrames
1 {file_location_id=1 parent_frame_id=1}

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %c = f32[] add(%a, %b)
}

%fused (p: bf16[8,3]) -> bf16[8,3] {
  %p = bf16[8,3]{1,0:T(8,128)(2,1)} parameter(0)
  ROOT %n = bf16[8,3]{1,0:T(8,128)(2,1)} negate(%p), metadata={op_name="jit(step)/neg" stack_frame_id=1}
}

ENTRY %main (x: bf16[8,3], k: s32[]) -> (bf16[8,3], f32[]) {
  %x = bf16[8,3]{1,0:T(8,128)(2,1)} parameter(0), sharding={devices=[2,1]<=[2]}, metadata={op_name="x" source_file="old.py" source_line=3}
  %k = s32[] parameter(1)
  %table = f32[2,2]{0,1} constant({ { 1, -inf }, { nan, 4e-3 } })
  %large = f32[100]{0} constant({...})
  %one = f32[] constant(1)
  %start = f32[] all-reduce-start(%one), channel_id=1, replica_groups=[1,2]<=[2], use_global_device_ids=true, to_apply=%sum
  %f = bf16[8,3]{1,0:T(8,128)(2,1)} fusion(%x), kind=kLoop, calls=%fused, control-predecessors={%start}, backend_config={"window":["}",{"a":"\"//"}]}
  %done = f32[] all-reduce-done(%start)
  ROOT %out = (bf16[8,3]{1,0:T(8,128)(2,1)}, f32[]) tuple(%f, %done)
}
"""  # noqa: E501


def test_a_dump_prints_as_it_was_written():
    assert str(hlo.parse(DUMP)) == DUMP


def test_xla_reads_that_dump_and_we_read_what_xla_prints():
    xla = pytest.importorskip("jaxlib._hlo")
    for options in xla.HloPrintOptions(), xla.HloPrintOptions.short_parsable():
        options.print_operand_shape = True
        options.print_large_constants = False
        module = hlo.parse(xla.hlo_module_from_text(DUMP).to_string(options))
        hlo.verify(module)
        assert tree(module.entry.root) == "tuple(fusion(x), all-reduce-done(all-reduce-start(one)))"


def test_what_jax_prints_before_and_after_compiling():
    jax = pytest.importorskip("jax")

    def model(x, w):
        def layer(h, _):
            return jax.numpy.tanh(h @ w).T, h.max(0)

        h, tops = jax.lax.scan(layer, x, length=3)
        return jax.lax.cond(h.sum() > 0, jax.numpy.sort, abs, h), tops

    lowered = jax.jit(model).lower(*np.ones((2, 4, 4), np.float32))
    xla = pytest.importorskip("jaxlib._hlo")
    for text in lowered.as_text("hlo", debug_info=True), lowered.compile().as_text():
        module = hlo.parse(text)
        hlo.verify(module)
        ours, theirs = (xla.hlo_module_from_text(t).to_string() for t in (str(module), text))
        assert ours == theirs
        sources = {movement.source for movement in hlo.explain(module).movements}
        assert any(Path(__file__).name in str(source) for source in sources)
    with pytest.raises(xl.Error, match=r"StableHLO.*compile\(\)"):
        hlo.parse(lowered.as_text())


def test_the_parts_of_a_module():
    module = hlo.parse(DUMP)
    x, f = module.instruction("x"), module.instruction("%f")
    assert [c.name for c in module.computations] == ["sum", "fused", "main"]
    assert module.entry.parameters == (x, module.instruction("k"))
    assert module.entry.users[x] == (f,)
    assert f.callee("calls") is module.computation("fused")
    assert (f.string("kind"), f.control_predecessors) == ("kLoop", ("start",))
    assert f.attributes["backend_config"] == r'{"window":["}",{"a":"\"//"}]}'
    assert module.aliases == (((0,), 0, ()),)
    assert module.entry_layout.parameters[0] == x.shape
    sources = [module.source_of(op) for op in (x, module.instruction("n"), f)]
    assert sources == ["old.py:3", "café/model.py:12", None]


def test_constants():
    module = hlo.parse(DUMP)
    table = module.instruction("table").literal
    assert str(table.shape) == "f32[2,2]{0,1}"
    np.testing.assert_equal(np.asarray(table), np.float32([[1, -np.inf], [np.nan, 4e-3]]))
    with pytest.raises(xl.Error, match="left out"):
        _ = module.instruction("large").literal
    stand_in = entry("c = f32[2,2] constant(1.5)").entry.root
    assert str(stand_in) == "%c = f32[2,2]{1,0} constant(1.5)"
    with pytest.raises(xl.Error, match=r"%c .* one number stands in"):
        _ = stand_in.literal


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "  // a note\n").replace(" = ", " /* = */\t=\n"),
        lambda text: text.replace("\n", " "),
    ],
    ids=["crlf", "byte-order mark", "comments", "one line"],
)
def test_spelling_changes_nothing(change, tmp_path):
    (tmp_path / "m.txt").write_bytes(change(DUMP).encode())
    assert str(hlo.parse(change(DUMP))) == str(hlo.load(tmp_path / "m.txt")) == DUMP


def test_a_dump_from_2018():
    module = hlo.parse("""HloModule old_module:

        ENTRY %old.v3 (x: f32[2]) -> pred[2] {
          %x = f32[2]{0} parameter(0)
          %c = f32[2]{0} constant(f32[2] {1, 2})
          ROOT %less-than = pred[2]{0} less-than(f32[2]{0} %x, f32[2]{0} %c)
        }""")
    hlo.verify(module)
    assert (module.name, tree(module.entry.root)) == ("old_module", "less-than(x, c)")
    assert np.asarray(module.instruction("c").literal).tolist() == [1, 2]


def test_operands_and_computations_written_in_place():
    module = entry("""
        x = f32[4] parameter(0)
        out = f32[] reduce(f32[4] negate(x), f32[] constant(0)), dimensions={0}, to_apply={
          a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b)
        }""")
    hlo.verify(module)
    assert opcodes(module) == ["parameter", "negate", "constant", "reduce"]
    assert str(hlo.parse(str(module))) == str(module)


def test_mutable_buffers_stay_marked():
    line = "%a = (b(f32[2]{0}), s8[]) parameter(0)"
    assert str(entry(line).entry.root) == line


def test_an_error_has_a_line_a_column_and_a_caret():
    with pytest.raises(xl.Error) as caught:
        hlo.parse("main {\r\n  a = f32[] parameter(0)\r\n  b = f32[] add(a, c)\r\n}")
    assert str(caught.value).splitlines() == [
        "line 3, column 20: no instruction named %c comes before this",
        "    b = f32[] add(a, c)",
        "                     ^",
    ]


A = "a = f32[2] parameter(0)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" // nothing\n", "the text is empty"),
        ("HloModule m", "expected a computation"),
        (f"f {{ {A}", "expected an instruction or '}'"),
        (f"f {{ {A} {A} }}", "an instruction named %a already"),
        (f"f {{ {A} }} f {{ {A} }}", "a computation named %f already"),
        (f"ENTRY f {{ {A} }} ENTRY g {{ {A} }}", "entry computation already"),
        (f"f {{ ROOT {A} ROOT b = f32[2] abs(a) }}", "root already"),
        (f"f {{ {A} }} HloModule again", "a second module"),
        ("f { a = f32[2] parameter(1) }", "numbered from 0"),
        ("f { a = constant(1) }", "needs a shape"),
        (f"f {{ {A} b = convert(a) }}", "column 33: %b .* cannot be inferred"),
        ("f { a = b(f32[2]) parameter(0)  t = tuple(a) }", "cannot be inferred"),
        ("f { a = f33[2] parameter(0) }", "f33"),
        ("f { a = f32[2]{1,0} parameter(0) }", "line 1, column"),
        ("f { a = f32[2] constant({1, 2, 3}) }", "needs 2 entries"),
        (f"f {{ {A} b = f32[2] abs(f32[3] a) }}", r"%a is f32\[2\]"),
        (f"f {{ {A} b = f32[2] call(a), to_apply=f }}", "no computation named %f"),
        (f"f {{ {A}, k=1, k=2 }}", "given twice"),
        (f'f {{ {A}, k="open }}', "string is never closed"),
        (f"f {{ {A}, k={{(}} }}", r"expected '\)'"),
        (f"f {{ {A}, control-predecessors={{z}} }}", "no instruction named %z"),
        ("f { a = " + "(" * 5000, "at most 64"),
        (f"f {{ {A} b = " + "f32[2] abs(" * 5000, "at most 64"),
        ("module @jit_f { func.func public @main() }", "StableHLO"),
        ('#loc1 = loc("x")\nmodule @jit_f {', "StableHLO"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_text(text, message):
    with pytest.raises(xl.Error, match=message):
        hlo.parse(text)


def test_bad_files_are_named(tmp_path):
    (tmp_path / "module.pb").write_bytes(b"\x0a\x05\xff\xfe")
    (tmp_path / "cut.txt").write_text(DUMP[:-20])
    for name, message in {"module.pb": "not a whole", "cut.txt": "line", "gone": "No such"}.items():
        with pytest.raises(xl.Error, match=f"{name}: .*{message}"):
            hlo.load(tmp_path / name)


def test_damaged_text_is_refused_or_survives_every_pass(rng):
    survivors = 0
    for data in mutations(rng, DUMP.encode(), b'{}[](),=%"0129 x-', 400):
        with contextlib.suppress(xl.Error):
            module = hlo.parse(data.decode())
            hlo.explain(module).to_dot()
            assert str(hlo.parse(str(module))) == str(module)
            hlo.simplify(hlo.assign_layouts(module))
            survivors += 1
    assert 0 < survivors < 400


def test_nothing_recurses_along_instructions_or_calls():
    depth, shape = 1200, "f32[2,3]"
    lines = [f"f0 {{ p = {shape} parameter(0) }}"]
    lines += [
        f"f{n + 1} {{ p = {shape} parameter(0) c = {shape} call(p), to_apply=f{n} }}"
        for n in range(depth)
    ]
    lines += [f"main {{ v0 = {shape}{{0,1}} parameter(0)"]
    lines += [f"v{n + 1} = {shape} negate(v{n})" for n in range(depth)]
    module = hlo.parse("\n".join([*lines, f"c = {shape} call(v{depth}), to_apply=f{depth} }}"]))
    assigned = hlo.simplify(hlo.assign_layouts(module))
    explanation = hlo.explain(assigned)
    assert len(explanation.movements) == 1
    assert explanation.to_dot().startswith("digraph")
    assert str(pickle.loads(pickle.dumps(assigned))) == str(copy.deepcopy(assigned))


REPEATED = r"""a {
  %p = f32[2]{0} parameter(0)
  ROOT %n = f32[2]{0} negate(%p), metadata={op_name="it\'s" source_line=3}
}
b {
  %q = f32[2]{0} parameter(0)
  ROOT %m = f32[2]{0} negate(%q), metadata={op_name="it\'s" source_line=3}
}
ENTRY e {
  %x = f32[2]{0} parameter(0)
  %y = f32[2]{0} parameter(1)
  %c = f32[2]{0} constant({1, 2})
  %d = f32[2]{0} constant({1, 2})
  %f = f32[2]{0} fusion(%x), kind=kLoop, calls=%a, backend_config="z, calls=%a"
  %g = f32[2]{0} fusion(%y), kind=kLoop, calls=%b, backend_config="z, calls=%a"
  %r = f32[2]{0} add(%f, %g), control-predecessors={%c}
  %s = f32[2]{0} add(%r, %g)
  %t = f32[2]{0} add(%s, /*index=1*/%d)
  ROOT %u = f32[2]{0} add(%t, %c)
  %v = f32[2]{0} add(%u, %u)
}
"""


def test_lines_that_repeat_are_read_as_any_other():
    """On one line, no instruction takes the short way. A fault must be found in both forms."""

    def outcome(text):
        try:
            module = hlo.parse(text)
            return str(module), [(op.metadata, str(op.called)) for op in module.instructions()]
        except xl.Error:
            return None

    assert outcome(REPEATED)[1][1][0] == {"op_name": "it's", "source_line": "3"}
    for at in range(len(REPEATED)):
        text = REPEATED[:at] + "%,) 0axq"[at % 12 : at % 12 + 1] + REPEATED[at + 1 :]
        assert outcome(text) == outcome(text.replace("\n", " ")), text
