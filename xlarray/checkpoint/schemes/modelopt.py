"""NVIDIA ModelOpt's FP8 and NVFP4. Its scales, the global one too, are multiplied by."""

from collections.abc import Iterable

from xlarray.checkpoint.schemes.scaled import Scaled, fp4_structure
from xlarray.checkpoint.schemes.weights import SECTION, WEIGHT, Structure, Weight
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import reshaped

_SMOOTHING = "pre_quant_scale"


def check_not_smoothed(weight: Weight) -> None:
    if _SMOOTHING in weight.parts:
        raise InvalidValueError(
            f"its inputs are multiplied by {_SMOOTHING} first, which a plain weight cannot say"
        )


class ModelOptFp4(Weight):
    REQUIRED = WEIGHT, "weight_scale", "weight_scale_2"
    OPTIONAL = _SMOOTHING, "comfy_quant"

    def interpret(self) -> Structure:
        if self.section is None:  # other tools use these names for another order of nibbles
            raise InvalidValueError(
                f"it is NVFP4, which is read only if {SECTION} or hf_quant_config.json says that "
                f"ModelOpt wrote it"
            )
        check_not_smoothed(self)
        scales, multiplier = self.parts["weight_scale"], self.parts["weight_scale_2"]
        return fp4_structure(self, 16, scales, multiplier=multiplier)


class ModelOptFp8(Scaled):
    REQUIRED = WEIGHT, "weight_scale"
    OPTIONAL = (_SMOOTHING,)

    def declared_blocks(self) -> Iterable[tuple[int, int]]:
        return [(128, 128)] if len(self.parts["weight_scale"].dimensions) == 4 else []

    def scales(self) -> Node:
        """Those of square blocks have an axis of size 1 after each of theirs."""
        scales = self.parts["weight_scale"]
        if scales.dimensions[1::2] == (1, 1) and len(self.codes.dimensions) == 2:
            return reshaped(scales, scales.dimensions[::2])
        return scales

    def interpret(self) -> Structure:
        check_not_smoothed(self)
        structure = super().interpret()
        if self.scales() is self.parts["weight_scale"]:
            return structure
        axes = structure.axes["weight_scale"]
        axes = tuple(axis and axis._replace(number=2 * axis.number) for axis in axes)
        return structure._replace(axes={**structure.axes, "weight_scale": axes})
