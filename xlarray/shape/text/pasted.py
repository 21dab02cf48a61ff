"""Finding the shapes in text that was pasted from an out-of-memory report or an HLO dump."""

import re
from collections.abc import Sequence

from xlarray.shape.element_types import BY_XLA_NAME
from xlarray.shape.shape import Shape, read_shape
from xlarray.shape.text.scanner import Scanner

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,30}m")
_TUPLE = r"\([(), ]{0,200}+"
_SHAPE = rf"(?=(?:{_TUPLE})?(?:{'|'.join(BY_XLA_NAME)})\[)"
_LABELS = (
    r"\b(?:S|Subs)hape:[ \t]*+",  # among the largest allocations, or the peak's buffers
    r"\bshape = '",  # a TPU's allocation in fast memory
    r"\bshape (?:is )?\|",  # a buffer assignment
)
# From the surest sign to the weakest: a report's entry, an instruction's result, any shape.
_SIGNS = [
    re.compile(rf"(?:{'|'.join(_LABELS)}){_SHAPE}"),
    re.compile(rf" = {_SHAPE}"),
    re.compile(rf"\A\s*+(?={_TUPLE}\w++\[)|(?<!\w){_SHAPE}"),
]
_USAGE_ROW = re.compile(r"%\);[^\n]*+")
_LISTED = re.compile(rf"(?<![\w(])((?:{'|'.join(BY_XLA_NAME)})\[)")
# A shell turns an unquoted f32[2,3]{1,0} into f32[2,3]1 and f32[2,3]0.
_EXPANDED = re.compile(r"(\w+\[[^\]]*\])([0-9].*)")


def join_words(words: Sequence[str]) -> str:
    """Rejoin the words that a shell split, and put back the braces that it expanded."""
    joined: list[str] = []
    previous = None
    for word in words:
        found = _EXPANDED.fullmatch(word)
        if found and found[1] == previous:
            joined[-1] = f"{joined[-1][:-1]},{found[2]}}}"
        else:
            joined.append(f"{found[1]}{{{found[2]}}}" if found else word)
        previous = found[1] if found else None
    return " ".join(joined)


def find_shapes(text: str) -> list[Shape]:
    """Find the distinct shapes that the text is about, in order. Operands are skipped."""
    text = _COLOUR.sub("", text)
    # A row of a memory usage report ends in a list of shapes, each perhaps with a count.
    text = _USAGE_ROW.sub(lambda row: _LISTED.sub(r"Shape: \1", row.group()), text)
    scanner, position = Scanner(text), 0
    sign = next((sign for sign in _SIGNS if sign.search(text)), None)
    if sign is None:
        return [Shape.parse(text)]
    shapes = []
    while found := sign.search(text, position):
        scanner.advance(found.end())
        shapes.append(read_shape(scanner))
        position = scanner.position
        # Whatever touches the shape is more likely a mistyped layout than other text.
        before, after = text[position - 1], text[position : position + 1]
        if not before.isspace() and after not in ",;.)'\"`\\|":
            raise scanner.error("expected the end of the shape")
    return list(dict.fromkeys(shapes))
