"""The module that a dump folder stands for."""

import gzip
from pathlib import Path

import jax
import numpy as np
import pytest

import xlarray as xl
from xlarray import hlo
from xlarray.hlo.formats import reading

AFTER = "cpu_after_optimizations"


def negations(name, size, count=1):
    """Its peak is two arrays, however many it mentions."""
    array = f"f32[{size}]{{0}}"
    lines = [f"  x{n + 1} = {array} negate(x{n})\n" for n in range(count)]
    header = f"HloModule {name}, is_scheduled=true, entry_computation_layout={{({array})->{array}}}"
    return f"{header}\nENTRY main {{\n  x0 = {array} parameter(0)\n{''.join(lines)}}}\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())


@pytest.mark.parametrize(
    "flags",
    [
        "hlo_as_text",
        "hlo_as_text include_timestamp hlo_to_subfolder",
        "hlo_as_proto",
        "hlo_as_proto compress_protos include_timestamp",
        "hlo_snapshots",
    ],
)
def test_xlas_own_files(tmp_path, flags):
    def first(x):
        return x + 1

    def step(x):
        return jax.numpy.sort(x * x)

    def last(x):
        return x - 1

    options = {f"xla_dump_{flag}": True for flag in flags.split()}
    options |= {"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "fusion"}
    for function, size in (first, 3), (step, 3000), (last, 30):
        x = np.ones(size, np.float32)
        jax.jit(function).lower(x).compile(options)(x).block_until_ready()
    found = hlo.load(tmp_path)
    assert (found.name, found.attributes["is_scheduled"]) == ("jit_step", "true")
    assert hlo.load(tmp_path, module="jit_last").name == "jit_last"
    for file in list(tmp_path.rglob("*-buffer-assignment*")):
        file.unlink()
    assert hlo.load(tmp_path).name == "jit_step"


@pytest.mark.parametrize(
    "file",
    [
        f"module_0001.jit_step.{AFTER}.txt.gz",
        f"1798707378423494.module_0002.jit_f.{AFTER}.txt",
        f"rank1/jit_f/host_77/module_0002.jit_f.{AFTER}.txt",
        "module_0002.jit_f.sm_9.0a_gpu_after_optimizations.txt",
        "module_0001.cluster.3.gfx90a_gpu_after_optimizations.txt",
        "module_0001.jit_step.cl_812345.after_optimizations.txt",
        f"module_0001.{AFTER}.txt",
        "module_0003.jit_failed.before_optimizations.txt",
        "module_0003.jit_failed.0007.layouts.after_cse.before_dce.txt",
    ],
)
def test_the_largest_is_found_under_any_name(tmp_path, file):
    write(tmp_path / f"module_0002.jit_f.{AFTER}.txt", negations("long", 100, count=50))
    write(tmp_path / file, negations("large", 101))
    assert hlo.load(tmp_path).name == "large"


def test_modules_that_cannot_be_the_largest_are_not_parsed(tmp_path, monkeypatch):
    for number in range(20):
        write(tmp_path / f"module_{number:04}.jit_f.{AFTER}.txt", negations("small", 2, count=9))
        write(tmp_path / f"rank{number}/module_0020.jit_g.{AFTER}.txt", negations("large", 99, 9))
    parsed, parse = [], reading.parse_text
    monkeypatch.setattr(reading, "parse_text", lambda text: parsed.append(text) or parse(text))
    assert (hlo.load(tmp_path).name, len(parsed)) == ("large", 1)


def test_a_buffer_assignment_counts_for_its_own_module_only(tmp_path):
    for time, name, size in (1, "scratch", 10), (2, "plain", 100):
        write(tmp_path / f"{time}.module_0001.jit_f.{AFTER}.txt", negations(name, size))
    assert hlo.load(tmp_path).name == "plain"
    assignment = f"module_0001.jit_f.{AFTER}-buffer-assignment.txt"
    write(tmp_path / f"1.{assignment}", "allocation 0: size 9000, preallocated-temp:\n")
    assert hlo.load(tmp_path).name == "scratch"
    assert hlo.load(tmp_path, module="2.module_0001.jit_f").name == "plain"
    write(tmp_path / f"1.{assignment}", "allocation 0: size 90, preallocated-temp:\n")
    write(tmp_path / f"2.{assignment}", "allocation 0: size 4, it is cut short")
    assert hlo.load(tmp_path).name == "plain"


def test_a_number_in_the_glob_is_not_taken_for_a_timestamp(tmp_path):
    write(tmp_path / f"170012.module_0001.jit_f.{AFTER}.txt", negations("f", 100))
    write(tmp_path / f"170099.module_0012.jit_g.{AFTER}.txt", negations("g", 1))
    assert hlo.load(tmp_path, module="*0012*").name == "g"


def test_a_module_that_is_cut_short_may_be_the_largest(tmp_path):
    write(tmp_path / f"module_0001.jit_f.{AFTER}.txt", negations("f", 100))
    write(tmp_path / f"module_0002.jit_g.{AFTER}.txt", "HloModule g\nfused {\n  x = f32[] para")
    with pytest.raises(xl.Error, match=r"(?s)jit_g.*--module"):
        hlo.load(tmp_path)
    assert hlo.load(tmp_path, module="jit_f").name == "f"


@pytest.mark.parametrize("spelled", [str, Path])
@pytest.mark.parametrize("load", [hlo.load, hlo.load_snapshot])
def test_a_url_is_refused_and_not_shown(load, spelled):
    with pytest.raises(xl.Error, match="URL") as refusal:
        load(spelled("http://user:secret@127.0.0.1:1/m.txt?sig=secret"))
    assert "secret" not in str(refusal.value)
