"""Chooses each GGUF tensor's block type by llama-quantize's *mixes*, as of llama.cpp b9222.

A mix has a base type. The tensors whose errors matter most get a wider one: the output head, and in
some layers the attention's values and output and the feed-forward's way down.
"""

from __future__ import annotations

import enum
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gguf import Keys, LlamaFileType

from xlarray.checkpoint.properties import Property
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs import records
from xlarray.graph.codecs.records import block_type
from xlarray.shape.arguments import brief

PLAIN = "f32", "f16", "bf16"
HEAD, EMBEDDINGS = "output.weight", ("token_embd.weight", "per_layer_token_embd.weight")


class When(enum.Flag):
    """A mix's rule can have this condition. A tensor's layer is counted among those of its own
    role.
    """

    ALWAYS = 0
    FALCON = enum.auto()
    EIGHT_EXPERTS = enum.auto()
    MANY_EXPERTS = enum.auto()  # four or more
    SHARED_VALUES = enum.auto()  # by four heads or more
    LARGE = enum.auto()  # a 70B model, as llama.cpp tells by the number of layers
    WEIGHTED = enum.auto()  # by an importance matrix
    UNWEIGHTED = enum.auto()
    FIRST_TWO = enum.auto()
    FIRST_FOUR = enum.auto()
    FIRST_EIGHTH = enum.auto()
    FIRST_SIXTEENTH = enum.auto()
    INNER = enum.auto()  # all but the first and the last eighth
    FAVOURED = enum.auto()  # the first and the last eighth, and every third layer between


class Mix(NamedTuple):
    """A mix has a base type, and a rule for each role.

    In a rule, the first entry whose conditions all hold gives the type. If none does, it is the
    base.
    """

    base: str
    value: Mapping[When, str] = {}
    down: Mapping[When, str] = {}
    output: Mapping[When, str] = {}  # of the attention
    query: Mapping[When, str] = {}
    key: Mapping[When, str] = {}
    gate_or_up: Mapping[When, str] = {}
    head: str = "q6_k"
    embeddings: str | None = None  # unless they are the head
    is_tiny: bool = False  # then its rules are all that counts, whatever the model
    is_for_experts: bool = False  # then only stacked experts get the base, and the rest q8_0


def _output(base: str, usual: str) -> Mapping[When, str]:
    return {When.FALCON: base, When.EIGHT_EXPERTS: "q5_k", When.ALWAYS: usual}


def _iq4(base: str) -> Mix:
    down = {When.FIRST_EIGHTH | When.UNWEIGHTED: "q5_k"}
    return Mix(base, {When.SHARED_VALUES: "q5_k"}, down, _output(base, base))


def _tiny(base: str, raised: str, output: str) -> Mix:
    return Mix(
        base,
        value={When.SHARED_VALUES: "q4_k", When.MANY_EXPERTS: "q4_k", When.ALWAYS: raised},
        down={When.FIRST_EIGHTH: raised},
        output={When.EIGHT_EXPERTS: "q5_k", When.ALWAYS: output},
        key={When.EIGHT_EXPERTS: "q4_k"},
        head="q5_k",
        embeddings=raised,
        is_tiny=True,
    )


_IQ3_S = Mix("iq3_s", value={When.SHARED_VALUES: "q4_k"}, output=_output("iq3_s", "iq3_s"))

