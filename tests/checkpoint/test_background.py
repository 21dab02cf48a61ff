"""Saves in the background: their order, their memory, and what a failure leaves."""

import asyncio
import errno
import os
import signal
import subprocess
import sys
import textwrap
import threading
import weakref

import numpy as np
import pytest

import xlarray as xl
from xlarray.checkpoint.state import contents, saving
from xlarray.engine import budgets


def run(folder, code, *arguments):
    command = [sys.executable, "-c", "import numpy as np, xlarray as xl\n" + textwrap.dedent(code)]
    words = [*command, *map(str, arguments)]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.fixture
def held_up(monkeypatch):
    """The first save that reaches its file waits until the event is set."""
    leave, first, fill = threading.Event(), [None], saving.fill

    def waiting_fill(*arguments):
        if first and first.pop() is None:
            assert leave.wait(60)
        fill(*arguments)

    monkeypatch.setattr(saving, "fill", waiting_fill)
    yield leave
    leave.set()


def test_values_are_taken_at_once_and_saves_finish_in_order(tmp_path, monkeypatch, held_up):
    monkeypatch.chdir(tmp_path)
    w, futures = np.zeros((3, 4)), []
    with xl.Client() as client:
        for step in 1, 2, 3:
            w[:] = step
            array = xl.device_put(w, client.devices[0])
            tree = {"w": [w, w.T, xl.lazy(w) * 2, w.astype(">f4"), array], "steps": [step]}
            futures.append(xl.save_async("a.safetensors", tree))
            w[:], tree["steps"][0] = -1, -1
            array.delete()
        monkeypatch.chdir(tmp_path.parent)
        assert not any(future.done() or future.cancel() for future in futures)
        threading.Timer(0.05, held_up.set).start()
        found = xl.restore(tmp_path / "a.safetensors")
        assert all(future.done() for future in futures)
        assert client.devices[0].memory().bytes_in_use == 0
    assert found["steps"] == [3]
    assert [np.unique(one).tolist() for one in found["w"]] == [[3], [3], [6], [3], [3]]


def test_a_plain_save_comes_after_those_in_the_background(tmp_path, held_up):
    first = xl.save_async(path := tmp_path / "a.safetensors", {"step": [None, 1]})
    threading.Timer(0.05, held_up.set).start()
    xl.save(path, {"step": [None, 2]})
    assert first.done()
    assert xl.restore(path) == {"step": [None, 2]}


@pytest.mark.parametrize(("size", "waits"), [(100, False), (101, True)])
def test_a_save_waits_while_the_earlier_ones_hold_too_much(
    tmp_path, monkeypatch, held_up, size, waits
):
    monkeypatch.setattr(budgets, "WAITING_BYTES", 100)
    first = xl.save_async(tmp_path / "a.safetensors", {"w": np.zeros(size, np.uint8)})
    if waits:
        threading.Timer(0.2, held_up.set).start()
    second = xl.save_async(tmp_path / "b.safetensors", {"w": np.zeros(500)})
    assert first.done() == waits
    held_up.set()
    assert (first.result(60), second.result(60)) == (None, None)


def test_a_signals_handler_may_save_in_the_middle_of_a_save(tmp_path, monkeypatch):
    def interrupted_allocate(size):
        monkeypatch.undo()
        xl.save_async(tmp_path / "b.safetensors", {"by": "handler"}).result(60)
        return contents.allocate(size)

    monkeypatch.setattr(contents, "allocate", interrupted_allocate)
    xl.save_async(tmp_path / "a.safetensors", {"by": "loop"}).result(60)
    assert sorted(os.listdir(tmp_path)) == ["a.safetensors", "b.safetensors"]


def test_a_save_can_be_awaited(tmp_path):
    async def save():
        await xl.save_async(tmp_path / "a.safetensors", {"note": "hello"})
        return os.listdir(tmp_path)

    assert asyncio.run(save()) == ["a.safetensors"]


