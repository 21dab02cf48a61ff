"""A tensor that is copied into a quantised model, and refuses to bring a NaN along.

The encoders refuse one too, so a model that has diverged is noticed wherever its NaN lies.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from xlarray.checkpoint.naming import naming_tensor
from xlarray.checkpoint.tensors import counting
from xlarray.checkpoint.tensors.base import Access, Tensor, Window, read_numbers
from xlarray.checkpoint.tensors.cast import Cast
from xlarray.checkpoint.tensors.derived import Derived
from xlarray.checkpoint.tensors.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, format_of

_PARAMETERS = "weight", "bias"  # any other tensor may be a mask or a bound, and so be infinite


def checked(name: str, tensor: Tensor) -> Tensor:
    """Wrap a tensor of plain floats, and give any other as it is."""
    if isinstance(tensor, Quantized) or not tensor.element_type.is_floating:
        return tensor
    return _Checked(tensor, name.rpartition(".")[2] in _PARAMETERS, name)


@dataclass(frozen=True)
class _Checked(Derived):
    must_be_finite: bool
    name: str = field(compare=False)  # so that tied weights are still read once

    @property
    def access(self) -> Access:
        return self.source.access

    @property
    def stored_bits(self) -> int:
        return self.source.stored_bits

    def windows(self, box: Box) -> Iterator[Window]:
        block = self.source.read(box)
        count = counting.count_not_finite if self.must_be_finite else counting.count_nans
        # A cast that has overflowed says so itself, with its remedy.
        if count(block, format_of(self.element_type)) and not _has_overflowed(self.source):
            self._refuse(box)
        yield Window.dense(box, self.element_type, block)

    def _refuse(self, box: Box) -> None:
        values = read_numbers(self.source, PrimitiveType.F64, box)
        at = np.argwhere(~np.isfinite(values) if self.must_be_finite else np.isnan(values))[0]
        with naming_tensor(self.name):
            raise InvalidValueError(
                f"it holds {values[tuple(at)]} at {(at + box.start).astype(int).tolist()}, so the "
                f"model is damaged; quantise an earlier checkpoint, or leave it out with --except"
            )


def _has_overflowed(tensor: Tensor) -> bool:
    if isinstance(tensor, Cast) and tensor.overflows:
        return True
    return any(map(_has_overflowed, tensor.inputs))
