"""The families that can be translated. A GGUF becomes the first that has its architecture."""

from xlarray.checkpoint.llama_cpp.families import (
    bert,
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    mistral,
    phi3,
    qwen,
    qwen3_5,
    qwen3_vl,
)

FAMILIES = (
    llama.LLAMA,
    mistral.MISTRAL,
    mistral.MINISTRAL_3,
    qwen.QWEN_2,
    qwen.QWEN_3,
    qwen.QWEN_3_MOE,
    qwen3_vl.QWEN_3_VL,
    qwen3_5.QWEN_3_5,
    qwen3_5.QWEN_3_5_MOE,
    gemma3.GEMMA_3,
    gemma4.GEMMA_4,
    gpt_oss.GPT_OSS,
    deepseek_v3.DEEPSEEK_V3,
    glm4_moe.GLM_4_MOE,
    phi3.PHI_3,
    granite.GRANITE,
    granite.GRANITE_4,
    bert.BERT,
)
