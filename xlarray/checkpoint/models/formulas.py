"""Evaluates the formulas of `architectures.json` for a config.

A formula is a Python expression over the config's keys and the indices of the layers around it. It
is interpreted, and comes only from our own table: a config supplies nothing but values. A config
may leave keys out, and the table does not have every default. So a formula may be `UNKNOWN`, and
one that depends on an unknown question has several alternatives.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

INDICES = "ijklmn"
UNKNOWN = None  # in place of a size
_LARGEST = 1 << 63
_MOST_ALTERNATIVES = 64


class _UnknownError(Exception):
    """The config does not determine a value."""


class Call(NamedTuple):
    """A call says what a module is: `module`, `each(count)` or `model(name, config)`."""

    kind: str
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Settings:
    """Settings are a config as transformers reads it, or one that is nested in another.

    The row of its class has, by key: `aliases`; `fixed` values, which no file changes; `defaults`
    and default `sizes`; formulas that are `derived` where it is null; the classes of `nested`
    configs; those of them that may lie `flat` in this one; and switches `inherited` from its text.
    """

    values: Mapping[str, Any]
    kind: str  # its class, whose row in `rows` has its aliases and defaults
    rows: Mapping[str, Mapping[str, Any]] = field(repr=False)
    indices: tuple[int, ...] = ()
    _known: dict[object, list[Any]] = field(default_factory=dict, repr=False)  # for all indices

    def read(self, key: str) -> Any:
        row = self.rows.get(self.kind, {})
        if key in row.get("fixed", {}):
            return row["fixed"][key]
        names = key, *row.get("aliases", {}).get(key, ())
        value = next(
            (self.values[name] for name in names if self.values.get(name) is not None), None
        )
        is_given = any(name in self.values for name in names)
        if key == "num_labels" and isinstance(labels := self.values.get("id2label"), dict):
            return len(labels)
        if key in row.get("nested", {}) and (value is not None or key in row.get("flat", ())):
            return self._nested(self.values if value is None else value, row["nested"][key])
        if value is None and key in row.get("derived", {}):
            return self._evaluate(_parsed(row["derived"][key]))
        if not value and key in row.get("inherited", ()) and self.get(f"text_config.{key}"):
            return True
        # A key of an earlier release may stand for any size, and then no default is sure.
        has_defaults = self.values.keys().isdisjoint(row.get("old_keys", ()))
        if not is_given and has_defaults and key in row.get("sizes", {}):
            return row["sizes"][key]
        if not is_given and key not in row.get("defaults", {}):
            raise _UnknownError
        if isinstance(value, list) and re.fullmatch("(mtp_)?layer_types|layers_block_type", key):
            former = self.rows["former"]  # some kinds of layer had other names in earlier releases
            return [former.get(one, one) for one in value]
        return value if is_given else row["defaults"][key]

    def get(self, key: str) -> Any:
        """Evaluate a key or a formula, and return None if it is unknown."""
        return self.value(_parsed(key))

    def value(self, node: ast.expr) -> Any:
        try:
            return self._evaluate(node)
        except (_UnknownError, TypeError, ValueError, ArithmeticError, LookupError):
            return UNKNOWN

    def alternatives(self, formula: str) -> list[tuple[dict[str, bool], Any]]:
        """Return a formula's possible values, each with the guesses that lead to it."""
        key = formula, self.indices if has_index(formula) else ()
        if key not in self._known:
            found = self._alternatives(_parsed(formula), {})
            self._known[key] = list(itertools.islice(found, _MOST_ALTERNATIVES))
        return self._known[key]

    def _alternatives(
        self, node: ast.expr, answers: dict[str, bool]
    ) -> Iterator[tuple[dict[str, bool], Any]]:
        match node:
            case ast.IfExp(test, body, otherwise):
                is_false = self.value(ast.UnaryOp(ast.Not(), test))
                if is_false is UNKNOWN:
                    question = ast.dump(test)
                    yield from self._alternatives(body, answers | {question: True})
                    yield from self._alternatives(otherwise, answers | {question: False})
                else:
                    yield from self._alternatives(otherwise if is_false else body, answers)
            case ast.List(sizes):
                yield answers, tuple(_size(self.value(size)) for size in sizes)
            case ast.Call(ast.Name(kind), arguments):
                found = map(self.value, arguments)
                checked = tuple(one if isinstance(one, _ARGUMENTS) else UNKNOWN for one in found)
                yield answers, Call(kind, checked)
            case ast.Name(kind):
                yield answers, Call(kind)
            case ast.Constant(value):
                yield answers, value

    def _nested(self, values: Any, usual: str) -> Settings:
        if not isinstance(values, Mapping):
            raise _UnknownError
        named = self.rows["types"].get(str(values.get("model_type")), "")
        is_free = usual.startswith("?")  # it may be of any family, and is of this one by default
        is_named = is_free and "model_type" in values and values is not self.values
        return Settings(values, named if is_named else usual.removeprefix("?"), self.rows)

    def _of_layer(self, layer: int) -> Settings:
        changes = self.read("per_layer_config") or {}
        own = [one for key, one in dict(changes).items() if int(key) == layer]
        return Settings({**self.values, **(own[0] if own else {})}, self.kind, self.rows)

    def _evaluate(self, node: ast.expr) -> Any:
        value = self._evaluate
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name("config"):
                return self
            case ast.Name(name) if len(name) == 1 and name in INDICES:
                return self.indices[INDICES.index(name)]
            case ast.Name(name):
                return self.read(name)
            case ast.Subscript(ast.Name("per_layer_config"), layer):
                return self._of_layer(value(layer))
            case ast.Subscript(ast.Attribute(owner, "per_layer_config"), layer):
                return _settings(value(owner))._of_layer(value(layer))
            case ast.Attribute(owner, name):
                return _settings(value(owner)).read(name)
            case ast.Subscript(items, index):
                return value(items)[value(index)]
            case ast.Slice(start, stop, step):
                return slice(*(end and value(end) for end in (start, stop, step)))
            case ast.BinOp(left, sign, right):
                return _ARITHMETIC[type(sign)](_number(value(left)), _number(value(right)))
            case ast.UnaryOp(ast.Not(), operand):
                return not value(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return -_number(value(operand))
            case ast.BoolOp(sign, operands):
                answers = [self.value(ast.UnaryOp(ast.Not(), one)) for one in operands]
                is_and = isinstance(sign, ast.And)
                if is_and in answers:  # one operand decides, though others may be unknown
                    return not is_and
                if UNKNOWN not in answers:
                    return is_and
            case ast.Compare(left, [sign], [right]):
                return _COMPARISONS[type(sign)](value(left), value(right))
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*map(value, arguments))
        raise _UnknownError


@functools.cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


@functools.cache
def has_index(formula: str) -> bool:
    return bool(re.search(rf"\b[{INDICES}]\b", formula))


def _settings(value: Any) -> Settings:
    if not isinstance(value, Settings):
        raise _UnknownError
    return value


def _number(value: Any) -> Any:
    if not isinstance(value, int | float) or not abs(value) < _LARGEST:
        raise _UnknownError
    return value


def _size(value: Any) -> int | None:
    is_size = type(value) in (int, float) and 0 <= value < _LARGEST and value == int(value)
    return int(value) if is_size else UNKNOWN


def _power(base: float, exponent: float) -> Any:
    if abs(exponent) > 64:
        raise _UnknownError
    return base**exponent


def _of_length(items: Any, length: int) -> Any:
    if len(items) != length:
        raise _UnknownError
    return items


_ARGUMENTS = int, str, Settings
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
    ast.Is: operator.is_,
    ast.In: lambda item, items: item in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": len,
    "int": lambda value: int(_number(value)),
    "round": round,
    "ceil": math.ceil,
    "floor": math.floor,
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "is_list": lambda value: isinstance(value, list),
    "of_length": _of_length,
}
