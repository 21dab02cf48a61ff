"""Writes llm-compressor's presets that need no calibration data, with its names and shapes."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xlarray.checkpoint.schemes.compressed_tensors import METHOD
from xlarray.checkpoint.schemes.compressed_tensors.reading import (
    GLOBAL_SCALE,
    SIZES,
    ZERO_POINTS,
    ByteCodes,
    PackedFp4,
    PackedIntegers,
)
from xlarray.checkpoint.schemes.encoding import Encoding, GlobalScale, ScalingEncoder
from xlarray.checkpoint.schemes.packed import WORD, integer_codes
from xlarray.checkpoint.schemes.presets import (
    SQUARE_BLOCKS,
    Extents,
    Options,
    Preset,
    Request,
    checked_block,
    partial_group,
    refuse_scale_format,
)
from xlarray.checkpoint.schemes.scaled import FP4
from xlarray.checkpoint.schemes.weights import Section, Weight
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node, Source
from xlarray.kernels.formats import Kind
from xlarray.kernels.scaling.codecs import Codes, ScaleRule
from xlarray.shape.element_types import PrimitiveType, format_of

_FP8, _S8, _U8 = PrimitiveType.F8E4M3FN, PrimitiveType.S8, PrimitiveType.U8
_MODEL_TYPES = PrimitiveType.BF16, PrimitiveType.F16
_GROUPS = (1, 128), (1, 64), (1, 32), (1, 16), (1, 8)
_GROUP_STEP, _WIDEST_GROUP = 8, 1 << 16


class CodeStorage(NamedTuple):
    kind: type[Weight]
    code_type: PrimitiveType  # of the tensor


class Scales(NamedTuple):
    """A preset uses these rules to make and store scales that do not have the model's type."""

    rule: ScaleRule
    element_type: PrimitiveType
    torch_name: str


def _exponents(rounding: str) -> Scales:
    return Scales(ScaleRule(format_of(PrimitiveType.F8E8M0FNU), rounding), _U8, "torch.uint8")


@dataclass(frozen=True)
class CompressedTensors(Preset):
    name: str
    format: str
    codes: Codes
    storage: CodeStorage
    strategy: str  # what shares a scale: a "channel", a "group", a "tensor_group" or a "block"
    block: Extents | None = None
    activations: str | None = None  # the strategy by which a server quantises them, if it does
    scales: Scales | None = None

    method = METHOD

    def quantize(self, request: Request) -> tuple[dict[str, Weight], Section]:
        block = self.block_for(request.options)
        section, shared = self._section(request, block), self._global_scales(request)
        weights = {}
        for key, tensor in request.tensors.items():
            encoding = self._encoding(request.types[key])
            encoder = ScalingEncoder(tensor, key, encoding, block or (None,), shared.get(key))
            names = *self.storage.kind.REQUIRED[:2], ZERO_POINTS
            parts = dict(zip(names, encoder.planes(), strict=False))
            if SIZES in self.storage.kind.REQUIRED:
                parts[SIZES] = Source.of_numbers(np.array(tensor.dimensions, np.int64))
            if key in shared:
                parts[GLOBAL_SCALE] = shared[key]
            weights[key] = self.storage.kind(parts, section)
        return weights, section

    @property
    def other_blocks(self) -> Sequence[Extents]:
        if self.strategy == "block":
            return SQUARE_BLOCKS
        return _GROUPS if self.block and not self.scales else ()

    def block_for(self, options: Options) -> Extents | None:
        refuse_scale_format(options)
        block = options.block or self.block
        if self.strategy == "block" and block:
            return checked_block(block)
        if (self.scales or not self.block) and block != self.block:
            own = f"groups of {self.block[1]}" if self.block else "a scale for each row"
            raise InvalidValueError(f"{self.name} always has {own}, so it takes no --block")
        if block:
            height, width = block
            if height != 1 or width % _GROUP_STEP or width > _WIDEST_GROUP:
                raise InvalidValueError(
                    f"{self.name} has groups within a row, of a multiple of {_GROUP_STEP} up to "
                    f"{_WIDEST_GROUP:,}, as in --block 1x64; got {height}x{width}"
                )
        return block

    def misfit(self, tensors: Mapping[str, Node], options: Options) -> str | None:
        block = self.block_for(options)
        return partial_group(tensors, block[1]) if block and self.strategy != "block" else None

    def _encoding(self, model_type: PrimitiveType) -> Encoding:
        if self.scales:
            rule, scale_type, _ = self.scales
        else:
            scale_type = model_type if model_type in _MODEL_TYPES else PrimitiveType.F32
            rule = ScaleRule(format_of(scale_type), is_full_range=self._is_integer)
        return Encoding(self.codes, rule, self.storage.code_type, scale_type)

    def _global_scales(self, request: Request) -> Mapping[str, GlobalScale]:
        """Make NVFP4's global scales. Weights that a server fuses into one matrix share one."""
        if self.strategy != "tensor_group" or not self.scales:
            return {}
        reach = self.codes.format.largest_value * self.scales.rule.format.largest_value
        found: dict[str, GlobalScale] = {}
        for keys in request.fused:
            found |= dict.fromkeys(keys, GlobalScale({k: request.tensors[k] for k in keys}, reach))
        return found

    @property
    def _is_integer(self) -> bool:
        return self.codes.format.kind is Kind.SIGNED

    def _section(self, request: Request, block: Extents | None) -> Section:
        common: dict[str, Any] = {
            "num_bits": self.codes.format.bits,
            "type": "int" if self._is_integer else "float",
            "symmetric": not self.codes.has_zero_points,
            **({"scale_dtype": self.scales.torch_name} if self.scales else {}),
        }
        width = block[1] if block else None
        weights = common | {"strategy": self.strategy, "dynamic": False, "group_size": width}
        if self.strategy == "block" and block:
            weights |= {"group_size": None, "block_structure": list(block)}
        inputs = common | {"strategy": self.activations, "dynamic": True, "group_size": width}
        group = {
            "targets": ["Linear"],
            "format": self.format,
            "weights": weights,
            "input_activations": inputs if self.activations else None,
            "output_activations": None,
        }
        subtrees = [rf"re:{re.escape(name)}(\.|$)" for name in request.spared_subtrees]
        return {
            "quant_method": METHOD,
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {self.name.upper(): group},
            "ignore": [*request.spared_modules, *subtrees],
            "kv_cache_scheme": None,
        }


