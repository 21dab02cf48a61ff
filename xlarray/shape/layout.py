"""Layout: where an array's elements lie in memory, and its text."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, TypeAlias

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import MAX_RANK, MAX_SIZE, brief, check_permutation, integer, integers
from xlarray.shape.text.scanner import Scanner

MAX_TILES = 8

# The options that take one number, in the text's order: letter, field, and default (also minimum).
_OPTIONS = (
    ("L", "tail_padding_alignment_in_elements", 1),
    ("E", "element_size_in_bits", 0),
    ("S", "memory_space", 0),
    ("M", "dynamic_shape_metadata_prefix_bytes", 0),
)
_UNSUPPORTED = {"D(": "sparse", "#(": "sparse", "*(": "sparse", "P(": "sparse", "SC(": "split"}


@dataclass(frozen=True, slots=True, repr=False)
class Layout:
    """A layout says where an array's elements lie in memory: the order of its axes, and XLA's
    options.

    `Layout.parse` reads text such as `{1,0:T(8,128)(2,1)E(4)}`.

    >>> print(xl.Layout((1, 0), tiles=[(8, 128)]))
    {1,0:T(8,128)}
    """

    COMBINED: ClassVar[int] = -(2**63)
    """A tile's `*`: this dimension is merged into the next faster one before tiling."""

    minor_to_major: tuple[int, ...]
    """The axes, from the fastest-varying to the slowest."""
    _: KW_ONLY
    tiles: tuple[tuple[int, ...], ...] = ()
    """`T(8,128)(2,1)`: the sizes of each tile along the fastest axes, applied in turn."""
    tail_padding_alignment_in_elements: int = 1
    """`L(n)`: the stored elements are padded to a multiple of this."""
    element_size_in_bits: int = 0
    """`E(n)`: the bits that an element takes, or 0 for its type's whole bytes."""
    memory_space: int = 0
    """`S(n)`: the number of the memory that holds the array; 0 is the default."""
    dynamic_shape_metadata_prefix_bytes: int = 0
    """`M(n)`: the bytes that XLA keeps before the data for dynamic sizes."""

    def __post_init__(self) -> None:
        given: Any = self.minor_to_major
        if isinstance(given, str) and "{" in given:
            raise InvalidTypeError(
                f"Layout() takes a sequence of axes; to read text, use Layout.parse({brief(given)})"
            )
        order = integers(given, "minor_to_major")
        check_permutation(order, len(order), "minor_to_major")
        object.__setattr__(self, "minor_to_major", order)
        object.__setattr__(self, "tiles", _checked_tiles(self.tiles))
        for _, field, least in _OPTIONS:
            object.__setattr__(self, field, integer(getattr(self, field), field, least))

    @classmethod
    def parse(cls, text: str) -> Layout:
        """Read XLA's text, with its braces.

        >>> xl.Layout.parse("{0,1:T(8,128)}").tiles
        ((8, 128),)
        """
        scanner = Scanner(text)
        layout = read_layout(scanner)
        scanner.finish()
        return layout

    def __str__(self) -> str:
        options = "T" if self.tiles else ""
        for tile in self.tiles:
            options += f"({','.join('*' if size == self.COMBINED else str(size) for size in tile)})"
        for letter, field, default in _OPTIONS:
            if getattr(self, field) != default:
                options += f"{letter}({getattr(self, field)})"
        order = ",".join(map(str, self.minor_to_major))
        return f"{{{order}:{options}}}" if options else f"{{{order}}}"

    def __repr__(self) -> str:
        return f"Layout.parse('{self}')"


LayoutLike: TypeAlias = Layout | str

HOST_MEMORY = 5
"""XLA's memory space for the host, `S(5)`."""


@functools.lru_cache(maxsize=MAX_RANK + 1)
def row_major(rank: int) -> Layout:
    return Layout(tuple(reversed(range(rank))))


