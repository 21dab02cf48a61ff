"""A PEFT folder with a LoRA adapter: what it changes in each parameter of a model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats import open_origin
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.patterns import Patterns
from xlarray.checkpoint.storage import PathLike
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief

_CONFIG, _PREFIX = "adapter_config.json", "base_model.model."
_FACTORS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "bias",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
# Those that are implemented, or that only say what was trained, and how. Others must be off.
_SETTINGS = """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_bias lora_dropout megatron_core modules_to_save
    modules_to_tie peft_type peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules target_modules_to_tie task_type use_dora use_rslora
""".split()  # noqa: SIM905
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"  # the others change the base's weights
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class Update(NamedTuple):
    """A module's weight gains `b @ a * scale`. DoRA then gives each row its magnitude."""

    a: Node
    b: Node
    scale: float
    is_embedding: bool
    bias: Node | None
    magnitude: Node | None


class Adapter(NamedTuple):
    origin: Origin
    strength: float
    updates: Mapping[str, Update]  # by module
    # By parameter: what was trained whole, and what was saved from under an update.
    saved: Mapping[str, Node]
    bases: Mapping[str, Node]
    has_inputs_first: bool
    keeps_tying: bool


def open_adapter(path: PathLike, strength: float) -> Adapter:
    origin = open_origin(path)
    config = read_optional(origin.nearest_folder / _CONFIG)
    with naming(origin.location):
        _check_settings(config)
        factors: dict[str, dict[str, Node]] = defaultdict(dict)
        saved, bases, embeddings = {}, {}, set()
        for stored, tensor in origin.tensors.items():
            name = stored.removeprefix(_PREFIX)
            module, word, rest = name.partition(".lora_")
            if word and (part := _FACTORS.get(f"lora_{rest}")):
                factors[module][part] = tensor
                embeddings |= {module} if rest.startswith("embedding") else set()
            elif ".base_layer." in name:
                bases[name.replace(".base_layer.", ".")] = tensor
            else:
                saved[name] = tensor
        if not origin.tensors:
            raise InvalidValueError("this adapter has no tensors")
        scaling = _Scaling(config)
        updates = {}
        for module, parts in factors.items():
            _check_factors(module, parts, config)
            a, b, scale = parts["a"], parts["b"], scaling.of(module, parts["a"].dimensions[0])
            others = parts.get("bias"), parts.get("magnitude")
            updates[module] = Update(a, b, scale, module in embeddings, *others)
    flags = (bool(config.get(key)) for key in ("fan_in_fan_out", "ensure_weight_tying"))
    return Adapter(origin, strength, updates, saved, bases, *flags)


def _check_settings(config: Mapping[str, Any]) -> None:
    if not config:
        raise InvalidValueError(f"an adapter needs its {_CONFIG}, which says how strong it is")
    if (kind := config.get("peft_type")) != "LORA":
        raise InvalidValueError(f"only LoRA is merged, and peft_type is {brief(kind)}")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise InvalidValueError(
            f"init_lora_weights is {brief(start)}, so it was trained on a changed base; save it "
            f"with path_initial_model_for_weight_conversion to make a plain LoRA of it"
        )
    for key, value in config.items():
        if value and key not in _SETTINGS:
            raise InvalidValueError(
                f"the setting {brief(key)} is not implemented; it is {brief(value)}"
            )


def _check_factors(module: str, parts: Mapping[str, Node], config: Mapping[str, Any]) -> None:
    wanted = {"a", "b", *(["magnitude"] if config.get("use_dora") else [])}
    if parts.keys() - {"bias"} != wanted:
        raise InvalidValueError(
            f"{brief(module)} needs lora_A, lora_B and, just if use_dora is set, a magnitude"
        )
    a, b = parts["a"].dimensions, parts["b"].dimensions
    fits = min(len(a), len(b)) >= 2 and a[0] == b[1] == math.prod(b[1:]) > 0
    vectors = (parts[part] for part in parts.keys() - {"a", "b"})
    if not (
        fits
        and all(tensor.element_type.is_floating for tensor in parts.values())
        and all(tensor.shape.element_count == b[0] for tensor in vectors)
    ):
        shapes = ", ".join(str(tensor.shape) for tensor in parts.values())
        raise InvalidValueError(f"the tensors of {brief(module)} do not fit each other: {shapes}")


class _Scaling:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._is_stabilised = bool(config.get("use_rslora"))
        self._ranks = _ByPattern(config, "rank_pattern", config.get("r", _DEFAULT_RANK))
        self._alphas = _ByPattern(config, "alpha_pattern", config.get("lora_alpha", _DEFAULT_ALPHA))

    def of(self, module: str, rank: int) -> float:
        if (declared := self._ranks.of(module)) != rank:
            raise InvalidValueError(
                f"{brief(module)} has rank {rank}, but {_CONFIG} says {declared:g}"
            )
        return self._alphas.of(module) / (math.sqrt(rank) if self._is_stabilised else rank)


class _ByPattern:
    """A number for each module. The first key counts that matches the end of its name."""

    def __init__(self, config: Mapping[str, Any], setting: str, usual: Any) -> None:
        given = config.get(setting) or {}
        if not isinstance(given, dict):
            raise InvalidValueError(f"{setting} must be a JSON object; got {brief(given)}")
        values = [*given.values(), usual]
        if not all(type(value) in (int, float) and abs(value) < 1e30 for value in values):
            raise InvalidValueError(f"ranks and alphas must be numbers; got {brief(values)}")
        self._setting, self._given, self._usual = setting, given, usual
        with naming(setting):
            self._patterns = Patterns(list(given))

    def of(self, module: str) -> float:
        with naming(self._setting):
            key = self._patterns.first_match(module)
        value: float = self._given.get(module if key is None else key, self._usual)
        return value
