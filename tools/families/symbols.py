"""Numbers, strings and lists that remember the formula by which they came from a config.

Each is a subclass of the plain type, so a model's constructor takes it. Whatever a constructor asks
about one is a *question*, which the current `Run` answers and records. A formula is Python text
over the config's keys, as `xlarray/checkpoint/models/formulas.py` evaluates it.
"""

import builtins
import dis
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

UNKNOWN = "unknown"
INDICES = "ijklmn"  # the variables of nested loops
_LONGEST = 300
_GET_ITER = dis.opmap["GET_ITER"]


class Run:
    """One construction of a model. `tracing.py` fills in what needs torch."""

    current: ClassVar["Run"]
    trips: int
    loops: list[tuple[object, str, int]]  # those under way: an identity, the count and the trip

    def ask(self, question: str, natural: bool) -> bool:
        raise NotImplementedError

    def assume(self, condition: str) -> None:
        """Note that the module under construction is known only while this holds."""
        raise NotImplementedError

    def loop(self, count: str) -> Iterator["Integer"]:
        """Make a few trips, which stand for all. They differ only if state is carried along."""
        identity, depth = object(), len(self.loops)
        try:
            for trip in range(self.trips):
                self.loops[depth:] = [(identity, count, trip)]
                yield Integer(trip, INDICES[depth])
        finally:
            del self.loops[depth:]


class Symbol:
    formula: str

    def __new__(cls, value: Any, formula: str) -> Any:
        made = super().__new__(cls, value)
        made.formula = formula if len(formula) < _LONGEST else UNKNOWN
        return made

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __copy__(self) -> Any:
        return self


def symbol(value: Any, formula: str) -> Any:
    """Wrap a value that is not None. A truth value cannot be wrapped, so it is asked at once."""
    if isinstance(value, bool):
        return Run.current.ask(formula, value)
    for plain, kind in (int, Integer), (float, Real), (str, Text), (list, List), (tuple, List):
        if isinstance(value, plain):
            return kind(value, formula)
    return value


def formula_of(value: Any) -> str:
    if isinstance(value, Symbol):
        return value.formula
    return repr(value) if type(value) in (int, float, str, bool) else UNKNOWN


def _plain(number: Any) -> Any:
    return float.__float__(number) if isinstance(number, float) else int.__int__(number)


def _arithmetic(function: Callable[..., Any], sign: str, is_reflected: bool) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)
        try:
            value = function(_plain(left), _plain(right))
        except (ZeroDivisionError, OverflowError):  # a forced answer may not suit the values
            value = 1
        return symbol(value, f"({formula_of(left)} {sign} {formula_of(right)})")

    return method


def _comparison(function: Callable[..., bool], sign: str, is_negated: bool) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        question = f"{self.formula} {sign} {formula_of(other)}"
        return Run.current.ask(question, function(_plain(self), _plain(other))) != is_negated

    return method


def _rounding(function: Callable[..., int]) -> Any:
    def method(self: Any) -> Any:
        return Integer(function(_plain(self)), f"{function.__name__}({self.formula})")

    return method


class Number(Symbol):
    __eq__, __ne__ = (_comparison(operator.eq, "==", negated) for negated in (False, True))
    __lt__, __ge__ = (_comparison(operator.lt, "<", negated) for negated in (False, True))
    __gt__, __le__ = (_comparison(operator.gt, ">", negated) for negated in (False, True))
    __ceil__, __floor__, __round__ = map(_rounding, (math.ceil, math.floor, round))

    def __hash__(self) -> int:
        return hash(_plain(self))

    def __bool__(self) -> bool:
        return Run.current.ask(self.formula, bool(_plain(self)))

    def __neg__(self) -> Any:
        return 0 - self


_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
for _name, _sign in (_SIGNS | {"pow": "**"}).items():
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name), _sign, False))
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, _name), _sign, True))


class Integer(Number, int):
    pass


class Real(Number, float):
    pass


