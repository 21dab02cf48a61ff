"""Draw the page's chart of live memory over the schedule, with the data behind a click on it."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from html import escape
from itertools import accumulate, pairwise

from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.report.breakdown import NO_PHASE, scope_names
from xlarray.hlo.report.buffers import BufferDescriber, LiveBuffer, likeness
from xlarray.hlo.report.memory import MemoryUse, spans_by_space
from xlarray.shape.arguments import printable
from xlarray.shape.text.figures import size_text

_MOST_BARS = 300
_COLOURS = 8
_HEIGHT = 1000
_OTHERS = "(others)"


class Chart:
    """A chart has stacked bars. Each bar shows the highest of its steps, so that no peak is lost.

    Arguments are live throughout. They get a band of fixed height below the bars, which they would
    otherwise squeeze.
    """

    def __init__(self, analysis: Analysis, use: MemoryUse) -> None:
        self.analysis, self.use = analysis, use
        timeline, count = use.timeline, min(len(use.timeline), _MOST_BARS)
        edges = (len(timeline) * bar // count for bar in range(count + 1))
        self.steps = [max(range(*ends), key=timeline.__getitem__) for ends in pairwise(edges)]
        self.peak = self.steps.index(timeline.index(use.peak_bytes))
        self.kinds: list[LiveBuffer] = []
        """One buffer stands for each group of buffers that are alike."""
        self.stays: Counter[tuple[int, int, int]] = Counter()
        """How many buffers of a kind are live from one bar up to another."""
        describer, numbers, scopes = BufferDescriber(analysis), dict[object, int](), set()
        for first, last, value in spans_by_space(analysis.liveness)[use.memory_space]:
            start, end = bisect_left(self.steps, first), bisect_right(self.steps, last)
            if start < end and value not in analysis.liveness.arguments:
                buffer = describer.describe(value)
                scopes.add(buffer.scope)
                kind = numbers.setdefault(likeness(buffer), len(numbers))
                if kind == len(self.kinds):
                    self.kinds.append(buffer)
                self.stays[kind, start, end] += 1
        self.scopes = scope_names(scopes)

    def html(self) -> Iterator[str]:
        ways = self._ways()
        group = f"colour-{self.use.memory_space}"
        yield f'<figure class="chart" data-chart="{escape(json.dumps(self._data()))}">'
        yield '<p class="ways">Colour by'
        for at, way in enumerate(ways):
            state = "" if at else " checked"
            yield f'<label><input type="radio" name="{group}" value="{way}"{state}> {way}</label>'
        yield "</p>"
        for at, (way, name_of) in enumerate(ways.items()):
            yield f'<div class="way" data-way="{way}"{" hidden" if at else ""}>'
            yield from self._stacked(name_of)
            yield "</div>"
        yield (
            f'<input type="range" aria-label="Step of the schedule" min="0" '
            f'max="{len(self.steps) - 1}" value="{self.peak}">'
            f"<figcaption>Live memory over the {len(self.use.timeline):,} steps of the schedule, "
            f"with each loop's body once. Click the chart, or move the slider, to see what is "
            f'live at a step.</figcaption><div class="step" aria-live="polite"></div></figure>'
        )

    def _ways(self) -> dict[str, Callable[[LiveBuffer], str]]:
        ways: dict[str, Callable[[LiveBuffer], str]] = {}
        if any(each.scope for each in self.kinds):
            ways["scope"] = lambda each: self.scopes[each.scope]
        if any(each.phase for each in self.kinds):
            ways["phase"] = lambda each: each.phase or NO_PHASE
        if any(each.source for each in self.kinds):
            ways["line"] = lambda each: each.source or _OTHERS
        return ways | {"shape": lambda each: str(each.shape.without_layout())}

    def _series(self, name_of: Callable[[LiveBuffer], str]) -> dict[str, list[int]]:
        """Give the bytes at each bar for the names that hold most, and for the others together."""
        names = list(map(name_of, self.kinds))
        areas: Counter[str] = Counter()
        for (kind, start, end), count in self.stays.items():
            areas[names[kind]] += count * self.kinds[kind].byte_size * (end - start)
        shown = [name for name, _ in areas.most_common(_COLOURS - 1) if name != _OTHERS]
        changes = {name: [0] * (len(self.steps) + 1) for name in (*shown, _OTHERS)}
        for (kind, start, end), count in self.stays.items():
            row = changes.get(names[kind], changes[_OTHERS])
            row[start] += count * self.kinds[kind].byte_size
            row[end] -= count * self.kinds[kind].byte_size
        return {name: list(accumulate(row[:-1])) for name, row in changes.items() if any(row)}

    def _stacked(self, name_of: Callable[[LiveBuffer], str]) -> Iterator[str]:
        floor, top, bars = self.use.argument_bytes, self.use.peak_bytes, len(self.steps)
        levels, areas, legend = [0] * bars, [], []
        for at, (name, counts) in enumerate(self._series(name_of).items()):
            colour = f"colour-{_COLOURS - 1 if name == _OTHERS else at}"
            levels = [level + count for level, count in zip(levels, counts, strict=True)]
            tops = (_HEIGHT - _HEIGHT * level // (top - floor or 1) for level in levels)
            outline = "".join(f"V{y}h1" for y in tops)
            areas.append(f'<path class="{colour}" d="M0 {_HEIGHT}{outline}V{_HEIGHT}z"/>')
            legend.append(f'<li><i class="{colour}"></i>{escape(printable(name))}</li>')
        ticks = (top, (top + floor) // 2, floor)
        yield '<div class="plot"><div class="axis">'
        yield "".join(f"<span>{size_text(tick)}</span>" for tick in ticks)
        yield (
            f'</div><svg viewBox="0 0 {bars} {_HEIGHT}" preserveAspectRatio="none" role="img" '
            f'aria-label="Live memory at each step">{"".join(reversed(areas))}'
            f'<line x1="{self.peak + 0.5}" x2="{self.peak + 0.5}" y2="{_HEIGHT}"/></svg>'
            f'<p class="arguments">Arguments: {size_text(floor)}, live throughout</p></div>'
            f'<ul class="legend">{"".join(legend)}</ul>'
        )

    def _data(self) -> dict[str, object]:
        liveness, provenances = self.analysis.liveness, self.analysis.provenances

        def title(bar: int, step: int) -> str:
            op, computation = liveness.steps[step]
            found = provenances.of(op, computation)
            about = ", ".join(filter(None, (op.name, found.source, found.scope, found.phase)))
            place = f"step {step + 1:,}{', the peak' if bar == self.peak else ''}"
            return printable(f"{size_text(self.use.timeline[step])} is live at {place}: {about}")

        def cells(buffer: LiveBuffer) -> list[object]:
            scope = buffer.scope and self.scopes[buffer.scope]
            texts = str(buffer.shape.without_layout()), scope, buffer.phase, buffer.source
            return [buffer.byte_size, *(printable(text or "") for text in texts)]

        return {
            "titles": [title(bar, step) for bar, step in enumerate(self.steps)],
            "columns": ["shape", "scope", "phase", "source"],
            "kinds": list(map(cells, self.kinds)),
            "stays": [(*stay, count) for stay, count in self.stays.items()],
        }
