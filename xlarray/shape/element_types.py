"""The table of XLA's element types. Every fact about a type comes from its row."""

from __future__ import annotations

import importlib
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeAlias

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.kernels.formats import Format, Kind, Specials, complex_of, floating
from xlarray.shape.arguments import brief

if TYPE_CHECKING:
    import numpy as np  # imported where it is needed, since `xlarray shape` runs without it


def _signed(bits: int) -> Format:
    return Format(Kind.SIGNED, bits)


def _unsigned(bits: int) -> Format:
    return Format(Kind.UNSIGNED, bits)


class PrimitiveType(Enum):
    """A primitive type is an element type. `str()` gives XLA's name and `.value` its number in
    XLA's protos.

    `PrimitiveType(x)` takes either of those, a NumPy dtype, or the dtype's long name.

    >>> xl.PrimitiveType("bf16").bits, xl.PrimitiveType(np.float32)
    (16, PrimitiveType.F32)
    """

    # number, LiteralProto's field, NumPy's name, encoding, safetensors' name, DLPack's type code
    PRED = 1, 2, "bool", Format(Kind.BOOLEAN, 1), "BOOL", 6
    S1 = 30, 30, "int1", _signed(1)
    S2 = 26, 26, "int2", _signed(2)
    S4 = 21, 21, "int4", _signed(4)
    S8 = 2, 15, "int8", _signed(8), "I8", 0
    S16 = 3, 17, "int16", _signed(16), "I16", 0
    S32 = 4, 4, "int32", _signed(32), "I32", 0
    S64 = 5, 5, "int64", _signed(64), "I64", 0
    U1 = 31, 31, "uint1", _unsigned(1)
    U2 = 27, 27, "uint2", _unsigned(2)
    U4 = 22, 22, "uint4", _unsigned(4)
    U8 = 6, 3, "uint8", _unsigned(8), "U8", 1
    U16 = 7, 16, "uint16", _unsigned(16), "U16", 1
    U32 = 8, 6, "uint32", _unsigned(32), "U32", 1
    U64 = 9, 7, "uint64", _unsigned(64), "U64", 1
    F4E2M1FN = 32, 32, "float4_e2m1fn", floating(2, 1, Specials.NONE), "F4"
    F6E2M3FN = 36, 36, "float6_e2m3fn", floating(2, 3, Specials.NONE), "F6_E2M3"
    F6E3M2FN = 35, 35, "float6_e3m2fn", floating(3, 2, Specials.NONE), "F6_E3M2"
    F8E3M4 = 29, 29, "float8_e3m4", floating(3, 4), None, 7
    F8E4M3 = 28, 28, "float8_e4m3", floating(4, 3), None, 8
    F8E4M3B11FNUZ = 23, 23, "float8_e4m3b11fnuz", floating(4, 3, Specials.FNUZ, 11), None, 9
    F8E4M3FN = 20, 20, "float8_e4m3fn", floating(4, 3, Specials.FN), "F8_E4M3", 10
    F8E4M3FNUZ = 25, 25, "float8_e4m3fnuz", floating(4, 3, Specials.FNUZ, 8), "F8_E4M3FNUZ", 11
    F8E5M2 = 19, 19, "float8_e5m2", floating(5, 2), "F8_E5M2", 12
    F8E5M2FNUZ = 24, 24, "float8_e5m2fnuz", floating(5, 2, Specials.FNUZ, 16), "F8_E5M2FNUZ", 13
    F8E8M0FNU = 33, 33, "float8_e8m0fnu", floating(8, 0, Specials.FNU), "F8_E8M0", 14
    F16 = 10, 11, "float16", floating(5, 10), "F16", 2
    BF16 = 16, 13, "bfloat16", floating(8, 7), "BF16", 4
    F32 = 11, 8, "float32", floating(8, 23), "F32", 2
    F64 = 12, 9, "float64", floating(11, 52), "F64", 2
    C64 = 15, 12, "complex64", complex_of(floating(8, 23)), "C64", 5
    C128 = 18, 18, "complex128", complex_of(floating(11, 52)), None, 5
    TUPLE = 13
    OPAQUE = 14
    TOKEN = 17

    _proto_field: int
    _numpy_name: str | None
    _encoding: Format | None
    _safetensors_name: str | None
    _dlpack_code: int | None

    def __new__(
        cls,
        number: int,
        proto_field: int = 0,
        numpy_name: str | None = None,
        encoding: Format | None = None,
        safetensors_name: str | None = None,
        dlpack_code: int | None = None,
    ) -> PrimitiveType:
        element_type = object.__new__(cls)
        element_type._value_ = number
        element_type._proto_field = proto_field
        element_type._numpy_name = numpy_name
        element_type._encoding = encoding
        element_type._safetensors_name = safetensors_name
        element_type._dlpack_code = dlpack_code
        return element_type

    @classmethod
    def _missing_(cls, value: object) -> PrimitiveType:
        return primitive_type(value)

    # Enum's own hash is a Python call, and types are in the key of every cached plan.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name.lower()

    def __repr__(self) -> str:
        return f"PrimitiveType.{self.name}"

    @property
    def is_array(self) -> bool:
        """Tell whether arrays can hold it: all but tuple, opaque and token."""
        return self._encoding is not None

    @property
    def is_integer(self) -> bool:
        """Tell whether it is a signed or an unsigned integer; pred is neither."""
        return self.is_array and format_of(self).kind in (Kind.SIGNED, Kind.UNSIGNED)

    @property
    def is_floating(self) -> bool:
        """Tell whether it is a real floating-point type."""
        return self.is_array and format_of(self).kind is Kind.FLOAT

    @property
    def is_complex(self) -> bool:
        """Tell whether it is c64 or c128."""
        return self.is_array and format_of(self).kind is Kind.COMPLEX

    @property
    def is_signed(self) -> bool:
        """Tell whether it is a signed integer or a real float with a sign, which f8e8m0fnu
        lacks.
        """
        if self.is_floating:
            return bool(format_of(self).sign_bit)
        return self.is_array and format_of(self).kind is Kind.SIGNED

    @property
    def real_type(self) -> PrimitiveType:
        """Return the type of a complex number's parts. Any other array type is its own."""
        return next(
            element_type
            for element_type in ARRAY_TYPES
            if format_of(element_type) == format_of(self).part
        )

    @property
    def bits(self) -> int:
        """Return the bits of one value. Unless a layout packs them, fewer than 8 still take
        a byte.
        """
        return format_of(self).bits

    @property
    def dtype(self) -> np.dtype[Any]:
        """Return the NumPy dtype, which comes from ml_dtypes if NumPy has none."""
        import numpy as np

        if self._numpy_name is None:
            raise self._not_an_array_type()
        # ml_dtypes takes a second to import, so it waits until one of its types is asked for.
        home = np if hasattr(np, self._numpy_name) else importlib.import_module("ml_dtypes")
        scalar_type: type[np.generic] = getattr(home, self._numpy_name)
        return np.dtype(scalar_type)

    def _not_an_array_type(self) -> InvalidTypeError:
        return InvalidTypeError(f"{self} is not a type that an array can hold")


