"""From a model's folder to Q4_K_M, beside quantising the same model from a GGUF.

`python -m benchmarks.families [FOLDER ...]` takes real models, or else makes some up. Those have
their families' widths and vocabularies, but few layers, so that the tokenizer counts for much.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from tabulate import tabulate

import xlarray as xl
from xlarray.checkpoint.llama_cpp.config import Config
from xlarray.checkpoint.llama_cpp.tokenizers.byte_level import steps_of
from xlarray.checkpoint.llama_cpp.tokenizers.definitions import ESCAPE_SPACES
from xlarray.checkpoint.llama_cpp.translation import ToGguf
from xlarray.checkpoint.models.architectures import Architecture, architecture_for

from .processes import COMMAND, run_measured

ROUNDS = 3
MODELS = {
    "qwen3_5_text": {"num_hidden_layers": 4, "hidden_size": 2560, "tie_word_embeddings": True},
    "gemma3_text": {"num_hidden_layers": 6},
    "gemma4_text": {"num_hidden_layers": 6},
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 32},
    "deepseek_v3": {
        "num_hidden_layers": 2, "first_k_dense_replace": 1, "hidden_size": 2048,
        "intermediate_size": 8192, "moe_intermediate_size": 256,
    },
}  # fmt: skip


def tokenizer_of(size, has_pieces):
    """Make tokens of the starts of random words. Of pieces, any two that make a token merge."""
    rng, letters = np.random.default_rng(0), [*"abcdefghijklmnopqrstuvwxyzéü你\U0001f642"]
    tokens = dict.fromkeys(["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters])
    while len(tokens) < size - 16:
        word = "".join(rng.choice(letters, 9))
        tokens |= dict.fromkeys(word[:end] for end in range(2, 10))
    cuts = (
        (t[:at], t[at:]) for t in tokens for at in range(1 if has_pieces else len(t) - 1, len(t))
    )
    merges = [cut for cut in cuts if cut[0] in tokens and cut[1] in tokens]
    model = {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges}
    if not has_pieces:
        return {
            "model": model,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps_of("qwen35")},
        }
    start = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {}]}
    return {
        "model": model | {"byte_fallback": True},
        "normalizer": ESCAPE_SPACES,
        "post_processor": start,
    }


def made_up(family, folder):
    config = {"model_type": family, **MODELS[family]}
    full = ToGguf(config, embeds=False).config.values
    layers = [f"model.layers.{layer}.weight" for layer in range(Config(full).layers)]
    architecture = Architecture(architecture_for(config, "AutoModelForCausalLM"), full, layers)
    noise = (np.random.default_rng(0).standard_t(5, 1_000_003) * 0.02).astype(bfloat16)
    tensors = {}
    for name, sizes in architecture.parameters.items():
        if family == "gpt_oss" and name.endswith("_proj"):
            groups = sizes[0], sizes[2], sizes[1] // 32
            tensors[f"{name}_blocks"] = np.resize(noise.view(np.uint8), (*groups, 16))
            tensors[f"{name}_scales"] = np.full(groups, 120, np.uint8)
        elif name != "lm_head.weight" or not full["tie_word_embeddings"]:
            tensors[name] = np.resize(noise, sizes)
    folder.mkdir()
    xl.save(folder / "model.safetensors", tensors)
    files = {
        "config": config,
        "tokenizer": tokenizer_of(full["vocab_size"], has_pieces="gemma" in family),
        "tokenizer_config": {"tokenizer_class": "TokenizersBackend", "eos_token": "<s>"},
    }
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields, indent=2, ensure_ascii=False))
    return folder


def row(model, scratch):
    plain, result = scratch / "plain.gguf", scratch / "result.gguf"
    plan = xl.checkpoint.convert(model, plain)
    mix = "--quantize", "mxfp4_moe" if model.name == "gpt_oss" else "q4_k_m"
    jobs = [(model, result, *mix), (plain, result, *mix), (result, f"{scratch}/back/")]
    runs = [
        [
            run_measured([*COMMAND, "convert", *job, "--overwrite"], stderr=subprocess.DEVNULL)
            for job in jobs
        ]
        for _ in range(ROUNDS)
    ]
    ours, from_gguf, back = (min(times) for times in zip(*runs, strict=True))
    return (
        model.name,
        f"{plan.byte_size / 1e9:.1f} GB",
        f"{ours[0]:.1f} s",
        f"{ours[0] / from_gguf[0]:.2f}",
        f"{ours[1] / 1e6:.0f} MB",
        f"{back[0]:.1f} s, {back[1] / 1e6:.0f} MB",
    )


def main(*folders):
    warnings.simplefilter("ignore")
    rows = []
    for name in folders or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            is_made_up = name in MODELS
            rows.append(
                row(made_up(name, Path(scratch, name)) if is_made_up else Path(name), Path(scratch))
            )
    headings = "model", "size", "time", "over that from a GGUF", "memory", "and back"
    print(tabulate(rows, headings, "github"))


if __name__ == "__main__":
    main(*sys.argv[1:])
