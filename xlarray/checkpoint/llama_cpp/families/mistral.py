"""Mistral and Ministral 3. A `mistral3` has either of them beside a tower."""

from gguf import MODEL_ARCH, Keys

from xlarray.checkpoint.llama_cpp.family import AS_STORED, Family
from xlarray.checkpoint.llama_cpp.rotation import ORIGINAL_CONTEXT, ROPE, Rotation, UnscaledYarn
from xlarray.checkpoint.llama_cpp.rules import ROTATED_NEIGHBOURS
from xlarray.checkpoint.llama_cpp.settings import (
    DECODER,
    HEADS,
    INNER,
    SILU,
    Assumed,
    Count,
    Fixed,
    NoWindow,
    Number,
)

_COMMON = *DECODER, *HEADS, INNER, SILU, NoWindow()
_YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    ORIGINAL_CONTEXT: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}

MISTRAL = Family(
    MODEL_ARCH.LLAMA,
    {"mistral": AS_STORED, "mistral3": AS_STORED},
    [*_COMMON, Rotation(("linear", "yarn", "llama3"))],
    [ROTATED_NEIGHBOURS],
    defaults={"sliding_window": 4096},
)
MINISTRAL_3 = Family(
    MODEL_ARCH.MISTRAL3,
    {"ministral3": AS_STORED, "mistral3": AS_STORED},
    [
        *_COMMON,
        Rotation(free=("beta_fast", "beta_slow")),
        UnscaledYarn(unit=1),
        Fixed(f"{ROPE}mscale", 1, is_stated=False),
        # Queries grow with the logarithm of their position, in steps of the original context.
        Number(
            Keys.Attention.TEMPERATURE_SCALE, f"{ROPE}llama_4_scaling_beta", 0.0, may_be_zero=True
        ),
        Count(
            Keys.Rope.SCALING_ORIG_CTX_LEN, ROPE + ORIGINAL_CONTEXT, lambda config: config.context
        ),
        Assumed(f"{ROPE}max_position_embeddings", lambda config: config.context),
    ],
    [ROTATED_NEIGHBOURS],
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_parameters": _YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1},
    },
)