@pytest.mark.parametrize("name", ["a.safetensors", "folder/"])
def test_a_full_disk_leaves_the_last_checkpoint_and_no_copy(tmp_path, monkeypatch, caplog, name):
    xl.save(path := f"{tmp_path}/{name}", {"w": [np.ones(9000)]})
    copies, allocate = [], contents.allocate

    def noting_allocate(size):
        copies.append(weakref.ref(buffer := allocate(size)))
        return buffer

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(contents, "allocate", noting_allocate)
    monkeypatch.setattr(os, "pwrite", full, raising=False)
    error = xl.save_async(path, {"w": [np.zeros(9000)]}).exception(60)
    assert isinstance(error, xl.Error)
    assert error.errno == errno.ENOSPC
    assert str(error) in caplog.text
    assert [copy() for copy in copies] == [None]
    assert os.listdir(tmp_path) == [name.rstrip("/")]
    assert xl.restore(path)["w"][0].all()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a folder is replaced in two steps")
@pytest.mark.parametrize("name", ["a.safetensors", "folder/"])
def test_a_process_that_is_killed_at_any_step_leaves_a_whole_checkpoint(tmp_path, name):
    code = """
        import itertools, os, sys
        steps = itertools.count()

        def step(*_):
            if next(steps) == int(sys.argv[2]):
                os.kill(os.getpid(), 9)

        def dying(call):
            return lambda *given, **options: (step(), call(*given, **options))[1]

        save = xl.save_async
        for call in "pwrite", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir":
            setattr(os, call, dying(getattr(os, call)))
        save(sys.argv[1], {"w": [np.full(9, 2), np.full(9, 2)], "step": 2})
    """
    steps = []
    for point in range(30):
        xl.save(path := f"{tmp_path}/{name}", {"w": [np.full(9, 1), np.full(9, 1)], "step": 1})
        done, found = run(tmp_path, code, name, point), xl.restore(path)
        assert np.unique(found["w"]).tolist() == [found["step"]]
        if done.returncode == 0:
            break
        assert done.returncode == -signal.SIGKILL, done.stderr
        steps.append(found["step"])
    assert found["step"] == 2
    assert steps == sorted(steps)
    assert steps.count(1) >= 3
    assert 2 in steps


@pytest.mark.parametrize("start", ["save()", "import atexit; atexit.register(save)"])
def test_the_process_waits_for_its_saves(tmp_path, start):
    code = f"""
        import os, time
        sync = os.fsync
        os.fsync = lambda descriptor: (time.sleep(0.2), sync(descriptor))
        save = lambda: xl.save_async("a.safetensors", {{"w": np.ones(1 << 20)}})
        {start}
    """
    done = run(tmp_path, code)
    assert (done.returncode, done.stderr) == (0, "")
    assert xl.restore(tmp_path / "a.safetensors")["w"].all()


@pytest.mark.parametrize(("ending", "status"), [("", 120), ("saving.exception()", 0)])
def test_a_failure_that_nobody_asks_for_fails_the_process(tmp_path, ending, status):
    code = f"""
        import atexit, os
        atexit.register(print, "tidied", flush=True)
        def full(descriptor):
            raise OSError(28, "No space left on device")
        os.fsync = full
        saving = xl.save_async("a.safetensors", {{"w": np.ones(4)}})
        {ending}
    """
    done = run(tmp_path, code)
    assert (done.returncode, done.stdout) == (status, "tidied\n")
    assert "a.safetensors: No space left on device" in done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_saves(tmp_path):
    code = """
        import os, threading, warnings
        warnings.simplefilter("ignore")
        leave, sync, parent = threading.Event(), os.fsync, os.getpid()
        os.fsync = lambda descriptor: (os.getpid() == parent and leave.wait(), sync(descriptor))
        saving = xl.save_async("a.safetensors", {"by": "parent"})
        if os.fork() == 0:
            xl.save_async("a.safetensors", {"by": "child"}).result()
            print(xl.restore("a.safetensors")["by"], flush=True)
            os._exit(0)
        os.wait()
        leave.set()
        print(xl.restore("a.safetensors")["by"])
    """
    assert run(tmp_path, code).stdout.split() == ["child", "parent"]
