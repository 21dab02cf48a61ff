import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xlarray as xl
from xlarray.engine import cpus, threads

from support import assert_same, random_array, run_python

PRELUDE = """
    import atexit, os, threading, time, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    x = np.arange(1 << 22, dtype=np.float32).reshape(2048, 2048)
    def works():
        return np.array_equal(np.asarray(xl.asliteral(x).transpose((1, 0))), x.T)
    def pretend(cpus):
        from xlarray.engine import cpus as module
        os.sched_getaffinity = lambda _: range(64)
        module.quota = lambda: cpus
    def helpers():
        return sum(thread.name == "xlarray" for thread in threading.enumerate())
"""


def test_the_user_sets_the_number_of_threads():
    code = """
    pretend(cpus=5)
    os.environ["XLARRAY_NUM_THREADS"] = "2"
    for count in 1, None, 4, 64:  # never more than the CPUs
        xl.set_num_threads(count)
        print(works(), helpers())
    """
    assert run_python(PRELUDE + code) == "True 0\nTrue 1\nTrue 3\nTrue 4"


def test_the_default_follows_a_quota():
    code = """
    pretend(cpus=3)
    print(works(), helpers())
    """
    assert run_python(PRELUDE + code) == "True 2"


V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/\n", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/a/b:c\n", {"a/cpu.max": "200000 100000\n", "a/b:c/cpu.max": "max 100000\n"}, 2),
        ("0::/a/b\n", {"a/cpu.max": "800000 100000\n", "a/b/cpu.max": "200000 50000\n"}, 4),
        ("3:cpu,cpuacct:/docker/1f\n2:cpuset:/\n", V1 | {"cpu/cpu.cfs_quota_us": "150000\n"}, 2),
        ("3:cpu,cpuacct:/\n0::/\n", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, None),
        (None, {}, None),
    ],
)
def test_the_quota_is_the_least_of_all_control_groups(
    tmp_path, monkeypatch, membership, files, expected
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    if membership:
        (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(cpus, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cpus, "_GROUPS", tmp_path)
    assert cpus.quota.__wrapped__() == (expected or sys.maxsize)


def test_a_worker_of_a_data_loader_takes_one_thread_unless_it_asks_for_more():
    pytest.importorskip("torch")
    code = """
    from torch.utils.data import DataLoader
    pretend(cpus=4)
    xl.set_num_threads(4)
    assert works()
    for start in None, lambda _: xl.set_num_threads(2):
        options = {"num_workers": 1, "worker_init_fn": start, "multiprocessing_context": "fork"}
        print(*DataLoader([0], collate_fn=lambda _: (works(), helpers()), **options))
    """
    assert run_python(PRELUDE + code) == "(True, 0)\n(True, 1)"


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "many"])
def test_a_bad_setting_is_refused(monkeypatch, text):
    monkeypatch.setenv("XLARRAY_NUM_THREADS", text)
    with pytest.raises(xl.Error, match="XLARRAY_NUM_THREADS must be"):
        xl.asliteral(np.ones((2048, 2048))).transpose((1, 0))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_follows_cpu_affinity():
    code = """
    allowed = sorted(os.sched_getaffinity(0))
    from xlarray.engine.cpus import quota
    for cpus in allowed[:1], allowed[: min(2, quota())]:
        os.sched_setaffinity(0, cpus)
        print(works() and helpers() == len(cpus) - 1)
    """
    assert run_python(PRELUDE + code) == "True\nTrue"


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(xl.Error, match="number of threads"):
        xl.set_num_threads(count)


def test_a_forked_child_gets_helpers_of_its_own_even_during_a_compilation():
    code = """
    pretend(cpus=2)
    assert works()
    from xlarray.kernels import compiler
    def compile_slowly():
        with compiler._lock:
            held.set()
            time.sleep(0.3)
    held = threading.Event()
    threading.Thread(target=compile_slowly).start()
    held.wait()
    if not (child := os.fork()):
        converted = np.asarray(xl.asliteral(x).convert("s32"))
        os._exit(not (works() and helpers() == 1 and (converted == x).all()))
    print(os.waitpid(child, 0)[1], works())
    """
    assert run_python(PRELUDE + code) == "0 True"


@pytest.mark.parametrize("before", ["", "works()"], ids=["first use", "pool running"])
def test_use_while_the_interpreter_exits(before):
    code = f"""
    xl.set_num_threads(2)
    {before}
    atexit.register(lambda: print(works()))
    threading.Thread(target=lambda: (threading.main_thread().join(), print(works()))).start()
    """
    assert run_python(PRELUDE + code) == "True\nTrue"


@pytest.mark.usefixtures("as_if_large")
def test_many_callers_at_once(rng):
    arrays = [random_array(rng, "u16", (300 + i, 500)) for i in range(40)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: xl.asliteral(x).transpose((1, 0)), arrays))
    for x, result in zip(arrays, results, strict=True):
        assert_same(result, x.T)


@pytest.mark.usefixtures("as_if_large")
def test_a_helper_that_lingers_never_mixes_up_two_copies(rng):
    arrays = [random_array(rng, "u16", (200 + 64 * i, 300)) for i in range(3)]
    jobs = [(xl.asliteral(x), x.T.tobytes()) for x in arrays]
    for job, count in rng.integers([0, 2], [3, 6], (2000, 2)).tolist():
        xl.set_num_threads(count)
        assert bytes(jobs[job][0].transpose((1, 0)).data) == jobs[job][1]


@pytest.mark.usefixtures("as_if_large")
def test_work_on_every_helper_can_use_the_library_again():
    x, everyone, results = np.arange(90_000.0).reshape(300, 300), threading.Barrier(3), []

    def work(_):
        everyone.wait(60)
        results.append(xl.asliteral(x).transpose((1, 0)))

    threads.for_each(range(3), work, 3)
    assert results == [xl.asliteral(x.T)] * 3


@pytest.mark.usefixtures("as_if_large")
def test_visits_divide_the_spare_threads_among_their_kernels(rng):
    xl.set_num_threads(7)
    x, shares = random_array(rng, "f32", (300, 500)), []

    def work(_):
        shares.append(threads.available(100))
        assert_same(xl.asliteral(x).transpose((1, 0)), x.T)

    threads.for_each(range(40), work, 2)
    assert (set(shares), threads.available(100)) == ({3}, 7)


def test_an_error_on_a_helper_reaches_the_caller():
    both, caller = threading.Barrier(2), threading.current_thread()

    def work(_):
        both.wait(60)
        if threading.current_thread() is not caller:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        threads.for_each(range(2), work, 2)


@pytest.mark.parametrize("count", [1, 3])
def test_each_item_is_visited_once_until_a_visit_says_stop(count):
    seen = []
    assert not threads.for_each(range(500), seen.append, count)
    assert sorted(seen) == list(range(500))
    assert threads.for_each(itertools.count(), lambda item: item == 500, count)


def test_a_visit_that_raises_stop_iteration_is_not_taken_for_the_end():
    with pytest.raises(StopIteration):
        threads.for_each(itertools.count(), lambda item: next(iter(())), 3)
