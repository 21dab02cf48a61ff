"""The block-fp8 convention of DeepSeek and Hugging Face.

`weight` holds f8e4m3fn codes. Despite its name, `weight_scale_inv` holds what each block's codes
are multiplied by. `quantization_config` gives the block, and lists the modules that are left alone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.schemes.base import SECTION, Options, Scheme, Section
from xlarray.checkpoint.schemes.scaled import BLOCK, PATTERNS, Scaled, ScalingEncoder, scale_name
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.checkpoint.tensors.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.literal.quantization import block_extents, scale_dimensions
from xlarray.shape.arguments import MAX_SIZE, brief
from xlarray.shape.element_types import PrimitiveType

_CODE = PrimitiveType.F8E4M3FN
_SCALE_TYPES = {"float": PrimitiveType.F32, "ue8m0": PrimitiveType.F8E8M0FNU}
_DEFAULT_BLOCK = 128, 128
_MOST_BLOCK_ELEMENTS = 1 << 22
_UNCONVERTED = "modules_to_not_convert"
_MODULE_LISTS = _UNCONVERTED, "ignored_layers"  # loaders take either


class BlockFp8(Scheme):
    def may_be_in(self, tensors: Mapping[str, Tensor]) -> bool:
        return any(map(self.is_codes, tensors.values())) or bool(_scale_patterns(tensors))

    def is_codes(self, tensor: Tensor) -> bool:
        return tensor.element_type.is_floating and tensor.element_type.bits <= 8

    def find(
        self, tensors: Mapping[str, Tensor], section: Section | None, options: Options
    ) -> tuple[dict[str, Quantized], Section | None]:
        patterns = _scale_patterns(tensors)
        has_fp8 = bool(patterns) and any(map(self.is_codes, tensors.values()))
        if options.block and (section is not None or has_fp8):
            section = _with_block(section, options.block)
        if not patterns:
            return {}, section
        declared = options.block or _declared_block(section or {})
        has_exponent_bytes = (section or {}).get("scale_fmt") == "ue8m0"
        weights: dict[str, Quantized] = {}
        for key, pattern in patterns.items():
            codes, scales = tensors[key], tensors[scale_name(key, pattern)]
            block = _block(codes.dimensions, scales.dimensions, declared)
            weights[key] = Scaled(codes, scales, block, pattern, has_exponent_bytes)
        return weights, section

    def check_options(self, checkpoint: Checkpoint, options: Options) -> None:
        """A block replaces the one on record, without which the scales cannot be read."""
        if not options.block:
            return
        for key, weight in checkpoint.tensors.items():
            if isinstance(weight, Scaled) and weight.block is None and self.is_codes(weight.codes):
                rows, columns = options.block
                raise InvalidValueError(
                    f"tensor {brief(key)} is {weight.codes.shape} with scales "
                    f"{weight.scales.shape}, so its blocks are not {rows}x{columns}; to change "
                    f"them, dequantise and quantise again"
                )

    def check_readable(self, checkpoint: Checkpoint) -> None:
        section = checkpoint.quantization or {}
        if (method := section.get("quant_method", "fp8")) != "fp8":
            raise InvalidValueError(f"only fp8 is dequantised, and {SECTION} says {brief(method)}")
        if (scale_format := section.get("scale_fmt")) not in (None, *_SCALE_TYPES):
            raise _unknown_format(scale_format)
        for key, tensor in checkpoint.tensors.items():
            is_matrix = tensor.element_type.is_signed and len(tensor.dimensions) > 1
            if self.is_codes(tensor) and is_matrix and key not in checkpoint.quantized_keys:
                raise InvalidValueError(
                    f"tensor {brief(key)} is {tensor.element_type}, but its scales "
                    f"{brief(scale_name(key))} are missing; if they are in another file, give the "
                    f"whole folder"
                )

    def quantize(
        self, checkpoint: Checkpoint, keys: Collection[str], options: Options
    ) -> Checkpoint:
        block, scale_format = options.block or _DEFAULT_BLOCK, options.scale_format or "float"
        if not isinstance(scale_format, str) or scale_format not in _SCALE_TYPES:
            raise _unknown_format(scale_format)
        if block[0] * block[1] > _MOST_BLOCK_ELEMENTS:
            raise InvalidValueError(
                f"a block has at most {_MOST_BLOCK_ELEMENTS:,} elements; got {block}"
            )
        weights, actions = {}, {}
        for key in keys:
            source = checkpoint.tensors[key]
            extents = block_extents(block, source.dimensions)
            encoder = ScalingEncoder(key, source, extents, _CODE, _SCALE_TYPES[scale_format])
            weights[key] = Scaled.encoding(encoder, block)
            actions[key] = f"quantise to {_CODE} with scales {weights[key].scales.shape}"
        section = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            BLOCK: list(block),
            **({} if scale_format == "float" else {"scale_fmt": scale_format}),
            _UNCONVERTED: _unconverted_modules(checkpoint, weights),
        }
        return replace(checkpoint.changed(weights, actions), quantization=section)

    def renamed(self, section: Section, names: Mapping[str, str]) -> Section:
        modules = {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in names.items()}
        lists = {key: section[key] for key in _MODULE_LISTS if isinstance(section.get(key), list)}
        changes = {key: [modules.get(str(m)) or m for m in listed] for key, listed in lists.items()}
        return {**section, **changes}

    def final_section(self, checkpoint: Checkpoint) -> Section | None:
        """The config has one block for all weights, which transposing may have turned."""
        weights = [weight for weight in checkpoint.tensors.values() if isinstance(weight, Scaled)]
        weights = [weight for weight in weights if weight.block and None not in weight.block]
        if not any(weight.is_turned for weight in weights):
            return checkpoint.quantization
        blocks = {weight.block[-2:] for weight in weights if weight.block}
        if len(blocks) > 1:
            raise InvalidValueError(
                "the blocks are not square, and a checkpoint has one size of block; "
                "transpose all of its quantised weights or none"
            )
        return _with_block(checkpoint.quantization, blocks.pop())


def _scale_patterns(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """How the scales of each quantised weight are named."""
    patterns, taken = {}, set()
    for key, tensor in tensors.items():
        # Weights of fewer bits may be packed in wider integers.
        if tensor.element_type.bits <= 8 or tensor.element_type.is_integer:
            present = (pattern for pattern in PATTERNS if scale_name(key, pattern) in tensors)
            if pattern := next(present, None):
                patterns[key] = pattern
                taken.add(scale_name(key, pattern))
    return {key: pattern for key, pattern in patterns.items() if key not in taken}


def _declared_block(section: Section) -> tuple[int, int] | None:
    match section.get(BLOCK, list(_DEFAULT_BLOCK)):
        case None:
            return None
        case [int(rows), int(columns)] if 0 < min(rows, columns) <= max(rows, columns) <= MAX_SIZE:
            return rows, columns
    raise InvalidValueError(f"{BLOCK} must be two positive integers; got {brief(section[BLOCK])}")


def _block(
    dimensions: tuple[int, ...], counts: tuple[int, ...], declared: tuple[int, int] | None
) -> tuple[int | None, ...] | None:
    """The one that gives so many scales."""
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


def _with_block(section: Section | None, block: Iterable[int | None]) -> Section:
    return {**(section or {"quant_method": "fp8"}), BLOCK: list(block)}


def _unconverted_modules(checkpoint: Checkpoint, quantized: Collection[str]) -> list[str]:
    # Loaders take an entry as a prefix too, so none may name a parent of a quantised module.
    names = map(checkpoint.name_of, quantized)
    parents = {name[:at] for name in names for at, letter in enumerate(name) if letter == "."}
    # A head that shares the embedding has no tensor of its own, but is a linear module.
    modules = {"lm_head"}
    for key, tensor in checkpoint.tensors.items():
        name = checkpoint.name_of(key)
        if key not in quantized and (name.endswith(".weight") or len(tensor.dimensions) > 1):
            modules.add(name.rpartition(".")[0])
    return sorted(modules - parents - {""})


def _unknown_format(scale_format: object) -> InvalidValueError:
    return InvalidValueError(f'scale_fmt is "float" or "ue8m0"; got {brief(scale_format)}')
