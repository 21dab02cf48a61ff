"""What only a whole process shows: start-up time, and the memory that converting a file takes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import xlarray as xl

from .labels import label

FIRST_CALL = "import numpy, xlarray; xlarray.asliteral(numpy.ones((4096, 2048), 'f'))."
CALLS = {"convert": "convert('bf16')", "transpose": "transpose((1, 0), element_type='bf16')"}
COMMAND = sys.executable, "-c", "from xlarray.cli import main; main()"


class Run(NamedTuple):
    seconds: float
    peak_bytes: int  # resident, with the pages of mapped files, as `time -v` reports


def run_measured(command, environment=None, **streams):
    """Needs Linux."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, env=environment, **streams) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    peak = max(peak, int(line.split()[1]) * 1024)
            time.sleep(0.005)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Run(time.perf_counter() - start, peak)


class FirstCall:
    params = list(CALLS), ["warm", "cold"]
    param_names = "operation", "cache"

    def track_import_and_first_call(self, operation, cache):
        command = [sys.executable, "-c", FIRST_CALL + CALLS[operation]]
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2 if cache == "warm" else 1):
                start = time.perf_counter()
                subprocess.run(command, env=os.environ | {"XLARRAY_CACHE_DIR": folder}, check=True)
                seconds = time.perf_counter() - start
        return seconds

    label(track_import_and_first_call, "Import and first call")


class ConvertFile:
    """One f32 matrix, cast to bf16 and transposed by the command, with a cold kernel cache."""

    params = ([256, 2048],)
    param_names = ("mebibytes",)
    timeout = 600

    def setup(self, mebibytes):
        if sys.platform != "linux":
            raise NotImplementedError
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "model.safetensors")
        xl.save(self.path, {"w": np.zeros((8 * mebibytes, 32768), np.float32)})

    def teardown(self, mebibytes):
        self.folder.cleanup()

    def track_peak_memory(self, mebibytes):
        command = [*COMMAND, "convert", self.path, self.path, "--type", "bf16", "--transpose", "w"]
        return run_measured(
            command, os.environ | {"XLARRAY_CACHE_DIR": self.folder.name}
        ).peak_bytes

    label(track_peak_memory, "Cast and transpose a file: peak memory", "bytes")