class Text(Symbol, str):
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str):
            return False
        return Run.current.ask(f"{self.formula} == {formula_of(other)}", str.__eq__(self, other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __contains__(self, part: Any) -> bool:
        natural = str.__contains__(self, part)
        return Run.current.ask(f"{formula_of(part)} in {self.formula}", natural)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return str.__getitem__(self, index)
        return Text(str.__getitem__(self, index), f"{self.formula}[{formula_of(index)}]")


class List(Symbol, list):
    def __init__(self, value: Any, formula: str) -> None:
        list.__init__(self, value)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            ends = index.start, index.stop, index.step
            text = ":".join("" if end is None else formula_of(end) for end in ends)
            return List(list.__getitem__(self, index), f"{self.formula}[{text}]")
        at = _plain(index) % list.__len__(self)
        value = list.__getitem__(self, at)
        if value is None:  # among words, it is as good as one that equals no other
            value = "" if any(isinstance(one, str) for one in list.copy(self)) else None
        return symbol(value, f"{self.formula}[{formula_of(index)}]")

    def __contains__(self, value: Any) -> bool:
        plain = str.__str__(value) if isinstance(value, str) else _plain(value)
        natural = list.__contains__(self, plain)
        return Run.current.ask(f"{formula_of(value)} in {self.formula}", natural)

    def __bool__(self) -> bool:
        return Run.current.ask(self.formula, list.__len__(self) > 0)

    def __iter__(self) -> Iterator[Any]:
        frame, length = sys._getframe(1), list.__len__(self)
        if frame.f_code.co_code[frame.f_lasti] == _GET_ITER:  # a `for`, and no unpacking or sum
            return (self[index] for index in Run.current.loop(f"len({self.formula})"))
        items, formula = list.copy(self), f"of_length({self.formula}, {length})"
        return (
            one if isinstance(one, str) else symbol(one, f"{formula}[{at}]")
            for at, one in enumerate(items)
        )

    def index(self, *given: Any) -> Any:
        return Integer(0, UNKNOWN)

    count = index


class Table(dict):
    """A dictionary of classes, which a `Text` looks through key by key."""

    def __getitem__(self, wanted: Any) -> Any:
        for key, value in self.items():
            if wanted == key:
                return value
        raise ValueError(wanted)


class _IntegerType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)

    def __call__(cls, *given: Any) -> Any:
        if given and isinstance(given[0], Real):
            return Integer(int(_plain(given[0])), f"int({given[0].formula})")
        return given[0] if given and isinstance(given[0], Integer) else int(*given)


class _Range:
    def __init__(self, start: Any, stop: Any) -> None:
        self._start, self._count = start, stop if start is None else stop - start

    def __iter__(self) -> Iterator[Any]:
        indices = Run.current.loop(formula_of(self._count))
        return indices if self._start is None else (self._start + index for index in indices)

    def __reversed__(self) -> Iterator[Any]:
        last = self._count - 1 + (0 if self._start is None else self._start)
        return (last - index for index in Run.current.loop(formula_of(self._count)))


def _range(*ends: Any) -> Any:
    symbols = [end for end in ends if isinstance(end, Symbol)]
    if symbols and len(ends) < 3:
        return _Range(*ends) if len(ends) == 2 else _Range(None, ends[0])
    for end in symbols:
        Run.current.assume(f"{end.formula} == {_plain(end)}")
    return range(*ends)


def _len(items: Any) -> Any:
    is_symbol = isinstance(items, Symbol)
    return Integer(len(items), f"len({items.formula})") if is_symbol else len(items)


def _enumerate(items: Any, start: int = 0) -> Any:
    if not isinstance(items, List):
        return enumerate(items, start)
    return ((at + start if start else at, items[at]) for at in _range(_len(items)))


def _zip(*lists: Any, strict: bool = False) -> Any:
    if not (lists and all(isinstance(one, List) for one in lists)):
        return zip(*lists, strict=strict)
    count = ", ".join(f"len({one.formula})" for one in lists)
    return (tuple(one[at] for one in lists) for at in Run.current.loop(f"min({count})"))


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*given: Any, **options: Any) -> Any:
        are_numbers = all(isinstance(one, int | float) for one in given)
        if not (are_numbers and any(isinstance(one, Symbol) for one in given)):
            return function(*given, **options)
        formula = f"{function.__name__}({', '.join(map(formula_of, given))})"
        return symbol(function(map(_plain, given)), formula)

    return choose


def on_plain_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that no formula can follow, such as a search for a prime."""

    def wrapped(*given: Any) -> Any:
        found = function(*(_plain(one) if isinstance(one, Number) else one for one in given))
        is_symbolic = type(found) is int and any(isinstance(one, Symbol) for one in given)
        return Integer(found, UNKNOWN) if is_symbolic else found

    return wrapped


# These take the place of the built-in ones in a module that defines models.
BUILTINS = {
    "int": _IntegerType("int", (), {}),
    "range": _range,
    "len": _len,
    "enumerate": _enumerate,
    "zip": _zip,
    "min": _extreme(builtins.min),
    "max": _extreme(builtins.max),
}
