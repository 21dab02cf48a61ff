"""GLM-4.5 and its successors of the same type."""

from gguf import MODEL_ARCH

from xlarray.checkpoint.llama_cpp.families.deepseek_v3 import ROUTED, ROUTING
from xlarray.checkpoint.llama_cpp.family import AS_STORED, Family
from xlarray.checkpoint.llama_cpp.rotation import Rotation
from xlarray.checkpoint.llama_cpp.settings import DECODER, HEADS, INNER, SILU, Shown

GLM_4_MOE = Family(
    MODEL_ARCH.GLM4_MOE,
    {"glm4_moe": AS_STORED},
    [
        *DECODER,
        *HEADS,
        INNER,
        SILU,
        *ROUTING,
        Rotation(may_be_partial=True),
        Shown("attention_bias", r"attn_q\.bias"),
        Shown("use_qk_norm", "attn_q_norm"),
    ],
    ROUTED,
    defaults={"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "norm_topk_prob": True},
)
