"""Filling the kernel cache ahead of time, for every level of the instruction set.

An image is seldom run on the processor that built it. So a process for each level rehearses the
common jobs on made-up files. It compiles each kernel that they ask for, and runs none.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import warnings
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xlarray import checkpoint
from xlarray.checkpoint.commands.save import save
from xlarray.checkpoint.schemes import PRESETS
from xlarray.engine import threads
from xlarray.errors import FileError
from xlarray.graph.codecs.records import ENCODED
from xlarray.kernels import compiler, driver, shortcuts
from xlarray.kernels.codecs import decoding, encoding
from xlarray.kernels.codecs.table import CODECS
from xlarray.kernels.compiler import cache
from xlarray.kernels.copying.convert import converter
from xlarray.kernels.formats import Rounding
from xlarray.kernels.machine import LEVELS, VECTOR_BYTES, Level
from xlarray.kernels.scanning.compare import counter
from xlarray.kernels.serializing import files
from xlarray.shape.element_types import format_of, primitive_type

_ADVICE = "XLARRAY_CACHE_DIR names another folder for kernels"
_TYPES = "f32", "bf16", "f16"
# Kernels differ with an array's size, and with whether its rows are a power of two apart.
_DIMENSIONS = (128, 384), (1024, 1024), (1408, 3200)


def precompile() -> Path:
    """Fill the cache and return its folder, or fail if any kernel cannot be made or stored."""
    try:
        cache.ROOT.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.ROOT).close()
    except OSError as error:
        raise FileError(error.errno, f"{error.strerror}; {_ADVICE}", str(cache.ROOT)) from None
    with contextlib.ExitStack() as stack:
        running: deque[_Rehearsal] = deque()
        for level in LEVELS:
            if len(running) == threads.allowed():
                running.popleft().finish()
            running.append(stack.enter_context(_started(level)))
        for rehearsal in running:
            rehearsal.finish()
    return cache.ROOT


class _Rehearsal(NamedTuple):
    level: Level
    process: subprocess.Popen[str]

    def finish(self) -> None:
        errors = self.process.communicate()[1].strip()
        if status := self.process.returncode:
            cause = errors.rpartition("\n")[2] or f"its process ended with status {status}"
            reason = f"the kernels for {self.level.processor} were not stored: {cause}"
            raise FileError(None, reason, str(cache.ROOT))


@contextlib.contextmanager
def _started(level: Level) -> Iterator[_Rehearsal]:
    """Start one level's rehearsal. On any exit, kill its process and delete its files."""
    target = {"NUMBA_CPU_NAME": level.processor, "NUMBA_CPU_FEATURES": level.features}
    with (
        tempfile.TemporaryDirectory(prefix="xlarray-") as folder,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, folder],
            env=os.environ | target,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process,
    ):
        try:
            yield _Rehearsal(level, process)
        finally:
            process.kill()
            process.wait()


def _compile_codecs() -> None:
    """Compile the codecs without grids. A grid's tables are large, and its jobs long anyway."""
    codecs = {name: CODECS[name] for name in ENCODED if not CODECS[name].grid}
    encoding.band_encoder()
    for form in (format_of(primitive_type(name)) for name in _TYPES):
        encoding.loader(form)
        for name in codecs:
            decoding.decoder(name, form, False, False)
    for name, codec in codecs.items():
        if codec.plain:
            encoding.encoder(name, False, False)
        if codec.weighted:
            encoding.encoder(name, True, False)


def _compile_casts() -> None:
    """Compile kernels that only some values and sizes need, which a rehearsal may miss."""
    forms = [format_of(primitive_type(name)) for name in _TYPES]
    for source, target in itertools.permutations(forms, 2):
        counter(source.size)
        for streams in False, True:
            converter(source, target, Rounding.NEAREST, VECTOR_BYTES, streams)


def _rehearse(folder: Path) -> None:
    compiler.compile_only()
    for load_kernel in driver.leader, driver.helper, shortcuts.caller, files.run_writer:
        load_kernel()
    _compile_codecs()
    _compile_casts()
    source, target, coded = (folder / f"{name}.safetensors" for name in "abc")
    for own, dimensions in itertools.product(_TYPES, _DIMENSIONS):
        save(source, {"up_proj.weight": np.zeros(dimensions, primitive_type(own).dtype)})
        for wanted, transpose in itertools.product(_TYPES, [(), "*"]):
            checkpoint.convert(source, target, element_type=wanted, transpose=transpose)
            target.unlink()
        checkpoint.inspect(source, hashes=True)
        checkpoint.diff(source, source)
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as name:
            checkpoint.split(source, ranks := Path(name, "ranks"), ways=2, rules={"*": 1})
            checkpoint.merge(ranks, target)
            target.unlink()
        for scheme in (name for name, row in PRESETS.items() if not row.is_for_stacked_experts):
            checkpoint.convert(source, coded, quantize=scheme)
            checkpoint.convert(coded, target, dequantize=True, element_type=own)
            coded.unlink()
            target.unlink()


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # they would be about values that no kernel has written
    _rehearse(Path(sys.argv[1]))