MIXES = {
    "iq1_s": _tiny("iq1_s", "q2_k", "iq2_xxs"),
    "iq1_m": _tiny("iq1_m", "q2_k", "iq2_xxs"),
    "iq2_xxs": _tiny("iq2_xxs", "q2_k", "iq2_xxs"),
    "iq2_xs": _tiny("iq2_xs", "q2_k", "iq2_xs"),
    "iq2_s": _tiny("iq2_xs", "iq3_s", "iq3_s"),
    "iq2_m": _tiny("iq2_s", "iq3_s", "iq3_s"),
    "iq3_xxs": Mix(
        "iq3_xxs",
        value={When.SHARED_VALUES: "q4_k", When.UNWEIGHTED: "iq3_s"},
        down={When.UNWEIGHTED | When.FIRST_EIGHTH: "q4_k", When.UNWEIGHTED: "q3_k"},
        output=_output("iq3_xxs", "iq3_s"),
        query={When.ALWAYS: "iq2_s"},
        key={When.ALWAYS: "iq2_s"},
        head="q5_k",
        embeddings="iq3_s",
    ),
    "iq3_xs": _IQ3_S._replace(
        query={When.ALWAYS: "iq3_xxs"},
        key={When.ALWAYS: "iq3_xxs"},
        gate_or_up={When.INNER: "iq3_xxs"},
    ),
    "iq3_s": _IQ3_S,
    "iq3_m": Mix(
        "iq3_s",
        value={When.ALWAYS: "q4_k"},
        down={When.FIRST_EIGHTH: "q4_k", When.EIGHT_EXPERTS | When.FAVOURED: "q4_k"},
        output=_output("iq3_s", "q4_k"),
    ),
    "q2_k_s": Mix("q2_k", value={When.SHARED_VALUES: "q4_k"}, down={When.FIRST_EIGHTH: "q4_k"}),
    **{name: Mix(name) for name in (*PLAIN, "q8_0", "q4_1", "q5_1", "q6_k")},
    "q4_0": Mix("q4_0", down={When.FIRST_EIGHTH | When.WEIGHTED: "q4_1"}),
    "q5_0": Mix("q5_0", down={When.FIRST_EIGHTH | When.WEIGHTED: "q5_1"}),
    "q2_k": Mix(
        "q2_k",
        value={When.SHARED_VALUES: "q4_k", When.ALWAYS: "q3_k"},
        down={When.ALWAYS: "q3_k"},
        output=_output("q2_k", "q3_k"),
    ),
    "q3_k_s": Mix("q3_k", output=_output("q3_k", "q3_k")),
    "q3_k_m": Mix(
        "q3_k",
        value={When.FIRST_TWO: "q5_k", When.ALWAYS: "q4_k"},
        down={
            When.FIRST_SIXTEENTH: "q5_k",
            When.FAVOURED: "q4_k",
            When.FALCON: "q3_k",
            When.ALWAYS: "q4_k",
        },
        output=_output("q3_k", "q4_k"),
    ),
    "q3_k_l": Mix(
        "q3_k",
        value={When.ALWAYS: "q5_k"},
        down={When.FALCON: "q4_k", When.ALWAYS: "q5_k"},
        output={When.FALCON: "q4_k", When.EIGHT_EXPERTS: "q3_k", When.ALWAYS: "q5_k"},
    ),
    "q4_k_s": Mix(
        "q4_k",
        value={When.FIRST_FOUR: "q5_k"},
        down={When.FALCON: "q4_k", When.FIRST_EIGHTH: "q5_k"},
        output=_output("q4_k", "q4_k"),
    ),
    "q4_k_m": Mix(
        "q4_k",
        value={When.FAVOURED: "q6_k"},
        down={
            When.FIRST_SIXTEENTH: "q6_k",
            When.FALCON | When.FAVOURED: "q5_k",
            When.FAVOURED: "q6_k",
        },
        output=_output("q4_k", "q4_k"),
    ),
    "q5_k_s": Mix("q5_k"),
    "q5_k_m": Mix("q5_k", value={When.FAVOURED: "q6_k"}, down={When.FAVOURED: "q6_k"}),
    "iq4_nl": _iq4("iq4_nl"),
    "iq4_xs": _iq4("iq4_xs"),
    "mxfp4_moe": Mix("mxfp4", is_for_experts=True),
}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}

