"""Import each command only when it runs, so that none waits for the others' imports."""

import collections
import importlib
from typing import Any


class LazyCommands(collections.UserDict[str, Any]):
    """A click group finds its commands here. `modules` has each command's module within the
    package.
    """

    def __init__(self, package: str, modules: dict[str, str]) -> None:
        super().__init__(modules)
        self._package = package

    def __getitem__(self, name: str) -> Any:
        return getattr(importlib.import_module(f"{self._package}.{self.data[name]}"), name)
