"""Whole checkpoints through the command, beside the script that one would write with torch.

`python -m benchmarks.checkpoints [GIGABYTES]` prints a table. It needs 30 times that much room in
the temporary folder, since memory is measured again on a checkpoint ten times as large.
"""

import contextlib
import importlib.util
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

import xlarray as xl
from xlarray import checkpoint

from .labels import label, over_peer
from .processes import COMMAND, run_measured

GIGABYTES = 2
WIDTH, HIDDEN, VOCABULARY = 2048, 5632, 32000
LAYER = {
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (WIDTH // 8, WIDTH),
    "self_attn.v_proj": (WIDTH // 8, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}

SCRIPT = """
import sys, torch
from safetensors.torch import load_file, save_file
tensors, result = load_file(sys.argv[1]), {{}}
for name, x in tensors.items():
{}
save_file(result, sys.argv[2])
"""
CAST = "    result[name] = x.to(torch.bfloat16)"
QUANTIZE = """
    if not name.endswith("_proj.weight"):
        result[name] = x
        continue
    blocks = x.float().view(len(x) // 128, 128, -1, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    result[name] = (blocks / scales).to(torch.float8_e4m3fn).view(x.shape)
    result[name + "_scale_inv"] = scales[:, 0, :, 0]
"""
DEQUANTIZE = """
    if name + "_scale_inv" in tensors:
        blocks = x.float().view(len(x) // 128, 128, -1, 128)
        scales = tensors[name + "_scale_inv"][:, None, :, None]
        result[name] = (blocks * scales).to(torch.bfloat16).view(x.shape)
    elif not name.endswith("_scale_inv"):
        result[name] = x
"""


class Job(NamedTuple):
    source_type: str
    options: tuple[str, ...]
    loop: str  # the body of the script's


JOBS = {
    "f32 to bf16": Job("f32", ("--type", "bf16"), CAST),
    "quantise bf16 to block fp8": Job("bf16", ("--quantize", "fp8"), QUANTIZE),
    "dequantise to bf16": Job("f8e4m3fn", ("--dequantize",), DEQUANTIZE),
}


def make_checkpoint(path, element_type, gigabytes):
    """A Llama-shaped file of at least this size, whose layers all have the same random values."""
    random, is_quantized = np.random.default_rng(0), element_type == "f8e4m3fn"

    def weights(dimensions):
        values = xl.asliteral(random.standard_normal(dimensions, np.float32) / 50)
        return values.convert("bf16" if is_quantized else element_type)

    layer = {f"{module}.weight": weights(dimensions) for module, dimensions in LAYER.items()}
    for name in [name for name in layer if is_quantized and "_proj" in name]:
        quantized = xl.quantize(layer[name], element_type, block=(128, 128))
        layer[name], layer[f"{name}_scale_inv"] = quantized
    tensors = {"model.embed_tokens.weight": weights((VOCABULARY, WIDTH))}
    tensors["model.norm.weight"] = weights((WIDTH,))
    count = math.ceil(gigabytes * 1e9 / sum(tensor.shape.byte_size for tensor in layer.values()))
    for index in range(count):
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    xl.save(path, tensors)


class Trial:
    """One job on one checkpoint, which is in the page cache if it fits."""

    def __init__(self, job, gigabytes):
        self._job, self._folder = JOBS[job], tempfile.TemporaryDirectory()
        self.source, self._ours, self._theirs = (
            Path(self._folder.name, f"{name}.safetensors") for name in ("source", "ours", "theirs")
        )
        make_checkpoint(self.source, self._job.source_type, gigabytes)

    def close(self):
        self._folder.cleanup()

    def ours(self):
        command = [*COMMAND, "convert", self.source, self._ours, *self._job.options]
        return self._run(command, self._ours)

    def theirs(self):
        command = [sys.executable, "-c", SCRIPT.format(self._job.loop), self.source, self._theirs]
        return self._run(command, self._theirs)

    def race(self, rounds=3):
        """The best run of each, start-up included. Ours waits for the disk; the script does not."""
        runs = [(self.ours(), self.theirs()) for _ in range(rounds)]
        assert not checkpoint.diff(self._ours, self._theirs)
        return [min(own) for own in zip(*runs, strict=True)]

    def _run(self, command, target):
        target.unlink(missing_ok=True)
        os.sync()  # or this run would wait for what the last one left unwritten
        return run_measured(command)


def has_peer():
    return all(map(importlib.util.find_spec, ["torch", "safetensors"]))


class BesideTorch:
    params = (list(JOBS),)
    param_names = ("job",)
    timeout = 900

    def setup(self, job):
        if sys.platform != "linux" or not has_peer():
            raise NotImplementedError
        self.trial = Trial(job, GIGABYTES)

    def teardown(self, job):
        self.trial.close()

    def track_over_torch(self, job):
        ours, theirs = self.trial.race()
        return ours.seconds / theirs.seconds

    label(track_over_torch, "Convert a checkpoint, beside torch", over_peer("a torch script"))


class PeakMemory:
    params = list(JOBS), [GIGABYTES, 10 * GIGABYTES]
    param_names = "job", "gigabytes"
    timeout = 1800

    def setup(self, job, gigabytes):
        if sys.platform != "linux":
            raise NotImplementedError
        self.trial = Trial(job, gigabytes)

    def teardown(self, job, gigabytes):
        self.trial.close()

    def track_peak_memory(self, job, gigabytes):
        return self.trial.ours().peak_bytes

    label(track_peak_memory, "Convert a checkpoint: peak memory", "bytes")


HEADINGS = (
    "job",
    "source",
    "xlarray",
    "torch script",
    "speed-up",
    "memory",
    "at 10x the size",
    "the script's",
)


def row(job, gigabytes):
    with contextlib.closing(Trial(job, gigabytes)) as trial:
        size, (ours, theirs) = trial.source.stat().st_size, trial.race()
    with contextlib.closing(Trial(job, 10 * gigabytes)) as trial:
        larger = trial.ours()
    return (
        job,
        f"{size / 1e9:.1f} GB",
        *(f"{run.seconds:.2f} s" for run in (ours, theirs)),
        f"{theirs.seconds / ours.seconds:.1f}x",
        *(f"{run.peak_bytes / 1e6:,.0f} MB" for run in (ours, larger, theirs)),
    )


if __name__ == "__main__":
    if not has_peer():
        sys.exit("This table needs torch and safetensors.")
    rows = [row(job, float(sys.argv[1]) if sys.argv[1:] else GIGABYTES) for job in JOBS]
    print(tabulate(rows, HEADINGS, "github", disable_numparse=True))
