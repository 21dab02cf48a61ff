"""Qwen3-VL. On text it computes what a Qwen 3 does, and so its GGUF becomes one."""

from gguf import MODEL_ARCH, Keys

from xlarray.checkpoint.llama_cpp.config import Config
from xlarray.checkpoint.llama_cpp.families.qwen import QWEN_3, QWEN_TOKENIZER
from xlarray.checkpoint.llama_cpp.family import AS_NAMED, Family
from xlarray.checkpoint.llama_cpp.rotation import Sections
from xlarray.checkpoint.llama_cpp.settings import Derived


def _layers_that_see(config: Config) -> int:
    """Count the layers that take features from the tower, should it be given as an mmproj."""
    match config.get("vision_config"):
        case {"deepstack_visual_indexes": list(layers)}:
            count = len(layers)
        case _:
            count = 3
    return min(count, config.layers - 1)  # llama.cpp aborts if the last one is among them


QWEN_3_VL = Family(
    MODEL_ARCH.QWEN3VL,
    {"qwen3_vl_text": AS_NAMED, "qwen3_vl": QWEN_TOKENIZER},
    [
        *QWEN_3.settings,
        Sections((24, 20, 20), is_read_back=False),
        Derived(Keys.LLM.NUM_DEEPSTACK_LAYERS, _layers_that_see, is_read_back=False),
    ],
    defaults={"rope_theta": 500_000.0},
    plain_type="qwen3",
)
