"""`diff`: compare two checkpoints tensor by tensor."""

from __future__ import annotations

import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xlarray.checkpoint.checkpoint import Checkpoint, Origin
from xlarray.checkpoint.formats import members_of, open_origin
from xlarray.checkpoint.formats.folders.index import all_unread
from xlarray.checkpoint.measures.differences import Difference
from xlarray.checkpoint.measures.summaries import Differences, Size, Summary
from xlarray.checkpoint.progress import Meter, Progress
from xlarray.checkpoint.quantized import listed_shape
from xlarray.checkpoint.schemes.recognition import plane_keys, recognise
from xlarray.checkpoint.steps.dequantization import with_plain_values
from xlarray.checkpoint.steps.experts import separated_like
from xlarray.checkpoint.steps.globs import Globs, on_either_side
from xlarray.checkpoint.steps.selection import Selection
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import run_jobs
from xlarray.graph.nodes import Node
from xlarray.graph.sinks.differences import Comparison, Tolerance
from xlarray.naming import naming
from xlarray.paths import PathLike
from xlarray.shape.arguments import brief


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
    summary: bool = False,
) -> Differences:
    """List how two checkpoints differ, by name. Files, cuts and metadata do not count.

    Args:
        first: a checkpoint, at a path or a URL.
        second: the one to compare it with.
        atol: the absolute error to allow.
        rtol: the error to allow besides, relative to the value in `second`.
        ignore_types: do not report a tensor whose type alone differs.
        dequantize: let a quantised weight stand for its f32 values. It implies `ignore_types`.
        only: globs of the tensors to take.
        exclude: globs of the tensors to leave out.
        progress: called with the bytes done and their total, from any thread but one at a time.
        summary: give the result a `summary`, with the sizes of both and the relative errors of the
            whole and of each tensor. It implies `dequantize`.

    Elements of one type must have the same bits. With a tolerance, or between types, they must have
    `abs(a - b) <= atol + rtol * abs(b)`, or both be NaN. A model's folder is compared with a GGUF
    under the GGUF's names, and in its order of values. Globs then take either side's names.

    >>> xl.save("a.safetensors", {"w": [1.0, 2.0]})
    >>> xl.save("b.safetensors", {"w": [1.0, 2.5]})
    >>> xl.checkpoint.diff("a.safetensors", "b.safetensors")[0].largest_error
    0.5
    """
    dequantize = dequantize or summary
    is_exact = atol is None and rtol is None
    tolerance = Tolerance(_tolerance(atol, "atol"), _tolerance(rtol, "rtol"))
    origins = open_origin(first), open_origin(second)
    are_folders = all(origin.is_folder for origin in origins)  # a file has no place for components
    sides = [members_of(origin, are_folders) for origin in origins]
    own, other = ([_opened(member, dequantize) for member in members] for members in sides)
    if summary:
        own[0], other[0] = separated_like(own[0], other[0]), separated_like(other[0], own[0])
    first_side = _side(own, origins[1], dequantize)
    second_side = _side(other, origins[0], dequantize)
    ours, theirs = first_side.tensors, second_side.tensors
    own_name, their_name = (members[0].value_name for members in sides)
    if own_name is not None and their_name is not None:
        theirs = {own_name + name.removeprefix(their_name): t for name, t in theirs.items()}

    members = sides[0] + sides[1]
    names = sorted({*ours, *theirs, *all_unread(members)})
    aliases = first_side.other_names or second_side.other_names
    only, exclude = on_either_side(only, names, aliases), on_either_side(exclude, names, aliases)
    names = _chosen(members, names, only, exclude)
    for origin in members:
        with naming(origin.location):
            origin.refuse_unread(set(names))
    pairs = {name: (ours[name], theirs[name]) for name in names if name in ours and name in theirs}
    pairs = {name: (a, b) for name, (a, b) in pairs.items() if a.dimensions == b.dimensions}
    meter = Meter(sum(a.shape.byte_size for a, _ in pairs.values()), progress)
    comparisons = {
        name: Comparison(
            (a, b), None if is_exact and a.shape == b.shape else tolerance, summary, meter.advance
        )
        for name, (a, b) in pairs.items()
    }
    run_jobs(comparison.job for comparison in comparisons.values())
    for origin in members:
        origin.check_unchanged()

    differences = []
    for name in names:
        shapes = [listed_shape(side[name]) if name in side else None for side in (ours, theirs)]
        if name not in comparisons:
            differences.append(Difference(name, shapes[0], shapes[1]))
            continue
        found = Difference(name, shapes[0], shapes[1], *comparisons[name].found)
        if found.changed or not (found.first == found.second or ignore_types or dequantize):
            differences.append(found)
    if not summary:
        return Differences(differences)
    sizes = first_side.size(names), second_side._replace(tensors=theirs).size(names)
    floating = (
        name for name, pair in pairs.items() if all(t.element_type.is_floating for t in pair)
    )
    return Differences(
        differences, Summary.of(sizes, {n: comparisons[n].squares for n in floating})
    )


def _opened(origin: Origin, dequantize: bool) -> Checkpoint:
    if dequantize:
        checkpoint = recognise(origin)
        if checkpoint.quantized_keys:
            with naming(origin.location):
                return with_plain_values(checkpoint)
    return Checkpoint.of(origin)


class _Side(NamedTuple):
    """A side holds one checkpoint's tensors, under the names by which they are compared."""

    tensors: Mapping[str, Node]
    # If it is translated: its own tensors, and the names that each of those goes into.
    stored: Mapping[str, Node] = {}
    other_names: Mapping[str, Sequence[str]] = {}

    def size(self, names: Iterable[str]) -> Size:
        chosen = {name: self.tensors[name] for name in names if name in self.tensors}
        keys = [key for key, own in self.other_names.items() if not chosen.keys().isdisjoint(own)]
        return Size.of({key: self.stored[key] for key in keys} if self.stored else chosen)


def _side(members: Sequence[Checkpoint], other: Origin, dequantize: bool) -> _Side:
    """Name a checkpoint's tensors. A model's folder is translated if `other` is a GGUF."""
    origin = members[0].origin
    if other.properties is None or "model_type" not in origin.config:
        return _Side(
            {one.name_of(k): tensor for one in members for k, tensor in one.tensors.items()}
        )
    from xlarray.checkpoint.steps.translating import like_gguf

    model = members[0] if dequantize else recognise(origin)
    names = defaultdict(list)
    with naming(origin.location):
        weights = like_gguf(model, other, dequantize)
    for name, weight in weights.items():
        for key in weight.sources:
            names[key].append(name)
    return _Side({name: weight.tensor for name, weight in weights.items()}, model.tensors, names)


def _chosen(
    origins: Iterable[Origin], names: list[str], only: list[str], exclude: list[str]
) -> list[str]:
    """Return the names that the globs select.

    A quantised weight brings all its planes, since a doubled weight differs only in its scales.
    """
    if not (only or exclude):
        return names
    weights = [pair for origin in origins for pair in plane_keys(origin).items()]
    selection = Selection.of([*dict.fromkeys([*names, *dict(weights)])], only, exclude)
    kept, unwanted = set(selection.kept), set(selection.unwanted)
    for key, planes in weights:
        if key in selection.kept:
            kept.update(planes)
        if key in selection.unwanted and key not in planes:
            unwanted.update(planes)
    return [name for name in names if name in kept and name not in unwanted]


def _tolerance(value: object, name: str) -> float:
    if value is None:
        return 0
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise InvalidValueError(f"{name} must be a finite number, not negative; got {brief(value)}")
    return float(value)
