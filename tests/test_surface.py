"""Public names are kept for good, so adding or changing one must be deliberate."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import xlarray as xl
from xlarray import algebra, checkpoint, errors, hlo
from xlarray.cli import xlarray as command


def describe(name, value):
    if not callable(value):
        return name
    signature = inspect.signature(value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return name + re.sub(r"self,? ?", "", str(inspect.Signature(parameters)))


def surface():
    for module in xl, algebra, checkpoint, hlo:
        for name in module.__all__:
            value = getattr(module, name)
            is_plain = value in (xl.CopySemantics, xl.Error, xl.PrimitiveType)
            yield describe(f"{module.__name__}.{name}", None if is_plain else value)
            if inspect.isclass(value):
                for member in sorted(m for m in vars(value) if not m.startswith("_")):
                    yield describe(f"    {member}", getattr(value, member))
    yield from commands("xlarray", command)


def commands(path, group):
    for name, member in sorted(group.commands.items()):
        if hasattr(member, "commands"):
            yield from commands(f"{path} {name}", member)
        else:
            yield " ".join([path, name, *("/".join(option.opts) for option in member.params)])


def test_the_surface_is_the_listed_one():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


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
