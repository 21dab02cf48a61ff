"""Finding the quantised weights of a checkpoint, their scales and the size of their blocks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from xlarray.checkpoint import folders
from xlarray.checkpoint.header import json_object
from xlarray.checkpoint.paths import naming
from xlarray.checkpoint.sources import Checkpoint
from xlarray.checkpoint.tensors import Tensor
from xlarray.errors import InvalidValueError
from xlarray.literal.quantization import block_extents, scale_dimensions
from xlarray.shape.arguments import MAX_SIZE, brief

SECTION = "quantization_config"  # in config.json or, for a file on its own, in its metadata
BLOCK = "weight_block_size"
DEFAULT_BLOCK = 128, 128
_TOWER = "text_config"

# The names of scales, from the weight's name and its module's. We write the first.
_PATTERNS = (
    "{weight}_scale_inv",
    "{weight}_scale",
    "{module}.scale",
    "{module}.qscale_weight",
    "{module}.scale_weight",
)


class Scales(NamedTuple):
    name: str
    pattern: str
    tensor: Tensor
    # An extent for each axis of the weight, or None where one scale serves the whole axis however
    # it is cut. There is no block if the dimensions fit none that is known.
    block: tuple[int | None, ...] | None

    def known_block(self, weight: Tensor) -> tuple[int | None, ...]:
        if self.block is None:
            raise InvalidValueError(
                f"it is {weight.shape}, and its scales {brief(self.name)} are {self.tensor.shape}, "
                f"which does not fit {BLOCK} in {folders.CONFIG}; without that, blocks are "
                f"128x128, and `convert --block` records another size"
            )
        return self.block


class Quantization(NamedTuple):
    section: dict[str, Any] | None
    scales: dict[str, Scales]  # by the weight's name


def scale_name(weight: str, pattern: str = _PATTERNS[0]) -> str:
    if "{module}" in pattern and not weight.endswith(".weight"):
        pattern = _PATTERNS[0]
    return pattern.format(weight=weight, module=weight.removesuffix(".weight"))


def is_narrow_float(tensor: Tensor) -> bool:
    return tensor.element_type.is_floating and tensor.element_type.bits <= 8


def with_block(section: dict[str, Any] | None, block: Iterable[int | None]) -> dict[str, Any]:
    return (section or {"quant_method": "fp8"}) | {BLOCK: list(block)}


def section_of(config: dict[str, Any]) -> Any:
    """A model with several towers may keep it in that of its language model."""
    if config.get(SECTION) is None and isinstance(tower := config.get(_TOWER), dict):
        return tower.get(SECTION)
    return config.get(SECTION)


def with_section(config: dict[str, Any], section: dict[str, Any] | None) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key != SECTION}
    if isinstance(tower := config.get(_TOWER), dict):
        config[_TOWER] = with_section(tower, None)
    return config if section is None else config | {SECTION: section}


def scale_patterns(source: Checkpoint) -> dict[str, str]:
    """How the scales of each quantised weight are named."""
    patterns = {}
    for name, tensor in source.tensors.items():
        # Weights of fewer bits may be packed in wider integers.
        if tensor.element_type.bits <= 8 or tensor.element_type.is_integer:
            present = (p for p in _PATTERNS if scale_name(name, p) in source.tensors)
            if pattern := next(present, None):
                patterns[name] = pattern
    return patterns


def find_quantization(source: Checkpoint, block: tuple[int, int] | None = None) -> Quantization:
    """`block` stands in for the checkpoint's own word."""
    patterns = scale_patterns(source)
    has_floats = any(is_narrow_float(tensor) for tensor in source.tensors.values())
    section = _section(source, has_codes=has_floats or bool(patterns))
    if block and (section is not None or (patterns and has_floats)):
        section = with_block(section, block)
    with naming(source.path):
        declared = block or (_declared_block(section or {}) if patterns else None)
    scales = {}
    for name, pattern in patterns.items():
        own = source.tensors[own_name := scale_name(name, pattern)]
        scales[name] = Scales(own_name, pattern, own, _block(source.tensors[name], own, declared))
    return Quantization(section, scales)


def _section(source: Checkpoint, has_codes: bool) -> dict[str, Any] | None:
    section = section_of(source.config)
    if section is None and SECTION in source.metadata:
        with naming(source.path):
            section = json_object(source.metadata[SECTION], SECTION)
    elif section is None and has_codes:
        section = section_of(source.nearest_config)
    if section is not None and not isinstance(section, dict):
        with naming(source.path):
            raise InvalidValueError(f"{SECTION} must be a JSON object; got {brief(section)}")
    return section


def _declared_block(section: dict[str, Any]) -> tuple[int, int] | None:
    match section.get(BLOCK, list(DEFAULT_BLOCK)):
        case None:
            return None
        case [int(rows), int(columns)] if 0 < min(rows, columns) <= max(rows, columns) <= MAX_SIZE:
            return rows, columns
    raise InvalidValueError(f"{BLOCK} must be two positive integers; got {brief(section[BLOCK])}")


def _block(
    weight: Tensor, scales: Tensor, declared: tuple[int, int] | None
) -> tuple[int | None, ...] | None:
    dimensions, counts = weight.dimensions, scales.dimensions
    if declared and len(dimensions) >= 2:
        block = (1,) * (len(dimensions) - 2) + declared
        if scale_dimensions(dimensions, block_extents(block, dimensions)) == counts:
            return block
    if set(counts) <= {1}:
        return (None,) * len(dimensions)
    if len(counts) == len(dimensions):
        pairs = list(zip(dimensions, counts, strict=True))
        if all(count in (1, size) for size, count in pairs):
            return tuple(None if count == 1 else 1 for _, count in pairs)
    return None