# These are b9222's. The gguf package may list later ones, whose rules we do not have.
_ARCHITECTURES = """
    afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bert bitnet bloom chameleon
    chatglm clip codeshell cogvlm cohere2 command-r dbrx deci deepseek deepseek2 deepseek2-ocr dots1
    dream ernie4_5 ernie4_5-moe eurobert exaone exaone-moe exaone4 falcon falcon-h1 gemma
    gemma-embedding gemma2 gemma3 gemma3n gemma4 glm-dsa glm4 glm4moe gpt-oss gpt2 gptj gptneox
    granite granitehybrid granitemoe grok grovemoe hunyuan-dense hunyuan-moe hunyuan_vl internlm2
    jais jais2 jamba jina-bert-v2 jina-bert-v3 kimi-linear lfm2 lfm2moe llada llada-moe llama
    llama-embed llama4 maincoder mamba mamba2 mimo2 minicpm minicpm3 minimax-m2 mistral3 mistral4
    modern-bert mpt nemotron nemotron_h nemotron_h_moe neo-bert nomic-bert nomic-bert-moe olmo olmo2
    olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plamo2 plamo3 plm qwen qwen2
    qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen3vlmoe refact rnd1 rwkv6
    rwkv6qwen2 rwkv7 seed_oss smallthinker smollm3 stablelm starcoder starcoder2 step35 t5 t5encoder
    wavtokenizer-dec xverse
""".split()  # noqa: SIM905
_LAYERS_OF_70B = {"llama": 80, "llama-embed": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}
NEED_IMPORTANCE = "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs"
# These stand in for a type whose blocks do not divide a row.
_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    **dict.fromkeys([*NEED_IMPORTANCE, "iq3_s", "iq4_xs"], "iq4_nl"),
}
# llama.cpp holds the inputs of these types, or sums of them, in f16. Those beside them are safe.
WITH_WIDE_INPUTS = {"f16": "bf16", "q4_1": "q5_0", "q5_1": "q8_0"}
# Weights that are small, or that llama.cpp cannot use as blocks.
_NEVER_QUANTISED = re.compile(
    r"""
    _norm\.weight | ffn_gate_inp\.weight | altup | laurel | per_layer_model_proj | ssm_conv1d
    | ^(position_embd | token_types)\.weight$ | shortconv\.conv\.weight | attn_rel_b\.weight
    | time_mix_(first | [wva][012] | g[12] | decay_w[12] | lerp_fused)\.weight
    | \.(position_embd | rel_pos | patch_embd | patch_merger) | sam\.(pos_embd | neck\. | net_)
    """,
    re.VERBOSE,
)
_ROLES = {
    "value": re.compile(r"attn_(qkv|kv_b|v)\.weight"),
    "key": re.compile(r"attn_k\.weight"),
    "output": re.compile(r"attn_output\.weight"),
    "query": re.compile(r"attn_q\.weight"),
    "up": re.compile(r"ffn_up"),
    "gate": re.compile(r"ffn_gate"),
    "down": re.compile(r"ffn_down"),
}


def check_architecture(properties: Mapping[str, Property]) -> None:
    """Refuse a model that may have tensors which a later llama.cpp needs as they are."""
    architecture = str(properties.get(Keys.General.ARCHITECTURE, ""))
    if architecture not in _ARCHITECTURES:
        raise InvalidValueError(
            f"the mixes do not know the architecture {brief(architecture)}, nor which of its "
            f"tensors must keep their types; --by-names goes by their names all the same, and "
            f"--dry-run then lists the choice"
        )


def file_type(mix: str) -> int:
    return LlamaFileType["ALL_F32" if mix == "f32" else f"MOSTLY_{mix.upper()}"].value


def layer_of(name: str) -> int:
    match = re.match(r"blk\.([0-9]{1,9})", name)
    return int(match[1]) if match else -1


def is_quantisable(name: str, dimensions: tuple[int, ...]) -> bool:
    is_matrix = any(size > 1 for size in dimensions[:-1])
    return is_matrix and name.endswith("weight") and not _NEVER_QUANTISED.search(name)


def is_refused_unweighted(name: str, kind: str, mix: str | None) -> bool:
    """Tell whether llama-quantize refuses a tensor of this type without an importance matrix.

    It is more lenient with the head and the embeddings.
    """
    if name in (HEAD, *EMBEDDINGS):
        return records.needs_importance(kind)
    return kind in NEED_IMPORTANCE or (kind, mix) == ("q2_k", "q2_k_s")


def count_experts(dimensions: tuple[int, ...]) -> int:
    return dimensions[-3] if len(dimensions) > 2 else 1


