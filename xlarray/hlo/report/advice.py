"""Suggest what to try, to lower a peak of memory.

Each finding gives the bytes that are at stake. None but that on donation estimates a saving, since
XLA makes a new schedule for a changed program.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.analysis.copies import parameter_text
from xlarray.hlo.analysis.op_names import REMATERIALISED, unnumbered
from xlarray.hlo.analysis.scans import CARRY_IT
from xlarray.hlo.analysis.sizes import stored_bytes
from xlarray.hlo.report.breakdown import scope_names, totals
from xlarray.hlo.report.buffers import LiveBuffer, alike, charge_of, likeness
from xlarray.hlo.report.tables import grouped
from xlarray.shape.arguments import counted, printable, some
from xlarray.shape.shape import Shape
from xlarray.shape.text.figures import size_text

if TYPE_CHECKING:
    from xlarray.hlo.report.memory import MemoryUse

_LEAST_SHARE = 0.1
_LEAST_GAIN = 4
_PRODUCTS = "convolution", "custom-call", "dot"
_SHORTEST_SEQUENCE = 256
_SCHEDULE_FOR_MEMORY = (
    'jax.jit(f, compiler_options={"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"})'
)
_FUSE_ATTENTION = (
    "Fused attention never stores the scores: on a GPU, "
    'jax.nn.dot_product_attention(q, k, v, implementation="cudnn"); on a TPU, a Pallas kernel.'
)
_SPLIT_THE_BATCH = (
    "Try a smaller batch, or work through it in parts with jax.lax.scan.\n"
    "Or shard the batch over more devices."
)


class Finding(NamedTuple):
    topic: str
    """The part of the page that has more: memory, collectives or copies."""
    byte_size: int
    text: str
    reason: str = ""
    advice: str = ""
    """One line for each thing to try."""

    def to_string(self) -> str:
        lines = [f"{self.text} {self.reason}".rstrip()]
        lines += [f"  {tip}" for tip in self.advice.split("\n") if tip]
        return "\n".join(map(printable, lines))


def memory_findings(use: MemoryUse, analysis: Analysis) -> list[Finding]:
    """List the particular causes, largest first, and then the general one."""
    scores = _attention_scores(use, analysis)
    gradient = [*_saved(use, analysis, scores), *_recomputed_early(use)]
    found = [*gradient, *_restacked(analysis), *_not_donated(use), *_padded(use)]
    is_named = any(_FUSE_ATTENTION in each.advice for each in gradient)
    attention = [_attention(use, scores)] if scores and not is_named else []
    # A checkpoint removes most of the scores too, and is the smaller change.
    if any(each.advice for each in gradient):
        found = [*_largest_first(found), *attention]
    else:
        found = _largest_first([*found, *attention])
    return [each for each in (*found, *_general(use)) if 100 * each.byte_size > use.peak_bytes]


def _largest_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.byte_size)


def _bytes(buffers: Iterable[LiveBuffer]) -> int:
    return sum(buffer.byte_size for buffer in buffers)


def _part(count: int, use: MemoryUse) -> str:
    return f"{size_text(count)} ({count / use.peak_bytes:.0%} of the peak)"


def _place(buffers: list[LiveBuffer]) -> str:
    """Say where the first of some buffers from one line comes from."""
    first, scopes = buffers[0], scope_names(each.scope for each in buffers)
    parts = [first.source or first.instruction.name]
    if first.scope:
        parts.append(f"in the scope {scopes[first.scope]}")
    elif first.function:
        parts.append(f"in {first.function}")
    return " ".join(parts) + (f", called from {first.caller}" if first.caller else "")


def _largest_line(buffers: Iterable[LiveBuffer]) -> list[LiveBuffer]:
    lines = grouped(buffers, lambda each: (each.source, unnumbered(each.scope), each.caller))
    return max(lines, key=_bytes)


def _saved(use: MemoryUse, analysis: Analysis, scores: list[LiveBuffer]) -> Iterator[Finding]:
    if use.saved_bytes <= _LEAST_SHARE * use.peak_bytes:
        return
    saved = [buffer for buffer in use.buffers if buffer.is_saved]
    largest = _largest_line(saved)
    reason = (
        "The forward pass makes these arrays, and they stay until the gradient has read them. "
        f"The most, {size_text(_bytes(largest))}, comes from {_place(largest)}."
    )
    # A checkpoint trades the arrays of all layers for those of one, so it needs several.
    recomputed = _recomputed_code(analysis)
    repeated = [*_of_many_layers(saved), *(buffer for buffer in saved if buffer.stacked_by)]
    repeated = [buffer for buffer in dict.fromkeys(repeated) if _code_of(buffer) not in recomputed]
    tips = []
    if _bytes(repeated) > _LEAST_SHARE * use.peak_bytes:
        if _largest_line(repeated)[0].stacked_by or _exceed_the_inputs(repeated, analysis):
            tips.append(_checkpoint(repeated))
        else:
            reason += " A layer saves little but its input, which jax.checkpoint would keep too."
    if any(buffer.is_saved for buffer in scores):
        tips.append(_FUSE_ATTENTION)
    text = f"{_part(use.saved_bytes, use)} is saved for the backward pass."
    yield Finding("memory", use.saved_bytes, text, reason, "\n".join(tips))


def _of_many_layers(buffers: Iterable[LiveBuffer]) -> list[LiveBuffer]:
    """Keep the buffers that one operation of the program has made three times or more."""
    return [buffer for group in grouped(buffers, _operation) if len(group) > 2 for buffer in group]


def _operation(buffer: LiveBuffer) -> object:
    metadata = buffer.instruction.metadata
    primitive = metadata.get("op_name", "").rpartition("/")[2]
    return likeness(buffer), primitive, metadata.get("stack_frame_id")


def _exceed_the_inputs(repeated: list[LiveBuffer], analysis: Analysis) -> bool:
    """Tell whether layers save far more than they take, or else a checkpoint may cost memory.

    A layer's input is taken to be the smallest of its saved arrays that a product could read.
    """
    products = (op for op in analysis.module.instructions() if op.opcode in _PRODUCTS)
    shapes = (operand.shape for op in products for operand in op.operands)
    read = {stored_bytes(shape) for shape in shapes if shape.is_array}
    sizes = {buffer.byte_size for buffer in repeated}
    layers = min(map(len, grouped(repeated, _operation)))
    return _bytes(repeated) >= _LEAST_GAIN * layers * min(sizes & read, default=max(sizes))


def _code_of(buffer: LiveBuffer) -> tuple[str | None, ...]:
    return unnumbered(buffer.scope), buffer.function, buffer.caller


def _recomputed_code(analysis: Analysis) -> set[tuple[str | None, ...]]:
    """Find the code that is inside a checkpoint already."""
    found = (
        analysis.provenances.of(op, computation)
        for computation in analysis.flows
        for op in computation.instructions
        if REMATERIALISED in op.attributes.get("metadata", "")
    )
    return {(unnumbered(each.scope), each.function, each.caller) for each in found}


def _checkpoint(repeated: list[LiveBuffer]) -> str:
    largest = _largest_line(repeated)
    first = largest[0]
    if first.stacked_by:
        return (
            f"Try jax.checkpoint around the body of the scan at {first.stacked_by}: "
            f"jax.lax.scan(jax.checkpoint(body), ...)."
        )
    if first.scope:
        name = scope_names(each.scope for each in largest)[first.scope]
        layer, star, _ = name.partition("*")
        code = f"the code of each {layer}{star} scope"
    else:
        code = f"each layer, which is the repeated code that runs {first.source or 'this'}"
    return (
        f"Try jax.checkpoint around {code}. On a CPU, XLA then needs to be asked to save memory "
        f"too: {_SCHEDULE_FOR_MEMORY}."
    )


def _recomputed_early(use: MemoryUse) -> Iterator[Finding]:
    early = _of_many_layers(each for each in use.buffers if each.phase == "rematerialised")
    if (count := _bytes(early)) > _LEAST_SHARE * use.peak_bytes:
        yield Finding(
            "memory",
            count,
            f"{_part(count, use)} is recomputed for many layers at once.",
            "XLA runs what jax.checkpoint recomputes long before the gradient reads it, so the "
            f"checkpoint saves little. The most comes from {_place(_largest_line(early))}.",
            f"On a CPU, ask XLA to save memory, if you have not: {_SCHEDULE_FOR_MEMORY}.\n"
            "Or run the layers with jax.lax.scan, which keeps them in order.",
        )


def _attention_scores(use: MemoryUse, analysis: Analysis) -> list[LiveBuffer]:
    """Find the large square arrays of a softmax, if they matter."""
    squares = [
        buffer
        for buffer in use.buffers
        if buffer.kind == "temporary" and buffer.shape.rank > 1
        if buffer.shape.dimensions[-1] == buffer.shape.dimensions[-2] >= _SHORTEST_SEQUENCE
    ]
    if not squares:
        return []
    softmaxes = {
        _without_ones(op.shape)
        for op in analysis.module.instructions()
        if op.opcode == "exponential" and op.shape.rank > 1
    }
    found = []
    for buffer in squares:
        sizes = _without_ones(buffer.shape)
        of_one_trip = sizes[1:] if buffer.stacked_by else sizes  # A scan's stack adds an axis.
        if of_one_trip in softmaxes:
            found.append(buffer)
    return found if _bytes(found) > _LEAST_SHARE * use.peak_bytes else []


def _without_ones(shape: Shape) -> tuple[int, ...]:
    return tuple(size for size in shape.dimensions if size != 1)


def _attention(use: MemoryUse, scores: list[LiveBuffer]) -> Finding:
    return Finding(
        "memory",
        _bytes(scores),
        f"{_part(_bytes(scores), use)} looks like attention's scores.",
        "They have an element for each pair of tokens, so they grow with the square of the "
        f"sequence. The most comes from {_place(_largest_line(scores))}.",
        "Try attending to one head at a time: jax.lax.map(jax.checkpoint(attend), heads).\n"
        + _FUSE_ATTENTION,
    )


def _restacked(analysis: Analysis) -> Iterator[Finding]:
    for group in grouped(analysis.restackings, lambda each: each.loop):
        count = sum(stored_bytes(each.shape) for each in group)
        text = f"A scan keeps a second copy of {size_text(count)} that it updates."
        yield Finding("memory", count, text, f"That is because {group[0].reason}.", CARRY_IT)


def _not_donated(use: MemoryUse) -> Iterator[Finding]:
    if not use.donations:
        return
    saved = use.peak_bytes - use.donated_peak_bytes
    effect = (
        f"could lower the peak by about {size_text(saved)}, to {size_text(use.donated_peak_bytes)}"
    )
    names = list(dict.fromkeys(donation.argument or "" for donation in use.donations))
    if all(names):
        listed = ", ".join(f'"{name}"' for name in names)
        advice = f"Donating {some(names)} {effect}: jax.jit(f, donate_argnames=[{listed}])"
    else:
        parameters = dict.fromkeys(parameter_text(each.parameter) for each in use.donations)
        advice = f"Donating {some([*parameters], shown=8)} {effect}; see jax.jit's donate_argnums."
    text = f"Results take {_part(saved, use)} that arguments could give them."
    reason = "XLA must leave an argument as it is, unless the caller donates it."
    yield Finding("memory", saved, text, reason, advice)


def _padded(use: MemoryUse) -> Iterator[Finding]:
    if use.padding_bytes:
        worst = max(use.buffers, key=lambda buffer: buffer.padding_bytes)
        yield Finding(
            "memory",
            use.padding_bytes,
            f"{_part(use.padding_bytes, use)} is padding.",
            "A tiled array's last axes are rounded up to whole tiles. "
            f"The most is in {worst.instruction.name}.",
            f"For an order of its axes that pads less, run: xlarray shape '{worst.shape}'",
        )


def _general(use: MemoryUse) -> Iterator[Finding]:
    temporaries = [buffer for buffer in use.buffers if buffer.kind == "temporary"]
    arguments = [buffer for buffer in use.buffers if buffer.kind == "argument"]
    if 2 * (count := _bytes(temporaries)) > use.peak_bytes:
        group = alike(temporaries)[0]
        reason = (
            "The program makes them on the way to its results, and most such arrays grow with the "
            f"batch. The largest share is {counted(len(group), 'buffer')} of "
            f"{group[0].shape.without_layout()}, with {_part(_bytes(group), use)}."
        )
        text = f"Temporaries take {_part(count, use)}."
        tips = [_SPLIT_THE_BATCH]
        if len(group) > 2 and not any(buffer.source for buffer in temporaries):
            tips.insert(0, "If they are kept for a gradient, try jax.checkpoint around each layer.")
        yield Finding("memory", count, text, reason, "\n".join(tips))
    elif 2 * (count := _bytes(arguments)) > use.peak_bytes:
        largest = totals(map(charge_of, arguments), lambda each: each.source or "")[0]
        reason = "They stay in memory from start to end."
        if largest.byte_size < count:
            reason += (
                f" The largest is {largest.name.strip('()')}, of {size_text(largest.byte_size)}."
            )
        advice = "Shard the large ones over more devices, or keep them in a narrower type."
        yield Finding("memory", count, f"Arguments take {_part(count, use)}.", reason, advice)
