"""Finds a model's family and settings from a config or a GGUF, and derives the other from them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from gguf import Keys

from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint, keys_by_name
from xlarray.checkpoint.llama_cpp import rotation, unsupported
from xlarray.checkpoint.llama_cpp.config import Config, GgufModel, collapsed
from xlarray.checkpoint.llama_cpp.families import FAMILIES
from xlarray.checkpoint.llama_cpp.family import Family
from xlarray.checkpoint.llama_cpp.weights import Weight, Weights
from xlarray.checkpoint.models import architectures
from xlarray.checkpoint.models.conventions import is_in_tower
from xlarray.checkpoint.models.parameters import core_name
from xlarray.checkpoint.schemes.mixes import EMBEDDINGS, HEAD
from xlarray.errors import Error, InvalidValueError
from xlarray.graph.nodes import Node, Source
from xlarray.naming import warn
from xlarray.shape.arguments import brief

_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_TEXT, _TIE = "text_config", "tie_word_embeddings"
_ROUNDING = 1e-4  # by which a GGUF's numbers may differ from ours
# Each of these changes what llama.cpp computes. A GGUF may have it only if its family does.
_INFLUENTIAL = (
    Keys.Attention.CLAMP_KQV,
    Keys.Attention.MAX_ALIBI_BIAS,
    Keys.Attention.SCALE,
    Keys.Attention.TEMPERATURE_SCALE,
    Keys.LLM.ATTN_LOGIT_SOFTCAPPING,
    Keys.LLM.EMBEDDING_SCALE,
    Keys.LLM.EXPERT_WEIGHTS_SCALE,
    Keys.LLM.FINAL_LOGIT_SOFTCAPPING,
    Keys.LLM.LOGIT_SCALE,
    Keys.LLM.RESIDUAL_SCALE,
    Keys.Rope.FREQ_BASE_SWA,
)


class ToGguf:
    """A model's config is translated to a GGUF. A model that `embeds` texts needs no head."""

    def __init__(self, stored: Mapping[str, Any], embeds: bool) -> None:
        if not stored:
            raise InvalidValueError(
                f"a GGUF is made of a model's folder, with its {CONFIG} and tokenizer"
            )
        self.family = family = _family_of(stored)
        self._has_towers, self._embeds = stored["model_type"] != family.text_type, embeds
        self.config = config = Config(_language_settings(family, stored, self._has_towers))
        self._check_class(stored)
        values = {key: value for one in family.settings for key, value in one.write(config).items()}
        rotation.check_all_known(config)
        self._tables = _tables(values)
        self.properties = {
            key.format(arch=family.name): value
            for key, value in values.items()
            if key not in self._tables
        }

    def weights(self, model: Checkpoint, present: Container[str] = ()) -> dict[str, Weight]:
        """Return the weights by llama.cpp's names, each with the keys that it is made of."""
        pairs = [(key, model.name_of(key)) for key in model.tensors]
        if self._has_towers:
            pairs = [
                (key, _name_without_towers(name)) for key, name in pairs if not is_in_tower(name)
            ]
        keys = keys_by_name(pairs)
        tensors = {name: model.tensors[key] for name, key in keys.items()}
        found = Weights(self.family, self.config, self._tables, present).forward(
            tensors, not self._embeds
        )
        if len(keys) < len(model.tensors):
            warn("only the language model is taken, and the tower for images or sound is left out")
        return {
            name: weight._replace(sources=tuple(keys[source] for source in weight.sources))
            for name, weight in found.items()
        }

    def _check_class(self, stored: Mapping[str, Any]) -> None:
        classes, code = stored.get("architectures") or [], stored.get("auto_map")
        pattern = self.family.classes + ("|Model" if self._embeds else "")
        is_run = re.compile(f"({pattern})$").search
        if not isinstance(classes, list) or not all(is_run(str(name)) for name in classes):
            raise unsupported(
                f"architectures is {brief(classes)}, but llama.cpp would not run its head"
            )
        if code and not (self.family.ships_code and _names_known_classes(code)):
            raise unsupported("auto_map names the model's own code, which llama.cpp would not run")


