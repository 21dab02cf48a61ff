"""Public names whose modules are imported on first use, so that a command loads only its own."""

import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any


def lazy_names(
    package: str, modules: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make a package's `__getattr__` and `__dir__`. `modules` maps each name to its submodule."""
    namespace = vars(sys.modules[package])

    def attribute(name: str) -> Any:
        if name in modules:
            namespace[name] = getattr(importlib.import_module(f".{modules[name]}", package), name)
            return namespace[name]
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return attribute, lambda: sorted({*namespace, *modules})
