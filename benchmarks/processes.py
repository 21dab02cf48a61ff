"""What only a whole process shows: start-up time, and the memory that converting a file takes.

`python -m benchmarks.processes [FOLDER]` prints the start-up table, with its files in that folder.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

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


def start_up_rows(folder):
    """Each command's time over that of importing NumPy, with a warm and with an empty cache."""

    def seconds(command, cache):
        # As after `pip install`, bytecode is kept.
        environment = os.environ | {"XLARRAY_CACHE_DIR": str(cache)}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        target.unlink(missing_ok=True)
        start = time.perf_counter()
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return time.perf_counter() - start

    source, target = folder / "a.safetensors", folder / "b.safetensors"
    xl.save(source, {"up_proj.weight": np.ones((1024, 1024), np.float32)})
    convert = "convert", source, target
    commands = {
        "shape": ("shape", "f32[3,5]{1,0:T(2,2)}"),
        "inspect": ("inspect", source),
        "cast": (*convert, "--type", "bf16"),
        "cast and transpose": (*convert, "--type", "bf16", "--transpose", "*"),
        "quantise": (*convert, "--quantize", "fp8"),
    }
    for name, words in commands.items():
        contenders = [sys.executable, "-c", "import numpy"], [*COMMAND, *words]
        rounds = [[seconds(command, folder) for command in contenders] for _ in range(15)]
        numpy, warm = map(min, zip(*rounds, strict=True))
        cold = min(seconds([*COMMAND, *words], tempfile.mkdtemp(dir=folder)) for _ in range(2))
        yield name, f"{warm / numpy:.1f}", f"{cold / numpy:.1f}", f"{numpy:.3f} s"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as place:
        headings = "command", "warm", "cold", "import numpy"
        print(tabulate(start_up_rows(Path(place)), headings, "github", disable_numparse=True))
