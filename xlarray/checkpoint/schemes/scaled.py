"""A weight that is codes, times a scale for each block of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from xlarray.checkpoint.checkpoint import CONFIG
from xlarray.checkpoint.naming import naming_tensor
from xlarray.checkpoint.tensors.base import Access, Tensor, Window, allocate_block, dense_view
from xlarray.checkpoint.tensors.derived import Transposed
from xlarray.checkpoint.tensors.encoded import Encoder, Plane
from xlarray.checkpoint.tensors.quantized import Quantized
from xlarray.engine.blocks import Source
from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import convert_bits
from xlarray.engine.scaling import Dequantizer, Quantizer, covering
from xlarray.errors import InvalidValueError
from xlarray.literal.quantization import block_extents, scale_dimensions
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

BLOCK = "weight_block_size"
# The names of scales, from the weight's name and its module's. We write the first.
PATTERNS = (
    "{weight}_scale_inv",
    "{weight}_scale",
    "{module}.scale",
    "{module}.qscale_weight",
    "{module}.scale_weight",
)
_F32 = PrimitiveType.F32


def scale_name(weight: str, pattern: str = PATTERNS[0]) -> str:
    if "{module}" in pattern and not weight.endswith(".weight"):
        pattern = PATTERNS[0]
    return pattern.format(weight=weight, module=weight.removesuffix(".weight"))


@dataclass(frozen=True)
class Scaled(Quantized):
    codes: Tensor
    scales: Tensor
    # An extent for each axis, or None where one scale serves the whole axis however it is cut.
    # There is no block if the dimensions fit none that is known.
    block: tuple[int | None, ...] | None
    pattern: str = PATTERNS[0]
    has_exponent_bytes: bool = False  # then u8 scales are f8e8m0fnu
    is_turned: bool = False  # then its block is no longer the one that the config gives

    def __post_init__(self) -> None:
        vars(self)["dimensions"] = self.codes.dimensions

    @classmethod
    def encoding(cls, encoder: ScalingEncoder, block: tuple[int, ...]) -> Scaled:
        dimensions, rank = encoder.source.dimensions, len(encoder.block)
        scales = Shape(encoder.scale_type, scale_dimensions(dimensions, encoder.block), None)
        return cls(
            Plane(encoder, 0, Shape(encoder.code_type, dimensions, None), encoder.block),
            Plane(encoder, 1, scales, (1,) * rank),
            block,
        )

    @property
    def inputs(self) -> tuple[Tensor, Tensor]:
        return self.codes, self.scales

    @property
    def access(self) -> Access:
        return self.codes.access._replace(element_bytes=_F32._format.size)

    @property
    def has_known_blocks(self) -> bool:
        return self.block is not None

    def planes(self, name: str) -> dict[str, Tensor]:
        return {name: self.codes, scale_name(name, self.pattern): self.scales}

    def describe(self, key: str) -> str:
        return f"its scales are {brief(scale_name(key, self.pattern))}"

    def check_readable(self, key: str) -> None:
        if not self.codes.element_type.is_floating:
            raise InvalidValueError(f"it is {self.codes.element_type}, and only fp8 is dequantised")
        if not (self.scales.element_type.is_floating or self._has_bytes):
            raise InvalidValueError(
                f"its scales are {self.scales.element_type}, but scales are floats, "
                f'or u8 if scale_fmt is "ue8m0"'
            )
        self._known_block(key)

    def transposed(self, key: str) -> Scaled:
        block = self._known_block(key)[::-1]
        codes, scales = Transposed(self.codes), Transposed(self.scales)
        return replace(self, codes=codes, scales=scales, block=block, is_turned=block != self.block)

    def block_extents(self, key: str, axis: int) -> dict[str, int]:
        extent = self._known_block(key)[axis]
        return {} if extent is None else {scale_name(key, self.pattern): extent}

    def read(
        self, box: Box, element_type: PrimitiveType | None = None, saturate: bool = False
    ) -> Buffer:
        block = block_extents(self.block, self.dimensions)
        values = dense_view(element_type or _F32, box.dimensions)
        target = allocate_block(box.size * values.format.size)
        codes, scales = self.codes.read(box), self._read_scales(covering(box, block))
        Dequantizer(self.codes.element_type._format, block, saturate).tile(
            box, codes, scales, values, target
        )
        return target

    @property
    def _has_bytes(self) -> bool:
        return self.has_exponent_bytes and self.scales.element_type is PrimitiveType.U8

    def _read_scales(self, box: Box) -> Buffer:
        """As f32."""
        if math.prod(self.scales.dimensions) == 1:
            box = Box.whole(self.scales.dimensions)  # the one scale may have any rank
        if not self._has_bytes:
            return self.scales.read(box, _F32)
        exponents = np.asarray(self.scales.read(box))
        return Buffer.borrow(convert_bits(exponents, PrimitiveType.F8E8M0FNU._format, _F32._format))

    def _known_block(self, key: str) -> tuple[int | None, ...]:
        if self.block is None:
            raise InvalidValueError(
                f"it is {self.codes.shape}, and its scales {brief(scale_name(key, self.pattern))} "
                f"are {self.scales.shape}, which does not fit {BLOCK} in {CONFIG}; without that, "
                f"blocks are 128x128, and `convert --block` records another size"
            )
        return self.block


@dataclass(frozen=True, eq=False)
class ScalingEncoder(Encoder):
    """The arithmetic of `xl.quantize`. Scales that are powers of two are rounded up."""

    key: str
    source: Tensor
    block: tuple[int, ...]
    code_type: PrimitiveType
    scale_type: PrimitiveType

    def encode(self, box: Box) -> list[Window]:
        values = self.values(box)
        working = values.view.format
        codes = Window.dense(box, self.code_type, allocate_block(box.size))
        place = covering(box, self.block)
        scales = np.zeros(place.dimensions, np.float32)
        rounding = None if self.scale_type is _F32 else "ceil"
        Quantizer(working, self.code_type._format, self.block, rounding).run(
            Source(values.view, values.buffer, working), codes.view, codes.buffer, scales
        )
        if (spoilt := np.isnan(scales)).any():
            corner = (np.argwhere(spoilt)[0] + place.start) * self.block
            with naming_tensor(self.key):
                raise InvalidValueError(
                    f"the block at {corner.tolist()} holds NaN or infinity, which would spoil "
                    f"all of it; --keep leaves a tensor unquantised"
                )
        stored = convert_bits(scales.ravel(), _F32._format, self.scale_type._format)
        return [codes, Window.dense(place, self.scale_type, Buffer.borrow(stored))]
