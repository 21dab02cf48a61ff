"""Draw an explanation for Graphviz. Data flows downwards, and each computation is a box."""

from collections.abc import Iterator, Sequence

from xlarray.hlo.analysis.trees import arrays
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.hlo.layouts.movements import Movement
from xlarray.shape.arguments import printable
from xlarray.shape.text.figures import byte_text

_MOST_NODES = 300
_MOST_NEIGHBOURS = 4
_LONGEST_LINE = 72
_FILLS = {"layout": "#f4a6a0", "memory": "#d7bde2", "plain": "#fbe3a3"}
_ORIGIN_FILL = "#b8d8f0"
_VERBS = {"layout": "changes the layout of", "memory": "transfers", "plain": "copies"}


def drawing(module: Module, movements: Sequence[Movement]) -> str:
    shown = _shown(module, movements)
    identities = {op: f"n{number}" for number, op in enumerate(shown)}
    notes: dict[Instruction, dict[str, None]] = {op: {} for op in shown}
    fills: dict[Instruction, str] = {}
    for movement in movements:
        if (op := movement.instruction) in shown:
            fills.setdefault(op, _FILLS[movement.kind])
            size = f"{_VERBS[movement.kind]} {byte_text(movement.byte_size)}"
            notes[op].update(dict.fromkeys(filter(None, [size, movement.source])))
    for movement in movements:
        if movement.instruction not in shown:
            continue
        for demand in movement.demands:
            if demand.origin in shown:
                fills.setdefault(demand.origin, _ORIGIN_FILL)
                notes[demand.origin][demand.text] = None

    total = sum(1 for _ in module.instructions())
    moved = sum(movement.byte_size for movement in movements if movement.kind == "layout")
    title = [module.name, f"layout changes move {byte_text(moved)}"]
    if len(shown) < total:
        title.append(f"{len(shown):,} of {total:,} instructions are shown")
    lines = [
        "digraph {",
        f'  graph [label={_label(title)}, labelloc=t, fontname="Helvetica"]',
        '  node [shape=box, style="rounded,filled", fillcolor=white, fontname="Helvetica"]',
    ]
    for number, computation in enumerate(module.computations):
        if members := [op for op in computation.instructions if op in shown]:
            lines += [f"  subgraph cluster_{number} {{", f"    label={_label([computation.name])}"]
            for op in members:
                label = _label([f"{op.name} = {op.opcode}", str(op.shape), *notes[op]])
                fill = f', fillcolor="{fills[op]}"' if op in fills else ""
                lines.append(f"    {identities[op]} [label={label}{fill}]")
            lines.append("  }")
    for op in shown:
        for operand in dict.fromkeys(op.operands):
            if operand in shown:
                lines.append(f"  {identities[operand]} -> {identities[op]}")
        for callee in op.called:
            if callee.root in shown:
                lines.append(f"  {identities[callee.root]} -> {identities[op]} [style=dashed]")
    return "\n".join([*lines, "}"])


def _shown(module: Module, movements: Sequence[Movement]) -> dict[Instruction, None]:
    """Choose each computation with a layout to show or, if large, what is near the movements."""
    moving = {movement.computation for movement in movements}
    fused = {
        callee for op in module.instructions() if op.opcode == "fusion" for callee in op.called
    }
    wanted = {c for c in module.computations if c not in fused and _has_layouts(c)}
    wanted |= {module.entry, *moving}
    whole = [op for c in module.computations if c in wanted for op in c.instructions]
    if len(whole) <= _MOST_NODES:
        return dict.fromkeys(whole)
    shown = {module.entry.root: None}
    for movement in movements:
        if len(shown) >= _MOST_NODES:
            break
        shown.update(dict.fromkeys(_surroundings(movement)))
    return shown


def _has_layouts(computation: Computation) -> bool:
    return any(array.rank > 1 for op in computation.instructions for array in arrays(op.shape))


def _surroundings(movement: Movement) -> Iterator[Instruction]:
    op = movement.instruction
    yield from (op, *op.operands, *movement.computation.users[op][:_MOST_NEIGHBOURS])
    for demand in movement.demands:
        yield from (*demand.trail, demand.origin)


def _label(lines: list[str]) -> str:
    """Quote lines as a label. Graphviz obeys backslashes and HTML entities even in a string."""
    short = (
        line[: _LONGEST_LINE - 3] + "..." if len(line) > _LONGEST_LINE else line for line in lines
    )
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in short) + '"'
