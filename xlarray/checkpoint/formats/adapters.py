"""Reads a LoRA adapter as peft saves it, and finds what it changes in each parameter."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats import open_origin
from xlarray.checkpoint.formats.folders.filenames import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    is_step_folder,
    visible_files,
    weight_files,
)
from xlarray.checkpoint.formats.folders.model import open_one
from xlarray.checkpoint.formats.wrappers import Kind, parse_peft_name, without_marks
from xlarray.checkpoint.patterns import Patterns
from xlarray.checkpoint.storage import locate
from xlarray.checkpoint.storage.files import Location
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.naming import listing, naming
from xlarray.paths import PathLike
from xlarray.shape.arguments import brief

_FACTORS = {
    "A": "a",
    "B": "b",
    "B.bias": "bias",
    "embedding_A": "a",
    "embedding_B": "b",
    "magnitude_vector": "magnitude",
}
# These settings are implemented, or only describe the training. Any other must be off.
_SETTINGS = """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_bias lora_dropout megatron_core modules_to_save
    modules_to_tie peft_type peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules target_modules_to_tie target_parameters task_type trainable_token_indices
    use_dora use_rslora
""".split()  # noqa: SIM905
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"  # the others change the base's weights
_DEFAULT_RANK = _DEFAULT_ALPHA = 8
_RELEASE = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})")
_BESIDE = "lora_adapter"  # the subfolder in which verl saves the adapter of a checkpoint


class Update(NamedTuple):
    """A weight gains a multiple of `b @ a`. DoRA then gives each row its magnitude."""

    a: Node
    b: Node
    is_embedding: bool
    bias: Node | None
    magnitude: Node | None


class AdapterSettings:
    """An adapter's settings come from its adapter_config.json. Names are those of the
    loaded model.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        _check_settings(config)
        self.has_inputs_first = bool(config.get("fan_in_fan_out"))
        self.keeps_tying = bool(config.get("ensure_weight_tying"))
        self.has_magnitudes = bool(config.get("use_dora"))
        release = _RELEASE.match(str(config.get("peft_version")))
        self.release = tuple(map(int, release.groups())) if release else None  # of peft
        self._is_stabilised = bool(config.get("use_rslora"))
        self._ranks = _ByPattern(config, "rank_pattern", config.get("r", _DEFAULT_RANK))
        self._alphas = _ByPattern(config, "alpha_pattern", config.get("lora_alpha", _DEFAULT_ALPHA))
        self._parameters = _names(config, "target_parameters")
        self._copied = _names(config, "modules_to_save") + _names(config, "modules_to_tie")
        self._tokens = config.get("trainable_token_indices")

    def scale(self, name: str, rank: int) -> float:
        """Return the factor for the update of a module, or of a targeted parameter."""
        if (declared := self._ranks.of(name)) != rank:
            raise InvalidValueError(
                f"{brief(name)} has rank {rank}, but {ADAPTER_CONFIG} says {declared:g}"
            )
        return self._alphas.of(name) / (math.sqrt(rank) if self._is_stabilised else rank)

    def targeted_parameters(self, module: str) -> set[str]:
        """Return the last names of the module's parameters that are adapted directly."""
        pairs = ((target, target.rpartition(".")[2]) for target in self._parameters)
        return {own for target, own in pairs if _ends_with(f"{module}.{own}", target)}

    def trains_a_copy(self, name: str) -> bool:
        """Tell whether the parameter is in a module of which a copy was trained."""
        return any(f"{target}." in name for target in self._copied)

    def tokens(self, module: str, is_embedding: bool) -> list[int] | None:
        """Return the tokens whose rows were trained in this module, if it is named for any."""
        given = self._tokens
        if isinstance(given, dict):
            found = next((given[key] for key in given if _ends_with(module, key)), None)
        else:
            found = given if is_embedding else None
        is_list = isinstance(found, list) and all(type(one) is int and one >= 0 for one in found)
        if found is not None and not (is_list and len(set(found)) == len(found)):
            raise InvalidValueError(
                f"trainable_token_indices must list different tokens' ids; got {brief(found)}"
            )
        return found


class Adapter(NamedTuple):
    origin: Origin
    strength: float
    settings: AdapterSettings
    # By module. One with several targeted parameters has an update for each, the innermost first.
    updates: Mapping[str, list[Update]]
    tokens: Mapping[str, Node]  # by module: the new rows of some tokens
    # By parameter: what was trained whole, and what was saved as the model had it.
    saved: Mapping[str, Node]
    bases: Mapping[str, Node]