def as_layout(spelling: object, rank: int, kept: Layout | None = None) -> Layout:
    """Resolve a user's spelling of a layout. "K" stands for `kept`, if there is a source."""
    if isinstance(spelling, Layout):
        return spelling
    if not isinstance(spelling, str):
        raise InvalidTypeError(
            f"a layout is a Layout, its text such as '{{1,0}}', 'C', 'F' or 'K'; "
            f"got {brief(spelling)}"
        )
    if spelling == "C":
        return row_major(rank)
    if spelling == "F":
        return Layout(tuple(range(rank)))
    if spelling != "K":
        return Layout.parse(spelling)
    if kept is None:
        raise InvalidValueError("layout 'K' keeps a source's order, and here there is no source")
    return kept


def _checked_tiles(tiles: object) -> tuple[tuple[int, ...], ...]:
    if not isinstance(tiles, tuple | list):
        raise InvalidTypeError(f"tiles must be a sequence of tiles; got {brief(tiles)}")
    if len(tiles) > MAX_TILES:
        raise InvalidValueError(f"a layout may have at most {MAX_TILES} tiles; got {len(tiles)}")
    checked = tuple(integers(tile, "a tile") for tile in tiles)
    for tile in checked:
        if not tile or not all(0 < size <= MAX_SIZE or size == Layout.COMBINED for size in tile):
            raise InvalidValueError(f"a tile needs one or more positive sizes; got {brief(tile)}")
        if tile[-1] == Layout.COMBINED:
            raise InvalidValueError("a tile cannot end in '*': no faster dimension follows it")
    return checked


def read_layout(scanner: Scanner) -> Layout:
    def tile_size() -> int:
        return Layout.COMBINED if scanner.accept("*") else scanner.natural("a tile's size")

    start = scanner.position
    scanner.expect("{")
    order = scanner.sequence(lambda: scanner.natural("an axis"), ":}", MAX_RANK)
    tiles: list[tuple[int, ...]] = []
    options: dict[str, int] = {}
    if scanner.accept(":"):
        if scanner.accept("T"):
            while not tiles or (scanner.sees("(") and len(tiles) <= MAX_TILES):
                scanner.expect("(")
                tiles.append(tuple(scanner.sequence(tile_size, "", MAX_RANK)))
                scanner.expect(")")
        for letter, field, _ in _OPTIONS:
            _refuse_unsupported(scanner)
            if scanner.accept(letter):
                scanner.expect("(")
                options[field] = scanner.natural(f"the number in {letter}(n)")
                scanner.expect(")")
        if not scanner.sees("}") and len(tiles) <= MAX_TILES:
            raise scanner.error("expected '}', or an option in the order T, L, E, S, M")
    with scanner.blaming(start):
        layout = Layout(tuple(order), tiles=tuple(tiles), **options)
    scanner.expect("}")
    return layout


def _refuse_unsupported(scanner: Scanner) -> None:
    for token, kind in _UNSUPPORTED.items():
        if scanner.sees(token):
            raise scanner.error(f"{kind} layouts are not supported")


def layout_fields(layout: Layout) -> dict[str, Any]:
    """Return the fields of a LayoutProto."""
    return {
        "minor_to_major": layout.minor_to_major,
        "tiles": [{"dimensions": tile} for tile in layout.tiles],
        "element_size_in_bits": layout.element_size_in_bits,
        "memory_space": layout.memory_space,
        "dynamic_shape_metadata_prefix_bytes": layout.dynamic_shape_metadata_prefix_bytes,
        "tail_padding_alignment_in_elements": layout.tail_padding_alignment_in_elements,
    }


def layout_from_message(message: Any) -> Layout:
    sparse = message.physical_shape, message.index_primitive_type, message.pointer_primitive_type
    if any(message.dim_level_types) or any(sparse):
        raise InvalidValueError("sparse layouts are not supported")
    if message.split_configs:
        raise InvalidValueError("split layouts are not supported")
    return Layout(
        message.minor_to_major,
        tiles=tuple(tile.dimensions for tile in message.tiles),
        # Messages from before this field have 0.
        tail_padding_alignment_in_elements=message.tail_padding_alignment_in_elements or 1,
        element_size_in_bits=message.element_size_in_bits,
        memory_space=message.memory_space,
        dynamic_shape_metadata_prefix_bytes=message.dynamic_shape_metadata_prefix_bytes,
    )
