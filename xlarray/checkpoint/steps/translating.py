"""Steps between a GGUF's tensors and the parameters of transformers' model.

Importing this module imports the gguf package.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from xlarray.checkpoint.arrays import read_numbers, without_leading_ones
from xlarray.checkpoint.checkpoint import Checkpoint, Origin
from xlarray.checkpoint.llama_cpp.config import GgufModel
from xlarray.checkpoint.llama_cpp.pooling import pooling_files, read_pooling
from xlarray.checkpoint.llama_cpp.sampling import sampling_settings
from xlarray.checkpoint.llama_cpp.tokenizers.reading import read_tokenizer
from xlarray.checkpoint.llama_cpp.tokenizers.templates import template_files
from xlarray.checkpoint.llama_cpp.translation import FromGguf, ToGguf
from xlarray.checkpoint.llama_cpp.weights import Weight
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.roles import Role
from xlarray.checkpoint.models.tokenizers import GENERATION, TOKENIZER, TokenizerFiles
from xlarray.checkpoint.quantized import Blocks, Quantized, planes_of
from xlarray.checkpoint.schemes.gpt_oss import SECTION_FOR_EXPERTS
from xlarray.checkpoint.schemes.mixes import EMBEDDINGS, is_quantisable
from xlarray.checkpoint.steps.experts import separate
from xlarray.checkpoint.storage.json_files import json_bytes
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import converted, reshaped
from xlarray.graph.sinks.comparing import equal
from xlarray.naming import naming_tensor
from xlarray.shape.element_types import PrimitiveType

_F32, _BF16 = PrimitiveType.F32, PrimitiveType.BF16
_TYPE_NAMES = {_F32: "float32", PrimitiveType.F16: "float16", _BF16: "bfloat16"}


@dataclass(frozen=True)
class _Untranslated(Checkpoint):
    """An untranslated model is the one that a GGUF holds, with transformers' names as its keys."""

    @property
    def has_gguf_names(self) -> bool:
        return False

    @property
    def source_keys(self) -> list[str]:
        planes = (name for key, one in self.tensors.items() for name in planes_of(one, key))
        return list(dict.fromkeys([*self.tensors, *planes]))

    @property
    def other_names(self) -> Mapping[str, Sequence[str]]:
        keys = defaultdict(list)
        for key in self.tensors:
            for name in self.sources_of(key):
                keys[name].append(key)
        return keys


def as_model(origin: Origin, keeps_mxfp4: bool) -> Checkpoint:
    """Turn a GGUF into a model's parameters, config and tokenizer. Blocks are decoded."""
    stored = GgufModel(origin.properties or {}, origin.tensors)
    translation = FromGguf(stored, is_whole=True)
    weights = translation.weights.backward(origin.tensors, keeps_mxfp4, is_whole=True)
    files, ids = _side_files(stored, translation)
    tensors = {key: weight.tensor for key, weight in weights.items()}
    kept = {key for key, tensor in tensors.items() if isinstance(tensor, Quantized)}
    plain = [name for key in weights.keys() - kept for name in weights[key].sources]
    kind = _model_type({name: origin.tensors[name] for name in plain})

    types, actions = {}, dict[str, tuple[str, ...]]()
    for key, weight in weights.items():
        parts = [origin.tensors[name] for name in weight.sources]
        is_decoded = key not in kept and any(isinstance(part, Blocks) for part in parts)
        with naming_tensor(weight.sources[0]):
            if is_decoded or _was_widened(key, weight, parts, kind, translation):
                types[key] = kind
        written = f"write as {key}"
        actions[key] = ("dequantise", written) if is_decoded else (written,)
        actions |= dict.fromkeys(weight.sources[1:], (f"join into {key}",))
    blocks = {name for name, tensor in origin.tensors.items() if isinstance(tensor, Blocks)}
    model = _Untranslated(
        origin,
        tensors,
        actions=actions,
        sources={key: weight.sources for key, weight in weights.items()},
        types=types,
        new_config=translation.config
        | ids
        | dict.fromkeys(["dtype", "torch_dtype"], _TYPE_NAMES[kind]),
        new_files=files,
        quantization=SECTION_FOR_EXPERTS if kept else None,
        quantized_keys=frozenset(blocks.union(*(planes_of(tensors[key], key) for key in kept))),
    )
    return _as_saved(model)


