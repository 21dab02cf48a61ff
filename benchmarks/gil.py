"""The share of a job's time that holds the GIL: `python -m benchmarks.gil [FOLDER]`.

More cores cannot shorten that part, so a share of 1% caps a job at a hundred cores. The job runs
on one thread, with a stopwatch around each kernel and each slow system call. All the rest counts.
"""

import contextlib
import os
import shutil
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

from .block_types import make_model
from .cases import LARGE, Case, text
from .chains import augment
from .schemes import Models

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


def array_jobs(out):
    a = Case(text("bf16", LARGE), None).literal()
    copy, columns = xl.asliteral(a, copy=True), a.relayout("F")
    names = [f"{layer}.up_proj.weight" for layer in range(4)]
    codes, scales = xl.quantize(a, "f8e4m3fn", block=(128, 128))
    return {
        "quantise": lambda: xl.quantize(a, "f8e4m3fn", block=(128, 128)),
        "dequantise": lambda: xl.dequantize(codes, scales, block=(128, 128)),
        "compare": lambda: a == copy,
        "compare across layouts": lambda: a == columns,
        "hash across layouts": columns.hash,
        "a lazy chain": augment(1024).ours,
        "save": lambda: xl.save(out, dict.fromkeys(names, np.asarray(a))),
        "save column-major": lambda: xl.save(out, dict.fromkeys(names, columns)),
    }


def file_jobs(folder, out):
    """Each reads a file of four large matrices, or a result that was made of it."""
    source, other, fp8 = (folder / f"{name}.safetensors" for name in ("source", "other", "fp8"))
    ranks, cut = folder / "ranks", {"ways": 4, "rules": {"*": 1}}
    a = Case(text("bf16", LARGE), None).literal()
    names = [f"{layer}.up_proj.weight" for layer in range(4)]
    for path in source, other:
        xl.save(path, dict.fromkeys(names, a))
    checkpoint.convert(source, fp8, quantize="fp8")
    checkpoint.split(source, ranks, **cut)

    def average():
        x, y = xl.open(source), xl.open(other)
        xl.save(out, {name: ((x[name] + y[name]) / 2).convert("bf16") for name in x})

    return {
        "cast a file": lambda: checkpoint.convert(source, out, element_type="f16"),
        "transpose a file": lambda: checkpoint.convert(source, out, transpose="*"),
        "quantise a file": lambda: checkpoint.convert(source, out, quantize="fp8"),
        "dequantise a file": lambda: checkpoint.convert(fp8, out, dequantize=True),
        "split": lambda: checkpoint.split(source, out, **cut),
        "merge": lambda: checkpoint.merge(ranks, out),
        "hash a file": lambda: checkpoint.inspect(source, hashes=True),
        "diff": lambda: checkpoint.diff(source, other),
        "average two files": average,
    }


def model_jobs(models, gguf, out):
    """These need a model's names and settings."""
    make_model(gguf, layers=2)
    return {
        "quantise to w4a16": lambda: checkpoint.convert(models.model, out, quantize="w4a16"),
        "merge a LoRA": lambda: checkpoint.convert(models.model, out, lora=models.adapter),
        "quantise a GGUF": lambda: checkpoint.convert(gguf, out, quantize="Q4_K_M"),
    }


def jobs(folder, out):
    yield from array_jobs(out).items()
    yield from file_jobs(folder, out).items()
    with contextlib.closing(Models(folder, gigabytes=1)) as models:
        yield from model_jobs(models, folder / "model.gguf", out).items()


def share(job, out):
    """What the job writes at `out` is removed afterwards, off the clock."""
    out.parent.mkdir()
    start, before = time.perf_counter(), released
    job()
    held = 1 - (released - before) / (time.perf_counter() - start)
    shutil.rmtree(out.parent)
    return held


def main():
    load = loader.load
    loader.load = lambda *given: (kernel := load(*given))._replace(call=timed(kernel.call))
    for name in SYSTEM_CALLS:
        setattr(os, name, timed(getattr(os, name)))
    for name in "madvise", "munmap":
        setattr(mapping._libc, name, timed(getattr(mapping._libc, name)))
    xl.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        out = Path(folder, "results", "out")
        for name, job in jobs(Path(folder), out):
            share(job, out)
            print(f"{name:24}{np.median([share(job, out) for _ in range(5)]):7.2%}", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "there is no config.json")
    main()
