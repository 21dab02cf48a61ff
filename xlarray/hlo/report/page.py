"""A profile as one HTML file. It loads nothing, and its policy lets only its own script run."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files

from xlarray.hlo.report import memory, traffic
from xlarray.hlo.report.comparison import TITLES, figure_text
from xlarray.hlo.report.explanation import explanation_tables
from xlarray.hlo.report.profile import Profile
from xlarray.hlo.report.tables import Cell, Figure, Table, cell_text, size_text
from xlarray.shape.arguments import counted, printable

_MOST_ROWS = 1000
_MOST_BARS = 400
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1100, 280, 84, 16, 28


def page(profile: Profile) -> str:
    style, script = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{_text(profile.module.name)}</title>\n<style>{style}</style>\n<main>",
            *_opening(profile),
            *_sections(profile),
            f"</main>\n<script>{script}</script>\n</html>\n",
        ]
    )


def _text(text: str) -> str:
    return escape("\n".join(map(printable, text.split("\n"))))


def _opening(profile: Profile) -> Iterator[str]:
    count = sum(len(each.instructions) for each in profile.module.computations)
    about = [profile.path.name] if profile.path else []
    about += [counted(count, "instruction"), "figures are for one device"]
    yield f'<h1>{_text(profile.module.name)}</h1><p class="quiet">{_text(" · ".join(about))}</p>'
    yield '<ol class="findings">'
    for topic, _, text, advice in profile.findings:
        tip = f'<p class="advice">{_text(advice)}</p>' if advice else ""
        yield f'<li><a href="#{topic}">{topic}</a><div>{_text(text)}{tip}</div></li>'
    yield '</ol><dl class="totals">'
    for key, value in profile.totals.items():
        text = figure_text(key, value)
        yield f'<div><dt>{TITLES[key]}</dt><dd title="{value:,}">{text}</dd></div>'
    yield "</dl>"
    yield from (f'<p class="caveat">{_text(caveat)}</p>' for caveat in profile.caveats)


def _sections(profile: Profile) -> Iterator[str]:
    yield '<h2 id="memory">Memory</h2>'
    for use in profile.memory, *profile.memory.other_spaces:
        yield _lines(memory.summary(use))
        yield from _chart(profile, use)
        yield from map(_table, memory.memory_tables(use))
    yield '<h2 id="collectives">Collectives</h2>'
    yield _lines(traffic.collectives_summary(profile.collectives))
    yield _table(traffic.collectives_table(profile.collectives))
    yield '<h2 id="copies">Copies and padding</h2>'
    tables = "".join(map(_table, explanation_tables(profile.explanation)))
    yield tables or "<p>No instruction copies data, and no buffer is padded.</p>"


def _lines(lines: Iterable[str]) -> str:
    text = "\n".join(map(printable, lines))
    return f'<p class="lines">{escape(text)}</p>'


def _table(table: Table) -> str:
    if not table.rows:
        return ""
    shown = table._replace(rows=table.rows[:_MOST_ROWS]).filled()
    title = table.title
    if len(table.rows) > _MOST_ROWS:
        title += f" (the first {_MOST_ROWS:,} of {len(table.rows):,}; --json has all)"
    kinds = [
        "figure" if shown.is_numeric(at) else name.replace(" ", "-")
        for at, name in enumerate(shown.columns)
    ]
    heads = zip(kinds, shown.columns, strict=True)
    head = "".join(f'<th class="{kind}"><button>{name}</button></th>' for kind, name in heads)
    body = "\n".join(f"<tr>{''.join(map(_cell, row, kinds))}</tr>" for row in shown.rows)
    return (
        f'<h3>{_text(title)}</h3><div class="scroll"><table><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _cell(cell: Cell, kind: str) -> str:
    value = f' data-value="{cell.value}"' if isinstance(cell, Figure) else ""
    return f'<td class="{kind}"{value}>{_text(cell_text(cell))}</td>'


def _chart(profile: Profile, use: memory.MemoryUse) -> Iterator[str]:
    """Each bar has the highest of its steps, so that no peak is lost."""
    timeline, steps = use.timeline, profile.analysis.liveness.steps
    count, top = min(len(timeline), _MOST_BARS), use.peak_bytes or 1
    width, floor = (_WIDTH - _LEFT) / count, _HEIGHT - _BOTTOM

    def height_of(level: int) -> float:
        return floor - (floor - _TOP) * level / top

    def rectangle(kind: str, first: int, bars: int, level: int, label: str) -> str:
        x, y = _LEFT + first * width, height_of(level)
        box = f'x="{x:.2f}" y="{y:.1f}" width="{bars * width + 0.5:.2f}" height="{floor - y:.1f}"'
        return f'<rect class="{kind}" {box}><title>{_text(label)}</title></rect>'

    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Live memory at each step">'
    for quarter in range(5):
        y = height_of(level := top * quarter // 4)
        yield f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{size_text(level)}</text>'
    peak = timeline.index(use.peak_bytes)
    for bar in range(count):
        covered = range(len(timeline) * bar // count, len(timeline) * (bar + 1) // count)
        step = max(covered, key=timeline.__getitem__)
        place = filter(
            None, (steps[step].instruction.name, profile.analysis.calls.source(*steps[step]))
        )
        label = f"{size_text(timeline[step])} at step {step + 1:,}: {', '.join(place)}"
        yield rectangle("peak" if step == peak else "live", bar, 1, timeline[step], label)
    yield rectangle("arguments", 0, count, use.argument_bytes, "arguments")
    caption = (
        f"The {len(timeline):,} steps of the schedule, with each loop's body once. "
        f"Arguments are grey, and the peak is red. Point at a bar for its instruction."
    )
    yield f'<text x="{_LEFT}" y="{_HEIGHT - 8}">{caption}</text></svg>'
