"""The lexer for XLA's text. Parsers pull what they expect, and errors point at the place."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from xlarray.errors import Error, InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import MAX_SIZE, brief, printable

Item = TypeVar("Item")

_SPACE = re.compile(r"(?:[\s\ufeff]++|/\*.*?\*/|//[^\n]*+)*+", re.DOTALL)
_INTEGER = re.compile(r"-?[0-9]+")
_CONTEXT = 60  # characters shown on each side of an error


class Scanner:
    """A scanner keeps a position in a text. White space and comments between tokens are skipped."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise InvalidTypeError(f"expected text; got {brief(text)}")
        self.text = text
        self.position = 0
        self.advance(0)

    def advance(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        self.position = space.end() if space else position

    def sees(self, token: str) -> bool:
        return self.text.startswith(token, self.position)

    def accept(self, token: str) -> bool:
        found = self.sees(token)
        if found:
            self.advance(self.position + len(token))
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected '{token}'")

    def match(self, pattern: re.Pattern[str], description: str) -> str:
        found = pattern.match(self.text, self.position)
        if not found:
            raise self.error(f"expected {description}")
        self.advance(found.end())
        return found.group()

    def natural(self, description: str) -> int:
        """Read an integer that is not negative."""
        start = self.position
        digits = self.match(_INTEGER, description)
        if len(digits) > 30 or digits[0] == "-" or int(digits) > MAX_SIZE:
            raise self.error(f"{description} must be from 0 to 2**63 - 1", start)
        return int(digits)

    def sequence(self, read: Callable[[], Item], closers: str, limit: int = MAX_SIZE) -> list[Item]:
        """Read items between commas, or none if one of `closers` is next. That is left unread."""
        if any(self.sees(closer) for closer in closers):
            return []
        items = [read()]
        while self.accept(","):
            if len(items) == limit:
                raise self.error(f"this list may have at most {limit} entries")
            items.append(read())
        return items

    def finish(self) -> None:
        if self.position < len(self.text):
            raise self.error("expected the end of the text")

    @contextmanager
    def blaming(self, position: int) -> Iterator[None]:
        """Point at `position` if a value that was read from there turns out to be invalid."""
        try:
            yield
        except Error as error:
            raise self.error(str(error), position) from None

    def error(self, message: str, position: int | None = None) -> InvalidValueError:
        position = self.position if position is None else position
        line_start = self.text.rfind("\n", 0, position) + 1
        line = self.text.count("\n", 0, position) + 1
        before = printable(self.text[max(line_start, position - _CONTEXT) : position])
        after = printable(re.split("[\r\n]", self.text[position : position + _CONTEXT])[0])
        return InvalidValueError(
            f"line {line}, column {position - line_start + 1}: {message}\n"
            f"  {before}{after}\n"
            f"  {' ' * len(before)}^"
        )
