"""Read each kind of attribute value from text."""

import codecs
import re
from collections.abc import Callable
from typing import NamedTuple

from xlarray.hlo.shape_text import read_hlo_shape
from xlarray.shape.arguments import brief
from xlarray.shape.shape import Shape
from xlarray.shape.text.scanner import Item, Scanner

NAME = re.compile(r"%?+[A-Za-z_][A-Za-z0-9_.\-]*+")
KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_.\-]*+")

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_ESCAPE = re.compile(rb"\\(?:[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}|[abfnrtv\\'\"])")
_WORD = re.compile(r'(?:[^\s,{}()\[\]"/]++|/(?![/*]))*+')
_BRACKET = re.compile(rf'[{{}}()\[\]]|{_STRING.pattern}|"|/\*.*?\*/|(?<=\s)//[^\n]*+', re.DOTALL)
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
# Nearly all metadata has only numbers, and strings in which no more than a quote is escaped.
_PRINTED_FIELD = re.compile(r"""([a-z_]++)=(?:"((?:[ !#-\[\]-~]|\\')*+)"|([0-9]++)(?=[ }])) ?+""")
_PRINTED_FIELDS = re.compile(rf"\{{(?:{_PRINTED_FIELD.pattern})*+\}}")
_FLAG = re.compile("true|false")
_LABELS = re.compile(r"([bf0-9?]{2,})_([io0-9?]{2,})->([bf0-9?]{2,})")


def verbatim(scanner: Scanner) -> str:
    """Read any value as text: words, strings and bracketed groups, up to a space or a comma."""
    text, start = scanner.text, scanner.position
    end = start
    while True:
        word = _WORD.match(text, end)
        end = word.end() if word else end
        if not text.startswith(("{", "(", "[", '"'), end):
            break
        end = _end_of_group(scanner, end)
    if end == start:
        raise scanner.error("expected a value")
    scanner.advance(end)
    return text[start:end]


def _end_of_group(scanner: Scanner, start: int) -> int:
    openers: list[int] = []
    for found in _BRACKET.finditer(scanner.text, start):
        token = found.group()
        if token in _CLOSERS:
            openers.append(found.start())
        elif token == '"':
            raise scanner.error("this string is never closed", found.start())
        elif len(token) == 1:  # a closing bracket, and not a string or a comment
            wanted = _CLOSERS[scanner.text[openers.pop()]]
            if token != wanted:
                raise scanner.error(f"expected '{wanted}'", found.start())
        if not openers:
            return found.end()
    raise scanner.error("this bracket is never closed", openers[-1])


def integer(scanner: Scanner) -> int:
    return -scanner.natural("an integer") if scanner.accept("-") else scanner.natural("an integer")


def integers(scanner: Scanner) -> tuple[int, ...]:
    """Read a list such as `{1,0}`."""
    return _listed(scanner, integer)


def integer_lists(scanner: Scanner) -> tuple[tuple[int, ...], ...]:
    """Read lists such as `{{0,1},{2,3}}`."""
    return _listed(scanner, integers)


def flag(scanner: Scanner) -> bool:
    return scanner.match(_FLAG, "true or false") == "true"


def string(scanner: Scanner) -> str:
    """Read a quoted string, whose C escapes are bytes of UTF-8, or any other value verbatim."""
    if not scanner.sees('"'):
        return verbatim(scanner)
    text = scanner.match(_STRING, "a string")[1:-1]
    if "\\" not in text:
        return text
    escaped = text.encode(errors="replace")
    data = _ESCAPE.sub(lambda found: codecs.escape_decode(found.group())[0], escaped)
    return data.decode(errors="replace")


def name(scanner: Scanner) -> str:
    return scanner.match(NAME, "a name").removeprefix("%")


def names(scanner: Scanner) -> tuple[str, ...]:
    """Read a list such as `{%a, %b}`."""
    return _listed(scanner, name)


def fields(scanner: Scanner) -> dict[str, str]:
    """Read fields such as `{op_name="add" source_line=3}`."""
    if printed := _PRINTED_FIELDS.match(scanner.text, scanner.position):
        scanner.advance(printed.end())
        pairs = _PRINTED_FIELD.findall(printed.group())
        return {key: text.replace("\\'", "'") or number for key, text, number in pairs}
    found = {}
    scanner.expect("{")
    while not scanner.accept("}"):
        key = scanner.match(KEY, "a field's name or '}'")
        scanner.expect("=")
        found[key] = string(scanner)
        scanner.accept(",")
    return found


def shape(scanner: Scanner) -> Shape:
    return read_hlo_shape(scanner, set())


def shapes(scanner: Scanner) -> tuple[Shape, ...]:
    """Read a list such as `{f32[2,3]{0,1}, token[]}`."""
    return _listed(scanner, shape)


class Alias(NamedTuple):
    """An alias is a part of a result that is stored over a part of an operand or a parameter."""

    result_path: tuple[int, ...]
    number: int
    path: tuple[int, ...]


