"""`diff`. Blocks are compared by their bits, and only those that differ are measured."""

from __future__ import annotations

import math
import numbers
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from xlarray.checkpoint import distances, formats, fp8
from xlarray.checkpoint.paths import PathLike, naming, naming_tensor
from xlarray.checkpoint.scales import find_quantization, scale_name, scale_patterns
from xlarray.checkpoint.selection import Globs, choose, chosen, listed, matching
from xlarray.checkpoint.sources import Checkpoint, open_checkpoint
from xlarray.checkpoint.writer import Meter, Progress
from xlarray.engine.blocks import Readable, for_each_block, row_major_order
from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError
from xlarray.kernels.formats import FLOAT32
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

_MEASURED_ELEMENTS = 1 << 15  # NumPy's temporaries for this many stay in cache


@dataclass(frozen=True)
class Difference:
    """A tensor that is missing on one side, or differs in type, dimensions or values."""

    name: str
    first: Shape | None
    second: Shape | None
    changed: int = 0  # how many elements differ by more than the tolerance
    largest_error: float = 0  # among those; infinite where only one side is NaN
    index: tuple[int, ...] | None = None  # of the first element with that error
    values: tuple[Any, Any] | None = None  # there


class _Side(NamedTuple):
    shape: Shape
    values: Readable
    sources: tuple[str, ...]  # the tensors that it is read from


def diff(
    first: PathLike,
    second: PathLike,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    ignore_types: bool = False,
    dequantize: bool = False,
    only: Globs = (),
    exclude: Globs = (),
    progress: Progress | None = None,
) -> list[Difference]:
    """How two checkpoints differ, in the order of names. Files, cuts and metadata do not count.

    Elements of one type must have the same bits. With a tolerance, or between types, they must
    have `abs(a - b) <= atol + rtol * abs(b)`, or both be NaN. With `dequantize`, a block-fp8
    weight stands for its f32 values; that implies `ignore_types`.
    """
    is_exact = atol is None and rtol is None
    tolerance = _tolerance(atol, "atol"), _tolerance(rtol, "rtol")
    opened = open_checkpoint(first), open_checkpoint(second)
    ours, theirs = (_sides(source, dequantize) for source in opened)
    unnamed = [formats.holds_one_value(source.path) for source in opened]
    if all(unnamed):
        stems = [source.path.stem for source in opened]
        theirs = {stems[0] + name.removeprefix(stems[1]): side for name, side in theirs.items()}

    names = _chosen(opened, sorted(ours | theirs), only, listed(exclude))
    shared = [name for name in names if name in ours and name in theirs]
    for source, sides in zip(opened, (ours, theirs), strict=True):
        source.check_replicas(read for name in shared for read in sides[name].sources)
    comparable = {n for n in shared if ours[n].shape.dimensions == theirs[n].shape.dimensions}
    sizes = (ours[n].shape.element_count * ours[n].values.format.size for n in comparable)
    meter = Meter(sum(sizes), progress)

    differences = []
    for name in names:
        one, other = ours.get(name), theirs.get(name)
        found = Difference(name, one.shape if one else None, other.shape if other else None)
        if one and other and name in comparable:
            is_alike = one.shape == other.shape
            found = _compare(found, one, other, None if is_exact and is_alike else tolerance, meter)
            if not found.changed and (is_alike or ignore_types or dequantize):
                continue
        differences.append(found)
    return differences


def _chosen(
    sources: Iterable[Checkpoint], names: list[str], only: Globs, exclude: list[str]
) -> list[str]:
    """A weight brings its scales: twice a weight has the same codes."""
    kept, unwanted = set(chosen(names, only, exclude)), matching(names, exclude)
    for source in sources:
        kept |= {scale_name(*pair) for pair in scale_patterns(source).items() if pair[0] in kept}
    return [name for name in names if name in kept and name not in unwanted]


def _tolerance(value: object, name: str) -> float:
    if value is None:
        return 0
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise InvalidValueError(f"{name} must be a finite number, not negative; got {brief(value)}")
    return float(value)


def _sides(source: Checkpoint, dequantize: bool) -> dict[str, _Side]:
    sides = {name: _Side(t.shape, t.read_as(), (name,)) for name, t in source.tensors.items()}
    if not dequantize or not (found := find_quantization(source)).scales:
        return sides
    with naming(source.path):
        fp8.check_restorable(choose(source.tensors, found.scales, (), (), None), found)
        for name, scales in found.scales.items():
            with naming_tensor(name):
                restorable = fp8.Restorable.of(source.tensors[name], scales, found.section)
            shape = Shape(PrimitiveType.F32, restorable.codes.dimensions, None)
            sides[name] = _Side(shape, restorable.read_as(FLOAT32), (name, scales.name))
            sides.pop(scales.name, None)
    return sides


def _compare(
    found: Difference, one: _Side, other: _Side, tolerance: tuple[float, float] | None, meter: Meter
) -> Difference:
    """Without a tolerance, bits decide."""
    from xlarray.kernels.compare import comparer

    types, lock = (one.shape.element_type, other.shape.element_type), threading.Lock()
    wide = distances.common_type(*types)

    def consume(box: Box, *blocks: Buffer) -> None:
        nonlocal found
        meter.advance(8 * blocks[0].size)
        ours, theirs = blocks
        if types[0] is types[1] and not comparer().call(ours.address, theirs.address, ours.size):
            return
        for start in range(0, box.size, _MEASURED_ELEMENTS):
            count = min(_MEASURED_ELEMENTS, box.size - start)
            sizes = (row._format.size for row in types)
            parts = [b.part(start * n, count * n) for b, n in zip(blocks, sizes, strict=True)]
            a, b = map(distances.widened, parts, types, (wide, wide))
            errors = distances.absolute_errors(a, b)
            differs = (
                distances.beyond(errors, b, *tolerance)
                if tolerance
                else distances.unequal(parts[0], parts[1], count)
            )
            if not (changed := int(np.count_nonzero(differs))):
                continue
            at = int(np.where(differs, errors, 0).argmax())
            at = at if differs[at] else int(differs.argmax())
            place = np.unravel_index(start + at, box.dimensions)
            index = tuple(int(low + within) for low, within in zip(box.start, place, strict=True))
            with lock:
                error, found = errors[at].item(), replace(found, changed=found.changed + changed)
                if found.index is None or (-error, index) < (-found.largest_error, found.index):
                    values = a[at].item(), b[at].item()
                    found = replace(found, largest_error=error, index=index, values=values)

    for_each_block([one.values, other.values], row_major_order(one.shape.rank), consume)
    return found
