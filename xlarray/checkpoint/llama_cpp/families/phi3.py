"""Phi-3."""

from gguf import MODEL_ARCH, Keys

from xlarray.checkpoint.llama_cpp.family import AS_STORED, Family
from xlarray.checkpoint.llama_cpp.rotation import ORIGINAL_CONTEXT, Rotation
from xlarray.checkpoint.llama_cpp.settings import (
    DECODER,
    HEADS,
    INNER,
    SILU,
    WHOLE_HEADS,
    Count,
    NoWindow,
)

PHI_3 = Family(
    MODEL_ARCH.PHI3,
    {"phi3": AS_STORED},
    [
        *DECODER,
        *HEADS,
        WHOLE_HEADS,
        INNER,
        SILU,
        NoWindow(),
        Count(Keys.Rope.SCALING_ORIG_CTX_LEN, ORIGINAL_CONTEXT, lambda config: config.context),
        Rotation(
            ("longrope",), may_be_partial=True, synonyms={"su": "longrope", "yarn": "longrope"}
        ),
    ],
    defaults={"rms_norm_eps": 1e-5, ORIGINAL_CONTEXT: 4096},
    ships_code=True,
)
