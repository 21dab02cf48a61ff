"""The ranks of a torch program write one split folder together. No values pass between them.

1. Each says which pieces it has, with their hash. The leader checks that they make whole tensors,
   chooses one rank for what several have, and makes the draft folder.
2. Each writes its own file there. Once all have said so, the leader gives the folder its name.
"""

from __future__ import annotations

import contextlib
import errno
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xlarray.checkpoint.checkpoint import TREE
from xlarray.checkpoint.formats.files.safetensors import checked_metadata
from xlarray.checkpoint.formats.folders.ranks import Cut, RankRecord
from xlarray.checkpoint.state import records
from xlarray.checkpoint.state.contents import Contents
from xlarray.checkpoint.state.meetings import Meeting
from xlarray.checkpoint.state.saving import fill, fingerprint, is_rank_file, plan_rank
from xlarray.checkpoint.storage.atomic import creating_folder, sync_file
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.sinks.hashing import hash_nodes
from xlarray.naming import naming_file, naming_tensor
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import primitive_type
from xlarray.shape.sharding.overlaps import cover


def write_rank(path: Path, contents: Contents, meeting: Meeting) -> None:
    nodes = contents.nodes
    cuts = {
        name: contents.cuts.get(name) or Cut.whole(one.dimensions) for name, one in nodes.items()
    }
    with meeting.telling_of_failure(), naming_file(path), contextlib.ExitStack() as publishing:

        def lead(offers: Iterator[Any]) -> dict[str, Any]:
            plan = _plan(offers)
            folder = publishing.enter_context(creating_folder(path, is_replaced=is_rank_file))
            return plan | {"folder": folder.name}

        def publish(reports: Iterator[Any]) -> None:
            list(reports)
            publishing.close()

        with reading(*nodes.values()):
            plan = meeting.agree(_offer(contents, cuts), lead)
            wholes = {n: (primitive_type(t), tuple(d)) for n, (t, d, _) in plan["tensors"].items()}
            own = [name for name in nodes if meeting.rank in plan["tensors"][name][2]]
            record = RankRecord(meeting.rank, meeting.ways, plan["source"], {})
            shares = {name: (nodes[name], cuts[name].pieces) for name in own}
            # Readers take metadata from the first file that has it.
            metadata = None if meeting.rank else plan["metadata"]
            draft = plan_rank(path, record, wholes, shares, metadata)
            if not (folder := path.resolve().with_name(plan["folder"])).is_dir():
                raise OSError(errno.ENOENT, "the ranks do not all see one file system here")
            fill(folder / draft.path.name, draft)
            sync_file(folder / draft.path.name)
        meeting.agree(None, publish)
    meeting.end()


def _offer(contents: Contents, cuts: dict[str, Cut]) -> dict[str, Any]:
    tensors, hashes = {}, hash_nodes(list(contents.nodes.values()))
    for (name, node), digest in zip(contents.nodes.items(), hashes, strict=True):
        boxes = [piece.box for piece in cuts[name].pieces]
        tensors[name] = str(node.element_type), cuts[name].dimensions, boxes, digest
    return {"tensors": tensors, "metadata": checked_metadata(contents.metadata)}


def _plan(offers: Iterator[Any]) -> dict[str, Any]:
    """Return each tensor's type, dimensions and writers, the metadata and the fingerprint."""
    shapes: dict[str, Any] = {}
    holders = defaultdict[str, dict[tuple[Box, ...], tuple[int, list[int]]]](dict)
    metadata, trees = dict[str, str](), dict[str, None]()
    for rank, offer in enumerate(offers):
        trees[offer["metadata"].pop(TREE)] = None
        for key, text in offer["metadata"].items():
            if metadata.setdefault(key, text) != text:
                raise records.differing(key)
        for name, (element_type, dimensions, listed, digest) in offer["tensors"].items():
            boxes = tuple(Box(tuple(start), tuple(sizes)) for start, sizes in listed)
            known, ranks = holders[name].setdefault(boxes, (digest, []))
            shape = shapes.setdefault(name, (element_type, dimensions))
            if shape != (element_type, dimensions) or (boxes and known != digest):
                raise records.differing(name)
            ranks.append(rank)
    metadata[TREE] = records.merged(trees)

    tensors, hashes, written = {}, [], Counter[int]()
    for name, shares in sorted(holders.items()):
        writers, held = [], sorted(box for own in shares for box in own)
        with naming_tensor(name):
            _check_tiling(Box.whole(tuple(shapes[name][1])), held)
        for own, (digest, ranks) in shares.items():
            if own:
                writers.append(min(ranks, key=written.__getitem__))
                written[writers[-1]] += sum(box.size for box in own)
                hashes.append((name, own, digest))
        tensors[name] = *shapes[name], writers
    return {"tensors": tensors, "metadata": metadata, "source": fingerprint(hashes)}


def _check_tiling(whole: Box, boxes: list[Box]) -> None:
    if whole.size and (missing := cover(whole, boxes)[1]):
        raise InvalidValueError(f"no rank that saves it holds {missing[0]}")
    if sum(box.size for box in boxes) > whole.size:
        raise InvalidValueError("the ranks cut it in different ways; give each one's its own name")
