"""A GGUF as a container: llama.cpp's names, order and properties, in one file."""

from collections.abc import Mapping, Sequence

from gguf import GGUFType, Keys

from xlarray.checkpoint.casts import judged_cast
from xlarray.checkpoint.checkpoint import Checkpoint, Plan, Translated, keys_by_name
from xlarray.checkpoint.formats.files.gguf import GGUF
from xlarray.checkpoint.models.llama_cpp.settings import Settings, sampling_properties
from xlarray.checkpoint.models.llama_cpp.tokenizer import tokenizer_properties
from xlarray.checkpoint.models.llama_cpp.tuning import tuned_properties
from xlarray.checkpoint.models.llama_cpp.weights import GgufWeight, translate
from xlarray.checkpoint.models.tokenizers import GENERATION, TokenizerFiles
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.output.targets import Container
from xlarray.checkpoint.output.writer import Draft
from xlarray.checkpoint.progress import Progress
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

    def write(
        self, members: Sequence[Checkpoint], dry_run: bool, progress: Progress | None
    ) -> Plan:
        [model] = members
        assert isinstance(model, Translated)
        if model.origin.properties is None:
            with naming(model.origin.location):
                _check_runnable(model)
        draft = Draft.plan(self.target.path, model.tensors, model.properties, file_format=GGUF)
        self.target.write_draft(draft, members, dry_run, progress, model.other_files)
        return Plan(model.plan(), draft.layout.byte_size)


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