def _side_files(
    stored: GgufModel, translation: FromGguf
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Give the files beside the config, and the ids of the special tokens."""
    family = translation.family
    usual = family.model_types[family.text_type]
    fields, ids = read_tokenizer(stored, translation.config["vocab_size"], usual)
    files = {TOKENIZER: msgspec.json.encode(fields.pop(TOKENIZER))}
    fields |= pooling_files(stored)
    if family.task == "AutoModelForCausalLM":
        fields[GENERATION] = ids | sampling_settings(stored)
    files |= {name: json_bytes(own) for name, own in fields.items()}
    return files | template_files(stored), ids


def _model_type(tensors: Mapping[str, Node]) -> PrimitiveType:
    """Give the type of most of the matrices' values, which for blocks is bf16."""
    counts: Counter[PrimitiveType] = Counter()
    for name, tensor in tensors.items():
        is_plain = tensor.element_type in _TYPE_NAMES and not isinstance(tensor, Blocks)
        if is_quantisable(name, tensor.dimensions):
            counts[tensor.element_type if is_plain else _BF16] += tensor.size
    return max(counts, key=counts.__getitem__, default=_F32)


def _was_widened(
    key: str, weight: Weight, parts: Sequence[Node], kind: PrimitiveType, translation: FromGguf
) -> bool:
    """Tell whether a small tensor gives the GGUF's values again after rounding to this type."""
    if kind is _F32 or is_quantisable(weight.sources[0], parts[0].dimensions):
        return False
    if any(part.element_type is not _F32 for part in parts):
        return False
    again = translation.weights.changed(
        translation.weights.place(key), converted(weight.tensor, kind)
    )
    return all(equal(reshaped(a, b.dimensions), b) for a, b in zip(again, parts, strict=True))


def _as_saved(checkpoint: Checkpoint) -> Checkpoint:
    """Separate the experts of a family for which transformers does, since servers expect that."""
    model = Model(checkpoint)
    stacks = [key for key, role in model.roles.items() if role is Role.EXPERTS]
    is_due = stacks and model.family.experts.parts and model.family.experts.only_for is None
    return separate(checkpoint, model, stacks) if is_due else checkpoint


def changed_as_model(
    checkpoint: Checkpoint, change: Callable[[Checkpoint], Checkpoint]
) -> Checkpoint:
    """Apply a step that knows transformers' names to a GGUF. Other tensors keep their blocks."""
    origin, tensors = checkpoint.origin, checkpoint.tensors
    translation = FromGguf(GgufModel(origin.properties or {}, {**origin.tensors, **tensors}), False)
    weights = translation.weights.backward(tensors, keeps_mxfp4=False, is_whole=False)
    before = _Untranslated(
        origin,
        {key: weight.tensor for key, weight in weights.items()},
        new_config=translation.config,
        adapters=checkpoint.adapters,
        adapted=frozenset(k for k, one in weights.items() if checkpoint.adapted & {*one.sources}),
    )
    after = change(before)

    changed, actions = dict[str, Node](), dict[str, str]()
    types, sources = dict(checkpoint.types), dict(checkpoint.sources)
    for key, tensor in after.tensors.items():
        if tensor is before.tensors.get(key):
            continue
        place = translation.weights.place(key)
        for name, part in zip(place.names, translation.weights.changed(place, tensor), strict=True):
            stored = name if name in tensors else EMBEDDINGS[0]  # of a head that is tied no more
            kind = _BF16 if isinstance(tensors[stored], Blocks) else checkpoint.type_of(stored)
            changed[name], sources[name] = part, checkpoint.sources_of(stored)
            if part.element_type is not kind:
                types[name] = kind
            if key in after.actions:
                actions[name] = ", ".join(after.actions[key])
    return replace(
        checkpoint.changed(changed, actions),
        types=types,
        sources=sources,
        adapters=after.adapters,
        adapted=checkpoint.adapted.union(actions),
    )


def like_gguf(model: Checkpoint, gguf: Origin, dequantizes: bool) -> dict[str, Weight]:
    """Give a model's tensors as this GGUF would have them, if it were made of that model."""
    if dequantizes:
        values = {k: one.values for k, one in model.tensors.items() if isinstance(one, Quantized)}
        model = model.changed(values, {})
    embeds = read_pooling(TokenizerFiles.of(model.origin, ())) is not None
    weights = ToGguf(model.config, embeds).weights(model, gguf.tensors)
    for name in weights.keys() & gguf.tensors.keys():
        ours, theirs = weights[name].tensor, gguf.tensors[name].dimensions
        is_alike = without_leading_ones(ours.dimensions) == without_leading_ones(theirs)
        if is_alike and not isinstance(ours, Blocks):
            weights[name] = weights[name]._replace(tensor=reshaped(ours, theirs))
        if is_alike and _differs_only_by_rounding(weights[name], gguf.tensors[name]):
            weights[name] = weights[name]._replace(tensor=gguf.tensors[name])
    return weights


def _differs_only_by_rounding(weight: Weight, other: Node) -> bool:
    if not weight.rounding or other.element_type is not _F32:
        return False
    ours, theirs = read_numbers(weight.tensor, _F32), read_numbers(other, _F32)
    return np.allclose(ours, theirs, rtol=weight.rounding, atol=0)
