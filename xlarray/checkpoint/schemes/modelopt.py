"""Reads NVIDIA ModelOpt's FP8 and NVFP4. Codes are multiplied by all scales, the global one too."""

from collections.abc import Iterable

from xlarray.checkpoint.schemes.scaled import Scaled, fp4_structure
from xlarray.checkpoint.schemes.weights import (
    SECTION,
    WEIGHT,
    Axis,
    Structure,
    Weight,
    fits_columns,
    with_scaled_columns,
)
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import reshaped

SMOOTHING = "pre_quant_scale"


def smoothed(weight: Weight, structure: Structure) -> Structure:
    """Fold into a weight's columns the vector by which its module first multiplies its inputs."""
    if (factors := weight.parts.get(SMOOTHING)) is None:
        return structure
    weight.require(fits_columns(structure.values, factors), f"a {SMOOTHING} for each column")
    values = with_scaled_columns(structure.values, "multiply", factors)
    axes = {**structure.axes, SMOOTHING: (None, Axis(0, 1))}
    return structure._replace(values=values, axes=axes)


class ModelOptFp4(Weight):
    REQUIRED = WEIGHT, "weight_scale", "weight_scale_2"
    OPTIONAL = SMOOTHING, "comfy_quant"

    def interpret(self) -> Structure:
        if self.section is None:  # other tools use these names for another order of nibbles
            raise InvalidValueError(
                f"it is NVFP4, which is read only if {SECTION} or hf_quant_config.json says that "
                f"ModelOpt wrote it"
            )
        scales, multiplier = self.parts["weight_scale"], self.parts["weight_scale_2"]
        return smoothed(self, fp4_structure(self, 16, scales, multiplier=multiplier))


class ModelOptFp8(Scaled):
    REQUIRED = WEIGHT, "weight_scale"
    OPTIONAL = (SMOOTHING,)

    def declared_blocks(self) -> Iterable[tuple[int, int]]:
        return [(128, 128)] if len(self.parts["weight_scale"].dimensions) == 4 else []

    def scales(self) -> Node:
        """Return the scales. Those of square blocks are stored as [rows, 1, columns, 1]."""
        scales = self.parts["weight_scale"]
        if scales.dimensions[1::2] == (1, 1) and len(self.codes.dimensions) == 2:
            return reshaped(scales, scales.dimensions[::2])
        return scales

    def interpret(self) -> Structure:
        structure = smoothed(self, super().interpret())
        if self.scales() is self.parts["weight_scale"]:
            return structure
        axes = structure.axes["weight_scale"]
        axes = tuple(axis and axis._replace(number=2 * axis.number) for axis in axes)
        return structure._replace(axes={**structure.axes, "weight_scale": axes})
