"""The `hlo` commands pass only what they have checked, and replace only what they may."""

import json
import signal
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlarray as xl
from xlarray.cli import main
from xlarray.shape.proto.descriptors import MESSAGES

from servers import serving
from support import assert_same

NEGATE = "ENTRY e { x = f32[2] parameter(0)  ROOT y = f32[2] negate(x) }"
ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The exit code, the output and the errors of a command, in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["xlarray", "hlo", *arguments.split()])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as end:
            main()
        return end.value.code or 0, *capsys.readouterr()

    return run


def product(name, rows):
    return f"""HloModule {name}, is_scheduled=true
ENTRY e {{
  x = f32[{rows},8] parameter(0)
  ROOT y = f32[8,8] dot(x, x), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
}}"""


def fill(folder, modules):
    """`step:100` is a program of that name and size, and `helper` a small one without a product."""
    Path(folder).mkdir()
    for number, word in enumerate(modules.split()):
        name, _, rows = word.partition(":")
        text = product(name, rows) if rows else f"HloModule {name}, is_scheduled=true {NEGATE}"
        Path(f"{folder}/module_{number:04}.{name}.cpu_after_optimizations.txt").write_text(text)


@pytest.mark.parametrize("command", ["memory", "collectives", "explain", "layout", "run", "report"])
def test_every_command_takes_the_largest_module_and_names_the_others(run, command):
    fill("dump", "helper step:100 other:5")
    code, _, notes = run(f"{command} dump")
    assert code == 0
    assert "reading module_0001.step." in notes
    assert "--module chooses another: other, helper" in notes


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("step:100 helper", "helper other step:100", 0),
        ("step:100 helper", "step:200 helper", 1),
        ("init:9000 step:100", "step:200 init:9000", 1),
        ("step:900 step:100", "step:200 step:900", 1),
        ("step:100", "step:100 step:100 step:50", 0),
        ("init:9000 step:200", "init:9000 step:100", 0),
        ("step:100 helper", "helper", 2),
        ("step:100", "other:1", 2),
        ("step:100 helper", "step:100 other:900", 2),
        ("init:9000 step:100", "init:9000 renamed:200", 2),
        ("step:900 step:100", "step:200", 2),
    ],
)
def test_diff_pairs_the_programs_of_two_folders(run, before, after, status):
    fill("a", before)
    fill("b", after)
    assert run("diff a b --max-growth 2")[0] == status


def test_diff_tells_programs_of_one_name_and_size_apart(run):
    def square(name, root):
        return (
            f"HloModule {name}, is_scheduled=true ENTRY e {{ x = f32[64,64] parameter(0) {root} }}"
        )

    negation = "ROOT y = f32[64,64] negate(x)"
    dot = "ROOT y = f32[64,64] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    folders = {"a": [("f", negation)] * 2, "b": [("f", dot), ("f", negation)]}
    folders["c"] = [("f", negation), ("renamed", negation)]
    for folder, modules in folders.items():
        Path(folder).mkdir()
        for number, (name, root) in enumerate(modules):
            path = Path(folder, f"module_{number:04}.{name}.cpu_after_optimizations.txt")
            path.write_text(square(name, root))
    assert [run(f"diff a {other} --max-growth 2")[0] for other in "abc"] == [0, 1, 2]


@pytest.mark.parametrize("command", ["run", "report"])
def test_no_result_replaces_a_model_s_weights(run, command):
    Path("m.txt").write_text(NEGATE)
    Path("config.json").write_text("{}")
    xl.save("model.safetensors", {"w": ONES})
    assert run(f"{command} m.txt -o model.safetensors --overwrite")[0] == 2
    assert list(xl.load("model.safetensors")) == ["w"]


def test_diff_shows_the_program_that_fails(run):
    fill("a", "init:9000 step:100")
    fill("b", "init:9000 step:200")
    (other,) = json.loads(run("diff a b --json")[1])["other_modules"]
    assert (other["modules"], other["flops"]) == (["step"] * 2, [2 * 64 * 100, 2 * 64 * 200])
    assert "step has changed" in run("diff a b")[1]
    assert run("diff a b --module init")[0] == 0
    assert run("diff a b/module_0001.step.cpu_after_optimizations.txt --max-growth 2")[0] == 1
    assert run("diff . b --max-growth 2")[0] == 2


@pytest.mark.parametrize(("size", "status"), [(2, 0), (1000, 1)])
@pytest.mark.parametrize("is_fused", [False, True])
def test_diff_counts_constants_as_memory(run, size, status, is_fused):
    for file, count in ("a.txt", 1), ("b.txt", size):
        table = f"t = f32[{count}] constant({{...}})  ROOT y = f32[1] slice(t), slice={{[0:1]}}"
        body = "ROOT y = f32[1] fusion(), kind=kLoop, calls=f" if is_fused else table
        entry = f"ENTRY e {{ x = f32[1000] parameter(0)  {body} }}"
        Path(file).write_text(f"HloModule m, is_scheduled=true f {{ {table} }} {entry}")
    code, output, _ = run("diff a.txt b.txt --max-growth 2 --json")
    assert (code, json.loads(output)["constant_bytes"]) == (status, [4, 4 * size])
    assert run("diff a.txt b.txt")[0] == 1


def test_diff_does_not_pass_figures_that_do_not_compare(run):
    Path("early.txt").write_text(product("m", 200).replace(", is_scheduled=true", ""))
    Path("late.txt").write_text(product("m", 100))
    assert run("diff early.txt late.txt --max-growth 2")[0] == 2

    def step(_, x):
        return x @ x

    loops = {
        "fixed.txt": lambda x, n: jax.lax.fori_loop(0, 5, step, x),
        "open.txt": lambda x, n: jax.lax.fori_loop(0, n, step, x),
    }
    for file, loop in loops.items():
        Path(file).write_text(jax.jit(loop).lower(np.eye(64), 50).compile().as_text())
    code, _, errors = run("diff fixed.txt open.txt --max-growth 2")
    assert (code, "loop of unknown length" in errors) == (2, True)


