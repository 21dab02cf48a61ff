"""Quantising a model folder and merging an adapter, beside `cp`, llm-compressor and peft.

`python -m benchmarks.schemes [FOLDER]` prints two tables, with its files in that folder. Since
llm-compressor needs an environment of its own, `LLM_COMPRESSOR` names the Python of that one.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

import xlarray as xl
from xlarray.checkpoint.schemes import PRESETS

from .checkpoints import HIDDEN, VOCABULARY, WIDTH, make_checkpoint
from .labels import label
from .processes import COMMAND, run_measured

GIGABYTES, RANK = 2, 16
LLM_COMPRESSOR = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(*sys.argv[1:3], scheme=sys.argv[3].upper(), ignore=["lm_head", "model.embed_tokens"])
"""
PEFT = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(model, sys.argv[3]).merge_and_unload().save_pretrained(sys.argv[2])
"""


class Models:
    """A Llama in bf16, and an adapter for all of its linear modules."""

    def __init__(self, place=None, gigabytes=GIGABYTES):
        self._folder = tempfile.TemporaryDirectory(dir=place)
        names = "model", "adapter", "small", "out"
        self.model, self.adapter, self.small, self.out = (Path(self._folder.name, n) for n in names)
        self.model.mkdir(), self.adapter.mkdir()
        make_checkpoint(self.model / "model.safetensors", "bf16", gigabytes)
        random, factors = np.random.default_rng(0), {}
        for name, weight in xl.open(self.model).items():
            if name.endswith("_proj.weight"):
                (rows, columns), module = weight.dimensions, name.removesuffix(".weight")
                for part, shape in ("A", (RANK, columns)), ("B", (rows, RANK)):
                    factor = random.standard_normal(shape, np.float32) / 50
                    factors[f"base_model.model.{module}.lora_{part}.weight"] = factor
        xl.save(self.adapter / "adapter_model.safetensors", factors)
        settings = {"peft_type": "LORA", "r": RANK, "target_modules": "all-linear"}
        (self.adapter / "adapter_config.json").write_text(json.dumps(settings))
        config = {
            "model_type": "llama",
            "dtype": "bfloat16",
            "hidden_size": WIDTH,
            "intermediate_size": HIDDEN,
            "vocab_size": VOCABULARY,
            "num_hidden_layers": len(factors) // 14,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
        }
        (self.model / "config.json").write_text(json.dumps(config))

    def close(self):
        self._folder.cleanup()

    def best(self, command, rounds=3):
        runs, quiet = [], dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        for _ in range(rounds):
            shutil.rmtree(self.out, ignore_errors=True)
            runs.append(run_measured(command, **quiet))
        return min(runs)

    def copy(self):
        return self.best(["cp", "-r", self.model, self.out])

    def convert(self, *options, source=None):
        return self.best([*COMMAND, "convert", source or self.model, self.out, *options])

    def script(self, python, text, argument):
        return self.best([python, "-P", "-c", text, self.model, self.out, argument], rounds=1)


class BesideCopying:
    params = (["fp8_dynamic", "w4a16", "nvfp4a16"],)
    param_names = ("scheme",)
    timeout = 600

    def setup(self, scheme):
        if sys.platform != "linux":
            raise NotImplementedError
        self.models = Models()

    def teardown(self, scheme):
        self.models.close()

    def track_over_cp(self, scheme):
        return self.models.convert("--quantize", scheme).seconds / self.models.copy().seconds

    label(track_over_cp, "Quantise a model folder, beside cp", "times cp's time")


def megabytes(run):
    return f"{run.peak_bytes / 1e6:,.0f} MB"


def scheme_row(models, scheme):
    copy, ours = models.copy(), models.convert("--quantize", scheme)
    shutil.rmtree(models.small, ignore_errors=True)
    models.out.rename(models.small)
    back = models.convert("--dequantize", source=models.small)
    row = [scheme, *(f"{copy.seconds / run.seconds:.2f}" for run in (ours, back))]
    row.append(megabytes(max(ours, back, key=lambda run: run.peak_bytes)))
    if (python := os.environ.get("LLM_COMPRESSOR")) and scheme != "fp8":
        theirs = models.script(python, LLM_COMPRESSOR, scheme)
        row += f"{theirs.seconds / ours.seconds:.0f}x", megabytes(theirs)
    return row


def adapter_rows(models):
    cast = models.convert("--type", "f16")
    runs = {
        "--type f16": cast,
        "--lora": models.convert("--lora", models.adapter),
        "peft's merge_and_unload": models.script(sys.executable, PEFT, models.adapter),
    }
    for job, run in runs.items():
        yield job, f"{run.seconds:.1f} s", f"{run.seconds / cast.seconds:.2f}", megabytes(run)


if __name__ == "__main__":
    models = Models(*sys.argv[1:2])
    names = [name for name, preset in PRESETS.items() if not preset.is_for_stacked_experts]
    headings = "scheme", "quantise, of cp", "dequantise, of cp", "memory", "speed-up", "the peer's"
    print(
        tabulate([scheme_row(models, n) for n in names], headings, "github", disable_numparse=True)
    )
    print(tabulate(adapter_rows(models), ("job", "time", "of a cast's", "memory"), "github"))
    models.close()
