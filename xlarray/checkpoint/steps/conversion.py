"""The steps that change values, in their order.

Dequantising comes first, and casting or quantising last. In between, values are exact in f32, so no
weight is rounded twice.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.schemes.fp8 import Fp8
from xlarray.checkpoint.schemes.presets import Options, Preset
from xlarray.checkpoint.steps.casting import cast, rounded
from xlarray.checkpoint.steps.dequantization import dequantize, readable_weights
from xlarray.checkpoint.steps.quantization import quantize
from xlarray.checkpoint.tensors.checked import checked
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


@dataclass(frozen=True)
class Conversion:
    element_type: PrimitiveType | None
    saturate: bool
    preset: Preset | None  # to quantise to
    dequantizes: bool
    options: Options

    @property
    def for_components(self) -> Conversion:
        """They follow the model's type, but their loaders take no scheme of the model's."""
        return replace(self, preset=None)

    @property
    def source_block(self) -> tuple[int, int] | None:
        """A block is that of the result, or else it describes the source."""
        return None if self.preset else self.options.block

    def check(self, members: Sequence[Checkpoint]) -> None:
        """Refuse what would do nothing to a model or any of its components, or contradicts them."""
        if self.dequantizes and self.element_type and not self.element_type.is_floating:
            raise InvalidValueError(
                f"dequantised values need a floating type; got {self.element_type}"
            )
        if any(member.quantized_keys for member in members):
            for member in members if self.source_block else ():
                self._check_block(member)
        elif self.source_block:
            raise InvalidValueError("a block is given, but no weight is quantised")
        elif self.dequantizes:
            for member in members:  # which may have a better reason
                readable_weights(member)
            raise InvalidValueError("there is nothing to dequantise: no weight has scales")

    def restore(self, checkpoint: Checkpoint) -> Checkpoint:
        return dequantize(checkpoint) if self.dequantizes else checkpoint

    def finish(self, checkpoint: Checkpoint, kept: Collection[str] = ()) -> Checkpoint:
        """What is made of the stored tensors in `kept` is neither quantised nor cast."""
        if self.element_type:
            spared = set(checkpoint.made_of(kept))
            checkpoint = cast(checkpoint, self.element_type, self.saturate, spared)
        if not self.preset:
            return rounded(checkpoint, self.saturate)
        checkpoint = rounded(quantize(checkpoint, self.preset, kept, self.options), self.saturate)
        return checkpoint.changed({k: checked(k, one) for k, one in checkpoint.tensors.items()}, {})

    def _check_block(self, checkpoint: Checkpoint) -> None:
        """It replaces the one on record, without which the scales cannot be read."""
        for key, weight in checkpoint.tensors.items():
            if isinstance(weight, Fp8) and weight.block is None:
                raise InvalidValueError(
                    f"tensor {brief(key)} is {weight.codes.shape} with scales "
                    f"{weight.scales().shape}, so its blocks are not "
                    f"{'x'.join(map(str, self.source_block or ()))}; to change them, give "
                    f"--dequantize --quantize fp8"
                )
