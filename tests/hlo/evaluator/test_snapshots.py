"""The protos that XLA writes, read back and replayed."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib import _hlo

import xlarray as xl
from xlarray import hlo
from xlarray.shape.proto.descriptors import MESSAGES

from support import assert_same, mutations

TABLE = np.arange(70_000, dtype="f") % 97
ARGUMENTS = np.float32([[1, -2], [3, 4]]), np.int32([69_999, 5]), np.array([1, -7], jnp.int4)


def program(x, indices, narrow):
    return {
        "a": lax.fori_loop(0, 3, lambda _, y: y @ x, x),
        "b": (jnp.take(TABLE, indices), narrow + 1),
    }


def dump(folder, flag, function=program, arguments=ARGUMENTS):
    compiled = jax.jit(function).lower(*arguments).compile({"xla_dump_to": str(folder), flag: True})
    return jax.tree.leaves(jax.device_get(compiled(*arguments)))


@pytest.mark.parametrize("flag", ["xla_dump_hlo_snapshots", "xla_dump_hlo_unoptimized_snapshots"])
def test_a_run_of_xla_replays(tmp_path, flag):
    expected = dump(tmp_path, flag)
    (path,) = tmp_path.glob("*snapshot*.pb")
    snapshot = hlo.load_snapshot(path)
    assert snapshot.arguments == tuple(map(xl.asliteral, ARGUMENTS))
    result = hlo.evaluate(snapshot.module, *snapshot.arguments)
    assert result == xl.Literal.from_elements(expected)
    assert snapshot.result == (None if "unoptimized" in flag else result)

    dot = next(op for op in snapshot.module.instructions() if op.opcode == "dot")
    assert "test_snapshots.py:" in snapshot.module.source_of(dot)
    assert "constant({...})" in str(snapshot.module)
    _hlo.hlo_module_from_text(str(snapshot.module))


def test_a_run_with_a_donated_argument_has_no_result(tmp_path):
    x = jnp.array(ARGUMENTS[0])
    options = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_snapshots": True}
    jax.jit(jnp.negative, donate_argnums=0).lower(x).compile(options)(x).block_until_ready()
    snapshot = hlo.load_snapshot(next(tmp_path.glob("*snapshot*.pb")))
    assert (snapshot.arguments, snapshot.result) == ((xl.asliteral(ARGUMENTS[0]),), None)


def test_a_large_constant_outlives_our_passes(tmp_path):
    lowered = jax.jit(lambda at: jnp.take(TABLE, at)).lower(np.int32(7))
    (path := tmp_path / "m.pb").write_bytes(
        lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    )
    module = hlo.simplify(hlo.assign_layouts(hlo.load_snapshot(path).module))
    assert_same(hlo.evaluate(module, 7), TABLE[7])


TEXT = r"""
HloModule m
ENTRY e {
    a = f32[2,3]{0,1} parameter(0)
    c = f32[2,3]{0,1} constant({{1, 2, 3}, {-inf, nan, 1e-42}})
    s = f32[2,2] slice(c), slice={[0:2], [0:3:2]}, control-predecessors={a}
    r = f32[2,2] custom-call(a, s), custom_call_target="k\"\n",
        backend_config="{\"x\": 1}\n\303\251"
}"""


@pytest.fixture
def message():
    data = _hlo.hlo_module_from_text(TEXT).as_serialized_hlo_module_proto()
    return MESSAGES["HloModuleProto"].FromString(data)


def load(tmp_path, data):
    (tmp_path / "file.pb").write_bytes(data)
    return hlo.load_snapshot(tmp_path / "file.pb")


def test_a_proto_says_what_its_text_does(tmp_path, message):
    snapshot, text = load(tmp_path, message.SerializeToString()), hlo.parse(TEXT)
    assert (snapshot.arguments, snapshot.result) == ((), None)
    for module in snapshot.module, hlo.parse(str(snapshot.module)):
        assert module.entry_layout == text.entry_layout
        assert module.instruction("c").literal == text.instruction("c").literal
        assert module.instruction("s").control_predecessors == ("a",)
        for key in "custom_call_target", "backend_config":
            assert module.entry.root.string(key) == text.entry.root.string(key)


PLACED = """
HloModule m, input_output_alias={ {0}: (0, {}, must-alias), {1}: (1, {1}, may-alias) },
    buffer_donor={ (1, {0}) }
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
ENTRY e {
    x = f32[2,3] parameter(0), sharding={devices=[2,1]<=[2]}
    pair = (s8[], f32[2,3]) parameter(1)
    over = f32[2,3]{0,1} custom-call(x, pair), custom_call_target="f",
        operand_layout_constraints={f32[2,3]{0,1}, (s8[], f32[2,3]{0,1})},
        output_to_operand_aliasing={ {}: (1, {1}) }
    made = f32[2,3]{0,1} custom-call(), custom_call_target="g", operand_layout_constraints={}
    total = f32[2,3]{0,1} all-reduce(made), constrain_layout=true, to_apply=sum
    whole = f32[2,3] copy(x), sharding={replicated}
    first = token[] after-all()
    fed = token[] outfeed(whole, first), outfeed_shape=f32[2,3]{0,1}
    sent = (f32[2,3], u32[], token[]) send(x, fed), channel_id=4, is_host_transfer=true
    done = token[] send-done(sent), channel_id=4, is_host_transfer=true
    ROOT all = (f32[2,3], f32[2,3]) tuple(over, total)
}"""


def test_a_proto_gets_the_layouts_that_its_text_does(tmp_path):
    def reprinted(module):
        return _hlo.hlo_module_from_text(str(module)).to_string()

    theirs = _hlo.hlo_module_from_text(PLACED)
    module = load(tmp_path, theirs.as_serialized_hlo_module_proto()).module
    assert reprinted(module) == theirs.to_string()
    ours, wanted = map(hlo.assign_layouts, (module, hlo.parse(theirs.to_string())))
    assert reprinted(hlo.simplify(ours)) == reprinted(hlo.simplify(wanted))


def test_a_compiled_proto_is_explained_as_its_text_is(tmp_path):
    def step(x, y):
        return lax.fori_loop(0, 3, lambda _, z: jnp.linalg.cholesky(z).T + y, x), y.T * 2

    compiled = jax.jit(step, donate_argnums=0).lower(ARGUMENTS[0], ARGUMENTS[0]).compile()
    (theirs,) = compiled.runtime_executable().hlo_modules()
    module = load(tmp_path, theirs.as_serialized_hlo_module_proto()).module
    text = hlo.parse(compiled.as_text())
    assert module.aliases == text.aliases != ()
    for theirs in (
        text.entry,
        *next(op.called for op in text.instructions() if op.opcode == "while"),
    ):
        ours = module.computation(theirs.name)
        assert [op.name for op in ours.instructions] == [op.name for op in theirs.instructions]
    assert hlo.explain(module).to_dict() == hlo.explain(text).to_dict()


def test_the_inner_values_of_a_fusion_may_have_no_layout(tmp_path):
    text = """HloModule m, is_scheduled=true
        f { p = f32[2,3]{0,1} parameter(0)  bare = f32[2,3] abs(p)  n = f32[2,3]{0,1} negate(bare) }
        ENTRY e { x = f32[2,3]{0,1} parameter(0)  y = f32[2,3]{0,1} fusion(x), kind=kLoop, calls=f }
    """
    data = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    message = MESSAGES["HloModuleProto"].FromString(data)
    message.computations[0].instructions[1].shape.ClearField("layout")
    module = load(tmp_path, message.SerializeToString()).module
    assert module.instruction("bare").shape.layout is None
    assert hlo.explain(module).moved_bytes == 0
    assert_same(hlo.evaluate(module, np.ones((2, 3), "f")), -np.ones((2, 3), "f"))


def test_names_that_text_cannot_have_are_mended(tmp_path, message):
    for op in message.computations[0].instructions:
        op.name = "1 \x1b"
    module = hlo.parse(str(load(tmp_path, message.SerializeToString()).module))
    assert [op.name for op in module.instructions()] == ["_1__", "_1__.1", "_1__.2", "_1__.3"]


def test_what_is_no_snapshot_is_refused_by_name(tmp_path, message):
    for data in b"", TEXT.encode(), xl.asliteral([1]).to_proto(), message.SerializeToString()[:99]:
        with pytest.raises(xl.Error, match=r"file\.pb: this is not a whole HloSnapshot"):
            load(tmp_path, data)
    with pytest.raises(FileNotFoundError, match="absent"):
        hlo.load_snapshot(tmp_path / "absent")
    message.computations[0].instructions[-1].operand_ids[0] = 999
    with pytest.raises(xl.Error, match="%r: no instruction with the id 999"):
        load(tmp_path, message.SerializeToString())


def test_a_damaged_snapshot_runs_or_is_refused(tmp_path, rng):
    x = ARGUMENTS[0]
    dump(tmp_path, "xla_dump_hlo_snapshots", lambda x: (x @ x.T)[::-1].sum(0), [x])
    (path,) = tmp_path.glob("*snapshot*.pb")
    runs = 0
    for data in mutations(rng, path.read_bytes(), range(8), count=600):
        with contextlib.suppress(xl.Error):
            snapshot = load(tmp_path, data)
            hlo.evaluate(snapshot.module, *snapshot.arguments)
            runs += 1
    assert 0 < runs < 600


def test_a_call_in_the_first_column_is_printed_so_that_xla_reads_it(tmp_path):
    scope = {"dump": dump, "folder": tmp_path, "function": lambda x: x * 3, "x": ARGUMENTS[:1]}
    exec(compile("dump(folder, 'xla_dump_hlo_snapshots', function, x)", "script.py", "exec"), scope)
    text = str(hlo.load_snapshot(next(tmp_path.glob("*snapshot*.pb"))).module)
    assert "column=0 " in text
    _hlo.hlo_module_from_text(text)
