"""Small models of every family that becomes a GGUF, and tokenizers, made without transformers."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np

import xlarray as xl
from xlarray.checkpoint.models.architectures import Architecture, architecture_for

import llama_cpp
from llama_cpp import noise
from support import dtype_of

TOKENS = 512
# GPT-2's stand-ins for bytes.
_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _SHOWN]
BYTES = [chr(byte if byte in _SHOWN else 256 + _HIDDEN.index(byte)) for byte in range(256)]
PROSE = (
    "It's 10:45 and McKay's ferry WON'T wait;  they'll sail with 1234567 crates.\n\n"
    "\tdef naïve(x): return x+1  # 你好 and ひらがな!\r\n    a/b/c // path/\n   42 m² (tide)"
)


def trained(symbols, count):
    """Give the first merges of BPE. They cross words, so that every rule gives other tokens."""
    merges = []
    for _ in range(count):
        pairs = Counter(pair for line in symbols for pair in itertools.pairwise(line))
        if not pairs:
            break
        merges.append(best := min(pairs, key=lambda p: (-pairs[p], len(p[0] + p[1]), p)))
        for line in symbols:
            for at in range(len(line) - 1):
                if tuple(line[at : at + 2]) == best:
                    line[at : at + 2] = ["".join(best)]
    return merges


def added(number, text, **flags):
    usual = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": text, "special": True, **usual, **flags}


def numbered(tokens):
    return {text: number for number, text in enumerate(dict.fromkeys(tokens))}


def as_bytes(use_regex=True):
    fields = {"add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}
    return {"type": "ByteLevel", **fields}


def byte_level():
    """Its added tokens follow its vocabulary."""
    merges = trained([[BYTES[byte] for byte in PROSE.encode()]], 120)
    vocabulary = numbered([*BYTES, *map("".join, merges)])
    return {
        "added_tokens": [added(len(vocabulary), "<|endoftext|>")],
        "pre_tokenizer": as_bytes(),
        "decoder": as_bytes(),
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


def word_pieces():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = sorted(set(PROSE.lower().replace("ï", "i")) - set(" \t\r\nw"))
    pieces = [*letters, *(f"##{letter}" for letter in letters), "ferry", "sail", "##ates", "cr"]
    return {
        "added_tokens": [added(*pair) for pair in enumerate(special)],
        "model": {
            "type": "WordPiece",
            "vocab": numbered([*special, "[unused0]", *pieces]),
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


_SIZES = {
    "vocab_size": TOKENS, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "max_position_embeddings": 256, "pad_token_id": 0,
}  # fmt: skip
_HEADS = {"num_key_value_heads": 2, "head_dim": 32, "rope_theta": 500.0}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_ROUTED = _EXPERTS | {"n_routed_experts": 8, "first_k_dense_replace": 1}
_YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
_UNSCALED = {"mscale": 1.0, "mscale_all_dim": 1.0}
_LLAMA_3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
_QWEN_3_5 = _HEADS | {
    "num_hidden_layers": 3, "full_attention_interval": 3, "head_dim": 64, "linear_key_head_dim": 32,
    "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "mrope_section": [3, 3, 2]},
}  # fmt: skip
_KINDS = ["sliding_attention", "full_attention"] * 2
_GEMMA_4 = {
    "num_key_value_heads": 2, "head_dim": 32, "global_head_dim": 64, "num_hidden_layers": 4,
    "layer_types": _KINDS, "sliding_window": 8,
}  # fmt: skip
_LATENT = _ROUTED | {
    "num_key_value_heads": 4, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64,
    "v_head_dim": 96,
}  # fmt: skip
_GRANITE = {
    "num_key_value_heads": 2, "attention_multiplier": 0.25, "embedding_multiplier": 3,
    "residual_multiplier": 0.5, "logits_scaling": 4,
}  # fmt: skip
# By a name that starts with the `model_type`. Most have the keys that their makers' configs have.
CONFIGS = {
    "llama": _HEADS | {"attention_bias": True, "mlp_bias": True},
    "llama 3": _HEADS | {"rope_scaling": _LLAMA_3, "tie_word_embeddings": True},
    "mistral": _HEADS | {"rope_scaling": {"type": "linear", "factor": 4}},
    "ministral3": _HEADS | {"rope_parameters": _YARN | _UNSCALED | {
        "llama_4_scaling_beta": 0.3, "beta_fast": 2.0,
    }},
    "qwen2": _HEADS | {"rope_scaling": _YARN | {"attention_factor": 1.5}},
    "qwen3": _HEADS | {"head_dim": 64},
    "qwen3_moe": _HEADS | _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "qwen3_vl_text": _HEADS | {"rope_scaling": {"mrope_section": [6, 5, 5]}},
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": _QWEN_3_5 | _EXPERTS | {
        "num_experts": 4, "shared_expert_intermediate_size": 32,
    },
    "gemma3_text": _HEADS | {
        "num_hidden_layers": 4, "sliding_window_pattern": 3, "sliding_window": 8,
        "query_pre_attn_scalar": 32, "rope_local_base_freq": 50.0, "final_logit_softcapping": 2.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": _GEMMA_4 | {
        "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": TOKENS,
        "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 2.0,
    },
    "gemma4_text with experts": _GEMMA_4 | {
        "hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 4,
        "top_k_experts": 2, "moe_intermediate_size": 64, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gpt_oss": _HEADS | {
        "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8,
        "rope_scaling": _YARN | {"truncate": True},
    },
    "deepseek_v3": _LATENT | {
        "q_lora_rank": 32, "n_group": 4, "topk_group": 2, "n_shared_experts": 2,
        "rope_scaling": _YARN | _UNSCALED,
    },
    "deepseek_v3 lite": _LATENT | {
        "q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False,
        "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "glm4_moe": _HEADS | _ROUTED | {
        "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5,
    },
    "phi3": {
        "num_key_value_heads": 2, "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 16,
        "rope_scaling": {"type": "su", "short_factor": [1.0] * 12, "long_factor": [*range(1, 13)]},
    },
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE | {
        "layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0,
        "shared_intermediate_size": 64, "position_embedding_type": "rope",
    },
    "bert": {"architectures": ["BertModel"]},
}  # fmt: skip
# What transformers derives from a config, and the table of architectures is not told.
_HINTS = {
    "qwen3_moe": {"mlp_only_layers": [], "decoder_sparse_step": 1},
    "qwen3_vl_text": {"model_type": "qwen3"},
    "qwen3_5_text": {"layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    "gemma4_text": {
        "per_layer_config": {1: {"head_dim": 64}, 3: {"head_dim": 64}},
        "kv_sharing_modes": [None, None, "reuse", "reuse"],
    },
    "gemma4_text with experts": {
        "per_layer_config": {at: {"head_dim": 64, "num_key_value_heads": 1} for at in (1, 3)},
        "kv_sharing_modes": [None] * 4,
    },
}
_OLDER_KEYS = (
    "full_attention_interval",
    "sliding_window_pattern",
    "global_head_dim",
    "num_global_key_value_heads",
)
_ADD_ONE = "qwen3_5", "gemma3"  # to the gains of their norms


def config_of(name):
    return {"model_type": name.split()[0], **_SIZES, **CONFIGS[name]}


def weights_of(name):
    """Give them in bf16, so large that a wrong order or scale of any changes the logits."""
    config = {k: v for k, v in config_of(name).items() if k not in _OLDER_KEYS} | _HINTS.get(
        name, {}
    )
    model = architecture_for(config, "AutoModel" if name == "bert" else "AutoModelForCausalLM")
    layers = [f"{stem}.{at}.x" for stem in ("model.layers", "encoder.layer") for at in range(4)]
    architecture, weights = Architecture(model, config, layers), {}
    for seed, (key, sizes) in enumerate(sorted(architecture.parameters.items())):
        is_centred = name.startswith(_ADD_ONE) and "linear_attn" not in key
        is_gain = "norm" in key.lower() and not key.endswith("bias") and not is_centred
        offset = is_gain or key.endswith(("scale", "scalar"))
        # Gemma 4 does not divide its scores, so its queries and keys are made smaller.
        scale = (
            0.5
            if name.startswith("gemma4") and key.endswith(("q_norm.weight", "k_norm.weight"))
            else 1
        )
        values = (noise(seed, *sizes) * (3 if sizes[1:] else 8) + offset) * scale
        weights[key] = values.astype(dtype_of("bf16"))
    if architecture.traits[0].is_tied:
        weights.pop("lm_head.weight", None)
    return weights


def write_json(folder, **files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, fields in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(fields))


def write_family(name, folder="model", config=None, weights=None):
    tokenizer = word_pieces() if name == "bert" else byte_level()
    options = (
        {}
        if name == "bert"
        else {"tokenizer_class": "TokenizersBackend", "eos_token": "<|endoftext|>"}
    )
    write_json(
        folder, config=config or config_of(name), tokenizer=tokenizer, tokenizer_config=options
    )
    weights = weights or weights_of(name)
    xl.save(Path(folder, "model.safetensors"), weights)
    return weights


def write_pooling(folder, *modules, **settings):
    kinds = "Transformer", "Pooling", *modules
    listed = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    write_json(folder, modules=listed)
    write_json(Path(folder, "1_Pooling"), config=settings)


def variants(value):
    """Give JSON in which one value, at any depth, is replaced by each kind of another."""
    yield from (None, -1, 2**70, 1e400, "text", [], [[]], {}, {"type": []}, True)
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in list(keys)[:24]:
        for own in variants(value[key]):
            (changed := value.copy())[key] = own
            yield changed


def digest_of(path, prefix, with_tensors=True):
    """Hash a GGUF's tensors, and the properties with a prefix, as the gguf package reads them."""
    fields, tensors = llama_cpp.read(path)
    tensors = tensors if with_tensors else {}
    chosen = {key: value for key, value in fields.items() if key.startswith(prefix)}
    listed = {name: [one.tensor_type.name, one.shape.tolist()] for name, one in tensors.items()}
    text = json.dumps([chosen, listed], sort_keys=True).encode()
    return llama_cpp.digest(
        text, *(np.asarray(tensors[name].data).tobytes() for name in sorted(tensors))
    )
