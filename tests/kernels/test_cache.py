"""The kernel cache, across real processes."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from xlarray.kernels.compiler import cache
from xlarray.kernels.machine import HAS_AVX2, IS_X86, LEVELS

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
        xl.save("a", weights | {{"norm.weight": np.zeros(640, "f4")}})
        checkpoint.convert("a", "b", element_type="bf16")
        checkpoint.convert("b", "half", element_type="f16")
        checkpoint.convert("b", "transposed", transpose="*_proj.weight")
        checkpoint.convert("b", "c", quantize="fp8")
        checkpoint.convert("c", "d", dequantize=True, element_type="bf16")
        assert all(xl.load("d")[name] == value for name, value in xl.load("b").items())
        assert np.asarray(xl.load("d")["1.up_proj.weight"]).all()
        print("numba" in sys.modules)
    """
    assert run_python(code, XLARRAY_CACHE_DIR=tmp_path) == "False"


PRECOMPILE = "from xlarray.cli import main; import sys; sys.argv[1:] = ['precompile']; main()"


def test_precompiling_refuses_a_cache_that_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    process = start_python(PRECOMPILE, XLARRAY_CACHE_DIR=tmp_path / "file" / "cache")
    assert "Not a directory; XLARRAY_CACHE_DIR" in process.communicate()[1]


def test_precompiling_fails_if_it_cannot_store_a_kernel(tmp_path):
    pytest.importorskip("resource")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64)); "
    settings = {"XLARRAY_CACHE_DIR": tmp_path / "cache", "PYTHONDONTWRITEBYTECODE": 1}
    process = start_python(limit + PRECOMPILE, TMPDIR=tmp_path, **settings)
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 2
    assert "were not stored" in line
    assert "File too large" in line
    assert (os.listdir(tmp_path), entries(tmp_path)) == (["cache"], [])


def test_precompiling_ends_on_a_signal_with_its_processes_and_their_files(tmp_path):
    process = start_python(PRECOMPILE, XLARRAY_CACHE_DIR=tmp_path / "cache", TMPDIR=tmp_path)
    while process.poll() is None and not any(tmp_path.glob("cache/*/*")):
        time.sleep(0.05)
    process.terminate()
    # The children share the pipe, so this returns only when they have ended too.
    assert process.communicate() == ("", "")
    assert process.returncode == 128 + signal.SIGTERM
    assert os.listdir(tmp_path) == ["cache"]
    assert len(entries(tmp_path)) < 50


@pytest.mark.skipif(not IS_X86, reason="the features are x86's")
@pytest.mark.parametrize(
    ("name", "features"),
    [("x86-64-v3", "-f16c"), ("x86-64-v4", "-sse4.1"), ("", "-avx"), ("", "-sse2,-64bit,-cmov")],
)
def test_kernels_do_without_a_feature_that_is_turned_off(tmp_path, name, features):
    if name == "x86-64-v3" and not HAS_AVX2:
        pytest.skip("this processor could not run the kernels")
    code = """
        x = np.linspace(-1, 1, 1024, dtype=np.float32).reshape(4, 256)
        assert (np.asarray(xl.asliteral(x).convert("f16")) == x.astype("f2")).all()
        print(xl.decode(xl.encode(x, "iq4_nl"), "iq4_nl").hash())
    """
    settings = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert run_python(code, XLARRAY_CACHE_DIR=tmp_path, **settings) == run_python(code)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
@pytest.mark.parametrize(
    ("imported", "purpose"), [("os", "load LLVM"), ("xlarray.kernels.compiler", "compile a kernel")]
)
def test_no_room_for_llvm_is_a_memory_error(tmp_path, imported, purpose):
    code = f"""
        import resource, {imported}
        a = xl.asliteral(np.ones(9))
        with open("/proc/self/statm") as sizes:
            limit = int(sizes.read().split()[0]) * resource.getpagesize() + (40 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            a.convert("bf16")
        except MemoryError as error:
            print(error)
    """
    assert f"not enough memory to {purpose}" in run_python(code, XLARRAY_CACHE_DIR=tmp_path)