def fitting(name: str, columns: int) -> str:
    """Return the type, or its fallback if its blocks do not divide rows of this length."""
    while name not in PLAIN and columns % block_type(name).length:
        name = _FALLBACKS.get(name, "f16")
    return name


class Chooser:
    """A chooser gives each tensor's type. It must be asked in the file's order, since it counts
    them.
    """

    def __init__(
        self,
        mix: Mix,
        properties: Mapping[str, Property],
        names: Collection[str],
        is_weighted: bool,
    ) -> None:
        architecture = str(properties.get(Keys.General.ARCHITECTURE, ""))

        def count(key: str, default: int = 0) -> int:
            found = properties.get(key.format(arch=architecture))
            return default if found is None else found.integer or 0

        self._mix, self._is_tied = mix, HEAD not in names
        self._layers, self._experts = count(Keys.LLM.BLOCK_COUNT), count(Keys.LLM.EXPERT_COUNT)
        self._values = sum(_role(name) == "value" for name in names)
        self._seen: Counter[str | None] = Counter()

        heads = count(Keys.Attention.HEAD_COUNT)
        value_heads = count(Keys.Attention.HEAD_COUNT_KV, heads)
        is_65b = architecture.startswith("llama") and heads == value_heads
        self._facts = _holding(
            {
                When.FALCON: architecture == "falcon",
                When.EIGHT_EXPERTS: self._experts == 8,
                When.MANY_EXPERTS: self._experts >= 4,
                When.SHARED_VALUES: 0 < 4 * value_heads <= heads,
                When.LARGE: self._layers == _LAYERS_OF_70B.get(architecture) and not is_65b,
                When.WEIGHTED: is_weighted,
                When.UNWEIGHTED: not is_weighted,
            }
        )

    def choose(self, name: str, dimensions: tuple[int, ...]) -> str:
        mix, role = self._mix, _role(name)
        if mix.base in PLAIN:
            return mix.base
        if name == HEAD or (self._is_tied and name in EMBEDDINGS):
            is_ragged = dimensions[-1] % block_type(mix.base).length
            needs_bytes = mix.base == "q8_0" or mix.is_for_experts or When.FALCON in self._facts
            return "q8_0" if needs_bytes or is_ragged else mix.head
        if mix.is_for_experts:
            return mix.base if count_experts(dimensions) > 1 else "q8_0"

        if name in EMBEDDINGS:
            return mix.embeddings or mix.base

        at = self._seen[role]
        self._seen[role] += 1
        if role in ("value", "key") and When.EIGHT_EXPERTS in self._facts and not mix.is_tiny:
            return "q8_0"
        if role == "value":
            found = self._by_rule(mix.value, at, self._values)
            is_raised = When.LARGE in self._facts and found in ("q3_k", "q4_k") and not mix.is_tiny
            return "q5_k" if is_raised else found
        rules = {"down": mix.down, "output": mix.output, "query": mix.query, "key": mix.key}
        rules |= {"gate": mix.gate_or_up, "up": mix.gate_or_up}
        layer = layer_of(name) if self._experts > 1 and not mix.is_tiny else at
        return self._by_rule(rules.get(role or "", {}), layer, self._layers)

    def _by_rule(self, rule: Mapping[When, str], layer: int, layers: int) -> str:
        is_outer = layer < layers // 8 or layer >= 7 * layers // 8
        facts = self._facts | _holding(
            {
                When.FIRST_TWO: layer < 2,
                When.FIRST_FOUR: layer < 4,
                When.FIRST_EIGHTH: layer < layers // 8,
                When.FIRST_SIXTEENTH: layer < layers // 16,
                When.INNER: not is_outer,
                When.FAVOURED: is_outer or (layer - layers // 8) % 3 == 2,
            }
        )
        return next((kind for wanted, kind in rule.items() if wanted in facts), self._mix.base)


def _holding(conditions: Mapping[When, bool]) -> When:
    return When(sum(condition.value for condition, holds in conditions.items() if holds))


def _role(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if pattern.search(name)), None)
