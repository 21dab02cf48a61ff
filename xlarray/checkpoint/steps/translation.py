"""Giving a checkpoint the names, order and properties that it has in a GGUF file."""

from collections.abc import Mapping
from typing import NamedTuple

from gguf import GGUFType, Keys

from xlarray.checkpoint.checkpoint import Checkpoint, keys_by_name
from xlarray.checkpoint.models.llama_cpp.settings import Settings, sampling_properties
from xlarray.checkpoint.models.llama_cpp.tokenizer import tokenizer_properties
from xlarray.checkpoint.models.llama_cpp.weights import GgufWeight, translate
from xlarray.checkpoint.properties import Property
from xlarray.checkpoint.schemes.mixes import is_quantisable, layer_of
from xlarray.checkpoint.schemes.recognition import quantized_weights
from xlarray.checkpoint.steps.dequantization import readable_weights
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.checkpoint.tensors.cast import Cast
from xlarray.errors import InvalidValueError
from xlarray.shape.element_types import PrimitiveType


class Translation(NamedTuple):
    tensors: Mapping[str, Tensor]  # by their names in the file, in llama.cpp's order
    keys: Mapping[str, tuple[str, ...]]  # of the source's tensors that each is made of
    properties: Mapping[str, Property]


def to_gguf(checkpoint: Checkpoint) -> Translation:
    keys = keys_by_name((key, checkpoint.name_of(key)) for key in checkpoint.tensors)
    tensors = {name: checkpoint.tensors[key] for name, key in keys.items()}
    if (properties := checkpoint.origin.properties) is None:
        weights, properties = _from_transformers(checkpoint, tensors)
    else:
        weights = {name: GgufWeight(tensor, (name,)) for name, tensor in tensors.items()}
    names = sorted(weights, key=lambda name: (layer_of(name), name))
    return Translation(
        {name: weights[name].tensor for name in names},
        {name: tuple(keys[source] for source in weights[name].sources) for name in names},
        properties,
    )


def _from_transformers(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, GgufWeight], dict[str, Property]]:
    origin = checkpoint.origin
    if checkpoint.quantization is not None or quantized_weights(checkpoint):
        readable_weights(checkpoint)
        raise InvalidValueError(
            "this checkpoint is quantised in a way that GGUF lacks; add --dequantize"
        )
    settings = Settings(checkpoint.config or origin.nearest_config)
    weights = translate(settings, tensors)
    for name, (tensor, sources) in weights.items():
        # llama.cpp computes with these as they are stored, and only in f32.
        if (
            not is_quantisable(name, tensor.dimensions)
            and tensor.element_type is not PrimitiveType.F32
        ):
            weights[name] = GgufWeight(Cast(tensor, PrimitiveType.F32, False), sources)
    folder = origin.nearest_folder
    values = {
        Keys.General.ARCHITECTURE: settings.family.architecture,
        Keys.General.TYPE: GGUFType.MODEL,
        **sampling_properties(read_optional(folder / "generation_config.json")),
        **settings.properties(),
        **tokenizer_properties(folder, settings.config, settings.vocabulary),
    }
    return weights, {key: Property.of(value) for key, value in values.items()}
