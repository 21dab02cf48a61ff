"""Memory that both Python and kernels can read: tables and records of int64.

In Python either one is an `int`, its own address, which keeps its words alive and whatever they
point to. This module does not load LLVM.
"""

import inspect
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, Self

WORD = 8  # bytes in an entry of a table


class WordTable(int):
    words: "array[int]"

    def __new__(cls, words: Iterable[int] | bytes) -> Self:
        memory = array("q", words)
        table = super().__new__(cls, memory.buffer_info()[0])
        table.words = memory
        return table


class Record(int):
    """A subclass annotates its fields, as `int` or as another record. Those not given are 0.

    Python makes one from its fields. A kernel gets one as a parameter that is annotated with the
    class, or calls the class with an address, such as one in scratch memory.
    """

    fields: ClassVar[dict[str, type[int]]] = {}
    _positions: ClassVar[dict[str, int]] = {}
    _table: WordTable

    def __init_subclass__(cls) -> None:
        cls.fields = cls.fields | inspect.get_annotations(cls)
        cls._positions = {name: position for position, name in enumerate(cls.fields)}

    def __new__(cls, address: int = 0, /, **values: int) -> Self:
        assert not address, "only a kernel finds a record at an address"
        assert values.keys() <= cls.fields.keys(), values
        table = WordTable([values.get(name, 0) for name in cls.fields])
        record = super().__new__(cls, table)
        vars(record).update(_table=table, _values=values)
        return record

    @classmethod
    def offset_of(cls, name: str) -> int:
        return cls._positions[name] * WORD

    def read(self, name: str) -> int:
        """Return what a field holds now, which a kernel may have changed."""
        return self._table.words[self._positions[name]]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in self.fields:
                raise AttributeError(name)
            return self.read(name)
