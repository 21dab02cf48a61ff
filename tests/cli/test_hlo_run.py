"""`xlarray hlo run`."""

import io
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray.cli import main
from xlarray.shape.proto.descriptors import MESSAGES

from support import assert_same

W, X = np.float32([[1, 2], [3, 4]]), np.float32([1, -1])
MODULE = """
HloModule m
ENTRY e {
  params__w__.1 = f32[2,2] parameter(0)
  x.1 = f32[2] parameter(1), metadata={op_name="batch[0]"}
  product = f32[2] dot(params__w__.1, x.1), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  root = f32[2] sqrt(product), metadata={op_name="a\\033[2J" source_file="model.py" source_line=7}
  ROOT r = (f32[2], f32[2]) tuple(product, x.1)
}"""
RESULT = "(\nf32[2]{0} {-1, -1},\nf32[2]{0} {1, -1}\n)\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.hlo").write_text(MODULE)
    np.save("w.npy", np.asfortranarray(W))
    np.save("lr=1.npy", X)
    xl.save("x.pb", X)
    xl.save("both.pb", xl.Literal.from_elements([W, X]))
    xl.save("named", {"params.w": W, "batch.0": X})
    xl.save("numbered", {"0": W, "1": X})
    xl.save("weights", {"w": W, "spare": X})


