"""The table of quantisation schemes, and the places where a checkpoint declares its own."""

import json
from collections.abc import Mapping
from typing import Any

from xlarray.checkpoint.checkpoint import Checkpoint, Origin
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.schemes.base import SECTION, Options, Scheme, Section
from xlarray.checkpoint.schemes.fp8 import BlockFp8
from xlarray.checkpoint.storage.json_files import json_object
from xlarray.checkpoint.tensors.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

# By the name that `--quantize` takes, which is also the section's `quant_method`.
SCHEMES: dict[str, Scheme] = {"fp8": BlockFp8()}

# It knows scales by their names alone, so it also keeps those of unknown methods with their codes.
_FALLBACK = SCHEMES["fp8"]
_TOWER = "text_config"


def scheme_of(section: Section | None) -> Scheme:
    return SCHEMES.get(str((section or {}).get("quant_method")), _FALLBACK)


def recognise(origin: Origin, options: Options = Options()) -> Checkpoint:  # noqa: B008
    """The checkpoint, in which each quantised weight is one tensor."""
    section = _declared(origin)
    with naming(origin.location):
        weights, section = scheme_of(section).find(origin.tensors, section, options)
    weights |= {key: one for key, one in origin.tensors.items() if isinstance(one, Quantized)}
    planes = frozenset(plane for key, weight in weights.items() for plane in weight.planes(key))
    tensors = {
        key: weights.get(key, tensor)
        for key, tensor in origin.tensors.items()
        if key in weights or key not in planes
    }
    return Checkpoint(origin, tensors, quantization=section, quantized_keys=planes)


def plane_keys(origin: Origin) -> dict[str, list[str]]:
    """Those of each quantised weight, by their names alone. No config is read."""
    weights, _ = _FALLBACK.find(origin.tensors, None, Options())
    return {key: list(weight.planes(key)) for key, weight in weights.items()}


def quantized_weights(checkpoint: Checkpoint) -> dict[str, Quantized]:
    return {key: one for key, one in checkpoint.tensors.items() if isinstance(one, Quantized)}


def declare(checkpoint: Checkpoint, in_config: bool) -> tuple[Mapping[str, Any], dict[str, str]]:
    """The result's config and metadata. One of them has the section."""
    with naming(checkpoint.origin.location):
        section = scheme_of(checkpoint.quantization).final_section(checkpoint)
    config = checkpoint.config
    metadata = {key: text for key, text in checkpoint.origin.metadata.items() if key != SECTION}
    if in_config and section != _section_in(config):
        config = _with_section(config, section)
    if not in_config and section is not None:
        metadata[SECTION] = json.dumps(section, sort_keys=True)
    return config, metadata


def _declared(origin: Origin) -> Section | None:
    section = _section_in(origin.config)
    if section is None and SECTION in origin.metadata:
        with naming(origin.location):
            section = json_object(origin.metadata[SECTION], SECTION)
    elif section is None and any(row.may_be_in(origin.tensors) for row in SCHEMES.values()):
        section = _section_in(origin.nearest_config)
    if section is not None and not isinstance(section, dict):
        with naming(origin.location):
            raise InvalidValueError(f"{SECTION} must be a JSON object; got {brief(section)}")
    return section


def _section_in(config: Mapping[str, Any]) -> Any:
    """A model with several towers may keep it in that of its language model."""
    if config.get(SECTION) is None and isinstance(tower := config.get(_TOWER), dict):
        return tower.get(SECTION)
    return config.get(SECTION)


def _with_section(config: Mapping[str, Any], section: Section | None) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key != SECTION}
    if isinstance(tower := config.get(_TOWER), dict):
        config[_TOWER] = _with_section(tower, None)
    return config if section is None else config | {SECTION: section}
