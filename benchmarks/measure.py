"""Timing a case beside memcpy and its peers, all in one run. A missing peer is left out.

Our pool reuses the memory of freed results. So that the peers may too, malloc is told to keep its
pages. With its defaults it gives large blocks back, and most of a peer's time is then page faults.
"""

import contextlib
import json
import math
import operator
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import xlarray as xl
from xlarray.engine.buffers import without_pool

from . import calls as small
from .cases import CASES
from .chains import installed_peers, trial_of
from .peers import movement

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
PEERS = "NumPy", "torch", "JAX"
_WORTH_THREADS_BYTES = 2 << 20
_LARGE_BYTES = 8 << 20
_KEEPING_PAGES = {  # for glibc
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
}
_POOL = ThreadPoolExecutor(THREADS)


def best_seconds(calls, rounds=5):
    """The contenders take turns, so that a noisy moment is as likely to hit any of them."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.02)  # the last contender's threads may still be spinning
            if best[name] < 0.1 or best[name] == math.inf:
                call()
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < 0.01 or not count:
                call()
                count += 1
            best[name] = min(best[name], elapsed / count)
    return best


def moved_bytes(case, literal, result):
    """Bytes read plus bytes written."""
    if case.passes:
        return round(case.passes * literal.shape.byte_size)
    share = min(1, result.shape.element_count / literal.shape.element_count)
    return round(literal.shape.byte_size * share) + result.shape.byte_size


def memcpy(moved):
    """A copy that reads and writes as many bytes, on every core, into memory that exists."""
    if moved < _WORTH_THREADS_BYTES:
        source, target = (memoryview(np.ones(moved // 2, np.uint8)) for _ in range(2))
        return lambda: target.__setitem__(slice(None), source)
    targets, sources = (np.array_split(np.ones(moved // 2, np.uint8), THREADS) for _ in range(2))
    return lambda: list(_POOL.map(np.copyto, targets, sources))


def side_by_side(calls):
    return lambda: list(_POOL.map(operator.call, calls))


def on_fresh_memory(call):
    def run():
        with without_pool():
            call()

    return run


def on_threads(count, call):
    def run():
        xl.set_num_threads(count)
        call()
        xl.set_num_threads(None)

    return run


def races(race, names, rounds=5, keeps_pages=True):
    """Give a race's result for each name, run in a new process.

    malloc must be told before any thread starts. Later, JAX's threads would go on faulting.
    """
    environment = {key: value for key, value in os.environ.items() if key not in _KEEPING_PAGES}
    # The path comes last, since asv may have installed another commit's library.
    code = (
        f"import json, sys; sys.path.append({str(Path(__file__).parents[1])!r}); "
        f"from {race.__module__} import {race.__name__} as race; "
        f"print(json.dumps({{name: race(name, {rounds}) for name in sys.argv[1:]}}))"
    )
    command = [sys.executable, "-P", "-c", code, *names]
    output = subprocess.check_output(
        command, env=environment | (_KEEPING_PAGES if keeps_pages else {})
    )
    return json.loads(output.splitlines()[-1])


def race_case(name, rounds):
    """Seconds for each contender, by name. Each gives a new result."""
    case = CASES[name]
    literal = case.literal()
    ours = case.call(literal)
    result = ours()
    moved = moved_bytes(case, literal, result)
    calls = {"ours": ours, "memcpy": memcpy(moved), **peers(case, literal, result)}
    if not case.passes:
        calls["into"] = lambda: ours(out=result)
    # Without the pool, smaller results would be mapped anew, where malloc reuses the peers'.
    if isinstance(result, xl.Literal | xl.Array) and moved > _LARGE_BYTES:
        calls["fresh"] = on_fresh_memory(ours)
    for call in calls.values():
        call()  # which may compile
    seconds = best_seconds(calls, rounds)
    for way in [way for way in seconds if " " in way]:  # another way of the same peer
        peer = way.split()[0]
        seconds[peer] = min(seconds[peer], seconds.pop(way))
    return seconds


def race_call(name, rounds=15):
    """Seconds for one small call: ours, and that of the caller's library."""
    seconds = best_seconds(small.contenders(name), rounds)
    return {who: total / small.REPEATS for who, total in seconds.items()}


def race_chain(name, rounds):
    """Seconds for each contender, by name. Our result is checked against NumPy's."""
    trial = trial_of(name)
    calls = {"ours": trial.ours, "memcpy": memcpy(trial.moved_bytes), **installed_peers(trial)}
    for ours, expected in zip(trial.ours(), calls["NumPy"](), strict=True):
        assert xl.asliteral(ours) == xl.asliteral(expected)
    return best_seconds(calls, rounds)


def fastest_peer(seconds):
    return min((seconds[peer] for peer in PEERS if peer in seconds), default=None)


def peak_growth(call):
    """The most bytes by which this process grows during a call. Needs Linux."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def watch():
        while not done.wait(0.001):
            sizes.append(resident())

    sizes, done = [resident()], threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()
        sizes.append(resident())
        del result
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0]


def numpy_call(case, x, result):
    """It is checked against our result."""

    def call():
        return case.view(x, np).astype(dtype, order="C")

    dtype = result.shape.element_type.dtype
    assert call().tobytes() == bytes(result.data)
    return call


def peers(case, literal, result):
    """Calls by name. Each returns a new array."""
    x = np.array(literal)
    if case.peers:
        with contextlib.suppress(ImportError):
            return case.peers(x)
        return {}
    ways = movement(case.view, x, result.shape.element_type.dtype)
    return ways | {"NumPy": numpy_call(case, x, result)}