class FromGguf:
    """A GGUF's properties are translated to a config.

    With `is_whole` that is the same model, or the GGUF is refused. Otherwise it is what can be had.
    """

    def __init__(self, model: GgufModel, is_whole: bool) -> None:
        families = {family.name: family for family in reversed(FAMILIES)}
        if (family := families.get(model.architecture)) is None:
            raise InvalidValueError(
                f"xlarray translates the architectures {', '.join(sorted(families))}; "
                f"got {brief(model.architecture)}"
            )
        embedding = model.tensors.get(EMBEDDINGS[0])
        if embedding is None or len(embedding.dimensions) != 2:
            raise InvalidValueError(f"it has no matrix {EMBEDDINGS[0]}")
        self.family, kind = family, family.plain_type or family.text_type
        values = {"vocab_size": embedding.dimensions[0], _TIE: HEAD not in model.tensors}
        config, written = Config(values, is_from_gguf=True), dict[str, Any]()
        failures = contextlib.nullcontext() if is_whole else contextlib.suppress(Error)
        for setting in family.settings:
            with failures:
                config.values |= setting.read(model, config)
        stored = rotation.nested(config.values)

        # Whatever was not read rightly shows when it is written again.
        config = Config(_defaults(family) | config.values, is_from_gguf=True)
        for setting in (one for one in family.settings if one.is_read_back):
            with failures:
                written |= setting.write(config)
        with failures:
            rotation.check_all_known(config)
            _check_same(model, written)
        self.weights = Weights(family, config, _tables(written), model.tensors)
        self.config = {"architectures": [self.weights.model_class], "model_type": kind, **stored}


def _family_of(stored: Mapping[str, Any]) -> Family:
    kind, text = str(stored.get("model_type")), stored.get(_TEXT)
    inner = text.get("model_type") if isinstance(text, dict) else None
    families = [family for family in FAMILIES if kind in family.model_types]
    for family in families:
        if kind == family.text_type or inner in (None, family.text_type):
            return family
    known = ", ".join(sorted({name for family in FAMILIES for name in family.model_types}))
    raise unsupported(
        f"xlarray makes a GGUF of {known}; the model_type is {brief(stored.get('model_type'))}"
        + (f", with a language model of {brief(inner)}" if families else "")
    )


def _class_row(model_type: str) -> Mapping[str, Any]:
    kind = architectures.kind_of({"model_type": model_type})
    row: Mapping[str, Any] = architectures.table()["configs"][kind]
    return row


def _defaults(family: Family) -> dict[str, Any]:
    row = _class_row(family.text_type)
    return {**_DEFAULTS, **row.get("defaults", {}), **row.get("sizes", {}), **family.defaults}


def _language_settings(
    family: Family, stored: Mapping[str, Any], has_towers: bool
) -> dict[str, Any]:
    given = dict(stored)
    if has_towers:
        if not isinstance(text := stored.get(_TEXT), dict):
            raise InvalidValueError(f"{_TEXT} in {CONFIG} is a JSON object; got {brief(text)}")
        is_tied = stored.get(_TIE, _class_row(stored["model_type"])["defaults"][_TIE])
        given = text | {
            _TIE: is_tied or text.get(_TIE),
            "vision_config": stored.get("vision_config"),
        }
    for name, aliases in _class_row(family.text_type).get("aliases", {}).items():
        names = name, *aliases
        if found := [given[one] for one in names if given.get(one) is not None]:
            given |= dict.fromkeys(names, found[0])
    values = _defaults(family) | given
    if not any(isinstance(setting, rotation.Rotation) for setting in family.settings):
        return values
    return values | rotation.flattened(values, family.defaults.get("rope_parameters", {}))


def _names_known_classes(code: object) -> bool:
    """Tell whether an `auto_map` has only such models as transformers has under the same names."""
    known = architectures.table()["architectures"]
    return isinstance(code, dict) and all(
        str(path).rpartition(".")[2] in known for task, path in code.items() if "Model" in task
    )


def _name_without_towers(name: str) -> str:
    core = core_name(name)
    return core if core.startswith("lm_head.") else f"model.{core}"


def _tables(values: Mapping[str, Any]) -> dict[str, Node]:
    return {k: Source.of_numbers(one) for k, one in values.items() if isinstance(one, np.ndarray)}


def _check_same(model: GgufModel, written: Mapping[str, Any]) -> None:
    for key in _INFLUENTIAL:
        neutral = model.get(Keys.Rope.FREQ_BASE) if key == Keys.Rope.FREQ_BASE_SWA else 0
        if key not in written and model.scalar(key, neutral) != neutral:
            raise InvalidValueError(
                f"{key.format(arch=model.architecture)} is {brief(model.get(key))}, but "
                f"transformers has no such setting for this family"
            )
    for key, value in written.items():
        ours = collapsed(value.tolist() if isinstance(value, np.ndarray) else value)
        theirs = model.scalar(key, ours)
        sides = np.asarray(ours), np.asarray(theirs)
        are_floats = sides[0].shape == sides[1].shape and all(s.dtype.kind == "f" for s in sides)
        if theirs != ours and not (are_floats and np.allclose(*sides, rtol=_ROUNDING, atol=0)):
            raise InvalidValueError(
                f"{key.format(arch=model.architecture)} is {brief(theirs)}, but transformers would "
                f"run this model with {brief(ours)}"
            )
