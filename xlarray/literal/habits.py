"""Errors that name our equivalent when one of our arrays is used like NumPy's.

Each name is a descriptor of a base class. A `__getattr__` would do the same in fewer lines, but
Python 3.11 then looks up every attribute of the class, real ones too, on its slow path.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import numpy as np

from xlarray.errors import InvalidTypeError, InvalidValueError, MissingAttributeError

# What to write instead, for a Literal or an Array `x`.
COMMON_ADVICE = {
    "itemsize": "x.dtype.itemsize",
    "nbytes": "x.shape.byte_size",
    "ndim": "x.shape.rank",
    "numpy": "np.asarray(x)",
    "size": "math.prod(x.dimensions)",
} | {
    name: f"np.asarray(x).{name}()"
    for name in (
        *("all", "any", "argmax", "argmin", "item", "max", "mean", "min"),
        *("squeeze", "std", "sum", "tobytes", "tolist"),
    )
}
_LAZY_BINARY = ("add", "sub", "mul", "truediv")
_BINARY = (*_LAZY_BINARY, "floordiv", "mod", "pow", "matmul")
_OTHER_OPERATORS = ("lt", "le", "gt", "ge", "neg", "abs")
_LAZY_OPERATORS = {"__neg__", "__abs__"} | {
    f"__{prefix}{name}__" for prefix in ("", "r") for name in _LAZY_BINARY
}


class NumpyHabits:
    """A subclass maps NumPy's names to advice. `hasattr` and `dir(x)` do not see those names."""

    __slots__ = ()
    _noun: ClassVar[str]
    _advice: ClassVar[dict[str, str]]

    def __init_subclass__(cls) -> None:
        for name, instead in vars(cls).get("_advice", {}).items():
            message = f"{cls._noun} has no {name!r}; for {cls._noun} x, use {instead}"
            setattr(cls, name, _Missing(message))

    def __bool__(self: Any) -> bool:
        """As in NumPy, only an array of one element is true or false."""
        if not self.shape.is_array or math.prod(self.dimensions) != 1:
            raise InvalidValueError(
                f"only {self._noun} of one element is true or false, and this is "
                f"{self.shape.without_layout()}; use np.asarray(x).any(), np.asarray(x).all() or "
                f"x is not None"
            )
        return bool(np.asarray(self).item())

    def __len__(self: Any) -> int:
        if not self.dimensions:
            raise InvalidTypeError(f"{self.shape.without_layout()} has no first axis")
        return int(self.dimensions[0])

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in self._advice]


class _Missing:
    def __init__(self, message: str) -> None:
        self.__doc__ = message

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise MissingAttributeError(self.__doc__)


def _operator(name: str) -> Callable[..., object]:
    def refuse(self: NumpyHabits, other: object = 0) -> object:
        # A lazy array gets its turn, and so does NumPy's, which reads ours through `__array__`.
        if name in _LAZY_OPERATORS and isinstance(other, LazyHabits):
            return NotImplemented
        if isinstance(other, NumpyHabits) or type(other) in (bool, int, float, complex):
            way = "xl.lazy(x) or np.asarray(x)" if name in _LAZY_OPERATORS else "np.asarray(x)"
            lacks = "no such operator" if isinstance(self, LazyHabits) else "no arithmetic or order"
            raise InvalidTypeError(
                f"{self._noun} has {lacks}; for {self._noun} x, compute with {way}"
            )
        return NotImplemented

    refuse.__name__ = name
    return refuse


for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHER_OPERATORS):
    setattr(NumpyHabits, f"__{_name}__", _operator(f"__{_name}__"))


class LiteralHabits(NumpyHabits):
    __slots__ = ()
    _noun = "a Literal"
    _advice = COMMON_ADVICE | {
        "T": "x.transpose(range(x.shape.rank)[::-1])",
        "astype": "x.convert(element_type)",
        "copy": "xl.asliteral(x, copy=True)",
        "flatten": "x.reshape([-1])",
        "ravel": "x.reshape([-1])",
        "strides": "xl.algebra.byte_strides(x.shape)",
        "to": "x.convert(element_type)",
        "view": "x.bitcast_convert(element_type)",
    }


class LazyHabits(NumpyHabits):
    __slots__ = ()
    _noun = "a Lazy"
    _advice = COMMON_ADVICE | {
        "astype": "x.convert(element_type)",
        "copy": "x.compute()",
        "flatten": "x.reshape([-1])",
        "ravel": "x.reshape([-1])",
        "to": "x.convert(element_type)",
    }
