"""Write a ready node to memory.

What is only a copy goes to the copy planner whole, which has blocks of its own. All else is
lowered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import Copy, is_large
from xlarray.engine.joins import Join, Link
from xlarray.graph.nodes import Assemble, Cast, Node, Source
from xlarray.graph.plans import Structure, number_of, planned, structure_of
from xlarray.graph.rewrites import sliced, transposed
from xlarray.kernels.program import LINE


class Storing(NamedTuple):
    """`write` follows this plan. `run` takes the buffers of the target, and then those of
    the node.
    """

    run: Callable[[Sequence[Buffer]], object]
    byte_size: int


def write(node: Node, target: Node, saturate: bool = False, streams: bool | None = None) -> None:
    """Fill a source or a gather that has the node's dimensions, and shares no memory with it.

    With `streams` the cache is bypassed, which by default happens for a large target.
    """
    if node.size:
        structure, buffers = structure_of((target, node))
        streams = is_large(node.size * target.format.size) if streams is None else streams
        is_aligned = streams and buffers[0].address % LINE == 0
        plan_storing(structure, saturate, streams, is_aligned).run(buffers)


def held(node: Node) -> Source:
    """Return a ready node as dense, row-major memory. It is copied only if it is not that yet."""
    if isinstance(node, Source) and node.view.is_block():
        return node
    result = Source.dense(node.element_type, node.dimensions)
    write(node, result)
    return result


@planned
def plan_storing(structure: Structure, saturate: bool, streams: bool, is_aligned: bool) -> Storing:
    target, node = structure.nodes()
    links, computed = {False: list[Link](), True: list[Link]()}, []
    for part, place in placed_parts(node, target):
        source, clamps = part, saturate
        if isinstance(part, Cast) and part.element_type is place.element_type and not saturate:
            source, clamps = part.operands[0], part.saturate
        if isinstance(source, Source) and isinstance(place, Source):
            links[clamps].append(Link(number_of(source), source.view, 0, place.view))
        else:
            computed.append((part, place))
    plans = [_copying(some, clamps, streams) for clamps, some in links.items() if some]
    if computed:
        plans.append(_computing(computed, saturate, streams, is_aligned))
    if len(plans) == 1:
        return plans[0]
    size = sum(plan.byte_size for plan in plans)
    return Storing(lambda buffers: [plan.run(buffers) for plan in plans], size)


def placed_parts(node: Node, target: Node) -> Iterator[tuple[Node, Node]]:
    """Pair each part of an assembly with its place in the target. Any other node is one part."""
    if type(node) is Assemble:
        for part, box in zip(node.operands, node.boxes, strict=True):
            yield part, sliced(target, box)
    else:
        yield node, target


def _copying(links: list[Link], saturate: bool, streams: bool) -> Storing:
    if len(links) > 1:
        join = Join(links, saturate, streams)
        return Storing(lambda buffers: join.run(buffers, buffers[:1]), join.byte_size)
    number, source, _, target, *_ = links[0]
    # A copy that is large by itself knows which of its pieces are.
    is_one_of_many = streams and not is_large(target.count * target.format.size)
    run, position = Copy(source, target, saturate, is_one_of_many).run, int(number)
    return Storing(lambda buffers: run(buffers[position], buffers[0]), 0)


def _computing(
    parts: list[tuple[Node, Node]], saturate: bool, streams: bool, is_aligned: bool
) -> Storing:
    from xlarray.graph.lowering.blocks import Blocks
    from xlarray.graph.lowering.steps import Lowering, Region, lower

    def region(part: Node, place: Node) -> Region:
        # Blocks are row-major, so the axes are put in the target's order.
        node, target = (transposed(one, place.access.minor_to_major[::-1]) for one in (part, place))

        def emit(lowering: Lowering, blocks: Blocks) -> None:
            lowering.write(node, blocks, lowering.find(target, blocks), saturate)

        return Region([node, target], emit)

    moved = sum(part.size * (part.format.size + place.format.size) for part, place in parts)
    regions = [region(*pair) for pair in parts]
    schedule = lower(regions, moved, streams=streams, is_aligned=is_aligned)
    return Storing(schedule.run, schedule.byte_size)
