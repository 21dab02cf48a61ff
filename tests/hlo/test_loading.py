"""Today's text, dump folders, compressed files and protos."""

import gzip
import re

import pytest
from jaxlib import _hlo

import xlarray as xl
from xlarray import hlo
from xlarray.hlo.formats import files


def named(name):
    return f"HloModule {name}\nENTRY main {{\n  x = f32[] parameter(0)\n}}\n"


def test_members_of_tuples_as_operands():
    module = hlo.parse("""HloModule compact ENTRY main {
        %p = (s32[], (s32[], s32[])) parameter(0)
        %p_0 = s32[] constant(100)
        %a = s32[] subtract(%p#1#1, s32[] %p#0), control-predecessors={%get-tuple-element.4, %p_0}
        ROOT %b = (s32[], s32[], s32[]) tuple(%a, %p#0, %p_0) }""")
    assert sum(op.opcode == "get-tuple-element" for op in module.instructions()) == 3
    again = hlo.parse(_hlo.hlo_module_from_text(str(module)).to_string())
    assert [x[()] for x in hlo.evaluate(again, (1, (2, 30))).leaves()] == [29, 1, 100]
    with pytest.raises(xl.Error, match="%p has no member 2"):
        hlo.parse("main { p = (s32[], s32[]) parameter(0)  y = s32[] negate(p#2) }")


ATTRIBUTES = """HloModule all
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
same { p = f32[4,4] parameter(0) }
other { q = f32[4,4] parameter(0) }
aside { r = f32[4,4] parameter(0)  ROOT s = f32[4,4] negate(r) }, execution_thread="side"
ENTRY main {
  x = f32[4,4] parameter(0), parameter_replication={true}, sharding={devices=[2,2]0,2,1,3}
  on = pred[] parameter(1), frontend_attributes={a="b\\"c",json={"k":1}}
  listed = f32[4,4] all-reduce(x), replica_groups={{0,3},{2,1}}, to_apply=add, constrain_layout=true
  iota = f32[8,4] all-gather(x), dimensions={0}, replica_groups=[2,2]<=[2,2]T(1,0), channel_id=3,
    use_global_device_ids=true
  named = f32[4,4] all-to-all(x), dimensions={1},
    replica_groups=mesh['a'=1,'b'=4], device_ids=([2,2]T(1,0)) {'b':(2)2}
  moved = f32[4,4] collective-permute(x), source_target_pairs={{0,1},{1,0}}, channel_id=4
  d = f32[4,4] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0},
    operand_precision={highest,high}, metadata={op_name="é" source_file="a.py" source_line=2}
  e = f32[4,4] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0},
    algorithm=dot_bf16_bf16_f32_x3, control-predecessors={d}
  f = f32[4,4] exponential(x), result_accuracy={mode=highest}, origin={{"first" {1}}}
  g = f32[4,4] triangular-solve(x, x), left_side=true, unit_diagonal=true, transpose_a=ADJOINT
  h = f32[4,4] cholesky(x), lower=true
  i = f32[4,4] conditional(on, x, x), true_computation=same, false_computation=other
  j = f32[4,4] custom-call(x), custom_call_target="k", api_version=API_VERSION_TYPED_FFI,
    backend_config="{n = 1 : i32}", schedule=SCHEDULE_LATEST, literal=s32[2]{0} {1, 2},
    operand_layout_constraints={f32[4,4]{0,1}}, output_to_operand_aliasing={{}: (0, {})}
  k = ((f32[4,4]), f32[4,4], s32[]) async-start(x), calls=aside, async_execution_thread="side"
  l = f32[4,4] async-done(k)
  state = u64[2] rng-get-and-update-state(), delta=5
  m = (u64[2], u32[4]) rng-bit-generator(state), algorithm=rng_philox
  n = f32[4,4] domain(x), domain={kind="sharding", entry={maximal device=0}, exit={maximal device=1}}
  ROOT y = f32[16] reshape(x), inferred_dimension=0, backend_config={"a":["b"]}
}"""  # noqa: E501


def test_a_proto_keeps_every_attribute(tmp_path):
    theirs = _hlo.hlo_module_from_text(ATTRIBUTES)
    (path := tmp_path / "m.hlo.pb.gz").write_bytes(
        gzip.compress(theirs.as_serialized_hlo_module_proto())
    )
    ours = _hlo.hlo_module_from_text(str(hlo.load(path)))
    lines = [
        sorted(re.sub(r",? ?stack_frame_id=\d+", "", m.to_string()).splitlines())
        for m in (ours, theirs)
    ]
    assert lines[0] == lines[1]


@pytest.fixture
def folder(tmp_path):
    for name, text in {
        "module_0002.jit_a.before_optimizations.txt": named("a_before"),
        "module_0002.jit_a.sm_9.0a_gpu_after_optimizations.txt": named("a"),
        "module_0010.jit_b.cpu_after_optimizations.txt": "\ufeff"
        + named("b").replace("\n", "\r\n"),
        "module_0010.jit_b.cpu_after_optimizations.hlo.pb": "a proto is the second choice",
        "module_0011.jit_c.before_optimizations.txt": named("c_before"),
        "._module_0012.jit_d.cpu_after_optimizations.txt": "left by macOS",
        "module_0013.jit_e.cpu_after_optimizations-buffer-assignment.txt": "",
    }.items():
        (tmp_path / name).write_bytes(text.encode())
    return tmp_path


@pytest.mark.parametrize(
    ("glob", "name"),
    [
        (None, "b"),
        ("jit_a", "a"),
        ("*0002*", "a"),
        ("jit_c", "c_before"),
        ("*a.before*", "a_before"),
    ],
)
def test_of_modules_that_need_the_same_the_last_optimized_one_is_taken(folder, glob, name):
    assert hlo.load(folder, module=glob).name == name


def test_a_glob_that_matches_nothing_is_told_what_there_is(folder):
    with pytest.raises(xl.Error, match="no module matches 'step'; there are jit_c, jit_b, jit_a"):
        hlo.load(folder, module="step")


def test_a_cut_module_is_never_taken_for_a_whole_one():
    text = _hlo.hlo_module_from_text(ATTRIBUTES).to_string().rstrip()
    for length in range(text.index("\n\n") + 4, len(text), 7):
        with pytest.raises(xl.Error) as refusal:
            hlo.parse(text[:length])
        assert length < text.index("ENTRY") or "cut short" in str(refusal.value), text[:length]


def test_bad_gzip_files(tmp_path):
    packed = gzip.compress(named("m").encode())
    megabytes = gzip.compress(bytes(1 << 20)) * ((files.MOST_EXPANDED_BYTES >> 20) + 1)
    for data, message in (
        (packed[:-9], "not a whole gzip"),
        (b"text", "not a whole gzip"),
        (megabytes, "at most"),
    ):
        (tmp_path / "m.gz").write_bytes(data)
        with pytest.raises(xl.Error, match=f"m.gz: .*{message}"):
            hlo.load(tmp_path / "m.gz")
