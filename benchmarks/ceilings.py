"""The gate where there is no base: `python -m benchmarks.ceilings` fails if a speed is gone.

Each check divides our time on a case by that of a reference, which takes turns with it:

- *numpy*, on data in cache, goes element by element at the processor's pace. This ratio jumps when
  a kernel loses its vectors, which memory would hide on a large array.
- *memcpy* finds a plan that wastes memory traffic.
- *by hand* is the same call on one thread, made on every core at once. This ratio jumps when our
  own threads are idle, by as much as the machine can really do in parallel.
- *library* is the same small call in NumPy. This ratio jumps when a call stays in Python.
- *import* is a process that imports NumPy.

A check over its limit is measured again, later and for longer, and fails only if it stays there.
Limits leave room for other processors, mostly a factor of two.
"""

import functools
import subprocess
import sys
import tempfile

import numpy as np

import xlarray as xl

from . import measure
from .cases import CASES
from .chains import CHAINS, trial_of
from .contender import start_up

ATTEMPTS = 4
CHECKS = [
    ("convert f32 cache", "numpy", 0.45),
    ("convert f8e4m3fn cache", "numpy", 0.15),
    ("transpose f8e4m3fn cache", "numpy", 0.65),
    ("transpose bf16 cache", "numpy", 0.75),
    ("slice f8e4m3fn cache", "numpy", 0.9),
    ("copyto between ndarrays", "library", 1.5),
    ("convert a Literal", "library", 2.5),
    ("a slice with a new start", "library", 2.5),
    ("ndarray in, cast, ndarray out", "library", 10),
    ("convert f32 to bf16", "memcpy", 2),
    ("convert bf16 to f8e4m3fn", "memcpy", 2.5),
    ("transpose f32", "memcpy", 3.2),
    ("transpose u8", "memcpy", 4),
    ("transpose bf16 to f8e4m3fn", "memcpy", 4),
    ("transpose u8 NHWC to NCHW", "memcpy", 3.2),
    ("transpose u8 11x13 matrices", "memcpy", 3.2),
    ("relayout bf16 to TPU tiles", "memcpy", 2.5),
    ("slice bf16 every other", "memcpy", 3.2),
    ("broadcast bf16 column", "memcpy", 3.2),
    ("pack s4", "memcpy", 2.8),
    ("unpack s4", "memcpy", 2.8),
    ("hash f32", "memcpy", 2.5),
    ("equal f32", "memcpy", 2.2),
    ("quantise bf16 to block fp8", "memcpy", 4),
    ("dequantise block fp8 to bf16", "memcpy", 4),
    ("encode q4_k", "memcpy", 200),
    ("decode q4_k", "memcpy", 3),
    *((name, "memcpy", 4) for name in CHAINS),
    ("start-up warm", "import", 4.5),
    ("start-up cold", "import", 25),
    ("reshard f32 rows to columns", "memcpy", 3.2),
    ("transpose bf16 to f8e4m3fn", "by hand", 1.35),
    ("hash bf16 column-major", "by hand", 1.4),
]


def start_up_ratio(name, rounds):
    with tempfile.TemporaryDirectory() as folder:
        other = functools.partial(subprocess.run, [sys.executable, "-c", "import numpy"])
        seconds = measure.best_seconds({"ours": start_up(name, folder), "other": other}, rounds)
    return seconds["ours"] / seconds["other"]


def chain_ratio(name, rounds):
    trial = trial_of(name)
    calls = {"ours": trial.ours, "other": measure.memcpy(trial.moved_bytes)}
    seconds = measure.best_seconds(calls, rounds)
    return seconds["ours"] / seconds["other"]


def ratio(name, reference, rounds):
    if reference == "import":
        return start_up_ratio(name, rounds)
    if reference == "library":
        seconds = measure.race_call(name, rounds)
        return seconds["ours"] / seconds["library"]
    if name in CHAINS:
        return chain_ratio(name, rounds)
    case = CASES[name]
    literal = case.literal()
    ours = case.call(literal)
    result, repeats = ours(), 1
    if reference == "numpy":
        other = measure.numpy_call(case, np.array(literal), result)
    elif reference == "memcpy":
        other = measure.memcpy(measure.moved_bytes(case, literal, result))
    else:
        # Beyond two cores, memory rather than threads may be the limit.
        repeats = min(measure.THREADS, 2)
        calls = [case.call(xl.asliteral(literal, copy=True)) for _ in range(repeats)]
        other = measure.on_threads(1, measure.side_by_side(calls))
    seconds = measure.best_seconds({"ours": ours, "other": other}, rounds)
    return seconds["ours"] * repeats / seconds["other"]


def main():
    pending = CHECKS
    for attempt in range(1, ATTEMPTS + 1):
        checks, pending = pending, []
        for name, reference, limit in checks:
            found = ratio(name, reference, rounds=3 * attempt)
            verdict = "ok" if found <= limit else "again" if attempt < ATTEMPTS else "TOO SLOW"
            print(
                f"{name:30} over {reference:8}{found:6.2f} of {limit:5.2f}  {verdict}", flush=True
            )
            if found > limit:
                pending.append((name, reference, limit))
    return int(bool(pending))


if __name__ == "__main__":
    sys.exit(main())
