"""What a command prints when it fails: no secret, and one line for a failure of the system."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray.shape.arguments import brief, without_secrets

from support import after, start_python

COMMAND = Path(sys.executable).with_name("xlarray")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in ("a", 1), ("b", 2):
        xl.save(name, {"\u6743": np.float32([value] * 4)})


def run(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([COMMAND, *arguments], text=True, **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(https://u:secret@h/a?sig=secret).", "(https://h/a)."),
        ("'https://u:se/cr?et@h:80/a#secret': gone", "'https://h:80/a': gone"),
        ("https://u:sec@ret@h/a?x=a@b&sig=sec'ret", "https://h/a"),
        ("https:/u:secret@h/a?secret", "https:/h/a"),
        ("hf://owner/model@main/a and http://h:80/a@b", None),
    ],
)
def test_only_the_secrets_of_a_url_go(text, expected):
    assert without_secrets(text) == (expected or text)


def test_a_long_url_loses_its_secrets_before_it_is_cut():
    for url in f"https://u:{'secret' * 50}@h/a", f"https://h/{'a' * 300}?sig={'secret' * 50}":
        assert "secret" not in brief(url) + brief([url])


@pytest.mark.parametrize(
    "words", ["inspect a {}", "{}", "inspect a --threads {}", "inspect a --only {}", "shape {}"]
)
@pytest.mark.parametrize("path", ["a?sig=secret", 'a b?name="a"; x&sig=secret'])
def test_no_message_has_them(words, path):
    done = run(*(word.format(f"http://u:secret@127.0.0.1/{path}") for word in words.split()))
    assert done.returncode == 2
    assert "secret" not in done.stdout + done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a device that is full")
@pytest.mark.parametrize("words", ["diff a b", "inspect a --json", "--help"])
def test_a_full_standard_output(words):
    with open("/dev/full", "w") as full:
        done = run(*words.split(), stdout=full)
        assert (done.returncode, done.stderr) == (2, "xlarray: No space left on device\n")
        assert run(*words.split(), stdout=full, stderr=full).returncode == 2


@pytest.mark.parametrize(
    ("words", "closed", "status"), [("hlo memory -", 0, 2), ("convert a c --type f16", 2, 0)]
)
def test_a_closed_stream(words, closed, status):
    command = after(f"os.close({closed})", [COMMAND, *words.split()])
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)


def test_a_code_page_and_its_remedy():
    done = run("diff", "a", "b", env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "PYTHONIOENCODING=utf-8" in line) == (2, True)
    assert run("diff", "a", "b", env=os.environ | {"PYTHONIOENCODING": "utf-8"}).returncode == 1


def test_a_reader_that_has_left_is_not_taken_for_a_difference():
    reader, writer = os.pipe()
    os.close(reader)
    done = run("diff", "a", "a", "--json", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, "")


@pytest.mark.parametrize(
    ("error", "last_line"),
    [("MemoryError", "xlarray: there is not enough memory"), ("KeyError(7)", "KeyError: 7")],
)
def test_no_failure_has_the_status_of_a_difference(error, last_line):
    process = start_python(f"""
        import sys
        from xlarray import checkpoint, cli
        def fail(**_):
            raise {error}
        checkpoint.diff = fail
        sys.argv[1:] = "diff", "a", "b"
        cli.main()
    """)
    assert (process.communicate(timeout=120)[1].splitlines()[-1], process.returncode) == (
        last_line,
        2,
    )


def test_a_second_signal_does_not_interrupt_the_clean_up():
    process = start_python("""
        import os, signal, sys
        from xlarray import checkpoint, cli
        def work(**_):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                signal.raise_signal(signal.SIGINT)
                print("cleaned up")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        checkpoint.diff = work
        sys.argv[1:] = "diff", "a", "b"
        cli.main()
    """)
    assert process.communicate(timeout=120) == ("cleaned up\n", "")
    assert process.returncode == 128 + signal.SIGTERM
