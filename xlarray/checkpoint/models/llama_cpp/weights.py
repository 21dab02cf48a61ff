"""From transformers' tensors to llama.cpp's. Each must be there, as the config has it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gguf import MODEL_TENSOR, TENSOR_NAMES

from xlarray.checkpoint.arrays import interleaved
from xlarray.checkpoint.checkpoint import CONFIG
from xlarray.checkpoint.models.llama_cpp import unsupported
from xlarray.checkpoint.models.llama_cpp.settings import Settings
from xlarray.checkpoint.models.roles import is_idle_bias
from xlarray.checkpoint.naming import listing
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import sliced, stacked
from xlarray.literal.interop.adoption import node_of
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_RECOMPUTED = ".rotary_emb.inv_freq"


class GgufWeight(NamedTuple):
    tensor: Node
    sources: tuple[str, ...]  # the names of those that it is made of


class _TranslatedModule(NamedTuple):
    path: str
    role: MODEL_TENSOR
    dimensions: tuple[int, ...]


class _SourceTensors:
    def __init__(self, tensors: Mapping[str, Node]) -> None:
        self.tensors = tensors
        self.unused = {name for name in tensors if not name.endswith(_RECOMPUTED)}

    def take(self, name: str, dimensions: tuple[int, ...]) -> GgufWeight:
        if (tensor := self.tensors.get(name)) is None:
            raise InvalidValueError(f"the model needs a tensor {brief(name)}, and there is none")
        if tensor.dimensions != dimensions or not tensor.element_type.is_floating:
            raise InvalidValueError(
                f"tensor {brief(name)} is {tensor.shape}, but {CONFIG} asks for floats of the "
                f"dimensions {list(dimensions)}"
            )
        self.unused.discard(name)
        return GgufWeight(tensor, (name,))


def translate(settings: Settings, tensors: Mapping[str, Node]) -> dict[str, GgufWeight]:
    """By their names in GGUF."""
    source, table = _SourceTensors(tensors), (settings.vocabulary, settings.width)
    is_tied = settings.config.get("tie_word_embeddings")
    # Of two tied tensors, a file may have either.
    embedding = _HEAD if is_tied and _EMBEDDING not in tensors and _HEAD in tensors else _EMBEDDING
    weights = {
        _name(MODEL_TENSOR.TOKEN_EMBD): source.take(embedding, table),
        _name(MODEL_TENSOR.OUTPUT_NORM): source.take("model.norm.weight", (settings.width,)),
    }
    # Without a head, llama.cpp uses the embedding.
    if tensors.get(_HEAD) == tensors[embedding]:
        source.unused.discard(_HEAD)
    elif _HEAD in tensors or not is_tied:
        weights[_name(MODEL_TENSOR.OUTPUT)] = source.take(_HEAD, table)
    for layer in range(settings.layers):
        weights.update(_layer(settings, source, layer))
        if settings.experts:
            weights.update(_experts(settings, source, layer))
    # AutoGPTQ gives a bias of zeros to each module that has none.
    if unused := [name for name in source.unused if not is_idle_bias(name, tensors[name])]:
        raise unsupported(f"llama.cpp has no place in this family for {listing(unused)}")
    if (divisors := settings.frequency_divisors()) is not None:
        weights[_name(MODEL_TENSOR.ROPE_FREQS)] = GgufWeight(node_of(divisors), ())
    return weights


def _name(role: MODEL_TENSOR, layer: int = 0, suffix: str = "weight") -> str:
    return f"{TENSOR_NAMES[role].format(bid=layer)}.{suffix}"


def _modules(settings: Settings) -> Iterator[_TranslatedModule]:
    width, inner, head = settings.width, settings.inner, settings.head_width
    queries, values = settings.heads * head, settings.value_heads * head
    yield _TranslatedModule("input_layernorm", MODEL_TENSOR.ATTN_NORM, (width,))
    yield _TranslatedModule("post_attention_layernorm", MODEL_TENSOR.FFN_NORM, (width,))
    yield _TranslatedModule("self_attn.q_proj", MODEL_TENSOR.ATTN_Q, (queries, width))
    yield _TranslatedModule("self_attn.k_proj", MODEL_TENSOR.ATTN_K, (values, width))
    yield _TranslatedModule("self_attn.v_proj", MODEL_TENSOR.ATTN_V, (values, width))
    yield _TranslatedModule("self_attn.o_proj", MODEL_TENSOR.ATTN_OUT, (width, queries))
    if settings.family.normalises_heads:
        yield _TranslatedModule("self_attn.q_norm", MODEL_TENSOR.ATTN_Q_NORM, (head,))
        yield _TranslatedModule("self_attn.k_norm", MODEL_TENSOR.ATTN_K_NORM, (head,))
    if settings.experts:
        yield _TranslatedModule("mlp.gate", MODEL_TENSOR.FFN_GATE_INP, (settings.experts, width))
    else:
        yield _TranslatedModule("mlp.gate_proj", MODEL_TENSOR.FFN_GATE, (inner, width))
        yield _TranslatedModule("mlp.up_proj", MODEL_TENSOR.FFN_UP, (inner, width))
        yield _TranslatedModule("mlp.down_proj", MODEL_TENSOR.FFN_DOWN, (width, inner))


def _layer(
    settings: Settings, source: _SourceTensors, layer: int
) -> Iterator[tuple[str, GgufWeight]]:
    for path, role, dimensions in _modules(settings):
        parameters = {"weight": dimensions}
        if settings.family.has_bias(path.rpartition(".")[2], settings.config):
            parameters["bias"] = dimensions[:1]
        for suffix, own in parameters.items():
            tensor, sources = source.take(f"model.layers.{layer}.{path}.{suffix}", own)
            if settings.family.interleaves_rotation and role in (
                MODEL_TENSOR.ATTN_Q,
                MODEL_TENSOR.ATTN_K,
            ):
                tensor = interleaved(tensor, settings.head_width)
            yield _name(role, layer, suffix), GgufWeight(tensor, sources)


def _experts(
    settings: Settings, source: _SourceTensors, layer: int
) -> Iterator[tuple[str, GgufWeight]]:
    """transformers saves them one by one, or stacked, with gate and up in one tensor."""
    count, inner, width = settings.experts, settings.inner, settings.width
    prefix = f"model.layers.{layer}.mlp.experts"
    roles = MODEL_TENSOR.FFN_GATE_EXP, MODEL_TENSOR.FFN_UP_EXP, MODEL_TENSOR.FFN_DOWN_EXP
    gate, up, down = (_name(role, layer) for role in roles)
    if f"{prefix}.gate_up_proj" in source.tensors:
        both, sources = source.take(f"{prefix}.gate_up_proj", (count, 2 * inner, width))
        for name, first in (gate, 0), (up, inner):
            yield (
                name,
                GgufWeight(sliced(both, Box((0, first, 0), (count, inner, width))), sources),
            )
        yield down, source.take(f"{prefix}.down_proj", (count, width, inner))
        return
    for name, module in (gate, "gate_proj"), (up, "up_proj"), (down, "down_proj"):
        dimensions = (width, inner) if name == down else (inner, width)
        names = tuple(f"{prefix}.{expert}.{module}.weight" for expert in range(count))
        parts = tuple(source.take(one, dimensions).tensor for one in names)
        if len({part.element_type for part in parts}) > 1:
            raise InvalidValueError(f"the experts {brief(names[0])} and on have different types")
        yield name, GgufWeight(stacked(parts), names)
