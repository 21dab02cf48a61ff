"""Every public name says what it is, and every public call shows an example."""

import ast
import inspect
import itertools
import tomllib
from pathlib import Path

import xlarray as xl


def public():
    for module in xl, xl.algebra, xl.checkpoint, xl.hlo:
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def members(kind):
    """Names, docstrings and whether they are calls. Only the source has a field's docstring."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    for node, after in itertools.pairwise([*definition.body, None]):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            yield node.name, ast.get_docstring(node), callable(getattr(kind, node.name))
        elif isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            yield node.target.id, after.value.value if isinstance(after, ast.Expr) else None, False


def docstrings():
    for name, value in public():
        if not inspect.isclass(value):
            yield name, value.__doc__, True
            continue
        # A dataclass makes up a `__doc__` if it has none.
        yield name, ast.get_docstring(ast.parse(inspect.getsource(value)).body[0]), True
        yield from ((f"{name}.{member}", *rest) for member, *rest in members(value))


def test_every_public_name_and_member_has_a_docstring():
    assert [name for name, text, _ in docstrings() if not text] == []


def test_every_public_call_has_an_example():
    assert [name for name, text, is_call in docstrings() if is_call and ">>>" not in text] == []


def test_the_version_is_written_once():
    settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    assert settings["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "xlarray.__version__"}
    assert xl.__version__[0].isdigit()
