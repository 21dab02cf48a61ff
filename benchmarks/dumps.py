"""A dumped program's peak memory, beside the other ways to learn it: `python -m benchmarks.dumps`.

The program is a training step of 24 transformer blocks. JAX must compile it again, and is timed
without its start-up. XProf's memory viewer reads the dump's proto. Since XProf needs an environment
of its own, `XPROF` names the Python of that one.
"""

import functools
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from .evaluation import TOKENS, WIDTH, block, block_weights
from .labels import label, over_peer
from .peers import import_jax
from .processes import COMMAND

LAYERS = 24
MEMORY_VIEWER = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
options = {"module_name": "step", "memory_space": "0"}
sys.stdout.buffer.write(xspace_to_tool_data(sys.argv[1:], "memory_viewer", options)[0])
"""


class Answer(NamedTuple):
    seconds: float
    peak_bytes: int


def compiled_step(**options):
    jax = import_jax()

    def loss(weights, x):
        return jax.numpy.square(functools.reduce(block, weights, x)).mean()

    def step(weights, x):
        return jax.tree.map(jax.numpy.subtract, weights, jax.grad(loss)(weights, x))

    weights = block_weights(np.random.default_rng(0))
    x = np.zeros((TOKENS, WIDTH), np.float32)
    return jax.jit(step).lower([weights] * LAYERS, x).compile(options)


def by_jax():
    sizes = compiled_step().memory_analysis()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes


def json_from(*command):
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def by_xlarray(dump):
    return json_from(*COMMAND, "hlo", "memory", dump, "--json")["peak_bytes"]


def by_xprof(dump, python):
    """It finds a module by its name, beside a profile, which may be empty."""
    (session := dump / "session").mkdir(exist_ok=True)
    shutil.copy(next(dump.glob("*after_optimizations.hlo.pb")), session / "step.hlo_proto.pb")
    (profile := session / "host.xplane.pb").touch()
    return round(json_from(python, "-c", MEMORY_VIEWER, profile)["peakHeapMib"] * 2**20)


def timed(call):
    start = time.perf_counter()
    peak_bytes = call()
    return Answer(time.perf_counter() - start, peak_bytes)


def race():
    """Give each tool's best of five, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        compiled_step(xla_dump_to=folder, xla_dump_hlo_as_text=True, xla_dump_hlo_as_proto=True)
        calls = {"xlarray": lambda: by_xlarray(folder), "JAX": by_jax}
        if python := os.environ.get("XPROF"):
            calls["XProf"] = lambda: by_xprof(Path(folder), python)
        rounds = [{name: timed(call) for name, call in calls.items()} for _ in range(5)]
        return {name: min(answers[name] for answers in rounds) for name in calls}


class PeakOfADump:
    timeout = 300

    def setup(self):
        try:
            self.answers = race()
        except ImportError:
            raise NotImplementedError("JAX is not installed") from None

    def track_over_jax(self):
        return self.answers["xlarray"].seconds / self.answers["JAX"].seconds

    def track_over_xprof(self):
        if "XProf" not in self.answers:
            return float("nan")
        return self.answers["xlarray"].seconds / self.answers["XProf"].seconds

    label(track_over_jax, "Peak memory of a dump, beside JAX", over_peer("compiling again in JAX"))
    label(track_over_xprof, "Peak memory of a dump, beside XProf", over_peer("XProf"))


if __name__ == "__main__":
    rows = [
        (name, f"{a.seconds:.2f} s", f"{a.peak_bytes / 1e6:,.0f} MB") for name, a in race().items()
    ]
    print(tabulate(rows, ("tool", "time", "peak"), "github"))
