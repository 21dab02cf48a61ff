"""Compute many nodes into memory at once, such as all the tensors of a model.

Most of them are only copies, and many are too small to be worth a job. So all copies from memory
are one join. Those from a file are a join for each *batch*: neighbours that one read brings.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from xlarray.engine import budgets, threads
from xlarray.engine.caches import sized_cache
from xlarray.engine.copies import is_large
from xlarray.engine.joins import Join, Link
from xlarray.engine.views import View
from xlarray.graph.bands import CONNECTIONS, in_threads, run_jobs
from xlarray.graph.fetching import WORTH_SKIPPING_BYTES, windows
from xlarray.graph.nodes import File, FileSource, Node, Source
from xlarray.graph.rewrites import sliced
from xlarray.graph.sinks.memory import storing_jobs
from xlarray.graph.storing import placed_parts
from xlarray.shape.boxes import Box

_Read: TypeAlias = tuple[range, FileSource, Source]  # its bytes in the file, a node and its target

_CACHE_BYTES, _VIEWS_BYTES = 16 << 20, 600
# This many batches are mapped at a time. The kernels of each share its blocks among other threads.
_MAPPED_BATCHES = 4


def store_all(pairs: Iterable[tuple[Node, Source]]) -> None:
    """Convert each node to its target. No target shares memory with a node or another target."""
    in_memory, in_files, jobs = [], defaultdict[File, list[_Read]](list), []
    byte_size = 0
    for node, target in pairs:
        if not (size := node.size):
            continue
        byte_size += size * target.view.format.size
        for part, place in placed_parts(node, target):
            assert isinstance(place, Source)
            if isinstance(part, Source):
                in_memory.append((part, place))
            elif isinstance(part, FileSource) and not part.file.is_compressed:
                in_files[part.file] += _reads(part, place)
            else:
                jobs += storing_jobs(part, place)
    streams = is_large(byte_size)
    if in_memory:
        _copy_all(in_memory, streams)
    batches = [batch for reads in in_files.values() for batch in _batches(reads)]
    count = threads.available(min(_MAPPED_BATCHES, threads.worthwhile(byte_size)))
    if any(file.is_remote for file in in_files):
        count = CONNECTIONS
    calls = [functools.partial(_copy_batch, batch, streams) for batch in batches]
    in_threads(calls, min(count, len(calls)))
    run_jobs(jobs)


def _batch_bytes(file: File) -> int:
    """Use smaller batches for a remote file: more are in flight, and each is briefly held twice."""
    return budgets.BATCH_BYTES // 4 if file.is_remote else budgets.BATCH_BYTES


def _reads(node: FileSource, target: Source) -> Iterator[_Read]:
    """Cut a node into parts that each fit a batch."""
    budget, wanted = _batch_bytes(node.file), node.byte_range
    if len(wanted) <= budget:
        yield wanted, node, target
        return

    def cost(box: Box) -> int:
        return len(node.view.sliced(box).byte_span)

    for box in windows(Box.whole(node.dimensions), node.view.strides, cost, budget):
        part, place = sliced(node, box), sliced(target, box)
        assert isinstance(part, FileSource)
        assert isinstance(place, Source)
        yield part.byte_range, part, place


def _batches(reads: list[_Read]) -> Iterator[list[_Read]]:
    """Group the reads of one file."""
    reads.sort(key=lambda read: read[0].start)
    file, batch, end = reads[0][1].file, list[_Read](), 0
    budget = _batch_bytes(file)
    gap = WORTH_SKIPPING_BYTES if file.is_remote else budget
    for read in reads:
        wanted = read[0]
        if batch and (wanted.stop - batch[0][0].start > budget or wanted.start - end > gap):
            yield batch
            batch = []
        batch.append(read)
        end = max(end, wanted.stop)
    yield batch


def _copy_batch(batch: Sequence[_Read], streams: bool) -> None:
    start, stop = batch[0][0].start, max(wanted.stop for wanted, _, _ in batch)
    buffer = batch[0][1].file.read(start, stop)
    copies = [
        (node.over(buffer.part(wanted.start - start, len(wanted))), target)
        for wanted, node, target in batch
    ]
    _copy_all(copies, streams)


def _copy_all(copies: Sequence[tuple[Source, Source]], streams: bool) -> None:
    join = _join(tuple([(source.view, target.view) for source, target in copies]), streams)
    join.run([source.buffer for source, _ in copies], [target.buffer for _, target in copies])


@sized_cache(lambda join, views, _: join.byte_size + _VIEWS_BYTES * len(views), _CACHE_BYTES)
def _join(views: tuple[tuple[View, View], ...], streams: bool) -> Join:
    """Build one join, in which copies that differ only in their buffers share a plan."""
    alike = defaultdict[tuple[View, View], list[int]](list)
    for position, pair in enumerate(views):
        alike[pair].append(position)
    links = (
        Link(np.array(positions), source, np.array(positions), target)
        for (source, target), positions in alike.items()
    )
    return Join(links, False, streams)
