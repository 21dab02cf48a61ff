"""Finds the quantised weights among a checkpoint's tensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from xlarray.checkpoint.checkpoint import Checkpoint, Origin
from xlarray.checkpoint.quantized import Quantized
from xlarray.checkpoint.schemes import SCHEMES, UNDECLARED, Scheme, fp8
from xlarray.checkpoint.schemes.declarations import read_declarations, whole_section
from xlarray.checkpoint.schemes.weights import SECTION, WEIGHT, Opaque, Section, part_name
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.naming import naming
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType

# Integer matrices that plain models have: masks and tables of positions.
_BUFFERS = re.compile(r"(bias|mask|_ids|_idx|_index|_indices)$")
_SCALE_LIKE = re.compile(r"scale|absmax|SCB")


def recognise(origin: Origin, block: tuple[int, int] | None = None) -> Checkpoint:
    """Make a checkpoint in which each quantised weight is one tensor.

    `block` overrides the block size of a source in fp8.
    """
    with naming(origin.location):
        weights = _find(origin.tensors, None)
        has_codes = bool(weights) or any(map(is_fp8_matrix, origin.tensors.values()))
        section, notes = read_declarations(origin, has_codes)
        if block and (section is not None or notes or weights):
            if (whole_section(section, notes) or {}).get("quant_method", fp8.METHOD) != fp8.METHOD:
                raise InvalidValueError("without --quantize, --block is only for a source in fp8")
            section = fp8.with_block(section, block)
        if (declared := whole_section(section, notes)) is not None:
            weights = _find(origin.tensors, declared)

    sources = {key: tuple(weight.planes(key)) for key, weight in weights.items()}
    firsts = {names[0]: key for key, names in sources.items()}
    planes = frozenset(name for names in sources.values() for name in names)
    tensors = {
        firsts.get(name, name): weights[firsts[name]] if name in firsts else tensor
        for name, tensor in origin.tensors.items()
        if name in firsts or name not in planes
    }
    checkpoint = Checkpoint(origin, tensors, sources=sources, quantized_keys=planes)
    return replace(checkpoint, quantization=section, notes=notes)


def plane_keys(origin: Origin) -> dict[str, list[str]]:
    """Return the keys of each quantised weight's parts, found without reading any config."""
    return {key: list(weight.planes(key)) for key, weight in _find(origin.tensors, None).items()}


def quantized_weights(checkpoint: Checkpoint) -> dict[str, Quantized]:
    return {key: one for key, one in checkpoint.tensors.items() if isinstance(one, Quantized)}


def is_fp8_matrix(tensor: Node) -> bool:
    kind = tensor.element_type
    return kind.is_floating and kind.is_signed and kind.bits <= 8 and len(tensor.dimensions) > 1


def missing_scales(key: str, tensor: Node) -> str:
    return (
        f"it is {tensor.element_type}, but its scales {brief(part_name(key, 'weight_scale_inv'))} "
        f"are missing; if they are in another file, give the whole folder"
    )


def _find(tensors: Mapping[str, Node], section: Section | None) -> dict[str, Quantized]:
    found = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, Quantized)}
    rest = {key: tensor for key, tensor in tensors.items() if key not in found}
    # Every scheme has some tensor of integers or of narrow floats.
    if not any(one.element_type.is_integer or one.element_type.bits <= 8 for one in rest.values()):
        return found
    method = (section or {}).get("quant_method")
    scheme = UNDECLARED if method is None else SCHEMES.get(str(method), Scheme(()))
    for kind in scheme.kinds:
        for key, weight in kind.find(rest, section).items():
            planes = weight.planes(key)
            if key not in found and all(name in rest for name in planes):
                found[key] = weight
                for name in planes:
                    del rest[name]
    unknown = _unknown(rest, section)
    return found | {key: weight for key, weight in unknown.items() if key not in found}


def _unknown(tensors: Mapping[str, Node], section: Section | None) -> dict[str, Quantized]:
    """Make one unreadable weight of each module that still has codes, leaving out its bias."""
    modules: dict[str, dict[str, Node]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, is_under_weight, rest = name.rpartition(f".{WEIGHT}.")
        if is_under_weight:
            part = f"{WEIGHT}.{rest}"
        else:
            module, _, part = name.rpartition(".")
        if part != "bias":
            modules[f"{module}.{WEIGHT}".lstrip(".")][part] = tensor

    found: dict[str, Quantized] = {}
    for key, parts in modules.items():
        codes = next((p for p, one in parts.items() if _are_codes(p, one, section)), None)
        is_plain = WEIGHT in parts and is_wide_float(parts[WEIGHT])
        is_scaled = bool(section) or (any(map(_SCALE_LIKE.search, parts)) and not is_plain)
        is_named_so = all(part_name(key, part) in tensors for part in parts)
        if codes and is_scaled and is_named_so:
            reason = _mlx(parts) or _reason(part_name(key, codes), parts[codes], section)
            found[key] = Opaque({codes: parts[codes], **parts}, section, reason)
    return found


def _are_codes(part: str, tensor: Node, section: Section | None) -> bool:
    kind = tensor.element_type
    if kind.is_integer and kind.bits < 64 and len(tensor.dimensions) > 1:
        return not _BUFFERS.search(part) and (bool(section) or WEIGHT in part.lower())
    return bool(section) and is_fp8_matrix(tensor)


def is_wide_float(tensor: Node) -> bool:
    return tensor.element_type.is_floating and tensor.element_type.bits > 8


def _mlx(parts: Mapping[str, Node]) -> str | None:
    """Say why a module is refused if MLX quantised it.

    MLX also renames and rearranges plain tensors, so its values alone would not be the model.
    """
    if "scales" in parts and WEIGHT in parts and parts[WEIGHT].element_type is PrimitiveType.U32:
        return "it is quantised by MLX, which is not read; start from the model that it was made of"
    return None


def _reason(name: str, codes: Node, section: Section | None) -> str:
    method = (section or {}).get("quant_method")
    if method is not None and str(method) not in SCHEMES:
        return f"{SECTION} says {brief(method)}, and only these are read: {' '.join(SCHEMES)}"
    if method in (None, fp8.METHOD) and is_fp8_matrix(codes):
        return missing_scales(name, codes)
    scheme = "any scheme" if method is None else f"any form of {method}"
    return (
        f"{brief(name)} is {codes.shape}, and the tensors beside it do not make {scheme} that is "
        f"read; if some are in another file, give the whole folder"
    )
