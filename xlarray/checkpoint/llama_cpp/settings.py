"""Defines the kinds of setting that a family lists. Each knows its place in a config and a GGUF."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from gguf import Keys

from xlarray.checkpoint.llama_cpp.config import MOST_EXPERTS, MOST_LAYERS, Config, GgufModel
from xlarray.shape.arguments import brief

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Setting:
    """A setting is a fact that a config and a GGUF both hold.

    A field that is a value may also be a function of the config.
    """

    is_read_back = True  # whether a GGUF's folder has it, so that it can be compared

    def write(self, config: Config) -> dict[str, Any]:
        """Return a GGUF's properties by key, and any computed tensors by name, or refuse.

        It also completes the config with what transformers derives.
        """
        return {}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        """Return values for a config, which has those of the settings before this one."""
        return {}


def _value(given: Any, config: Config) -> Any:
    return given(config) if callable(given) else given


@dataclass(frozen=True)
class _Paired(Setting):
    """In a paired setting, one property is one value of the config."""

    key: str
    name: str
    default: Any = None  # if the GGUF lacks it, or the config has null
    _: KW_ONLY
    is_nullable: bool = False  # whether the config has null where the GGUF has 0

    ZERO: ClassVar[object] = 0

    def write(self, config: Config) -> dict[str, Any]:
        if self.is_nullable and config.get(self.name) is None:
            return {self.key: self.ZERO}
        config.values[self.name] = value = self.checked(config, _value(self.default, config))
        return {self.key: value}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        value = model.scalar(self.key, _value(self.default, config))
        return {self.name: (value or None) if self.is_nullable else value}

    def checked(self, config: Config, default: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Count(_Paired):
    least: int = 1
    most: int = 2**31 - 1

    def checked(self, config: Config, default: Any) -> int:
        return config.count(self.name, default, self.least, self.most)


@dataclass(frozen=True, kw_only=True)
class Number(_Paired):
    may_be_zero: bool = False

    ZERO = 0.0

    def checked(self, config: Config, default: Any) -> float:
        if self.may_be_zero and config.get(self.name, default) == 0:
            return 0.0
        return config.number(self.name, default)


class Flag(_Paired):
    def checked(self, config: Config, default: Any) -> bool:
        return bool(config.get(self.name, default))


@dataclass(frozen=True)
class Derived(Setting):
    """A derived property follows from other settings, or never changes."""

    key: str
    value: Any
    is_read_back: bool = True

    def write(self, config: Config) -> dict[str, Any]:
        return {self.key: _value(self.value, config)}


@dataclass(frozen=True)
class Assumed(Setting):
    """An assumed setting makes no difference to llama.cpp, and is given this value in a GGUF's
    folder.
    """

    name: str
    value: Any

    def write(self, config: Config) -> dict[str, Any]:
        config.get(self.name)
        return {}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        return {self.name: _value(self.value, config)}


@dataclass(frozen=True)
class Fixed(Assumed):
    """A fixed setting has only one value in llama.cpp. A config may also leave it out."""

    synonyms: tuple[Any, ...] = ()
    is_stated: bool = True  # whether a GGUF's folder has it, though it is the default

    def write(self, config: Config) -> dict[str, Any]:
        value = _value(self.value, config)
        if config.get(self.name) not in (None, value, *self.synonyms):
            raise config.refusal(self.name, f"llama.cpp runs this family with {brief(value)}")
        config.values[self.name] = value
        return {}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        return super().read(model, config) if self.is_stated else {}


@dataclass(frozen=True)
class Required(Setting):
    """A requirement is a condition on a setting, with what llama.cpp does that makes it
    necessary.
    """

    name: str
    holds: Callable[[Config], object]
    reason: str

    def write(self, config: Config) -> dict[str, Any]:
        if not self.holds(config):
            raise config.refusal(self.name, f"llama.cpp {self.reason}")
        return {}


@dataclass(frozen=True)
class Shown(Setting):
    """A GGUF shows this flag by having a tensor, whose name a regular expression finds."""

    name: str
    pattern: str

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        return {self.name: model.has(self.pattern)}


@dataclass(frozen=True)
class Optional(Setting):
    """Some settings count only if another one is neither false nor zero."""

    switch: str
    settings: Sequence[Setting]

    def write(self, config: Config) -> dict[str, Any]:
        settings = self.settings if config.get(self.switch) else ()
        return {key: value for one in settings for key, value in one.write(config).items()}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        settings = self.settings if config.get(self.switch) else ()
        return {name: value for one in settings for name, value in one.read(model, config).items()}


@dataclass(frozen=True)
class Period(Setting):
    """Every so many layers have full attention, and the others are of another kind."""

    key: str
    kind: str
    default: int
    name: str = ""  # of the setting that a config may have in place of `layer_types`

    def write(self, config: Config) -> dict[str, Any]:
        if (kinds := config.get("layer_types")) is None:
            period = config.count(self.name, self.default)
        elif isinstance(kinds, list) and FULL in kinds:
            period = kinds.index(FULL) + 1
        else:
            period = max(config.count(self.name, self.default), config.layers + 1)
        expected = layer_types(self.kind, period, config)
        if kinds not in (None, expected):
            raise config.refusal("layer_types", f"llama.cpp repeats {self.kind} and {FULL} evenly")
        if len(set(expected)) == 1:
            config.values["layer_types"] = expected[:1]
            raise config.refusal("layer_types", "llama.cpp needs layers of both kinds")
        config.values["layer_types"] = expected
        return {self.key: period}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        period = model.count(self.key, self.default)
        kinds = {"layer_types": layer_types(self.kind, period, config)}
        return {**kinds, self.name: period} if self.name else kinds


def layer_types(kind: str, period: int, config: Config) -> list[str]:
    return [kind if (layer + 1) % period else FULL for layer in range(config.layers)]


class Causal(Setting):
    """A token attends only to those before it."""

    def write(self, config: Config) -> dict[str, Any]:
        if config.get("is_causal") not in (None, True):
            raise config.refusal("is_causal", "this family is translated as a causal model")
        return {}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        return {} if model.get(Keys.Attention.CAUSAL, True) else {"is_causal": False}


@dataclass(frozen=True)
class NoWindow(Setting):
    """llama.cpp lets the family attend to the whole context."""

    switch: str | None = None  # the flag without which transformers has no window either

    def write(self, config: Config) -> dict[str, Any]:
        kinds = config.get("layer_types")
        is_off = (self.switch and not config.get(self.switch)) or kinds == [FULL] * config.layers
        if not is_off and config.count("sliding_window", config.context) < config.context:
            raise config.refusal(
                "sliding_window",
                "llama.cpp lets this family attend to the whole context, whoever makes the GGUF; "
                "with max_position_embeddings lowered to the window, it runs the same model",
            )
        return {}

    def read(self, model: GgufModel, config: Config) -> dict[str, Any]:
        return {"sliding_window": None}


# Several families share these settings.

SIZES = (
    Count(Keys.LLM.BLOCK_COUNT, "num_hidden_layers", most=MOST_LAYERS),
    Count(Keys.LLM.CONTEXT_LENGTH, "max_position_embeddings"),
    Count(Keys.LLM.EMBEDDING_LENGTH, "hidden_size"),
    Count(Keys.Attention.HEAD_COUNT, "num_attention_heads"),
    Derived(Keys.LLM.VOCAB_SIZE, lambda config: config.count("vocab_size")),
)
DECODER = (*SIZES, Number(Keys.Attention.LAYERNORM_RMS_EPS, "rms_norm_eps"), Causal())
HEADS = (
    Count(Keys.Attention.HEAD_COUNT_KV, "num_key_value_heads", lambda config: config.heads),
    Count(Keys.Attention.KEY_LENGTH, "head_dim", lambda config: config.width // config.heads),
    Derived(Keys.Attention.VALUE_LENGTH, lambda config: config.head_width),
    Required(
        "num_key_value_heads",
        lambda config: config.heads % config.count("num_key_value_heads") == 0,
        "gives each of those the same number of query heads",
    ),
)
WHOLE_HEADS = Required(
    "head_dim",
    lambda config: config.head_width * config.heads == config.width,
    "divides this family's width among its heads",
)
INNER = Count(Keys.LLM.FEED_FORWARD_LENGTH, "intermediate_size")
EXPERT_INNER = Count(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH, "moe_intermediate_size")
WINDOW = Count(Keys.Attention.SLIDING_WINDOW, "sliding_window")
SILU = Fixed("hidden_act", "silu", ("swish",))
NO_BIASES = Fixed("attention_bias", False)
BIASES = Shown("attention_bias", r"attn_q\.bias"), Shown("mlp_bias", r"ffn_up\.bias")


def experts(name: str, used: str = "num_experts_per_tok") -> tuple[Setting, ...]:
    """List the settings for how many experts there are, and how many a token goes to."""
    return (
        Count(Keys.LLM.EXPERT_COUNT, name, most=MOST_EXPERTS),
        Count(Keys.LLM.EXPERT_USED_COUNT, used),
        Required(used, lambda config: config.count(used) <= config.count(name), f"has only {name}"),
    )
