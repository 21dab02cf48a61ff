"""A GGUF as a container: llama.cpp's names, order and properties, in one file or in parts."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gguf import GGUFType, Keys

from xlarray.checkpoint.checkpoint import Checkpoint, Translated, keys_by_name
from xlarray.checkpoint.formats.files.gguf import GGUF, writing
from xlarray.checkpoint.llama_cpp.card import card_properties
from xlarray.checkpoint.llama_cpp.pooling import read_pooling
from xlarray.checkpoint.llama_cpp.sampling import sampling_properties
from xlarray.checkpoint.llama_cpp.tokenizers.writing import tokenizer_properties
from xlarray.checkpoint.llama_cpp.translation import ToGguf
from xlarray.checkpoint.llama_cpp.tuning import tuned_properties
from xlarray.checkpoint.llama_cpp.weights import Weight
from xlarray.checkpoint.models.tokenizers import GENERATION, TokenizerFiles
from xlarray.checkpoint.output.publishing import Result
from xlarray.checkpoint.output.targets import Container, Target
from xlarray.checkpoint.output.writer import Draft
from xlarray.checkpoint.properties import Property
from xlarray.checkpoint.quantized import listed_shape
from xlarray.checkpoint.schemes.mixes import PLAIN, layer_of
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.errors import InvalidValueError
from xlarray.naming import naming, warn
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


class GgufContainer(Container):
    has_forms_of_experts = False  # they are always stacked

    def translate(self, model: Checkpoint) -> Translated:
        if (properties := model.origin.properties) is None:
            return _from_transformers(model)
        keys = keys_by_name((key, model.name_of(key)) for key in model.tensors)
        weights = {name: Weight(model.tensors[key], (key,)) for name, key in keys.items()}
        if model.adapters:
            tensors = {name: weight.tensor for name, weight in weights.items()}
            properties = tuned_properties(properties, tensors, model.adapters)
        return _translated(model, weights, properties)

    def plan(self, target: Target, members: Sequence[Checkpoint]) -> Result:
        [model] = members
        assert isinstance(model, Translated)
        if model.origin.properties is None:
            with naming(model.origin.location):
                _check_runnable(model)
        drafts = [Draft.plan(target.path, model.tensors, model.properties, file_format=GGUF)]
        if target.max_size and drafts[0].layout.byte_size > target.max_size:
            drafts = _in_parts(target.path, model, target.max_size)
        return target.as_files(drafts, members, model.other_files, _files_named(target.path))


def _part(path: Path, number: str, count: str) -> Path:
    stem = path.stem if path.suffix.lower() == ".gguf" else path.name
    return path.with_name(f"{stem}-{number}-of-{count}.gguf")


def _files_named(path: Path) -> Iterator[Path]:
    """Find a whole file, and its parts in any number."""
    digits = "[0-9]" * 5
    pattern = _part(Path(glob.escape(path.name)), digits, digits).name
    yield from filter(Path.is_file, [path, *sorted(path.parent.glob(pattern))])


def _in_parts(path: Path, model: Translated, max_size: int) -> list[Draft]:
    """Plan llama.cpp's split files. The first has the model's properties."""
    shapes = {name: listed_shape(tensor) for name, tensor in model.tensors.items()}
    with naming(path):
        parts = writing.divide(shapes, model.properties, max_size)
    drafts = []
    for number, (names, properties) in enumerate(parts, 1):
        own = _part(path, f"{number:05}", f"{len(parts):05}")
        tensors = {name: model.tensors[name] for name in names}
        drafts.append(Draft.plan(own, tensors, properties, file_format=GGUF))
    if (largest := max(draft.layout.byte_size for draft in drafts)) > max_size:
        warn(f"{path}: no tensor or header is cut, so a part has {largest:,} bytes")
    return drafts


def _translated(
    model: Checkpoint, weights: Mapping[str, Weight], properties: Mapping[str, Property]
) -> Translated:
    names = sorted(weights, key=lambda name: (layer_of(name), name))
    return Translated(
        model.origin,
        {name: weights[name].tensor for name in names},
        adapters=model.adapters,
        original=model,
        original_keys={name: weights[name].sources for name in names},
        properties=properties,
    )


def _from_transformers(model: Checkpoint) -> Translated:
    files = TokenizerFiles.of(model.origin, model.adapters)
    config = model.config or model.origin.nearest_config
    pooling = read_pooling(files)
    translation = ToGguf(config, embeds=pooling is not None)
    weights, architecture = translation.weights(model), translation.family.name
    card = card_properties(model.origin.own_folder, {n: one.tensor for n, one in weights.items()})
    values = {
        Keys.General.ARCHITECTURE: architecture,
        Keys.General.TYPE: GGUFType.MODEL,
        **card,
        **sampling_properties(read_optional(files / GENERATION)),
        **translation.properties,
        **({Keys.LLM.POOLING_TYPE.format(arch=architecture): pooling.value} if pooling else {}),
        **tokenizer_properties(files, config, translation, card[Keys.General.NAME]),
    }
    for warning in translation.config.warnings:
        warn(warning)
    result = _translated(model, weights, {key: Property.of(one) for key, one in values.items()})
    return replace(result, overflowing=translation.family.overflowing)


def _check_runnable(model: Translated) -> None:
    for name, tensor in model.tensors.items():
        kind = listed_shape(tensor).element_type
        if isinstance(kind, PrimitiveType) and str(kind) not in PLAIN:
            raise InvalidValueError(
                f"tensor {brief(model.original_keys[name][0])} is {kind}, which llama.cpp cannot "
                f"run; --type f32, or a mix, converts all that is not kept"
            )