def record(function, *runs, snapshots=True, **options):
    flags = {"xla_dump_hlo_snapshots": snapshots, "xla_dump_hlo_as_text": True}
    lowered = jax.jit(function, **options).lower(runs[0])
    compiled = lowered.compile({"xla_dump_to": str(Path("dump").resolve()), **flags})
    for x in runs:
        compiled(jax.device_put(x.copy())).block_until_ready()


def share(x):
    return x / jnp.sum(x)


def double(x):
    return x * 2


def test_a_search_of_a_folder_finds_the_run_that_made_the_nan(run):
    record(double, np.ones(900, np.float32), np.full(900, np.nan, np.float32))
    record(share, ONES, ONES, ZEROS)
    code, output, _ = run("run dump --find-nan")
    assert (code, "makes nan" in output, "jit_share.snapshot" in output) == (1, True, True)
    assert "is given nan" in run("run dump --find-nan --module jit_double")[1]


def test_a_folder_is_cleared_only_if_every_module_was_searched(run):
    record(share, ONES, ONES)
    assert run("run dump --find-nan")[0] == 0
    record(double, np.ones(900, np.float32), snapshots=False)
    for words in "run dump --find-nan", "run dump":
        code, _, errors = run(words)
        assert (code, "of jit_double" in errors) == (2, True)
    assert run("run dump --find-nan --module jit_share")[0] == 0


def test_a_folder_without_snapshots_is_not_cleared(run):
    record(share, ZEROS, snapshots=False)
    assert run("run dump --find-nan")[0] == 2


def test_every_recorded_run_is_compared_and_xlas_own_nan_counts(run):
    record(share, ONES, ONES)
    code, output, _ = run("run dump")
    assert (code, output.count("equal to XLA's")) == (0, 2)
    path = max(Path("dump").glob("*.snapshot.*"))
    message = MESSAGES["HloSnapshot"].FromString(path.read_bytes())
    message.result = xl.asliteral(ONES * np.nan).to_proto()
    path.write_bytes(message.SerializeToString())
    assert run("run dump")[0] == 1
    code, output, _ = run("run dump --find-nan")
    assert (code, "XLA's result has a NaN" in output) == (1, True)


def test_a_snapshot_chooses_its_own_module(run):
    record(share, ONES)
    record(double, np.ones(900, np.float32))
    (path,) = Path("dump").glob("*share.snapshot.*")
    assert run(f"run dump --snapshot {path}")[:2] == (0, "result, f32[4]: equal to XLA's\n")


def test_a_snapshot_without_a_result_does_not_pass(run):
    record(double, ONES, donate_argnums=0)
    (path,) = Path("dump").glob("*.snapshot.*")
    for source in path, "dump":
        code, _, errors = run(f"run {source}")
        assert (code, "nothing can be compared" in errors) == (2, True)


@pytest.mark.parametrize(
    ("words", "file"), [("report m.txt", "report.html"), ("run m.txt -o y.npy", "y.npy")]
)
def test_a_file_is_replaced_only_on_request(run, words, file):
    Path("m.txt").write_text(NEGATE)
    Path(file).write_bytes(b"mine")
    code, _, errors = run(words)
    assert (code, "--overwrite" in errors, Path(file).read_bytes()) == (2, True, b"mine")
    assert run(f"{words} --overwrite")[0] == 0
    assert Path(file).read_bytes() != b"mine"


@pytest.mark.parametrize(
    ("words", "glob"),
    [
        ("report dump", "dump/*after_optimizations.txt"),
        ("report dump", "dump/*-buffer-assignment.txt"),
        ("report {module}", "dump/*before_optimizations.txt"),
        ("run dump", "dump/*.snapshot.*"),
        ("run {module} --snapshot {snapshot}", "dump/*.snapshot.*"),
        ("run {module} x.npy", "x.npy"),
        ("run {module} weights", "weights/*"),
    ],
)
def test_a_file_that_is_read_is_never_replaced(run, words, glob):
    record(double, ONES)
    np.save("x.npy", ONES)
    Path("weights").mkdir()
    xl.save("weights/model.safetensors", {"x": ONES})
    (module,), (snapshot,), (file,) = (
        Path().glob(each) for each in ("dump/*after_optimizations.txt", "dump/*.snapshot.*", glob)
    )
    Path("link").hardlink_to(file)
    contents = file.read_bytes()
    for target in file, "link":
        line = f"{words.format(module=module, snapshot=snapshot)} -o {target} --overwrite"
        code, _, errors = run(line)
        assert (code, "files that are read" in errors, file.read_bytes()) == (2, True, contents)


@pytest.mark.parametrize(
    "argument", ["{}/x.npy?a=1&sig=secret", "x={}/x.npy?sig=secret", "{}/w?s=secret"]
)
def test_a_signed_url_is_an_argument_and_stays_secret(run, tmp_path, argument):
    pytest.importorskip("aiohttp")
    Path("m.txt").write_text(NEGATE)
    np.save("x.npy", ONES[:2])
    xl.save("w", {"x": ONES[:2], "spare": ONES})
    with serving(tmp_path) as server:
        url = f"http://user:secret@127.0.0.1:{server.server_port}"
        code, output, errors = run(f"run m.txt {argument.format(url)} -o y.npy")
    assert (code, "secret" in output + errors) == (0, False), errors
    assert_same(np.load("y.npy"), -ONES[:2])
