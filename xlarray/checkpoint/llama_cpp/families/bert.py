"""BERT, as a model that embeds texts."""

from gguf import MODEL_ARCH, Keys

from xlarray.checkpoint.llama_cpp.family import Family, TokenizerClass
from xlarray.checkpoint.llama_cpp.settings import (
    INNER,
    SIZES,
    Count,
    Derived,
    Fixed,
    Number,
    Required,
)

BERT = Family(
    MODEL_ARCH.BERT,
    {"bert": TokenizerClass("BertTokenizer")},
    [
        *SIZES,
        INNER,
        Number(Keys.Attention.LAYERNORM_EPS, "layer_norm_eps"),
        Count(Keys.Tokenizer.TOKEN_TYPE_COUNT, "type_vocab_size"),
        Derived(Keys.Attention.CAUSAL, False),
        Fixed("hidden_act", "gelu", ("gelu_new", "gelu_pytorch_tanh")),
        Fixed("position_embedding_type", "absolute"),
        Fixed("is_decoder", False),
        Required(
            "hidden_size",
            lambda config: config.width % config.heads == 0,
            "divides it among the heads",
        ),
    ],
    defaults={"layer_norm_eps": 1e-12},
    task="AutoModel",
    classes="Model|ForMaskedLM|ForPreTraining",
    is_unused=lambda name, config: name.removeprefix("bert.").startswith(
        ("pooler.", "cls.predictions.", "cls.seq_relationship.")
    ),
)
