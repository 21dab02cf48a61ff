"""A GGUF as a container: llama.cpp's names, order and properties, in one file or in parts."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gguf import GGUFType, Keys

from xlarray.checkpoint.casts import judged_cast
from xlarray.checkpoint.checkpoint import Checkpoint, Translated, keys_by_name
from xlarray.checkpoint.formats.files.gguf import GGUF, writing
from xlarray.checkpoint.models.llama_cpp.card import card_properties
from xlarray.checkpoint.models.llama_cpp.settings import Settings, sampling_properties
from xlarray.checkpoint.models.llama_cpp.tokenizer import tokenizer_properties
from xlarray.checkpoint.models.llama_cpp.tuning import tuned_properties
from xlarray.checkpoint.models.llama_cpp.weights import GgufWeight, translate
from xlarray.checkpoint.models.tokenizers import GENERATION, TokenizerFiles
from xlarray.checkpoint.naming import naming, warn
from xlarray.checkpoint.output.publishing import Result
from xlarray.checkpoint.output.targets import Container, Target
from xlarray.checkpoint.output.writer import Draft
from xlarray.checkpoint.properties import Property
from xlarray.checkpoint.quantized import listed_shape
from xlarray.checkpoint.schemes.mixes import PLAIN, is_quantisable, layer_of
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


class GgufContainer(Container):
    has_forms_of_experts = False  # they are always stacked

    def translate(self, model: Checkpoint) -> Translated:
        keys = keys_by_name((key, model.name_of(key)) for key in model.tensors)
        tensors = {name: model.tensors[key] for name, key in keys.items()}
        if (properties := model.origin.properties) is None:
            weights, properties = _from_transformers(model, tensors)
        else:
            weights = {name: GgufWeight(tensor, (name,)) for name, tensor in tensors.items()}
            if model.adapters:
                properties = tuned_properties(properties, tensors, model.adapters)
        names = sorted(weights, key=lambda name: (layer_of(name), name))
        return Translated(
            model.origin,
            {name: weights[name].tensor for name in names},
            adapters=model.adapters,
            original=model,
            original_keys={name: tuple(keys[s] for s in weights[name].sources) for name in names},
            properties=properties,
        )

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
    pattern = _part(Path(glob.escape(path.name)), *["[0-9]" * 5] * 2).name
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


def _from_transformers(
    model: Checkpoint, tensors: Mapping[str, Node]
) -> tuple[dict[str, GgufWeight], dict[str, Property]]:
    settings = Settings(model.config or model.origin.nearest_config)
    weights = translate(settings, tensors)
    for name, (tensor, sources) in weights.items():
        # llama.cpp computes with these as they are stored, and only in f32.
        if (
            not is_quantisable(name, tensor.dimensions)
            and tensor.element_type is not PrimitiveType.F32
        ):
            weights[name] = GgufWeight(judged_cast(tensor, PrimitiveType.F32, False), sources)
    folder = TokenizerFiles.of(model.origin, model.adapters)
    values = {
        Keys.General.ARCHITECTURE: settings.family.architecture,
        Keys.General.TYPE: GGUFType.MODEL,
        **card_properties(model.origin.own_folder, {n: one.tensor for n, one in weights.items()}),
        **sampling_properties(read_optional(folder / GENERATION)),
        **settings.properties(),
        **tokenizer_properties(folder, settings.config, settings.vocabulary),
    }
    return weights, {key: Property.of(value) for key, value in values.items()}


def _check_runnable(model: Translated) -> None:
    for name, tensor in model.tensors.items():
        kind = listed_shape(tensor).element_type
        if isinstance(kind, PrimitiveType) and str(kind) not in PLAIN:
            raise InvalidValueError(
                f"tensor {brief(model.original_keys[name][0])} is {kind}, which llama.cpp cannot "
                f"run; --type f32, or a mix, converts all that is not kept"
            )
