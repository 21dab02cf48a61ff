"""A tensor that is copied into a quantised model, and refuses to bring a NaN along.

The encoders refuse one too, so a model that has diverged is noticed wherever its NaN lies.
"""

from dataclasses import dataclass

import numpy as np

from xlarray.checkpoint.casts import has_overflowed
from xlarray.checkpoint.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import pieces_of
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Derived, Node
from xlarray.graph.sinks.counting import Range, tallied
from xlarray.naming import naming_tensor
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

_PARAMETERS = "weight", "bias"  # any other tensor may be a mask or a bound, and so be infinite


def checked(name: str, tensor: Node) -> Node:
    """Wrap a tensor of plain floats, and give any other as it is."""
    if isinstance(tensor, Quantized) or not tensor.element_type.is_floating:
        return tensor
    return _Checked(tensor, name, name.rpartition(".")[2] in _PARAMETERS)


@dataclass(frozen=True, eq=False)
class _Checked(Derived):
    name: str
    must_be_finite: bool

    @property
    def stored_bits(self) -> int:
        return self.source.stored_bits

    def part(self, box: Box, band: Band) -> Node:
        values, findings = band.fetch(self.source, box), band.found

        def review(count: int) -> None:
            # A cast that has overflowed says so itself, with its remedy.
            if count and not has_overflowed(findings):
                self._refuse(values, box.start)

        bad = Range.not_finite if self.must_be_finite else Range.of_nans
        return tallied(values, (bad(self.format),), band, review)

    def _refuse(self, values: Node, start: tuple[int, ...]) -> None:
        for box, numbers in pieces_of(values, PrimitiveType.F64):
            is_bad = ~np.isfinite(numbers) if self.must_be_finite else np.isnan(numbers)
            for at in np.argwhere(is_bad):
                index = box.moved_by(start).moved_by(tuple(at.tolist())).start
                with naming_tensor(self.name):
                    raise InvalidValueError(
                        f"it holds {numbers[tuple(at)]} at {list(index)}, so the model is damaged; "
                        f"quantise an earlier checkpoint, or leave it out with --except"
                    )
