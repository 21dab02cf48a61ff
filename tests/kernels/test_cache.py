"""The kernel cache, across real processes."""

import os
import shutil
import time
from pathlib import Path

import pytest

from xlarray.kernels.compiler import cache
from xlarray.kernels.machine import LEVELS

from support import output_of, run_python, start_python

pytestmark = pytest.mark.slow


def conversions(*targets):
    """A program that checks conversions, and prints whether it had to compile."""
    return f"""
        import sys
        x = np.linspace(-100, 100, 999, dtype=np.float32)
        for target in {targets}:
            assert (np.asarray(xl.asliteral(x).convert(target)) == x.astype(target)).all()
        print("compiled" if "numba" in sys.modules else "loaded")
    """


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    assert run_python(conversions("int8", "float64"), XLARRAY_CACHE_DIR=folder) == "compiled"
    return folder


def test_two_processes_fill_it_at_once_and_a_third_compiles_nothing(tmp_path):
    # Opposite orders give different kernels the same serial numbers within Numba.
    targets = "int8", "int16", "float16", "float64"
    racers = [
        start_python(conversions(*order), XLARRAY_CACHE_DIR=tmp_path)
        for order in (targets, targets[::-1])
    ]
    assert "compiled" in list(map(output_of, racers))
    assert run_python(conversions(*targets), XLARRAY_CACHE_DIR=tmp_path) == "loaded"
    assert len(entries(tmp_path)) == len(targets) + 2


@pytest.mark.parametrize("damage", ["cut", "one bit", "swapped"])
def test_damaged_entries_are_compiled_again_and_replaced(filled, tmp_path, damage):
    folder = shutil.copytree(filled, tmp_path / "cache")
    converters = [path for path in entries(folder) if path.name.startswith("converter")]
    first, second = (bytearray(path.read_bytes()) for path in converters)
    if damage == "cut":
        first, second = first[: len(first) // 2], b""
    elif damage == "one bit":
        first[300] ^= 1
    else:
        first, second = second, first
    for path, contents in zip(converters, (first, second), strict=True):
        path.write_bytes(contents)
    assert run_python(conversions("int8", "float64"), XLARRAY_CACHE_DIR=folder) == "compiled"
    assert run_python(conversions("int8", "float64"), XLARRAY_CACHE_DIR=folder) == "loaded"


def test_no_writable_folder(tmp_path):
    # A file in the folder's place stops even a user who may write anywhere.
    (tmp_path / "file").write_text("")
    assert (
        run_python(conversions("int8"), XLARRAY_CACHE_DIR=tmp_path / "file" / "cache") == "compiled"
    )
    assert entries(tmp_path) == [tmp_path / "file"]


def test_other_processors_do_not_share_entries(filled, tmp_path):
    folder = shutil.copytree(filled, tmp_path / "cache")
    other = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "-aes"}
    assert run_python(conversions("int8"), XLARRAY_CACHE_DIR=folder, **other) == "compiled"
    assert len(list(folder.iterdir())) == 2


def test_an_edit_at_any_depth_of_the_kernels_makes_another_folder(tmp_path, monkeypatch):
    sources = shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "kernels")
    monkeypatch.setattr(cache, "__file__", sources / "compiler" / "cache.py")
    names = [cache._fingerprint()]
    (sources / "deep" / "deeper").mkdir(parents=True)
    for text in "a = 1", "a = 2":
        (sources / "deep" / "deeper" / "codec.py").write_text(text)
        names.append(cache._fingerprint())
    assert names[0] == cache.FOLDER.name
    assert len(set(names)) == 3


def test_a_new_folder_removes_only_our_own_that_have_long_been_unused(filled, tmp_path):
    (template,) = filled.iterdir()
    ages = {"a" * 20: 31, "b" * 20: 29, "c" * 20: 31, "the user's": 31}
    for name in ages:
        shutil.copytree(template, tmp_path / name)
    (tmp_path / ("c" * 20) / "notes.txt").write_text("mine")
    for name, days in ages.items():
        os.utime(tmp_path / name, (time.time() - days * 86400,) * 2)
    run_python(conversions("int8"), XLARRAY_CACHE_DIR=tmp_path)
    left = {folder.name: len(entries(folder)) for folder in tmp_path.iterdir()}
    whole = len(entries(template))
    assert left == {template.name: whole - 1, "b" * 20: whole, "c" * 20: 1, "the user's": whole}


def test_reading_a_folder_counts_as_using_it(filled, tmp_path):
    (folder,) = shutil.copytree(filled, tmp_path / "cache").iterdir()
    os.utime(folder, (0, 0))
    assert run_python(conversions("int8"), XLARRAY_CACHE_DIR=folder.parent) == "loaded"
    assert folder.stat().st_mtime > time.time() - 3600


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="it is for the processor's own level")
def test_after_precompiling_the_common_commands_need_no_compiler(tmp_path):
    run_python(
        "from xlarray.cli import xlarray; xlarray(['precompile'])", XLARRAY_CACHE_DIR=tmp_path
    )
    assert len(list(tmp_path.iterdir())) == len(LEVELS)
    code = f"""
        import os, sys
        from xlarray import checkpoint
        os.chdir({str(tmp_path)!r})
        sizes = (3000, 1280), (256, 640), (2048, 2048)
        weights = {{f"{{at}}.up_proj.weight": np.ones(size, "f4") for at, size in enumerate(sizes)}}
        xl.save("a", weights | {{"norm.weight": np.ones(640, "f4")}})
        checkpoint.convert("a", "b", element_type="bf16")
        checkpoint.convert("b", "c", transpose="*_proj.weight")
        checkpoint.convert("b", "c", quantize="fp8")
        checkpoint.convert("c", "d", dequantize=True, element_type="bf16")
        assert all(xl.load("d")[name] == value for name, value in xl.load("b").items())
        assert np.asarray(xl.load("d")["1.up_proj.weight"]).all()
        print("numba" in sys.modules)
    """
    assert run_python(code, XLARRAY_CACHE_DIR=tmp_path) == "False"


def test_precompiling_refuses_a_cache_that_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    code = "from xlarray.cli import main; import sys; sys.argv[1:] = ['precompile']; main()"
    process = start_python(code, XLARRAY_CACHE_DIR=tmp_path / "file" / "cache")
    assert "Not a directory; XLARRAY_CACHE_DIR" in process.communicate()[1]
