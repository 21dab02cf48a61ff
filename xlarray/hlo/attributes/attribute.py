"""What is declared about an attribute, and attributes that were never text."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from xlarray.hlo.attributes import fields, readers
from xlarray.shape.text.scanner import Scanner

Value = TypeVar("Value")


class Syntax(NamedTuple, Generic[Value]):
    """A kind of value."""

    read: Callable[[Scanner], Value]
    write: Callable[[Value], str]
    take: Callable[[Any], Value | None]
    """From a proto's field. None means that the attribute is not there."""


class Attribute(NamedTuple, Generic[Value]):
    key: str
    syntax: Syntax[Value]
    field: str
    """Its path in an HloInstructionProto. An empty one is the message itself."""
    default: Any = None
    """What text means by leaving it out. Without one, reading it then is an error."""

    def from_proto(self, message: Any) -> Value | None:
        value = self.syntax.take(attrgetter(self.field)(message) if self.field else message)
        return None if value == self.default else value


Attributes: TypeAlias = tuple[Attribute[Any], ...]


def enum(names: str) -> Syntax[str]:
    """The names are those of the numbers from 0."""
    return Syntax(readers.string, str, partial(fields.enum_name, names.split()))


def as_text(take: Callable[[Any], str | None]) -> Syntax[str]:
    """For an attribute that is only passed on."""
    return Syntax(readers.verbatim, str, take)


class Values(Mapping[str, str]):
    """An instruction's attributes from a proto. Each is printed only if its text is asked for."""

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
