"""One side of the gate: a process that reads a job's name, and prints the seconds that it takes.

It uses only public names, since it also runs beside other commits of the library.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import xlarray as xl

from .calls import CALLS, contenders
from .cases import CASES
from .chains import CHAINS, trial_of
from .processes import COMMAND

START_UPS = "start-up warm", "start-up cold"
_LEAST_SECONDS = 0.01


def start_up(name, folder):
    """A small conversion by the command. A cold one has an empty kernel cache."""
    source = Path(folder, "small.safetensors")
    xl.save(source, {"w": np.ones((1024, 1024), np.float32)})

    def run():
        own = Path(tempfile.mkdtemp(dir=folder))
        cache = {"XLARRAY_CACHE_DIR": str(own)} if name.endswith("cold") else {}
        command = [*COMMAND, "convert", source, own / source.name, "--type", "bf16"]
        subprocess.run(command, env=os.environ | cache, check=True)

    return run


@functools.lru_cache(maxsize=1)
def _prepared(name, folder):
    if name in START_UPS:
        call = start_up(name, folder)
    elif name in CALLS:
        call = contenders(name)["ours"]
    elif name in CHAINS:
        call = trial_of(name).ours
    else:
        call = CASES[name].call(CASES[name].literal())
    call()
    return call


def _seconds(call):
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _LEAST_SECONDS or not count:
        call()
        count += 1
    return elapsed / count


def main():
    with tempfile.TemporaryDirectory() as folder:
        for line in sys.stdin:
            try:
                print(_seconds(_prepared(line.strip(), folder)), flush=True)
            except Exception as error:
                print(repr(error), flush=True)


if __name__ == "__main__":
    main()
