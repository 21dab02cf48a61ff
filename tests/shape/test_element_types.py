import pickle

import ml_dtypes
import numpy as np
import pytest

import xlarray as xl
from xlarray.shape.element_types import format_of

from support import FLOATS, REAL, TYPES


def test_there_are_32_array_types():
    assert len({row.dtype for row in TYPES}) == len({row.value for row in TYPES}) == 32


@pytest.mark.parametrize("row", TYPES, ids=str)
def test_every_spelling_names_the_same_row(row):
    for spelling in row, str(row), row.value, row.dtype, row.dtype.name, row.dtype.type:
        assert xl.PrimitiveType(spelling) is row
    assert pickle.loads(pickle.dumps(row)) is row
    assert format_of(row).size == row.dtype.itemsize


@pytest.mark.parametrize("row", FLOATS, ids=str)
def test_float_rows_agree_with_ml_dtypes(row):
    form, limits = format_of(row), ml_dtypes.finfo(row.dtype)
    assert (row.bits, form.exponent_bits, form.mantissa_bits) == (
        limits.bits,
        limits.nexp,
        limits.nmant,
    )
    codes = np.array([form.largest_code, form.power_of_two(0)], f"u{form.size}")
    assert codes.view(row.dtype).astype(np.float64).tolist() == [float(limits.max), 1]


def test_signs_and_real_types():
    unsigned = {str(row) for row in REAL if not row.is_signed}
    assert unsigned == {"pred", "f8e8m0fnu", *(f"u{2**n}" for n in range(7))}
    assert [str(row.real_type) for row in TYPES if row.real_type is not row] == ["f32", "f64"]


def test_xla_names_win_over_numpy_codes():
    assert xl.PrimitiveType("u8").dtype == np.uint8
    assert xl.PrimitiveType(np.longlong) is xl.PrimitiveType.S64


@pytest.mark.parametrize(
    "spelling",
    ["f4", "i4", "<f4", "F32", "float", "", None, 99, [], np.dtype("U3"), np.floating, str],
)
def test_other_spellings_are_refused(spelling):
    with pytest.raises(xl.Error):
        xl.PrimitiveType(spelling)
