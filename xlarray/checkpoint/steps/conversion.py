"""The steps that change values, in their order: dequantise, then cast, then quantise."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.schemes import quantized_weights, scheme_of
from xlarray.checkpoint.schemes.base import Options, Scheme
from xlarray.checkpoint.steps.casting import cast
from xlarray.checkpoint.steps.quantization import dequantize, quantizable, quantize
from xlarray.errors import InvalidValueError
from xlarray.shape.element_types import PrimitiveType


@dataclass(frozen=True)
class Conversion:
    element_type: PrimitiveType | None
    saturate: bool
    scheme: Scheme | None  # to quantise to
    dequantizes: bool
    options: Options

    @property
    def for_components(self) -> Conversion:
        """They follow the model's type, but their loaders take no scheme of the model's."""
        return replace(self, scheme=None)

    def check(self, members: Sequence[Checkpoint]) -> None:
        """Refuse what would do nothing to a model or any of its components."""
        if any(member.quantized_keys for member in members):
            return
        if self.options.block and not self.scheme:
            raise InvalidValueError("a block is given, but no weight is quantised")
        if self.dequantizes:
            for member in members:  # which may have a better reason
                scheme_of(member.quantization).check_readable(member)
            raise InvalidValueError("there is nothing to dequantise: no weight has scales")

    def apply(self, checkpoint: Checkpoint, kept: Collection[str] = ()) -> Checkpoint:
        """The weights in `kept` are not quantised. No weight is rounded twice."""
        if not self.scheme:
            scheme_of(checkpoint.quantization).check_options(checkpoint, self.options)
        restored = quantized_weights(checkpoint) if self.dequantizes else {}
        if self.dequantizes:
            checkpoint = dequantize(checkpoint, self.element_type, self.saturate)
        linear = quantizable(checkpoint, kept) if self.scheme else {}
        if self.element_type:
            spared = restored.keys() | linear.keys()
            checkpoint = cast(checkpoint, self.element_type, self.saturate, spared)
        if self.scheme:
            checkpoint = quantize(checkpoint, self.scheme, linear, self.options)
        return checkpoint