_FLOATS, _BYTES = CodeStorage(ByteCodes, _FP8), CodeStorage(ByteCodes, _S8)
_WORDS, _NIBBLES = CodeStorage(PackedIntegers, WORD), CodeStorage(PackedFp4, _U8)
_INT4, _INT8 = integer_codes(4, is_offset=True), integer_codes(8, is_offset=True)
_PACKED_INTEGERS = functools.partial(
    CompressedTensors, format="pack-quantized", storage=_WORDS, strategy="group", block=(1, 128)
)
_FP8_CODES = functools.partial(
    CompressedTensors, format="float-quantized", codes=Codes(format_of(_FP8)), storage=_FLOATS
)
_FP4_CODES = functools.partial(CompressedTensors, codes=FP4, storage=_NIBBLES)

PRESETS = (
    _FP8_CODES("fp8_dynamic", strategy="channel", activations="token"),
    _FP8_CODES("fp8_block", strategy="block", block=(128, 128), activations="group"),
    CompressedTensors(
        "w8a8", "int-quantized", Codes(format_of(_S8)), _BYTES, "channel", activations="token"
    ),
    _PACKED_INTEGERS("w8a16", codes=_INT8),
    _PACKED_INTEGERS("w4a16", codes=_INT4),
    _PACKED_INTEGERS("w4a16_asym", codes=_INT4._replace(has_zero_points=True)),
    _FP4_CODES(
        "nvfp4a16",
        format="nvfp4-pack-quantized",
        strategy="tensor_group",
        block=(1, 16),
        scales=Scales(ScaleRule(format_of(_FP8)), _FP8, "torch.float8_e4m3fn"),
    ),
    _FP4_CODES(
        "mxfp4a16",
        format="mxfp4-pack-quantized",
        strategy="group",
        block=(1, 32),
        scales=_exponents("nearest"),
    ),
    _FP8_CODES(
        "mxfp8",
        format="mxfp8-quantized",
        strategy="group",
        block=(1, 32),
        activations="group",
        scales=_exponents("ceil"),
    ),
)
