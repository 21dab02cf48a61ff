"""These types declare an attribute, and hold the attribute values that were read from a proto."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from xlarray.hlo.attributes import fields, readers
from xlarray.shape.text.scanner import Scanner

Value = TypeVar("Value")


class Syntax(NamedTuple, Generic[Value]):
    """A syntax has the functions that read, write and take from a proto one kind of attribute
    value.
    """

    read: Callable[[Scanner], Value]
    write: Callable[[Value], str]
    take: Callable[[Any], Value | None]
    """Converts a proto's field, and returns None if the attribute is absent."""


class Attribute(NamedTuple, Generic[Value]):
    key: str
    syntax: Syntax[Value]
    field: str
    """Its path in an HloInstructionProto. An empty one is the message itself."""
    default: Any = None
    """Its value if the text omits it. With None, reading an omitted attribute is an error."""

    def from_proto(self, message: Any) -> Value | None:
        value = self.syntax.take(attrgetter(self.field)(message) if self.field else message)
        return None if value == self.default else value


Attributes: TypeAlias = tuple[Attribute[Any], ...]


def enum(names: str) -> Syntax[str]:
    """Make the syntax of an enum, given the names of its values from 0 upwards."""
    return Syntax(readers.string, str, partial(fields.enum_name, names.split()))


def as_text(take: Callable[[Any], str | None]) -> Syntax[str]:
    """Make the syntax of an attribute that is kept as text, because nothing interprets it."""
    return Syntax(readers.verbatim, str, take)


class Values(Mapping[str, str]):
    """The values are an instruction's attributes from a proto. Each is printed only if its text is
    asked for.
    """

    def __init__(self, entries: dict[str, tuple[Syntax[Any], Any]]) -> None:
        self.entries = entries

    def __getitem__(self, key: str) -> str:
        syntax, value = self.entries[key]
        return syntax.write(value)

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return repr(dict(self))