@pytest.fixture
def run(monkeypatch, capsys):
    """The exit code, the output and the errors of the command, in this process."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["xlarray", "hlo", "run", *arguments.split()])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "files", ["w.npy x.pb", "both.pb", "named", "numbered", "lr=1.npy 0=w.npy", "%x.1=x.pb w.npy"]
)
def test_arguments_come_by_position_or_by_name(run, files):
    assert run(f"m.hlo {files}") == (0, RESULT, "")


def test_the_module_can_come_from_standard_input(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(MODULE.encode())))
    assert run("- w.npy x.pb") == (0, RESULT, "")


def test_a_name_is_the_prefix_of_a_checkpoints_tensors(run):
    warning = "xlarray: warning: weights: no parameter takes 'spare'\n"
    assert run("m.hlo params=weights x.pb") == (0, RESULT, warning)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "m.hlo x.pb w.npy",
            "x.pb: the argument for parameter 0 (%params__w__.1) must be f32[2,2]",
        ),
        ("m.hlo w.npy", "no argument is given for parameter 1 (%x.1), f32[2]; --seed"),
        ("m.hlo both.pb x.pb", "x.pb: no parameter is left"),
        ("m.hlo y=x.pb", "no parameter is named 'y'; there are %params__w__.1, %x.1"),
        ("m.hlo weights", "weights: no parameter is named 'spare', 'w'"),
        ("m.hlo named x=x.pb", "parameter 1 (%x.1) is given twice"),
        ("m.hlo absent.npy", "absent.npy: No such file"),
        ("absent.hlo", "absent.hlo: No such file"),
        ("x.pb", "x.pb: this is not a whole HloSnapshot"),
        ("m.hlo --show nothing", "m.hlo: no instruction matches 'nothing'"),
        ("m.hlo named --rtol 1", "a tolerance needs a snapshot"),
        ("m.hlo named --atol nan", "finite"),
        ("m.hlo named -o out.npy", "out.npy"),
        ("m.hlo --find-nan -o out", "takes no --output"),
        ("m.hlo --find-nan", "a search needs the arguments"),
        ("m.hlo named --find-nan --atol 1", "takes no tolerance"),
        ("m.hlo params=weights --seed 0", "'spare', though it would fit parameter 1"),
    ],
)
def test_refusals(run, arguments, message):
    code, output, errors = run(arguments)
    assert (code, output) == (2, "")
    assert message in errors


def test_random_arguments_follow_the_seed(run):
    _, first, note = run("m.hlo")
    assert "random" in note
    assert run("m.hlo --seed 0") == (0, first, "")
    assert run("m.hlo --seed 1")[1] != first
    _, product, x, _ = run("m.hlo w.npy --seed 0")[1].splitlines()
    assert x in first
    assert product not in first


def test_any_type_can_be_drawn(run):
    shapes = "(pred[64], s4[64], u64[], bf16[2,0], (c64[64], token[]), f8e8m0fnu[64])"
    Path("m.hlo").write_text(f"e {{ p = {shapes} parameter(0) }}")
    assert run("m.hlo --seed 3 -o out.pb") == (0, "", "")
    result = xl.load("out.pb")["out"]
    assert result.shape == xl.Shape.parse(shapes)
    for leaf in result.leaves():
        values = np.asarray(leaf).astype(complex)
        assert np.isfinite(values).all()
        assert values.size < 64 or len(set(values)) > 1


def test_the_result_can_be_saved(run):
    assert run("m.hlo named -o out.safetensors") == (0, "", "")
    assert_same(xl.load("out.safetensors")["0"], W @ X)
    Path("m.hlo").write_text("e { a = f32[2] parameter(0)  r = f32[2] negate(a) }")
    assert run("m.hlo x.pb -o out.npy") == (0, "", "")
    assert_same(np.load("out.npy"), -X)


def test_show_prints_the_values_inside(run):
    expected = "%x.1 = f32[2]{0} {1, -1}\n%product = f32[2]{0} {-1, -1}\n"
    assert run("m.hlo named --show %prod* --show x.1") == (0, expected, "")


def test_a_search_names_the_first_nan(run):
    code, output, _ = run("m.hlo named --find-nan")
    assert code == 1
    assert output.startswith("%root = f32[2] sqrt makes nan at [0]\n  %product is -1")
    assert output.endswith("from a\\x1b[2J, model.py:7\n")
    np.save("x.npy", np.float32([3e38, 3e38]))
    assert run("m.hlo w.npy x.npy --find-nan") == (0, "no instruction makes a NaN\n", "")
    assert run("m.hlo w.npy x.npy --find-non-finite")[1].startswith("%product")


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    """The snapshot and the unoptimized text of a run of XLA."""
    import jax

    def function(w, x):
        return jax.numpy.tanh(w @ x), w.argmax(1)

    folder = tmp_path_factory.mktemp("dump")
    flags = {"xla_dump_hlo_snapshots": True, "xla_dump_hlo_as_text": True}
    compiled = jax.jit(function).lower(W, X).compile({"xla_dump_to": str(folder), **flags})
    jax.block_until_ready(compiled(W, X))
    return next(folder.glob("*.snapshot.*")), next(folder.glob("*.before_optimizations.txt"))


def with_result(snapshot, floats, integers):
    message = MESSAGES["HloSnapshot"].FromString(snapshot.read_bytes())
    message.result = xl.Literal.from_elements([np.float32(floats), np.int32(integers)]).to_proto()
    Path("other.pb").write_bytes(message.SerializeToString())


def test_a_snapshot_agrees_at_any_stage(run, dump):
    snapshot, text = dump
    for arguments in snapshot, f"{text} --snapshot {snapshot}":
        code, output, errors = run(str(arguments))
        assert (code, errors) == (0, "")
        assert output.startswith("result[0], f32[2]: ")
        assert output.endswith("result[1], s32[2]: equal to XLA's\n")


def test_a_difference_is_located(run, dump):
    with_result(dump[0], [np.tanh(-1), -0.75], [1, -(2**31)])
    code, output, _ = run("other.pb")
    floats, error, origin, integers, exact_error, _ = output.splitlines()
    assert code == 1
    assert floats == "result[0], f32[2]: 1 of 2 values differ from XLA's"
    assert error == "  the largest error is 0.0116 at [1]: ours is -0.7615942 and XLA's is -0.75"
    assert "tanh" in origin
    assert "test_hlo_run.py:" in origin
    assert integers.startswith("result[1], s32[2]: 1 of 2")
    assert "2.15e+09 at [1]: ours is 1 and XLA's is -2147483648" in exact_error


def test_a_difference_is_traced_past_copies(run, dump):
    Path("m.hlo").write_text("""
        wrapped { a = f32[2] parameter(0)  r = f32[2] copy(a) }
        e {
            w = f32[2,2] parameter(0)  x = f32[2] parameter(1)  wrong = f32[2] negate(x)
            copied = f32[2] fusion(wrong), kind=kLoop, calls=wrapped
            r = (f32[2], s32[2]) tuple(copied, s32[2] constant({1, 1}))
        }""")
    assert "from %wrong\n" in run(f"m.hlo --snapshot {dump[0]}")[1]


@pytest.mark.parametrize(
    ("second", "options", "code"),
    [
        (-0.76160, "", 0),
        (-0.76160, "--rtol 0", 1),
        (-0.75, "--atol 0.02", 0),
        (-0.75, "--rtol 0.01", 1),
        (np.nan, "--atol 9", 1),
        (-np.inf, "--rtol 9", 1),
    ],
)
def test_tolerances(run, dump, second, options, code):
    with_result(dump[0], [np.tanh(-1), second], [1, 1])
    assert run(f"other.pb {options}")[0] == code


def test_another_argument_replaces_the_recorded_one_and_nothing_is_compared(run, dump):
    np.save("zeros.npy", 0 * X)
    code, _, refusal = run(f"{dump[0]} x=zeros.npy")
    assert (code, "nothing can be compared" in refusal) == (2, True)
    code, _, note = run(f"{dump[0]} x=zeros.npy -o out.safetensors")
    assert (code, "nothing is compared" in note) == (0, True)
    assert_same(xl.load("out.safetensors")["0"], np.zeros(2, np.float32))


def test_a_snapshot_of_another_module_is_refused(run, dump):
    code, _, errors = run(f"m.hlo --snapshot {dump[0]}")
    assert code == 2
    assert "the module gives (f32[2], f32[2]), but this run gave (f32[2], s32[2])" in errors


SHARDED = """HloModule m, num_partitions=2
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e_spmd {
  x = f32[1,2] parameter(0), sharding={devices=[2,1]1,0}
  logs = f32[1,2] log(x)
  sum = f32[1,2] all-reduce(x), to_apply=add, channel_id=1
  ROOT y = f32[1,2] subtract(sum, logs), sharding={devices=[1,2]<=[2]}
}"""


def test_a_partitioned_module_takes_and_gives_whole_arrays(run):
    Path("m.hlo").write_text(SHARDED)
    assert run("m.hlo w.npy -o y.npy") == (0, "", "")
    np.testing.assert_allclose(np.load("y.npy"), (W.sum(0) - np.log(W[::-1])).reshape(1, 4), 1e-6)
    assert run("m.hlo w.npy --show x --show sum")[1].splitlines()[::3] == [
        "%x on device 0 = f32[1,2]{1,0} {",
        "%x on device 1 = f32[1,2]{1,0} {",
        "%sum = f32[1,2]{1,0} {",
    ]
    np.save("bad.npy", W * np.float32([[1, -1], [1, 1]]))
    code, output, _ = run("m.hlo bad.npy --find-nan")
    assert (code, output.splitlines()[0]) == (
        1,
        "%logs = f32[1,2] log makes nan at [0, 1], on device 1",
    )


def test_shardings_that_the_text_has_lost(run):
    Path("dump").mkdir()
    bare = SHARDED.replace(", sharding={devices=[2,1]1,0}", "").replace(
        ", sharding={devices=[1,2]<=[2]}", ""
    )
    Path("dump/module_0001.m.cpu_after_optimizations.txt").write_text(bare)
    code, _, errors = run("dump w.npy")
    assert (code, "must be f32[2,1,2]" in errors, "--xla_dump_hlo_as_proto" in errors) == (
        2,
        True,
        True,
    )
    before = "ENTRY e { x = f32[2,2] parameter(0), sharding={devices=[2,1]1,0} }"
    Path("dump/module_0001.m.before_optimizations.txt").write_text(before)
    assert run("dump w.npy -o y.npy")[0] == 0
    np.testing.assert_allclose(np.load("y.npy"), (W.sum(0) - np.log(W[::-1]))[:, None], 1e-6)


def test_one_devices_arguments_do_for_a_module_without_collectives(run):
    Path("m.hlo").write_text(
        SHARDED.replace("all-reduce(x), to_apply=add, channel_id=1", "negate(x)")
    )
    np.save("row.npy", W[:1])
    assert run("m.hlo row.npy -o y.npy")[0] == 0
    np.testing.assert_allclose(np.load("y.npy"), -W[:1] - np.log(W[:1]), 1e-6)
