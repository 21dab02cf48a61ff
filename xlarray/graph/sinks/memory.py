"""Compute any node into memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from xlarray.engine.copies import is_large
from xlarray.graph.bands import Job, is_one_band, run_jobs
from xlarray.graph.fetching import Band
from xlarray.graph.maps import IndexMap
from xlarray.graph.nodes import Assemble, Merged, Node, Source
from xlarray.graph.rewrites import elementwise_leaves, sliced, viewed
from xlarray.graph.storing import placed_parts, write
from xlarray.shape.boxes import Box


def store(node: Node, target: Node, saturate: bool = False) -> None:
    """Fill a source or a gather that has the node's dimensions, and shares no memory with it."""
    if is_one_band(node):
        write(node, target, saturate)
        return
    run_jobs(storing_jobs(node, target, saturate))


def storing_jobs(node: Node, target: Node, saturate: bool = False) -> list[Job]:
    """Write the parts that are ready, and return the jobs that write the others."""
    streams, jobs = is_large(node.size * target.format.size), []

    def visit(part: Node, place: Node, box: Box, band: Band) -> None:
        write(band.fetch(part, box), sliced(place, box), saturate, streams)

    for part, place in _unmerged(node, target):
        if is_one_band(part):
            write(part, place, saturate, streams)
        else:
            jobs.append(Job([part], functools.partial(visit, part, place)))
    return jobs


def stored(node: Node) -> Source:
    """Compute a node in new, row-major memory."""
    result = Source.dense(node.element_type, node.dimensions)
    store(node, result)
    return result


def _unmerged(node: Node, target: Node) -> Iterator[tuple[Node, Node]]:
    """Undo the reshapes that are not views, by splitting the axes of the target instead."""
    if node.is_ready:
        yield node, target
    elif type(node) is Assemble:
        for pair in placed_parts(node, target):
            yield from _unmerged(*pair)
    elif merged := next((one for one in elementwise_leaves(node) if isinstance(one, Merged)), None):
        sizes = *node.dimensions[: merged.axis], *merged.inner, *node.dimensions[merged.axis + 1 :]
        splitting = IndexMap.splitting(node.dimensions, sizes)
        yield from _unmerged(viewed(node, splitting), viewed(target, splitting))
    else:
        yield node, target
