"""The answer to "why is this array so big?", as lines of text."""

import math
from collections.abc import Iterator

from xlarray.errors import InvalidValueError
from xlarray.shape.algebra.trees import subshapes
from xlarray.shape.shape import Shape, layout_of, stored_bits
from xlarray.shape.storage.offsets import indices, offset_of
from xlarray.shape.storage.padding import logical_bytes, padded_extents, tightest_order
from xlarray.shape.storage.tiling import stored_count
from xlarray.shape.text.figures import byte_text

_MOST_DRAWN = 1024


def explain(shape: Shape, *, draw: bool = False) -> str:
    """Report the sizes, the causes of padding and a better axis order for each array of a shape."""
    arrays = [(index, leaf) for index, leaf in subshapes(shape) if leaf.is_array]
    sections = []
    if not shape.is_array:
        logical = sum(logical_bytes(array) for _, array in arrays)
        sections.append([str(shape), *_sizes(logical, shape.byte_size)])
    for index, array in arrays:
        heading = f"member {{{','.join(map(str, index))}}}: " if index else ""
        lines = [f"{heading}{array}", *_sizes(logical_bytes(array), array.byte_size)]
        if array.element_count:
            lines += [*_causes(array), _advice(array), *(_drawing(array) if draw else ())]
        sections.append(lines)
    return "\n\n".join("\n  ".join(lines) for lines in sections)


def _sizes(logical: int, stored: int) -> Iterator[str]:
    yield f"logical  {byte_text(logical)}"
    yield f"stored   {byte_text(stored)}"
    if stored > logical:
        yield f"padding  {byte_text(stored - logical)}, {stored / logical:.2f}x expansion"


def _causes(array: Shape) -> Iterator[str]:
    """Yield a line for each factor of the expansion."""
    layout, extents = layout_of(array), padded_extents(array)
    rows = []
    for axes, padded in extents:
        noun = "axes" if len(axes) > 1 else "axis"
        name = f"{noun} {','.join(map(str, sorted(axes)))}"
        size = math.prod(array.dimensions[axis] for axis in axes)
        rows.append((name if axes else "tile's extra axes", size, padded))
    in_tiles = math.prod(extent.size for extent in extents)
    if (stored := stored_count(array.dimensions, layout)) > in_tiles:
        rows.append((f"tail, L({layout.tail_padding_alignment_in_elements})", in_tiles, stored))
    unpacked, bits = stored_bits(array.element_type, None), layout.element_size_in_bits
    if bits > unpacked:
        rows.append((f"bits, E({bits})", unpacked, bits))
    if any(padded > size for _, size, padded in rows):
        first, second = (max(len(str(row[column])) for row in rows) for column in range(2))
        third = max(len(str(padded)) for _, size, padded in rows if padded > size)
        for name, size, padded in rows:
            growth = f" -> {padded:>{third}}  {padded / size:.2f}x" if padded > size else ""
            yield f"  {name:<{first}}  {size:>{second}}{growth}"


def _advice(array: Shape) -> str:
    if not layout_of(array).tiles:
        return "The layout has no tiles, so the order of the axes does not change the size."
    best, is_proved = tightest_order(array)
    if best.byte_size < array.byte_size:
        heading = "Least padding" if is_proved else "Least padding found"
        return f"{heading} with these tiles: {best}, {byte_text(best.byte_size)}"
    verb = "is" if is_proved else "was found that is"
    return f"No order of the axes {verb} smaller with these tiles."


def _drawing(array: Shape) -> Iterator[str]:
    """Draw the array as it would be printed, with each element's offset in place of its value."""
    if array.element_count > _MOST_DRAWN:
        raise InvalidValueError(
            f"at most {_MOST_DRAWN} elements can be drawn; {array} has {array.element_count:,}"
        )
    offsets = {index: offset_of(array, index) for index in indices(array.without_layout())}
    width = len(str(max(offsets.values())))
    rows: dict[tuple[int, ...], list[str]] = {}
    for index, offset in offsets.items():
        rows.setdefault(index[:-1], []).append(f"{offset:>{width}}")
    yield "Each element's offset in storage, counted in elements:"
    for index, cells in rows.items():
        if len(index) > 1 and index[-1] == 0:
            yield f"[{', '.join(map(str, index[:-1]))}, :, :]"
        yield f"  {' '.join(cells)}"
