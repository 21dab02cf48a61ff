"""What a Literal answers when it is used like a NumPy array: an error that names our way.

Each name is a descriptor of a base class. A `__getattr__` would do the same in fewer lines, but
Python 3.11 then looks up every attribute of the class, real ones too, on its slow path.
"""

from collections.abc import Callable
from typing import NoReturn

from xlarray.errors import InvalidTypeError, MissingAttributeError

# What to write instead, for a literal `x`.
ADVICE = {
    "T": "x.transpose(range(x.shape.rank)[::-1])",
    "astype": "x.convert(element_type)",
    "copy": "xl.asliteral(x, copy=True)",
    "flatten": "x.reshape([-1])",
    "itemsize": "x.dtype.itemsize",
    "nbytes": "x.shape.byte_size",
    "ndim": "x.shape.rank",
    "numpy": "np.asarray(x)",
    "ravel": "x.reshape([-1])",
    "size": "math.prod(x.dimensions)",
    "strides": "xl.algebra.byte_strides(x.shape)",
    "to": "x.convert(element_type)",
    "view": "x.bitcast_convert(element_type)",
} | {
    name: f"np.asarray(x).{name}()"
    for name in (
        *("all", "any", "argmax", "argmin", "item", "max", "mean", "min"),
        *("squeeze", "std", "sum", "tobytes", "tolist"),
    )
}
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHER_OPERATORS = ("lt", "le", "gt", "ge", "neg", "abs")


class NumpyHabits:
    """The base of Literal. To `hasattr` and to `dir(x)`, the names in `ADVICE` do not exist."""

    __slots__ = ()

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in ADVICE]


class _Missing:
    def __init__(self, name: str) -> None:
        self.__doc__ = f"a Literal has no {name!r}; for a literal x, use {ADVICE[name]}"

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise MissingAttributeError(self.__doc__)


def _operator(name: str) -> Callable[..., object]:
    def refuse(self: NumpyHabits, other: object = 0) -> object:
        # A NumPy array gets its turn, and reads the literal through `__array__`.
        if isinstance(other, NumpyHabits) or type(other) in (bool, int, float, complex):
            raise InvalidTypeError(
                "a Literal has no arithmetic or order; for a literal x, compute with np.asarray(x)"
            )
        return NotImplemented

    refuse.__name__ = name
    return refuse


for _name in ADVICE:
    setattr(NumpyHabits, _name, _Missing(_name))
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHER_OPERATORS):
    setattr(NumpyHabits, f"__{_name}__", _operator(f"__{_name}__"))
