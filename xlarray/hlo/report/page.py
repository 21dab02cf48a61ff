"""Write a profile as one HTML file. It loads nothing, and its policy lets only its script run."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files

from xlarray.hlo.report import memory, traffic
from xlarray.hlo.report.chart import Chart
from xlarray.hlo.report.comparison import TITLES, figure_text
from xlarray.hlo.report.explanation import explanation_tables
from xlarray.hlo.report.profile import Profile
from xlarray.hlo.report.tables import Cell, Figure, Table, cell_text
from xlarray.shape.arguments import counted, printable

_MOST_ROWS = 1000
_TERMS = {
    "live": "An array is live from the step that makes it to the last step that reads it.",
    "argument, output, temporary": (
        "These are what the function takes, what it returns, and what it makes on the way."
    ),
    "saved": "The forward pass makes this temporary, and keeps it for the backward pass.",
    "XLA allocates": "This is the peak, with constants, scratch space and gaps between buffers.",
    "scope": (
        "These are the names from jax.named_scope around a line. A * stands for a layer's number."
    ),
    "phase": (
        "The forward pass computes the loss, and the backward pass its gradient. Rematerialised "
        "arrays are those that jax.checkpoint computes a second time, for the backward pass."
    ),
    "source, caller": (
        "The source is the line that computes an array. The caller is the line that calls that "
        "line's function, outside installed libraries."
    ),
    "alike": (
        "A row stands for this many arrays or instructions that have the same shape and come from "
        "the same code, as those of a model's layers do."
    ),
    "runs": "Each of them runs this often in one call of the function, because of loops.",
    "in all, each": "These are the bytes of a whole row over all runs, and of one run of one.",
    "sent, result": (
        "These are what one device sends in one run, if the devices of a group form a ring, and "
        "what it then holds."
    ),
    "axes, groups": "These are the devices that exchange data, by mesh axis and by number.",
    "layout": "The {1,0} after a shape is the order of its axes in memory, the fastest first.",
}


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
    yield f'<h1>{_text(profile.module.name)}</h1><p class="quiet">{_text(" · ".join(about))}'
    yield ' · <a href="#terms">what the terms mean</a></p>'
    yield from (f'<p class="caveat">{_text(caveat)}</p>' for caveat in profile.caveats)
    yield '<ol class="findings">'
    for topic, _, text, reason, advice in profile.findings:
        tips = "".join(f"<li>{_text(tip)}</li>" for tip in advice.split("\n") if tip)
        yield f'<li><a href="#{topic}">{topic}</a><div><p><strong>{_text(text)}</strong></p>'
        yield f"<p>{_text(reason)}</p>"
        yield f'<ul class="advice">{tips}</ul></div></li>' if tips else "</div></li>"
    yield '</ol><dl class="totals">'
    for key, value in profile.totals.items():
        if key != "collective_bytes":
            text = figure_text(key, value)
            yield f'<div><dt>{TITLES[key]}</dt><dd title="{value:,}">{text}</dd></div>'
    yield "</dl>"


def _sections(profile: Profile) -> Iterator[str]:
    yield '<h2 id="memory">Memory</h2>'
    for use in profile.memory, *profile.memory.other_spaces:
        yield _lines(memory.summary(use))
        yield from Chart(profile.analysis, use).html()
        yield _breakdowns(memory.memory_breakdowns(use))
        yield _table(memory.buffers_table(use))
    yield '<h2 id="collectives">Collectives</h2>'
    if profile.collectives is None:
        yield _lines([f"{traffic.unpartitioned(profile.path)}."])
    else:
        yield _lines(traffic.collectives_summary(profile.collectives))
        yield _breakdowns(traffic.traffic_breakdowns(profile.collectives))
        yield _table(traffic.collectives_table(profile.collectives))
    yield '<h2 id="copies">Copies and padding</h2>'
    tables = "".join(map(_table, explanation_tables(profile.explanation)))
    yield tables or "<p>No instruction copies data, and no buffer is padded.</p>"
    yield '<h2 id="terms">Terms</h2><dl class="terms">'
    yield from (f"<dt>{term}</dt><dd>{escape(meaning)}</dd>" for term, meaning in _TERMS.items())
    yield "</dl>"


def _breakdowns(tables: Iterable[Table]) -> str:
    return f'<div class="breakdowns">{"".join(map(_table, tables))}</div>'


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
    head = "".join(map(_head, shown.columns, kinds))
    body = "\n".join(
        f"<tr>{''.join(map(_cell, row, shown.columns, kinds))}</tr>" for row in shown.rows
    )
    width = "wide" if len(kinds) > 4 else "narrow"
    return (
        f'<section class="{width}"><h3>{_text(title)}</h3><div class="scroll" tabindex="0"><table>'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div></section>"
    )


def _head(name: str, kind: str) -> str:
    meanings = (text for terms, text in _TERMS.items() if name in terms.split(", "))
    title = "".join(f' title="{escape(text)}"' for text in meanings)
    return f'<th class="{kind}"{title}><button>{name}</button></th>'


def _cell(cell: Cell, name: str, kind: str) -> str:
    value = f' data-value="{cell.value}"' if isinstance(cell, Figure) else ""
    return f'<td class="{kind}" data-label="{name}"{value}>{_text(cell_text(cell))}</td>'