def open_adapter(path: PathLike, strength: float) -> Adapter:
    """Open an adapter. A folder that has only the settings gives one without tensors."""
    location = locate(path)
    names = visible_files(location.list()) if location.is_folder() else []
    # A folder may hold a model too, whose weights would otherwise be taken for the folder's.
    if name := next((name for name in ADAPTER_WEIGHTS if name in names), None):
        origin = open_one(location, name)
    elif ADAPTER_CONFIG in names and not weight_files(names):
        origin = _without_weights(location)
    else:
        origin = open_origin(path)
    with naming(origin.location):
        origin.refuse_unread(origin.unread, "save the adapter again without")
    return _read(origin, strength, in_state=False)


def adapter_beside(checkpoint: Origin) -> Adapter | None:
    """Find the settings of an adapter whose tensors are inside a trainer's checkpoint."""
    folder = checkpoint.own_folder
    places = [folder, folder / _BESIDE]
    if is_step_folder(folder.name):
        places.append(folder.parent)
    place = next((place for place in places if (place / ADAPTER_CONFIG).exists()), None)
    return None if place is None else _read(_without_weights(place), 1, in_state=False)


def with_state(adapter: Adapter, tensors: Mapping[str, Node]) -> Adapter:
    """Return an adapter with the same settings, whose tensors come from a model's state dict."""
    return _read(replace(adapter.origin, tensors=tensors), adapter.strength, in_state=True)


def _without_weights(folder: Location) -> Origin:
    return Origin(folder, {}, {}, {ADAPTER_CONFIG: (folder / ADAPTER_CONFIG).open()}, True)


def _read(origin: Origin, strength: float, in_state: bool) -> Adapter:
    config = read_optional(origin.own_folder / ADAPTER_CONFIG)
    with naming(origin.location):
        settings = AdapterSettings(config)
        names = {key: parse_peft_name(without_marks(key), in_state) for key in origin.tensors}
        check_one_adapter({name.adapter for name in names.values() if name.adapter})
        factors: dict[tuple[str, int], dict[str, Node]] = defaultdict(dict)
        tokens, saved, bases, embeddings = {}, {}, {}, set()
        for key, (kind, name, _, factor, depth) in names.items():
            tensor = origin.tensors[key]
            if kind is Kind.FACTOR:
                factors[name, depth][_FACTORS.get(factor, factor)] = tensor
                if factor.startswith("embedding"):
                    embeddings.add(name)
            elif kind is Kind.TOKENS:
                tokens[name] = tensor
            elif kind is Kind.COPY or (kind is Kind.PLAIN and settings.trains_a_copy(name)):
                saved[name] = tensor
            else:
                bases[name] = tensor
        updates: dict[str, list[Update]] = defaultdict(list)
        for module, depth in sorted(factors, key=lambda pair: -pair[1]):
            parts = factors[module, depth]
            _check_factors(module, parts, settings)
            others = parts.get("bias"), parts.get("magnitude")
            updates[module].append(Update(parts["a"], parts["b"], module in embeddings, *others))
    return Adapter(origin, strength, settings, updates, tokens, saved, bases)


def check_one_adapter(names: Collection[str]) -> None:
    if len(names) > 1:
        raise InvalidValueError(
            f"it holds the adapters {listing(names)}; to merge one of a checkpoint's, leave out "
            f"each other one as with --except {brief(f'*.{max(names)}*')}"
        )


def _check_settings(config: Mapping[str, Any]) -> None:
    if not config:
        raise InvalidValueError(
            f"an adapter needs its {ADAPTER_CONFIG}, which says how strong it is"
        )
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


def _check_factors(module: str, parts: Mapping[str, Node], settings: AdapterSettings) -> None:
    wanted = {"a", "b", "magnitude"} if settings.has_magnitudes else {"a", "b"}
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


def _names(config: Mapping[str, Any], setting: str) -> list[str]:
    given = config.get(setting) or []
    if not isinstance(given, list) or not all(isinstance(name, str) for name in given):
        raise InvalidValueError(f"{setting} must be a list of names; got {brief(given)}")
    return given


def _ends_with(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


class _ByPattern:
    """Give each module a number: that of the first key that matches the end of its name."""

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