def aliases(scanner: Scanner) -> tuple[Alias, ...]:
    """Read a list such as `{ {0}: (2, {}, may-alias), {1}: (0, {1}) }`."""

    def alias(scanner: Scanner) -> Alias:
        result_path = integers(scanner)
        scanner.expect(":")
        scanner.expect("(")
        number = scanner.natural("an operand's number")
        scanner.expect(",")
        path = integers(scanner)
        if scanner.accept(","):
            name(scanner)
        scanner.expect(")")
        return Alias(result_path, number, path)

    return _listed(scanner, alias)


def donors(scanner: Scanner) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Read the value of `buffer_donor={ (2, {}), (0, {1}) }`."""

    def donor(scanner: Scanner) -> tuple[int, tuple[int, ...]]:
        scanner.expect("(")
        number = scanner.natural("a parameter's number")
        scanner.expect(",")
        path = integers(scanner)
        scanner.expect(")")
        return number, path

    return _listed(scanner, donor)


class Range(NamedTuple):
    start: int
    limit: int
    stride: int = 1


def ranges(scanner: Scanner) -> tuple[Range, ...]:
    """Read the value of `slice={[0:4], [1:9:2]}`."""

    def one(scanner: Scanner) -> Range:
        scanner.expect("[")
        numbers = _separated(scanner, ":", 2, 3)
        scanner.expect("]")
        return Range(*numbers)

    return _listed(scanner, one)


class AxisPadding(NamedTuple):
    low: int
    high: int
    interior: int = 0


def padding(scanner: Scanner) -> tuple[AxisPadding, ...]:
    """Read the value of `padding=1_2x0_-1_3`."""
    return tuple(AxisPadding(*numbers) for numbers in _per_axis(scanner, 2, 3))


class WindowAxis(NamedTuple):
    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reversed: bool = False


def window(scanner: Scanner) -> tuple[WindowAxis, ...]:
    """Read `{size=3x3 stride=2x2 pad=0_1x0_1 lhs_dilate=1x1 rhs_dilate=2x2 rhs_reversal=0x1}`."""
    defaults = {
        "size": [1], "stride": [1], "pad": [0, 0],
        "lhs_dilate": [1], "rhs_dilate": [1], "rhs_reversal": [0],
    }  # fmt: skip
    given: dict[str, list[list[int]]] = {}
    scanner.expect("{")
    while not scanner.accept("}"):
        start = scanner.position
        key = scanner.match(KEY, "a field's name or '}'")
        if key not in defaults:
            raise scanner.error(f"a window has {', '.join(defaults)}; got {brief(key)}", start)
        scanner.expect("=")
        given[key] = _per_axis(scanner, len(defaults[key]), len(defaults[key]))
    rank = len(given.get("size", ()))
    if any(len(axes) != rank for axes in given.values()):
        raise scanner.error("every field of a window needs as many entries as its size", 0)
    found = []
    for axis in range(rank):
        size, stride, low, high, base, dilation, reversal = (
            number
            for key, default in defaults.items()
            for number in (given[key][axis] if key in given else default)
        )
        if min(size, stride, base, dilation) < 1:
            raise scanner.error("a window's sizes, strides and dilations must be positive", 0)
        found.append(WindowAxis(size, stride, low, high, base, dilation, bool(reversal)))
    return tuple(found)


class ConvolutionAxes(NamedTuple):
    """Each array has its axis numbers, with the spatial ones last and in the window's order."""

    input: tuple[int, ...]  # batch, feature, spatial...
    kernel: tuple[int, ...]  # input feature, output feature, spatial...
    output: tuple[int, ...]  # batch, feature, spatial...


def convolution_axes(scanner: Scanner) -> ConvolutionAxes:
    """Read the value of `dim_labels=b01f_01io->b01f`."""
    start = scanner.position
    parts = re.split("_|->", scanner.match(_LABELS, "labels such as b01f_01io->b01f"))
    spatial = "0123456789"[: len(parts[0].replace("?", "")) - 2]
    found = []
    for part, letters in zip(parts, ("bf", "io", "bf"), strict=True):
        if sorted(part.replace("?", "")) != sorted(letters + spatial):
            raise scanner.error(f"{part} must have each of {letters + spatial} once", start)
        found.append(tuple(map(part.index, letters + spatial)))
    return ConvolutionAxes(*found)


def _listed(scanner: Scanner, read: Callable[[Scanner], Item]) -> tuple[Item, ...]:
    scanner.expect("{")
    items = scanner.sequence(lambda: read(scanner), "}")
    scanner.expect("}")
    return tuple(items)


def _per_axis(scanner: Scanner, least: int, most: int) -> list[list[int]]:
    axes = [_separated(scanner, "_", least, most)]
    while scanner.accept("x"):
        axes.append(_separated(scanner, "_", least, most))
    return axes


def _separated(scanner: Scanner, separator: str, least: int, most: int) -> list[int]:
    numbers = [integer(scanner)]
    while len(numbers) < least or (len(numbers) < most and scanner.sees(separator)):
        scanner.expect(separator)
        numbers.append(integer(scanner))
    return numbers