TypeLike: TypeAlias = "PrimitiveType | str | np.dtype[Any] | type"

ARRAY_TYPES = tuple(element_type for element_type in PrimitiveType if element_type.is_array)
BY_NUMBER = {element_type.value: element_type for element_type in PrimitiveType}
BY_XLA_NAME = {str(element_type): element_type for element_type in PrimitiveType}

_SPELLINGS: dict[object, PrimitiveType] = {
    element_type: element_type for element_type in PrimitiveType
}
_SPELLINGS.update(BY_XLA_NAME.items())
_SPELLINGS.update((element_type._numpy_name, element_type) for element_type in ARRAY_TYPES)


def format_of(element_type: PrimitiveType) -> Format:
    """Return how a type's bits encode a value, which is what the engine and the kernels use."""
    if element_type._encoding is None:
        raise element_type._not_an_array_type()
    return element_type._encoding


def primitive_type(spelling: object) -> PrimitiveType:
    """Resolve a user's spelling of a type. NumPy's short codes are refused: its "u8" differs."""
    if isinstance(spelling, (str, PrimitiveType)):
        if element_type := _SPELLINGS.get(spelling):
            return element_type
        names = " ".join(map(str, ARRAY_TYPES))
        raise InvalidValueError(f"no element type is named {brief(spelling)}; there are {names}")
    if type(spelling).__module__ == "torch" and type(spelling).__name__ == "dtype":
        # Its names are NumPy's, but for the types that pack several values into an element.
        if element_type := _SPELLINGS.get(str(spelling).removeprefix("torch.")):
            return element_type
        raise InvalidTypeError(f"XLA has no element type for {spelling}")
    import numpy as np

    if isinstance(spelling, np.dtype | type) or hasattr(spelling, "dtype"):
        try:
            dtype = np.dtype(spelling)
        except (TypeError, ValueError):
            pass
        else:
            # `dtype.name` is slow, and needed only for aliases such as longlong.
            if element_type := _SPELLINGS.get(dtype.type.__name__) or _SPELLINGS.get(dtype.name):
                return element_type
            raise InvalidTypeError(f"XLA has no element type for NumPy's {brief(dtype)}")
    raise InvalidTypeError(
        f"an element type is a PrimitiveType, a name or a dtype; got {brief(spelling)}"
    )
