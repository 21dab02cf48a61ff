"""These classes mark the functions that kernels may call. Defining one does not load Numba."""

from collections.abc import Callable
from typing import Any


class Subroutine:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class Primitive:
    def __init__(self, emit: Callable[..., Any]) -> None:
        self.emit = emit
