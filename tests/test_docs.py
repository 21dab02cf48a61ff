import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")] if ">>>" in page.read_text()
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_examples_print_what_the_page_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text().replace("```", "")
    if re.search(r">>> import .*\btorch\b", text):
        pytest.importorskip("torch")
    test = doctest.DocTestParser().get_doctest(text, {"np": np, "xl": xl}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


def documented():
    for module in xl, xl.algebra, xl.checkpoint, xl.hlo:
        for name in module.__all__:
            value = getattr(module, name)
            members = vars(value) if inspect.isclass(value) else ()
            found = {name: value} | {f"{name}.{each}": getattr(value, each) for each in members}
            for label, each in found.items():
                if ">>>" in (text := inspect.getdoc(each) or "") and "._" not in label:
                    yield pytest.param(text, id=f"{module.__name__}.{label}")


@pytest.mark.parametrize("text", list(documented()))
def test_examples_print_what_the_docstring_says(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "xl": xl, "hlo": xl.hlo, "Path": Path}
    test = doctest.DocTestParser().get_doctest(text, names, "a docstring", None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
