"""Reads split folders: the record in each rank's file, and whole tensors from their shards.

docs/specifications/split-folders.md defines the record, and released files must stay readable.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import STEM, Origin
from xlarray.checkpoint.formats.folders.index import all_unread, common_metadata
from xlarray.checkpoint.joined import Joined, RankPart, check_replicas
from xlarray.checkpoint.storage.files import Location, is_plain_name
from xlarray.checkpoint.storage.json_files import json_object
from xlarray.errors import InvalidValueError
from xlarray.graph.codecs.functions import shifted
from xlarray.graph.nodes import Node, plain_shape
from xlarray.graph.rewrites import assembled, sliced
from xlarray.naming import naming, naming_tensor
from xlarray.shape.arguments import MAX_SIZE, brief, printable
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.overlaps import Piece

RECORD = "xlarray.split"  # the key in a file's metadata
MAX_WAYS = 4096
_VERSION, _VERSION_WITH_SHIFTS = 1, 2


class Cut(NamedTuple):
    """A cut says what one rank holds of a tensor, and gives the rule that chose it, less
    the glob.
    """

    dimensions: tuple[int, ...]  # of the whole
    pieces: tuple[Piece, ...]
    rule: str | None = None
    # For integers that describe a rank's own share: what to add to each piece to get the whole's.
    shifts: tuple[int, ...] = ()

    @classmethod
    def whole(cls, dimensions: tuple[int, ...]) -> Cut:
        box = Box.whole(dimensions)
        return cls(dimensions, (Piece(box, box.start),))

    @property
    def shard_dimensions(self) -> tuple[int, ...]:
        limits = [piece.locate(piece.box).limit for piece in self.pieces]
        return tuple(map(max, zip(*limits, strict=True)))

    def parts(self, shard: Node, file: str) -> list[RankPart]:
        """Return the parts of the whole tensor that a shard holds."""
        if self.shifts and not shard.element_type.is_integer:
            raise InvalidValueError(
                f"its shard in {file} should hold integers, but is {shard.shape}"
            )
        pairs = zip(self.pieces, self.shifts or [0] * len(self.pieces), strict=True)
        return [RankPart(piece, shifted(shard, shift), file) for piece, shift in pairs]

    def shard_of(self, whole: Node) -> Node:
        parts = (
            (piece.locate(piece.box), shifted(sliced(whole, piece.box), -shift))
            for piece, shift in zip(self.pieces, self.shifts, strict=True)
        )
        return assembled(whole.element_type, self.shard_dimensions, parts)


class RankRecord(NamedTuple):
    """A rank's file keeps this record of the split. A tensor without a cut is whole in the file."""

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
                **({"shifts": cut.shifts} if cut.shifts else {}),
            }
            for name, cut in sorted(self.cuts.items())
        }
        version = _VERSION_WITH_SHIFTS if any(c.shifts for c in self.cuts.values()) else _VERSION
        fields = {"version": version, "rank": self.rank, "ways": self.ways, "source": self.source}
        if self.stem != STEM and _is_stem(self.stem):
            fields["stem"] = self.stem
        return json.dumps(fields | {"tensors": tensors}, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> RankRecord:
        fields = json_object(text, "the record of the split")
        if (version := fields.get("version")) not in (_VERSION, _VERSION_WITH_SHIFTS):
            raise InvalidValueError(
                f"the record of the split has version {brief(version)}, "
                f"and this release reads versions {_VERSION} and {_VERSION_WITH_SHIFTS}"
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
            read = (
                Piece(Box(numbers(start), numbers(sizes)), numbers(offset))
                for start, sizes, offset in pieces
            )
            shifts = fields.get("shifts", [])
            if (
                isinstance(shifts, list)
                and len(shifts) in (0, len(pieces))
                and all(type(shift) is int and abs(shift) <= MAX_SIZE for shift in shifts)
            ):
                return Cut(numbers(dimensions), tuple(read), fields["rule"], tuple(shifts))
    raise _damaged(fields)


def _damaged(fields: Any) -> InvalidValueError:
    return InvalidValueError(f"the record of the split is damaged at {brief(fields)}")


def rank_name(rank: int, ways: int) -> str:
    return f"rank-{rank:05}-of-{ways:05}.safetensors"


def _in_rank_order(records: Mapping[str, RankRecord]) -> list[str]:
    """Sort the files by rank, and refuse them unless they are all the ranks of one split."""
    first = next(iter(records))
    ways = records[first].ways
    for file, record in records.items():
        if record.ways != ways:
            raise InvalidValueError(
                f"{first} is one of {ways} ranks, but {file} is one of {record.ways}"
            )
    files: dict[int, str] = {}
    for file, record in records.items():
        if files.setdefault(record.rank, file) != file:
            raise InvalidValueError(f"{files[record.rank]} and {file} are both rank {record.rank}")
    if missing := [rank for rank in range(ways) if rank not in files]:
        others = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InvalidValueError(
            f"rank {missing[0]} of {ways} is missing ({rank_name(missing[0], ways)}){others}"
        )
    return [files[rank] for rank in range(ways)]


def open_split(folder: Location, files: Sequence[Origin]) -> Origin:
    """Open a split folder, given those of its files that have a record."""
    records, by_name = {}, {file.location.name: file for file in files}
    for name, file in by_name.items():
        with naming(file.location):
            records[name] = RankRecord.parse(file.metadata[RECORD])
    with naming(folder):
        records = {file: records[file] for file in _in_rank_order(records)}
    (first_file, first), *_ = records.items()
    foreign = [file for file, record in records.items() if record.source != first.source]
    joiner = Joiner(folder, "; they come from different checkpoints" if foreign else "")

    tensors, ranks = {}, {file: by_name[file].tensors for file in records}
    for name in sorted({name for shards in ranks.values() for name in shards}):
        with naming(folder), naming_tensor(name):
            shards = shards_of(name, ranks)
            cuts = [
                records[file].cuts.get(name) or Cut.whole(shard.dimensions)
                for file, shard in shards.items()
            ]
            tensors[name] = joiner.join_cuts(name, shards, cuts)
    if foreign:
        check_replicas(tensors.values())
        with naming(folder):
            raise InvalidValueError(
                f"{first_file} and {foreign[0]} were split from different checkpoints"
            )
    rules = {name: cut.rule for name, cut in first.cuts.items() if cut.rule}
    return replace(joined_origin(folder, files, tensors), rules=rules, stem=first.stem)


def joined_origin(folder: Location, ranks: Sequence[Origin], tensors: Mapping[str, Node]) -> Origin:
    """Return the checkpoint that these files make up, one for each rank."""
    metadata = {key: value for key, value in common_metadata(ranks).items() if key != RECORD}
    files = {name: file for rank in ranks for name, file in rank.files.items()}
    return Origin(
        folder, tensors, metadata, files, is_folder=True, ways=len(ranks), unread=all_unread(ranks)
    )


def shards_of(name: str, ranks: Mapping[str, Mapping[str, Node]]) -> dict[str, Node]:
    """Return a tensor's shard from each file."""
    for file, tensors in ranks.items():
        if name not in tensors:
            raise InvalidValueError(f"it is missing from {file}")
    return {file: tensors[name] for file, tensors in ranks.items()}


class Joiner(NamedTuple):
    """A joiner makes whole tensors from headers alone. Replicas are compared when they are read."""

    folder: Location
    advice: str = ""  # for shards that do not fit together

    def join(self, name: str, shape: Shape, parts: Iterable[RankPart], missing: str = "") -> Joined:
        """Join parts into a tensor, and refuse a hole. `missing` is appended to that error."""
        whole, kept = Box.whole(shape.dimensions), []
        for part in parts:
            box = part.piece.box
            if len(box.start) != shape.rank or (box.size and box.intersection(whole) != box):
                raise InvalidValueError(f"{part.file} holds {box}, which lies outside {shape}")
            if box.size:
                kept.append(part)
        subject = printable(f"{self.folder}: tensor {brief(name)}")
        tensor = Joined(shape.element_type, shape.dimensions, tuple(kept), subject, self.advice)
        if (hole := tensor.find_hole()) is not None:
            raise InvalidValueError(f"no rank holds {hole}{missing}")
        return tensor

    def join_cuts(self, name: str, shards: Mapping[str, Node], cuts: Sequence[Cut]) -> Joined:
        """Join the shard of each file, given the cut that says what it holds."""
        pairs, parts = list(zip(shards.items(), cuts, strict=True)), []
        shape = self.common_shape(
            {f: plain_shape(shard.element_type, cut.dimensions) for (f, shard), cut in pairs}
        )
        for (file, shard), cut in pairs:
            if cut.pieces and shard.dimensions != cut.shard_dimensions:
                expected = plain_shape(shard.element_type, cut.shard_dimensions)
                raise InvalidValueError(
                    f"its shard in {file} should be {expected}, but is {shard.shape}"
                )
            parts += cut.parts(shard, file)
        return self.join(name, shape, parts)

    def common_shape(self, shapes: Mapping[str, Shape]) -> Shape:
        """Return the whole tensor's shape, on which all files must agree."""
        (first_file, first), *others = shapes.items()
        for file, shape in others:
            if shape != first:
                raise InvalidValueError(
                    f"it is {first} in {first_file}, but {shape} in {file}{self.advice}"
                )
        return first
