"""What holds for the package as a whole."""

import pickle
import subprocess
import sys

import pytest

import xlarray as xl
from xlarray import errors


def test_shapes_load_no_heavy_library():
    code = """if True:
        import sys
        from xlarray.cli import xlarray
        xlarray(["shape", "bf16[3,5]{1,0:T(2,2)}"], standalone_mode=False)
        assert not {"numba", "llvmlite", "ml_dtypes", "numpy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", xl.Error.__subclasses__())
def test_errors_are_built_in_kinds_and_pickle(kind):
    error = kind(2, "gone", "a file") if kind is errors.FileError else kind("a reason")
    assert any(base.__module__ == "builtins" for base in kind.__bases__)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (kind, str(error))
