"""Compute several outputs from one read of their inputs.

Outputs that are made, element by element, of any one node form a single job. Each band of that node
is then fetched or computed once, however many outputs it goes to.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from xlarray.graph.access import common_granule
from xlarray.graph.bands import Job, run_jobs
from xlarray.graph.codecs.planes import Encoder, Plane
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Arithmetic, Cast, Derived, FileSource, Node, Source, Strided
from xlarray.graph.storing import held
from xlarray.shape.boxes import Box

# An output receives each box of its node, dense and row-major. Any thread may call it.
Output: TypeAlias = Callable[[Box, Source], object]


def produce(outputs: Mapping[Node, Output]) -> list[object]:
    """Hand each output all boxes of its node. Return the findings of the bands' reviews."""
    roots: dict[Node, list[Node]] = {}  # an encoder stands for its planes
    for node in outputs:
        roots.setdefault(node.encoder if isinstance(node, Plane) else node, []).append(node)

    def visit(group: Sequence[Node], box: Box, band: Band) -> None:
        for node in (own for root in group for own in roots[root]):
            if isinstance(node, Plane):
                outputs[node](*node.encoder.planes_in(box, band)[node.index])
            else:
                outputs[node](box, held(band.fetch(node, box)))

    return run_jobs(_job(group, functools.partial(visit, group)) for group in _groups(list(roots)))


def _elementwise_inputs(node: Node) -> Sequence[Node]:
    return node.inputs if isinstance(node, Cast | Arithmetic | Derived) else ()


def _parents(roots: Sequence[Node]) -> Counter[Node]:
    """Count, for each node that the roots are made of, the nodes and outputs that take it."""
    counts, waiting = Counter(roots), list(roots)
    while waiting:
        for node in dict.fromkeys(_elementwise_inputs(waiting.pop())):
            if node not in counts:
                waiting.append(node)
            counts[node] += 1
    return counts


def _groups(roots: list[Node]) -> Iterable[list[Node]]:
    """Group the roots that share a node, by union-find. Nodes in memory do not count."""
    leaders, owners = list(range(len(roots))), dict[Node, int]()

    def leader(at: int) -> int:
        while leaders[at] != at:
            leaders[at] = leaders[leaders[at]]
            at = leaders[at]
        return at

    for at, root in enumerate(roots):
        for node in _parents([root]) if _elementwise_inputs(root) else [root]:
            if not isinstance(node, Source):
                first = leader(owners.setdefault(node, at))
                leaders[leader(at)] = first
    groups: dict[int, list[Node]] = {}
    for at, root in enumerate(roots):
        groups.setdefault(leader(at), []).append(root)
    return groups.values()


def _job(roots: Sequence[Node], visit: Callable[[Box, Band], None]) -> Job:
    encoders = [root for root in roots if isinstance(root, Encoder)]
    # An encoder's planes take about a byte for each element. Other outputs take turns.
    copied = (root for root in roots if not isinstance(root, Encoder) and not _is_as_stored(root))
    held_bytes = len(encoders) + max((root.format.size for root in copied), default=0)
    granule = common_granule(*(encoder.block for encoder in encoders))
    if len(roots) == 1:
        return Job(roots, visit, granule, held_bytes)
    parents = _parents(roots)
    shared = {
        node for node, count in parents.items() if count > 1 and not isinstance(node, Strided)
    }
    leaves = [node for node in parents if not _elementwise_inputs(node)]
    return Job(
        leaves, visit, granule, held_bytes + sum(node.format.size for node in shared), shared
    )


def _is_as_stored(node: Node) -> bool:
    return isinstance(node, FileSource) and node.view.is_block()
