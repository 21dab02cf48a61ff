"""Checks of what users pass, the limits on it, and how messages show it."""

import operator
import re
import reprlib
from collections.abc import Iterable, Sequence, Set
from itertools import islice
from typing import SupportsIndex, TypeAlias

from xlarray.errors import InvalidTypeError, InvalidValueError

Integers: TypeAlias = Iterable[SupportsIndex]

MAX_RANK = 64
MAX_NESTING = 64
MAX_SIZE = 2**63 - 1
_LONGEST_URL = 1 << 14
_URL = re.compile(
    r"""
    (?P<start> :// | \b(?:https?|s3):/(?!/) )          # a Path drops one of the slashes
    (?: [^/?]*@ | [^/:\s]*:(?![0-9]+/)\S*@ )?         # a password may have an unescaped / or ?
    (?P<place> [^?\#\s]* )
    (?: [?\#]\S*? (?= ['")\].,:;]{0,3} (?:\s|$) ) )?  # the sentence's punctuation stays
    """,
    re.VERBOSE,
)


class _Brief(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        # Once its middle is cut out, nothing could tell which part of a URL is secret.
        return super().repr_str(url_without_secrets(x), level)

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 256 else f"<an integer of {x.bit_length()} bits>"


_BRIEF = _Brief()
_BRIEF.maxstring = _BRIEF.maxother = 200
_BRIEF.maxtuple = _BRIEF.maxlist = MAX_RANK


def brief(value: object) -> str:
    """Show a user's value in a message: shortened, and with control characters escaped."""
    return _BRIEF.repr(value)


def without_secrets(text: str) -> str:
    """Remove the user, the password and the query from every URL in the text."""
    return _URL.sub(r"\g<start>\g<place>", text)


def url_without_secrets(value: str) -> str:
    """Remove the secrets from a value that may be one whole URL, with spaces in it."""
    start = value[:_LONGEST_URL]
    if not _URL.search(start):
        return value
    escaped = re.sub(r"\s", "%20", start)
    shown = without_secrets(escaped)
    return value if shown == escaped and start == value else shown


def some(names: Sequence[str], separator: str = ", ", shown: int = 3) -> str:
    """List the first few names for a message, and count the others."""
    listed, others = separator.join(names[:shown]), len(names) - shown
    return f"{listed} and {others:,} more" if others > 0 else listed


def counted(count: int, one: str, many: str = "") -> str:
    """Write a count with its noun, as in `1 copy` or `2 copies`."""
    return f"1 {one}" if count == 1 else f"{count:,} {many or one + 's'}"


def printable(text: str) -> str:
    """Escape every character that a terminal might obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def integer(value: SupportsIndex, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{name} must be an integer; got {brief(value)}") from None
    if not least <= number <= MAX_SIZE:
        raise InvalidValueError(f"{name} must be from {least} to 2**63 - 1; got {brief(number)}")
    return number


def integers(values: Iterable[SupportsIndex], name: str) -> tuple[int, ...]:
    """Check a sequence of integers, such as one for each axis, and return it as a tuple."""
    if type(values) is tuple and len(values) <= MAX_RANK:
        for value in values:
            if type(value) is not int:
                break
        else:
            return values
    try:
        if type(values) is not list and isinstance(values, Set | str | bytes):
            raise TypeError
        numbers = (*map(operator.index, islice(values, MAX_RANK + 1)),)
    except TypeError:
        message = f"{name} must be a sequence of integers; got {brief(values)}"
        raise InvalidTypeError(message) from None
    if len(numbers) > MAX_RANK:
        raise InvalidValueError(f"{name} has more entries than the highest rank, {MAX_RANK}")
    return numbers


def from_start(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Resolve negative axes as NumPy does. The caller must still check their range."""
    return tuple([axis + rank if -rank <= axis < 0 else axis for axis in axes])


def check_permutation(axes: tuple[int, ...], rank: int, name: str) -> None:
    if sorted(axes) != list(range(rank)):
        raise InvalidValueError(f"{name} must name each of {rank} axes once; got {brief(axes)}")


def check_callable(value: object, name: str) -> None:
    if not callable(value):
        raise InvalidTypeError(f"{name} must be callable; got {brief(value)}")


def numbers(ids: Iterable[int]) -> str:
    """List device numbers in their order, with runs shortened, as in `0-3,7`."""
    runs: list[list[int]] = []
    for number in ids:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = []
    for first, last in runs:
        separator = "," if last == first + 1 else "-"
        texts.append(str(first) if first == last else f"{first}{separator}{last}")
    return ",".join(texts if len(texts) <= 12 else [*texts[:10], "..."])
