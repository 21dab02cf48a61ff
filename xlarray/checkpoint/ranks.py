"""Split folders: the record in each rank's file, and whole tensors from their shards.

docs/checkpoints.md defines the record, and released files must stay readable.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xlarray.checkpoint.folders import STEM, is_plain_name
from xlarray.checkpoint.header import json_object
from xlarray.checkpoint.tensors import Part, Tensor
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.overlaps import Piece, cover
from xlarray.shape.shape import Shape

RECORD = "xlarray.split"  # the key in a file's metadata
MAX_WAYS = 4096
_VERSION = 1


class Cut(NamedTuple):
    """What one rank holds of a tensor, and the rule that chose it, without its glob."""

    dimensions: tuple[int, ...]  # of the whole
    pieces: tuple[Piece, ...]
    rule: str | None = None

    @classmethod
    def whole(cls, dimensions: tuple[int, ...]) -> Cut:
        box = Box.whole(dimensions)
        return cls(dimensions, (Piece(box, box.start),))

    @property
    def shard_dimensions(self) -> tuple[int, ...]:
        limits = [piece.locate(piece.box).limit for piece in self.pieces]
        return tuple(map(max, zip(*limits, strict=True)))


class Record(NamedTuple):
    """A tensor without a cut is whole in the file."""

    rank: int
    ways: int
    source: str  # the same in all ranks of one split
    cuts: dict[str, Cut]
    stem: str = STEM

    def to_text(self) -> str:
        tensors = {
            name: {
                "dimensions": cut.dimensions,
                "pieces": [[*piece.box, piece.offset] for piece in cut.pieces],
                "rule": cut.rule,
            }
            for name, cut in sorted(self.cuts.items())
        }
        fields = {"version": _VERSION, "rank": self.rank, "ways": self.ways, "source": self.source}
        if self.stem != STEM and _is_stem(self.stem):
            fields["stem"] = self.stem
        return json.dumps(fields | {"tensors": tensors}, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> Record:
        fields = json_object(text, "the record of the split")
        if (version := fields.get("version")) != _VERSION:
            raise InvalidValueError(
                f"the record of the split has version {brief(version)}, "
                f"and this release reads version {_VERSION}"
            )
        if not _is_stem(stem := fields.get("stem", STEM)):
            raise InvalidValueError(
                f"the record of the split may name only a visible file in its own folder; "
                f"got {brief(stem)}"
            )
        match fields:
            case {
                "rank": int(rank),
                "ways": int(ways),
                "source": str(source),
                "tensors": dict(cuts),
            } if 0 <= rank < ways <= MAX_WAYS:
                parsed = {name: _cut(cut) for name, cut in cuts.items()}
                return cls(rank, ways, source, parsed, stem)
        raise _damaged(fields)


def _is_stem(stem: object) -> bool:
    return isinstance(stem, str) and is_plain_name(stem) and not stem.startswith(".")


def _cut(fields: Any) -> Cut:
    def numbers(found: Any) -> tuple[int, ...]:
        is_per_axis = isinstance(found, list) and len(found) == len(dimensions)
        if not (is_per_axis and all(type(number) is int and number >= 0 for number in found)):
            raise _damaged(fields)
        return tuple(found)

    match fields:
        case {"dimensions": list(dimensions), "pieces": list(pieces), "rule": str() | None} if all(
            isinstance(piece, list) and len(piece) == 3 for piece in pieces
        ):
            read = (Piece(Box(numbers(a), numbers(b)), numbers(c)) for a, b, c in pieces)
            return Cut(numbers(dimensions), tuple(read), fields["rule"])
    raise _damaged(fields)


def _damaged(fields: Any) -> InvalidValueError:
    return InvalidValueError(f"the record of the split is damaged at {brief(fields)}")


def rank_name(rank: int, ways: int) -> str:
    return f"rank-{rank:05}-of-{ways:05}.safetensors"


def in_rank_order(records: Mapping[str, Record]) -> list[str]:
    """The files, if they are all the ranks of one split."""
    (first, ways), *_ = counts = [(file, record.ways) for file, record in records.items()]
    for file, other in counts:
        if other != ways:
            raise InvalidValueError(f"{first} is one of {ways} ranks, but {file} is one of {other}")
    files: dict[int, str] = {}
    for file, record in records.items():
        if files.setdefault(record.rank, file) != file:
            raise InvalidValueError(f"{files[record.rank]} and {file} are both rank {record.rank}")
    if missing := [rank for rank in range(ways) if rank not in files]:
        others = f", and so are {len(missing) - 1} more" * (len(missing) > 1)
        raise InvalidValueError(
            f"rank {missing[0]} of {ways} is missing ({rank_name(missing[0], ways)}){others}"
        )
    return [files[rank] for rank in range(ways)]


def shards_of(name: str, ranks: Mapping[str, Mapping[str, Tensor]]) -> list[Tensor]:
    """A tensor's shard from each file."""
    for file, tensors in ranks.items():
        if name not in tensors:
            raise InvalidValueError(f"it is missing from {file}")
    return [tensors[name] for tensors in ranks.values()]


def joined(shards: Sequence[Tensor], cuts: Sequence[Cut], advice: str = "") -> Tensor:
    """The whole tensor. Only headers are read, so replicas are not yet compared."""
    first, dimensions = shards[0], cuts[0].dimensions
    whole, parts = Box.whole(dimensions), list[Part]()
    shape = Shape(first.element_type, dimensions, None)
    for shard, cut in zip(shards, cuts, strict=True):
        file = shard.parts[0].file
        if (shard.element_type, cut.dimensions) != (first.element_type, dimensions):
            found = Shape(shard.element_type, cut.dimensions, None)
            raise InvalidValueError(
                f"it is {shape} in {first.parts[0].file}, but {found} in {file}{advice}"
            )
        if cut.pieces and shard.dimensions != cut.shard_dimensions:
            expected = Shape(shard.element_type, cut.shard_dimensions, None)
            raise InvalidValueError(
                f"its shard in {file} should be {expected}, but is {shard.shape}"
            )
        for box, _ in cut.pieces:
            if box.size and box.intersection(whole) != box:
                raise InvalidValueError(f"{file} holds {box}, which lies outside {shape}")
        parts += shard.placed(cut.pieces)
    if missing := cover(whole, (part.box for part in parts))[1]:
        raise InvalidValueError(f"no rank holds {missing[0]}")
    stored = first.stored if cuts[0].pieces == Cut.whole(dimensions).pieces else None
    return Tensor(first.element_type, dimensions, tuple(parts), stored)
