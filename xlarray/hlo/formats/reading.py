"""Load one file as a module, or bound its memory, which is much quicker than parsing it."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from xlarray.errors import Error
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.analysis.trees import arrays
from xlarray.hlo.formats.files import first_line, is_proto, read_text
from xlarray.hlo.formats.parser import parse_text
from xlarray.hlo.formats.protos import check_not_text_snapshot, read_parts, read_proto
from xlarray.hlo.ir import Module
from xlarray.hlo.shape_text import parse_array
from xlarray.naming import naming
from xlarray.shape.layout import HOST_MEMORY
from xlarray.shape.shape import Shape, layout_of

_ARRAY = re.compile(r"\b(?:pred|[a-z]{1,2}+[0-9]\w*+)\[[0-9,<=? ]*+\](?:\{[0-9:][^{}]{0,200}+\})?")
_WITHOUT_A_SHAPE = re.compile(r"= [a-z][a-z0-9-]*+\(")


def load_file(path: Path) -> Module:
    with naming(path):
        check_not_text_snapshot(path)
        if is_proto(path):
            return load_proto(read_proto(path))
        return parse_text(read_text(path))


def load_proto(data: bytes) -> Module:
    # This imports NumPy, which reading text does not need.
    from xlarray.hlo.formats.proto_modules import read_module

    return read_module(read_parts(data).module)


def most_bytes(path: Path) -> float:
    """Add up every array that a module's file mentions, which no peak can exceed."""
    with naming(path):
        if is_proto(path):
            computations = read_parts(read_proto(path)).module.computations
            shapes = Counter(
                op.shape.SerializeToString() for each in computations for op in each.instructions
            )
            return sum(
                count * sum(map(stored_bytes, arrays(Shape.from_proto(shape))))
                for shape, count in shapes.items()
            )
        text = read_text(path)
    is_whole = "ENTRY" in text and "\n}" in text[text.rindex("ENTRY") :]
    if not is_whole or _WITHOUT_A_SHAPE.search(text):
        return math.inf
    return _device_bytes(_ARRAY.findall(text))


def least_bytes(path: Path) -> int:
    """Add up the arguments that the header of a module's text lists."""
    if is_proto(path):
        return 0
    with naming(path):
        layout = first_line(path).partition("entry_computation_layout=")[2]
    return _device_bytes(_ARRAY.findall(layout.partition("->")[0]))


def _device_bytes(texts: Iterable[str]) -> int:
    total = 0
    for text, count in Counter(texts).items():
        try:
            array = parse_array(text)
        except Error:  # a name in the metadata, such as w1[0]
            continue
        if layout_of(array).memory_space != HOST_MEMORY:
            total += count * stored_bytes(array)
    return total
