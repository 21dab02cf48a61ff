"""DeepSeek-V3. llama.cpp runs its latent attention as one head, of keys that are not expanded."""

from typing import Any

from gguf import MODEL_ARCH, MODEL_TENSOR, ExpertGatingFuncType, Keys

from xlarray.checkpoint.llama_cpp.changes import Reshaped, Transposed
from xlarray.checkpoint.llama_cpp.config import Config, GgufModel
from xlarray.checkpoint.llama_cpp.family import AS_NAMED, Family
from xlarray.checkpoint.llama_cpp.rotation import ROPE, Rotation, UnscaledYarn
from xlarray.checkpoint.llama_cpp.rules import STACKED_EXPERTS, Rule, Split, named
from xlarray.checkpoint.llama_cpp.settings import (
    DECODER,
    EXPERT_INNER,
    INNER,
    NO_BIASES,
    SILU,
    Assumed,
    Count,
    Derived,
    Fixed,
    Flag,
    Number,
    Required,
    Setting,
    experts,
)
from xlarray.errors import InvalidValueError

_LATENT, _ROTATED, _PLAIN = "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"


def _can_choose_groups(config: Config) -> bool:
    groups, count = config.count("n_group"), config.count("n_routed_experts")
    return groups == 1 or (config.count("topk_group") < groups < count and count % groups == 0)


def _is_taken_for_lite(config: Config) -> bool:
    return config.layers in (26, 27) or (config.layers, config.get("vocab_size")) == (48, 128_256)


class _KeyWidth(Setting):
    """A GGUF has the whole width of a key, and a config that of its unrotated part."""

    def write(self, config: Config) -> dict[str, Any]:
        return {Keys.Attention.KEY_LENGTH_MLA: config.count(_PLAIN) + config.count(_ROTATED)}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        if model.get(Keys.Attention.KEY_LENGTH_MLA) is None:
            raise InvalidValueError(
                "its attention is in llama.cpp's older form, with expanded keys, which xlarray "
                "does not translate"
            )
        return {_PLAIN: model.count(Keys.Attention.KEY_LENGTH_MLA) - config.count(_ROTATED)}


class _Scoring(Assumed):
    """llama.cpp takes a softmax for this architecture, unless the GGUF names a function."""

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        return {self.name: self.value if model.get(Keys.LLM.EXPERT_GATING_FUNC) else "softmax"}

    def write(self, config: Config) -> dict[str, Any]:
        if config.get(self.name, self.value) != self.value:
            raise config.refusal(self.name, "transformers runs this family with a sigmoid")
        return {}


# GLM-4.5 has the same experts.
ROUTING = (
    *experts("n_routed_experts"),
    EXPERT_INNER,
    Count(Keys.LLM.EXPERT_SHARED_COUNT, "n_shared_experts"),
    Count(Keys.LLM.LEADING_DENSE_BLOCK_COUNT, "first_k_dense_replace", 0, least=0),
    Count(Keys.LLM.EXPERT_GROUP_COUNT, "n_group", 1),
    Count(Keys.LLM.EXPERT_GROUP_USED_COUNT, "topk_group", 1),
    Required("n_group", _can_choose_groups, "chooses some of several equal groups"),
    Number(Keys.LLM.EXPERT_WEIGHTS_SCALE, "routed_scaling_factor", 1.0),
    Flag(Keys.LLM.EXPERT_WEIGHTS_NORM, "norm_topk_prob", False),
    Derived(Keys.LLM.EXPERT_GATING_FUNC, ExpertGatingFuncType.SIGMOID.value),
    Assumed("num_nextn_predict_layers", 0),
)
ROUTED = (
    STACKED_EXPERTS,
    Rule("e_score_correction_bias", name=named(MODEL_TENSOR.FFN_EXP_PROBS_B, ".bias")),
)
_BY_HEAD = Reshaped(
    lambda config: (-1, config.count(_LATENT)),
    lambda config: (config.heads, -1, config.count(_LATENT)),
)

DEEPSEEK_V3 = Family(
    MODEL_ARCH.DEEPSEEK2,
    {"deepseek_v3": AS_NAMED},
    [
        *DECODER,
        INNER,
        SILU,
        NO_BIASES,
        *ROUTING,
        Count(Keys.Attention.Q_LORA_RANK, "q_lora_rank", is_nullable=True),
        Required(
            "q_lora_rank",
            lambda config: not (config.get("q_lora_rank") and _is_taken_for_lite(config)),
            "has none at this depth",
        ),
        Count(Keys.Attention.KV_LORA_RANK, _LATENT),
        Count(Keys.Rope.DIMENSION_COUNT, _ROTATED),
        _KeyWidth(),
        Count(Keys.Attention.VALUE_LENGTH_MLA, "v_head_dim"),
        Derived(Keys.Attention.HEAD_COUNT_KV, 1),
        Derived(
            Keys.Attention.KEY_LENGTH, lambda config: config.count(_LATENT) + config.count(_ROTATED)
        ),
        Derived(Keys.Attention.VALUE_LENGTH, lambda config: config.count(_LATENT)),
        Rotation(("yarn",), width=lambda config: config.count(_ROTATED)),
        UnscaledYarn(unit=0.1),
        Required(
            f"{ROPE}mscale_all_dim",
            lambda config: (
                config.get(f"{ROPE}mscale_all_dim") or config.get(f"{ROPE}rope_type") != "yarn"
            ),
            "needs it for this family's YaRN",
        ),
        Fixed("num_key_value_heads", lambda config: config.heads),
        Fixed("rms_norm_eps", 1e-6),  # which transformers gives the latent norms in any case
        Fixed("rope_interleave", True),
        _Scoring("scoring_func", "sigmoid"),
        Fixed("topk_method", "noaux_tc"),
        Fixed("moe_layer_freq", 1),
    ],
    [
        *ROUTED,
        Split(
            r"kv_b_proj\.weight",
            [_BY_HEAD],
            into=(named(MODEL_TENSOR.ATTN_K_B), named(MODEL_TENSOR.ATTN_V_B)),
            axis=1,
            first_size=lambda config: config.count(_PLAIN),
            first_changes=[Transposed()],
        ),
    ],
    defaults={"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
    ships_code=True,
)
