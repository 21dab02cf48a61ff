"""Reads a model's settings from transformers' config, or from a GGUF."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from gguf import GGUFValueType, Keys

from xlarray.checkpoint.arrays import read_numbers
from xlarray.checkpoint.checkpoint import CONFIG
from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.properties import NUMBERS, Property
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType

MOST_LAYERS = MOST_EXPERTS = 512  # llama.cpp's own limits
_MOST_TABLE_ENTRIES = 1 << 16


class Config:
    """A config holds the settings of a language model, with transformers' defaults.

    They are flat: the rope's have names such as "rope_parameters.factor".
    """

    def __init__(self, values: Mapping[str, Any], is_from_gguf: bool = False) -> None:
        self.values, self._is_from_gguf = dict(values), is_from_gguf
        self.asked: set[str] = set()  # so that a setting which nobody knows can be refused
        self.warnings: list[str] = []  # for one who makes a GGUF of it

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def count(
        self, name: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        if type(value := self.get(name, default)) is not int or not least <= value <= most:
            raise self.invalid(name, f"a count from {least} to {most:,}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        if type(value := self.get(name, default)) not in (int, float) or not 1e-37 < value < 1e37:
            raise self.invalid(name, "a positive number")
        return float(value)

    def invalid(self, name: str, wanted: str) -> InvalidValueError:
        place = "this GGUF's settings" if self._is_from_gguf else CONFIG
        return InvalidValueError(f"{name} in {place} is {wanted}; got {brief(self.get(name))}")

    def refusal(self, name: str, reason: str) -> InvalidValueError:
        """Make the refusal of a setting with which the two sides would not compute the same."""
        words = f"{name} is {brief(self.get(name))}, but {reason}"
        return InvalidValueError(words) if self._is_from_gguf else unsupported(words)

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", most=MOST_LAYERS)

    @property
    def width(self) -> int:
        return self.count("hidden_size")

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads")

    @property
    def head_width(self) -> int:
        return self.count("head_dim", self.width // self.heads)

    @property
    def context(self) -> int:
        return self.count("max_position_embeddings")


class GgufModel:
    """A GGUF's properties and small tables are read here as Python values."""

    def __init__(self, properties: Mapping[str, Property], tensors: Mapping[str, Node]) -> None:
        self._properties, self.tensors = properties, tensors
        self.architecture = str(properties.get(Keys.General.ARCHITECTURE))

    def get(self, key: str, default: Any = None) -> Any:
        """Return a property or a small table. In a key, `{arch}` stands for the architecture."""
        if (tensor := self.tensors.get(key)) and tensor.size <= _MOST_TABLE_ENTRIES:
            return [_shortest(one) for one in read_numbers(tensor, PrimitiveType.F32).flat]
        if (found := self._properties.get(key.format(arch=self.architecture))) is None:
            return default
        items = list(found.items())
        if found.kind in NUMBERS:
            is_f32 = found.kind is GGUFValueType.FLOAT32
            items = [_shortest(one) if is_f32 else one.item() for one in items]
        if key == Keys.LLM.BLOCK_COUNT:  # further layers predict more tokens, and are left out
            with contextlib.suppress(TypeError, IndexError):
                items[0] -= self.get(Keys.LLM.NEXTN_PREDICT_LAYERS, 0)
        return items[0] if found.length is None else items

    def count(self, key: str, default: int | None = None) -> int:
        name = key.format(arch=self.architecture)
        return Config({name: self.get(key)}, is_from_gguf=True).count(name, default)

    def number(self, key: str, default: float | None = None) -> float:
        name = key.format(arch=self.architecture)
        return Config({name: self.get(key)}, is_from_gguf=True).number(name, default)

    def scalar(self, key: str, default: Any = None) -> Any:
        """Return a property, as one value if it lists the same one for every layer."""
        return collapsed(self.get(key, default))

    def listed(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        """Return a property that must be a list of this type and length."""
        found = self.get(key)
        is_list = isinstance(found, list) and set(map(type, found)) == {kind}
        if not is_list or length not in (None, len(found)):
            count = "" if length is None else f"{length:,} "
            raise InvalidValueError(
                f"{key.format(arch=self.architecture)} is a list of {count}{kind.__name__} values; "
                f"got {brief(found)}"
            )
        return list(found)

    def has(self, pattern: str) -> bool:
        """Tell whether a regular expression is found in the name of any tensor."""
        return any(map(re.compile(pattern).search, self.tensors))


def collapsed(value: Any) -> Any:
    is_uniform = isinstance(value, list) and value and value.count(value[0]) == len(value)
    return value[0] if is_uniform else value


def _shortest(number: object) -> float:
    """Return the decimal that an f32 was most likely made of, such as 1e-05."""
    return float(str(number))
