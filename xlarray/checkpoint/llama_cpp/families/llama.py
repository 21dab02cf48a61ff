"""Llama, and the many models that are saved as one."""

from gguf import MODEL_ARCH

from xlarray.checkpoint.llama_cpp.family import AS_NAMED, Family
from xlarray.checkpoint.llama_cpp.rotation import Rotation
from xlarray.checkpoint.llama_cpp.rules import ROTATED_NEIGHBOURS
from xlarray.checkpoint.llama_cpp.settings import BIASES, DECODER, HEADS, INNER, SILU

LLAMA = Family(
    MODEL_ARCH.LLAMA,
    {"llama": AS_NAMED},
    [*DECODER, *HEADS, INNER, SILU, *BIASES, Rotation(("linear", "yarn", "llama3"))],
    [ROTATED_NEIGHBOURS],
)
