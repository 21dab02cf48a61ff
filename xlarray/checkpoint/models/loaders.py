"""The table of loaders: what each takes of a quantised folder, fuses, and calls things.

The row of transformers comes from running it on a CPU, and the others from reading the source.
Schemes have the names that `--quantize` takes. Families and modules are regular expressions: one
for a family matches the start of its `model_type`, and one for a module the end of its name.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_NO_FAMILY = "(?!)"


class Fusion(NamedTuple):
    """Neighbouring modules become one matrix, which has one scheme."""

    name: str
    members: Sequence[str]  # in the order of their rows. A layer may lack some.
    families: str = ""
    takes_partial_end: bool = False  # whether the last member may end in a partial block


class Plain(NamedTuple):
    """A loader needs these linear modules unquantised."""

    modules: str
    families: str = ""
    schemes: Collection[str] | None = None  # None stands for all schemes


class Refusal(NamedTuple):
    """A loader cannot load these families quantised."""

    families: str
    schemes: Collection[str] | None = None  # None stands for all schemes


class Loader(NamedTuple):
    title: str
    # Whether it runs experts in its own kernels, rather than as transformers' classes do.
    is_server: bool = False
    refusals: Sequence[Refusal] = ()
    # Families whose experts transformers has only stacked, and which it takes as separate modules.
    separable_families: str = _NO_FAMILY
    # The schemes in which it cannot join separate experts: quantised ones, and plain ones.
    without_experts: Collection[str] = ()
    without_plain_experts: Collection[str] = ()
    without_partial_rows: Collection[str] = ()  # schemes whose block it infers from the scales
    blocks: Mapping[str, Sequence[tuple[int, int]]] = {}  # by scheme, if it takes only some
    fusions: Sequence[Fusion] = ()
    plain: Sequence[Plain] = ()
    experts_modules: Mapping[str, str] = {}  # by family, if a layer's has a name of its own


_INTEGERS, _FP4 = ("w8a16", "w4a16", "w4a16_asym"), ("nvfp4a16", "mxfp4a16")
_PACKED = *_INTEGERS, *_FP4
_NOT_FP8 = "w8a8", *_PACKED
_SERVED_BLOCKS = {
    **dict.fromkeys(_INTEGERS, ((1, 128), (1, 64), (1, 32))),
    **dict.fromkeys(("fp8", "fp8_block"), ((128, 128), (64, 64), (32, 32))),
}
_QKV = "q_proj", "k_proj", "v_proj"
_LATENT = "q_a_proj", "kv_a_proj_with_mqa"
_SERVED_FUSIONS = (
    Fusion("qkv_proj", _QKV),
    Fusion("qkv_proj", ("query", "key", "value")),
    Fusion("qkv_proj", ("wq", "wk", "wv")),
    Fusion("qkv_proj", (*_QKV, "gate_proj"), "muse_spark"),
    Fusion("gate_up_proj", ("gate_proj", "up_proj")),
    Fusion("gate_up_proj", ("w1", "w3")),
    Fusion("gate_up_proj", ("c_fc_0", "c_fc_1")),
    Fusion("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    Fusion("in_proj_ba", ("in_proj_b", "in_proj_a")),
    Fusion("qkvr", ("wq_du", "wk_dv", "wv_dv", "wr_du")),
    Fusion("fused_wqa_wkv", ("wq_a", "wkv_a_with_mqa", "wkv"), takes_partial_end=True),
)

_TRANSFORMERS = Loader(
    "transformers",
    refusals=(
        # Their own code asks a linear module for its `weight`, which a packed one lacks.
        Refusal("(falcon_)?mamba|gpt_bigcode|nanochat|recurrent_gemma|rwkv|modernv?bert", _PACKED),
        Refusal("(long|m|um)?t5$|switch_transformers|udop|pix2struct|pop2piano", _PACKED),
        Refusal("clvp|kosmos-2$|neomme", _PACKED),
        # They rearrange plain weights on loading, which fails as it does for plain experts.
        Refusal("bailing_hybrid|glm5_next|kimi_linear|olmo_hybrid", _NOT_FP8),
        Refusal("ernie4_5_vl_moe|minimax_m3_vl$|ovis2_5|step3p7", _NOT_FP8),
        # Their types no longer agree once compressed-tensors has decoded them.
        Refusal("ctrl|hy_v4", (*_NOT_FP8, "fp8_dynamic", "fp8_block", "mxfp8")),
        # They cut a weight in several on loading.
        Refusal("hrm_text|inkling_mm_model|molmo[23]$|nemo_speechlm|(qianfan|unlimited)_ocr"),
        # The table of families lacks the loaded names of modules that have to be listed.
        Refusal("ergo|pi05?$|shieldgemma2"),
    ),
    without_experts=("fp8_block", "w8a8", "w4a16_asym", "nvfp4a16", "mxfp8"),
    without_plain_experts=_NOT_FP8,
    without_partial_rows=("fp8",),
)
_VLLM = Loader(  # 0.36
    "vLLM",
    is_server=True,
    refusals=(Refusal("muse_spark"),),
    separable_families="gemma4|diffusion_gemma|qwen3_vl_moe|qwen4_exp|granitemoe|hy_v4",
    blocks=_SERVED_BLOCKS,
    fusions=(
        *_SERVED_FUSIONS,
        Fusion("fused_qkv_a_proj", _LATENT, takes_partial_end=True),
        Fusion("wk_weights_proj", ("wk", "weights_proj")),
        Fusion("kv_proj", ("key_proj", "value_proj"), "qwen4"),
        Fusion("in_proj_qkvgfab", (*_QKV, "g_proj", "f_a_proj", "b_proj"), "kimi_(linear|k3)"),
        Fusion("in_proj_qkvbfg_a", (*_QKV, "b_proj", "f_a_proj", "g_a_proj"), "glm5_next"),
        Fusion("qkvb_proj", (*_QKV, "b_proj"), "bailing_hybrid"),
        Fusion("in_proj_qkvz", (*_QKV, "g_proj"), "olmo_hybrid"),
        Fusion("qkv_gate_proj", (*_QKV, "gate_proj"), "beam"),
        Fusion("qkv_proj", (*_QKV, "index_q_proj", "index_k_proj"), "minimax_m3"),
    ),
    plain=(
        Plain(r"indexer\.wk|compressor\.(wkv|wgate)|input_mix_weight_(down|up)"),
        Plain("wq_du|wk_dv|wv_dv|wr_du|wo_ud", "inkling2"),
    ),
)
_SGLANG = Loader(  # 1.0
    "SGLang",
    is_server=True,
    refusals=(Refusal("muse_spark"),),
    separable_families="gemma4|qwen3_vl_moe|qwen4_exp|granitemoe|hy_v4",
    without_experts=("w8a8", "mxfp8"),
    blocks=_SERVED_BLOCKS,
    fusions=(
        *_SERVED_FUSIONS,
        Fusion("fused_qkv_a_proj_with_mqa", _LATENT, takes_partial_end=True),
        Fusion("fused_qkv_a_g_proj_with_mqa", (*_LATENT, "g_proj"), "dots3", True),
        Fusion("index_qkv_proj", ("index_q_proj", "index_k_proj", "index_v_proj")),
    ),
    plain=(
        Plain(r"indexer\.wk"),
        Plain("kv_b_proj", schemes=_FP4),
        Plain("[qkvo]_proj", "olmo$"),
        Plain("wo_ud", "inkling2"),
    ),
    experts_modules={"gemma4|diffusion_gemma": "moe.experts"},
)

# By the name that `--for` takes.
LOADERS = {"transformers": _TRANSFORMERS, "vllm": _VLLM, "sglang": _SGLANG}


def loaders_named(name: object) -> list[Loader]:
    """Return the loader of this name, or all loaders for None."""
    if name is None:
        return list(LOADERS.values())
    if not isinstance(name, str) or name.lower() not in LOADERS:
        raise InvalidValueError(f"the loader is one of {' '.join(LOADERS)}; got {brief(name)}")
    return [LOADERS[name.lower()]]
