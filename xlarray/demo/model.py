"""A Llama of random weights, in the form that transformers saves."""

import json
import math
from pathlib import Path

import numpy as np

from xlarray.checkpoint.commands.save import save
from xlarray.literal.literal import asliteral

_WIDTH, _HIDDEN, _LAYERS, _VOCABULARY = 1024, 2816, 2, 2000
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": _WIDTH,
    "intermediate_size": _HIDDEN,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 16,
    "vocab_size": _VOCABULARY,
    "tie_word_embeddings": True,
}
_LAYER_DIMENSIONS = {
    "input_layernorm": (_WIDTH,),
    "self_attn.q_proj": (_WIDTH, _WIDTH),
    "self_attn.k_proj": (_WIDTH, _WIDTH),
    "self_attn.v_proj": (_WIDTH, _WIDTH),
    "self_attn.o_proj": (_WIDTH, _WIDTH),
    "post_attention_layernorm": (_WIDTH,),
    "mlp.gate_proj": (_HIDDEN, _WIDTH),
    "mlp.up_proj": (_HIDDEN, _WIDTH),
    "mlp.down_proj": (_WIDTH, _HIDDEN),
}


def save_model(folder: Path) -> int:
    """Write a new model folder in bf16, the same each time, and return its number of weights."""
    modules = {"embed_tokens": (_VOCABULARY, _WIDTH), "norm": (_WIDTH,)}
    for layer in range(_LAYERS):
        for name, dimensions in _LAYER_DIMENSIONS.items():
            modules[f"layers.{layer}.{name}"] = dimensions
    random = np.random.default_rng(0)
    tensors = {}
    for name, dimensions in modules.items():
        weight = random.standard_normal(dimensions, np.float32) / 50
        tensors[f"model.{name}.weight"] = asliteral(weight).convert("bf16")
    folder.mkdir()
    save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return sum(map(math.prod, modules.values()))
