"""The share of a job's time that holds the GIL: `python -m benchmarks.gil [FOLDER]`.

More cores cannot shorten that part, so a share of 1% caps a job at a hundred cores. The job runs
on one thread, with a stopwatch around each kernel and each slow system call. All the rest counts.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.storage import mapping
from xlarray.kernels.compiler import loader

from .cases import LARGE, Case, text

SYSTEM_CALLS = "pwrite", "posix_fadvise", "fsync", "replace"
released = 0.0


def timed(call):
    def run(*arguments):
        global released
        start = time.perf_counter()
        result = call(*arguments)
        released += time.perf_counter() - start
        return result

    return run


def jobs(folder):
    a = Case(text("bf16", LARGE), None).literal()
    copy, columns = xl.asliteral(a, copy=True), a.relayout("F")
    source, target = folder / "a.safetensors", folder / "b.safetensors"
    weights = {f"{layer}.up_proj.weight": np.asarray(a) for layer in range(4)}
    xl.save(source, weights)
    codes, scales = xl.quantize(a, "f8e4m3fn", block=(128, 128))
    return {
        "quantise": lambda: xl.quantize(a, "f8e4m3fn", block=(128, 128)),
        "dequantise": lambda: xl.dequantize(codes, scales, block=(128, 128)),
        "compare": lambda: a == copy,
        "compare across layouts": lambda: a == columns,
        "hash across layouts": columns.hash,
        "save": lambda: xl.save(target, weights),
        "save column-major": lambda: xl.save(target, dict.fromkeys(weights, columns)),
        "quantise a file": lambda: checkpoint.convert(
            source, target, quantize="fp8", overwrite=True
        ),
    }


def share(job):
    start, before = time.perf_counter(), released
    job()
    return 1 - (released - before) / (time.perf_counter() - start)


def main():
    load = loader.load
    loader.load = lambda *given: (kernel := load(*given))._replace(call=timed(kernel.call))
    for name in SYSTEM_CALLS:
        setattr(os, name, timed(getattr(os, name)))
    for name in "madvise", "munmap":
        setattr(mapping._libc, name, timed(getattr(mapping._libc, name)))
    xl.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        for name, job in jobs(Path(folder)).items():
            job()
            print(f"{name:24}{np.median([share(job) for _ in range(5)]):7.2%}", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "there is no config.json")
    main()
