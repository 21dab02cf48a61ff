"""Filling the kernel cache ahead of time, for every level of the instruction set.

An image is seldom run on the processor that built it. So a process for each level rehearses the
common jobs on made-up files. It compiles each kernel that they ask for, and runs none.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from xlarray import checkpoint
from xlarray.checkpoint.commands.save import save
from xlarray.checkpoint.schemes import PRESETS
from xlarray.engine import threads
from xlarray.engine.operations.coding import ENCODED
from xlarray.errors import FileError
from xlarray.kernels import compiler, driver
from xlarray.kernels.codecs import decoding, encoding
from xlarray.kernels.codecs.table import CODECS
from xlarray.kernels.compiler import cache
from xlarray.kernels.machine import LEVELS, Level
from xlarray.kernels.serializing import files
from xlarray.shape.element_types import format_of, primitive_type

_TYPES = "f32", "bf16", "f16"
# Kernels differ with an array's size, and with whether its rows are a power of two apart.
_DIMENSIONS = (128, 384), (1024, 1024), (1408, 3200)


def precompile() -> Path:
    """Returns the cache's folder."""
    try:
        cache.ROOT.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.ROOT).close()
    except OSError as error:
        advice = "XLARRAY_CACHE_DIR names another folder for kernels"
        raise FileError(error.errno, f"{error.strerror}; {advice}", str(cache.ROOT)) from None
    with ThreadPoolExecutor(threads.allowed()) as pool:
        list(pool.map(_start_rehearsal, LEVELS))
    return cache.ROOT


def _start_rehearsal(level: Level) -> None:
    target = {"NUMBA_CPU_NAME": level.processor, "NUMBA_CPU_FEATURES": level.features}
    subprocess.run([sys.executable, "-P", "-m", __name__], env=os.environ | target, check=True)


def _compile_codecs() -> None:
    encoding.band_encoder()
    for form in (format_of(primitive_type(name)) for name in _TYPES):
        encoding.loader(form)
        for name in ENCODED:
            decoding.decoder(name, form, False, False)
    for name, codec in CODECS.items():
        if codec.plain:
            encoding.encoder(name, False)
        if codec.weighted:
            encoding.encoder(name, True)


def _rehearse(folder: Path) -> None:
    compiler.compile_only()
    driver.leader(), driver.helper(), files.run_writer()
    _compile_codecs()
    source, target, coded = (folder / f"{name}.safetensors" for name in "abc")
    for own, dimensions in itertools.product(_TYPES, _DIMENSIONS):
        target.unlink(missing_ok=True)
        save(source, {"up_proj.weight": np.zeros(dimensions, primitive_type(own).dtype)})
        for wanted, transpose in itertools.product(_TYPES, [(), "*"]):
            checkpoint.convert(source, target, element_type=wanted, transpose=transpose)
            target.unlink()  # replacing it would wait for the disk
        checkpoint.inspect(source, hashes=True)
        checkpoint.diff(source, source)
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as name:
            checkpoint.split(source, ranks := Path(name, "ranks"), ways=2, rules={"*": 1})
            checkpoint.merge(ranks, target)
        for scheme in (name for name, row in PRESETS.items() if not row.is_for_stacked_experts):
            checkpoint.convert(source, coded, quantize=scheme)
            checkpoint.convert(coded, target, dequantize=True, element_type=own)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # they would be about values that no kernel has written
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        _rehearse(Path(temporary))
