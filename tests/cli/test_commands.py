"""The installed command, as a user runs it."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl

from support import after, assert_same, start_python

COMMAND = Path(sys.executable).with_name("xlarray")
X = np.arange(600_000, dtype=np.float32).reshape(600, 1000) / 100


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    xl.save("in", {"w": X, "bias\x1b[2J": X[0]})
    Path("out").write_bytes(b"precious")
    Path("cut").write_bytes(Path("in").read_bytes()[:-1])


def run(arguments, setup=None, **options):
    command = [COMMAND, *arguments.split()]
    if setup:
        command = after(setup, command)
    return subprocess.run(command, capture_output=True, text=True, **options)


def assert_nothing_changed():
    assert sorted(os.listdir()) == ["cut", "in", "out"]
    assert Path("out").read_bytes() == b"precious"


def test_convert_is_silent_off_a_terminal():
    done = run("convert in out --overwrite --type f16 --transpose w")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert_same(xl.load("out")["w"], X.T.astype(np.float16))


def test_convert_shows_progress_on_a_terminal():
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    # Each look at this clock takes a second, so the command is a long one.
    slowly = "import itertools, time; time.monotonic = itertools.count().__next__"
    command = sys.executable, "-c", f"{slowly}; from xlarray.cli import main; main()"
    arguments = "convert", "in", "out", "--overwrite", "--type", "f16"
    subprocess.run([*command, *arguments], stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(reader, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert b"%|" in shown
    assert re.search(rb"\rWrote out \(1.20 MB\) in \d+.0 s.\r\n$", shown)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert cut out", "cut: the file is cut short"),
        ("convert in out", "out: this file exists; --overwrite replaces it"),
        ("convert in out --overwrite --type f8e4m3fn", "'w': 553,599 values would overflow"),
        ("convert missing out", "missing: No such file"),
        ("convert in out --type s4", "out: tensor 'bias\\x1b[2J': safetensors cannot hold s4"),
        ("convert in out --type half", "no element type is named 'half'"),
        ("convert in out --saturate", "needs a type"),
        ("convert in out --transpose W", "in: no tensor matches 'W'"),
        ("convert in out --transpose *", "'bias\\x1b[2J', which is f32[1000]"),
    ],
)
def test_a_refusal_is_one_line(arguments, message):
    done = run(arguments)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (2, True), line
    assert_nothing_changed()


def test_a_warning_is_one_line_and_not_a_failure():
    done = run("split in ranks --ways 2")
    (line,) = done.stderr.splitlines()
    assert line.startswith("xlarray: warning: no tensor has a rule")
    assert done.returncode == 0


def test_more_ranks_than_the_usual_limit_of_open_files():
    few_files = "resource.setrlimit(resource.RLIMIT_NOFILE, (32, 256))"
    assert run("split in ranks --ways 50 --axis w=0", setup=few_files).stderr == ""
    assert len(os.listdir("ranks")) == 50


@pytest.mark.parametrize(
    "arguments", ["convert in out --overwrite", "split in new --ways 2 --axis *=0"]
)
def test_a_full_disk_loses_nothing(arguments):
    small_disk = "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    done = run(arguments, setup=small_disk)
    assert done.returncode == 2
    assert re.fullmatch(r"xlarray: (out|new/rank\S+): File too large\n", done.stderr)
    assert_nothing_changed()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_the_middle_of_a_write_loses_nothing(number):
    code = f"""
        import os, signal, sys
        from xlarray.checkpoint.progress import Meter
        from xlarray.cli import main
        signal.signal(signal.SIGINT, signal.default_int_handler)
        Meter.advance = lambda *_: os.kill(os.getpid(), {int(number)})
        sys.argv[1:] = "convert", "in", "out", "--overwrite"
        main()
    """
    process = start_python(code)
    assert (process.communicate(timeout=120), process.returncode) == (("", ""), 128 + number)
    assert_nothing_changed()


@pytest.mark.parametrize("job", ["convert --type bf16", "split --ways 2 --axis *=0"])
def test_a_command_imports_no_library_that_it_does_not_need(job):
    xl.save("half", {"w": xl.asliteral(X).convert("bf16")})
    source = "in" if "bf16" in job else "half"
    code = f"""
        import sys
        from xlarray.cli import xlarray
        xlarray([*{job!r}.split(), {source!r}, "new", "--overwrite"], standalone_mode=False)
        print(*{{"aiohttp", "fsspec", "gguf", "ml_dtypes"}} & set(sys.modules))
    """
    for _ in range(2):  # the first may have to compile its kernels
        printed = start_python(code).communicate(timeout=120)
    assert printed == ("\n", "")
