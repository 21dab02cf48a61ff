"""Gemma 3."""

from gguf import MODEL_ARCH, Keys

from xlarray.checkpoint.llama_cpp.changes import PlusOne
from xlarray.checkpoint.llama_cpp.config import Config
from xlarray.checkpoint.llama_cpp.family import Family, TokenizerClass
from xlarray.checkpoint.llama_cpp.rotation import LOCAL_ROTATION, Rotation
from xlarray.checkpoint.llama_cpp.rules import Rule
from xlarray.checkpoint.llama_cpp.settings import (
    DECODER,
    HEADS,
    INNER,
    NO_BIASES,
    SLIDING,
    WINDOW,
    Fixed,
    Number,
    Period,
)

_LAYERS_OF_27B = 62


def _attention_scalar(config: Config) -> int:
    """Return the scalar that llama.cpp assumes.

    It has no key for this, and recognises the 27B model, which differs, by its depth.
    """
    return config.width // config.heads if config.layers == _LAYERS_OF_27B else config.head_width


GEMMA_3 = Family(
    MODEL_ARCH.GEMMA3,
    dict.fromkeys(["gemma3_text", "gemma3"], TokenizerClass("GemmaTokenizer")),
    [
        *DECODER,
        *HEADS,
        INNER,
        NO_BIASES,
        WINDOW,
        Period(Keys.Attention.SLIDING_WINDOW_PATTERN, SLIDING, 6, "sliding_window_pattern"),
        Rotation(("linear",)),
        *LOCAL_ROTATION,
        Number(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, "final_logit_softcapping", is_nullable=True),
        Fixed("hidden_activation", "gelu_pytorch_tanh", ("gelu_new",)),
        Fixed("query_pre_attn_scalar", _attention_scalar),
        Fixed("attn_logit_softcapping", None),
        Fixed("use_bidirectional_attention", False),
    ],
    [Rule(r"\w*norm\.weight", [PlusOne()])],
    defaults={
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
)
