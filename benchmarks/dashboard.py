"""Write the dashboard: `python -m benchmarks.dashboard`, after `asv publish`.

The front page shows the latest speed-up over each peer, and links to a page of charts for each
benchmark, in `charts/`. These pages fetch nothing, so they work from disk. asv's own pages, in
`history/`, need a web server and the internet, so the front page links to them only when served.
"""

import itertools
import json
import math
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from html import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from .labels import PEER_UNIT

ASV_FOLDER = Path(__file__).parents[1] / ".asv"
HASH_LENGTH = 8  # as in asv's links to commits

# A thumbnail is only a line, so one commit would be invisible, and a graph's title ignores
# `pretty_name`. Without its scripts, asv opens an error page that leads nowhere. An edit does
# nothing if another version of asv lacks its text.
_SCRIPT_EDITS = (
    ("index.html", 'window.location = "error.html"', 'location.replace("../index.html#asv")'),
    ("summarygrid.js", "shadowSize: 0", "points: {show: true}, shadowSize: 0"),
    ("summarygrid.js", "min: 0", "autoscaleMargin: 0.3, min: 0"),
    (
        "graphdisplay.js",
        '$("#title").text(bm_name)',
        '$("#title").text($.asv.main_json.benchmarks[bm_name].pretty_name || bm_name)',
    ),
)

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
{styles}</style>
<h1>{title}</h1>"""

_OPENING = """\
<p>A speed-up is the peer's time over xlarray's in the same run. Below 1&times;,
<span class="loss">xlarray is slower</span>. Each figure is the latest that was measured on its
machine. A peer that was never installed there is left out. Each peer takes its best path,
compilers included, and reuses the memory of freed results as xlarray does. Only the row with
malloc's defaults also counts the peers' page faults. For hashing, a peer ends with xxhash.</p>
"""

_ASV_NOTE = """<h2>asv's pages</h2>
<p id="asv">asv's pages also zoom, and list regressions. They load their scripts from the internet,
and they need a web server: run <code>python -m http.server --bind 127.0.0.1 --directory
.asv/html</code> and open <code>http://127.0.0.1:8000</code>.
<a href="history/index.html" hidden>Open asv's pages.</a></p>
<script>document.querySelector("#asv a").hidden = location.protocol === "file:"</script>
"""

_CHARTS_OPENING = """<p><a href="../index.html">All benchmarks</a></p>
<p>The unit is <b>{unit}</b>, and lower is better. Each chart starts at zero and has a point for
each commit at which its case was measured, the oldest on the left.</p>"""

_BYTE_UNITS = (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "bytes")
_TIME_UNITS = (1, "s"), (1e-3, "ms"), (1e-6, "&micro;s"), (1e-9, "ns")
_SCALED_UNITS = {"bytes": _BYTE_UNITS, "seconds": _TIME_UNITS}


class Point(NamedTuple):
    commit: str
    value: float


class Machine(NamedTuple):
    facts: dict[str, str]
    runs: list[dict[str, Any]]


class Measurement(NamedTuple):
    benchmark: str
    case: str
    speed_up: float
    commit: str


def read_benchmarks(results: Path) -> dict[str, Any]:
    described = _read_json(results / "benchmarks.json")
    return {name: benchmark for name, benchmark in described.items() if name != "version"}


def read_machines(results: Path) -> list[Machine]:
    paths = sorted(results.glob("*/machine.json"))
    return [Machine(_read_json(path), read_runs(path.parent)) for path in paths]


def read_runs(machine_folder: Path) -> list[dict[str, Any]]:
    """Return a run for each commit and environment, the oldest commit first."""
    paths = sorted(path for path in machine_folder.glob("*.json") if path.name != "machine.json")
    return sorted(map(_read_json, paths), key=lambda run: run["date"])


def histories(runs: list[dict[str, Any]], name: str, version: str | None) -> dict[str, list[Point]]:
    """Return the points of each case of a benchmark, one for a commit and the oldest first."""
    values: dict[str, dict[str, float]] = defaultdict(dict)
    for run in runs:
        for case, value in _results(run, name, version):
            # A case that failed is None, and one that was skipped is NaN.
            if value is not None and math.isfinite(value):
                values[case][run["commit_hash"][:HASH_LENGTH]] = value
    return {case: [Point(*item) for item in found.items()] for case, found in values.items()}


def latest_speed_ups(runs: list[dict[str, Any]], benchmarks: dict[str, Any]) -> list[Measurement]:
    latest = []
    for name, benchmark in benchmarks.items():
        for case, points in histories(runs, name, benchmark.get("version")).items():
            commit, ratio = points[-1]
            if ratio > 0:
                latest.append(Measurement(name, case, 1 / ratio, commit))
    return latest


def _results(
    run: dict[str, Any], name: str, version: str | None
) -> Iterator[tuple[str, float | None]]:
    """Yield each case's value. Like asv, ignore what another version of the benchmark measured."""
    fields = dict(zip(run["result_columns"], run["results"].get(name, []), strict=False))
    if fields.get("version") not in (None, version):
        return
    cases = itertools.product(*fields.get("params") or [])
    for parameters, value in zip(cases, fields.get("result") or [], strict=False):
        yield ", ".join(parameter.strip("'") for parameter in parameters), value


def pages(results: Path) -> dict[str, str]:
    """Return the HTML of each page, by its path in the site."""
    machines = read_machines(results)
    measured = {
        name: benchmark
        for name, benchmark in read_benchmarks(results).items()
        if any(histories(machine.runs, name, benchmark.get("version")) for machine in machines)
    }
    charts = {
        f"charts/{name}.html": _charts_page(name, measured[name], machines) for name in measured
    }
    return {"index.html": _front_page(measured, machines), **charts}


def _front_page(benchmarks: dict[str, Any], machines: list[Machine]) -> str:
    beside_peers = {
        name: benchmark
        for name, benchmark in benchmarks.items()
        if benchmark["unit"].startswith(PEER_UNIT)
    }
    parts = [_head("xlarray beside its peers"), _OPENING]
    dates: dict[str, int] = {}
    for facts, runs in machines:
        parts.append(_machine_heading(facts))
        parts.append(_speed_up_tables(latest_speed_ups(runs, beside_peers), beside_peers))
        dates |= {run["commit_hash"]: run["date"] for run in runs}
    return "\n".join([*parts, _list_of_charts(benchmarks), _ASV_NOTE, _commits_table(dates)])


def _head(title: str) -> str:
    styles = Path(__file__).with_suffix(".css").read_text("utf-8")
    return _HEAD.format(title=title, styles=styles)


def _title(name: str, benchmark: dict[str, Any]) -> str:
    return escape(benchmark.get("pretty_name") or name)


def _link_to_charts(name: str, benchmark: dict[str, Any]) -> str:
    return f'<a href="charts/{quote(name)}.html">{_title(name, benchmark)}</a>'


def _list_of_charts(benchmarks: dict[str, Any]) -> str:
    items = "".join(f"<li>{_link_to_charts(*item)}</li>\n" for item in sorted(benchmarks.items()))
    return f'<h2>The history of each benchmark</h2>\n<ul class="benchmarks">\n{items}</ul>'


def _charts_page(name: str, benchmark: dict[str, Any], machines: list[Machine]) -> str:
    unit = benchmark["unit"]
    parts = [_head(_title(name, benchmark)), _CHARTS_OPENING.format(unit=escape(unit))]
    for facts, runs in machines:
        if cases := histories(runs, name, benchmark.get("version")):
            figures = "\n".join(_figure(case, points, unit) for case, points in cases.items())
            parts += [_machine_heading(facts), f'<div class="charts">\n{figures}\n</div>']
    return "\n".join(parts)


def _figure(case: str, points: list[Point], unit: str) -> str:
    """Return a case's chart, with its first and its latest measurement written out below."""
    ends = points if len(points) == 1 else [points[0], points[-1]]
    labels = "".join(
        f'<span>{_amount(value, unit)} at <a href="../index.html#{escape(commit)}">'
        f"{escape(commit)}</a></span>"
        for commit, value in ends
    )
    caption = f"<figcaption>{escape(case)}</figcaption>"
    return f"<figure>{caption}{_chart(points, unit)}<p>{labels}</p></figure>"


def _chart(points: list[Point], unit: str) -> str:
    """Draw the points from left to right. Pointing at one shows its commit and value."""
    width, height, margin = 300, 80, 5
    values = [point.value for point in points]
    bottom, top = min(0, *values), max(0, *values)
    x_step = width / max(len(points) - 1, 1)
    y_scale = height / (top - bottom) if top > bottom else 0
    corners, dots = [], []
    for index, (commit, value) in enumerate(points):
        x, y = index * x_step, height - (value - bottom) * y_scale
        corners.append(f"{x:.1f},{y:.1f}")
        tip = f"<title>{_amount(value, unit)} at {escape(commit)}</title>"
        dots.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3">{tip}</circle>')
    zero = height + bottom * y_scale
    return (
        f'<svg viewBox="{-margin} {-margin} {width + 2 * margin} {height + 2 * margin}">'
        f'<path d="M0,{zero:.1f}h{width}"/><polyline points="{" ".join(corners)}"/>'
        f"{''.join(dots)}</svg>"
    )


def _amount(value: float, unit: str) -> str:
    """Round to three digits. Only seconds and bytes get their unit, since the others are long."""
    rounded = float(f"{value:.3g}")
    for size, symbol in _SCALED_UNITS.get(unit, ()):
        if abs(rounded) >= size:
            return f"{rounded / size:,g} {symbol}"
    return f"{rounded:,g}"


def _machine_heading(machine: dict[str, str]) -> str:
    cores = f"{machine['num_cpu']} cores" if machine.get("num_cpu") else None
    facts = ", ".join(filter(None, [machine.get("cpu"), cores, machine.get("os")]))
    return f"<h2>On {escape(machine['machine'])}</h2>\n<p>{escape(facts)}</p>"


def _speed_up_tables(measurements: list[Measurement], benchmarks: dict[str, Any]) -> str:
    """Return a row for each benchmark, and below those a folded table of each one's cases."""
    if not measurements:
        return "<p>No benchmark has been measured beside a peer here.</p>"
    groups = defaultdict(list)
    for measurement in measurements:
        groups[measurement.benchmark].append(measurement)
    rows, details = [], []
    for name, cases in groups.items():
        title = _title(name, benchmarks[name])
        speed_ups = [case.speed_up for case in cases]
        figures = statistics.median(speed_ups), min(speed_ups), max(speed_ups)
        rows.append(
            [
                escape(benchmarks[name]["unit"].removeprefix(PEER_UNIT)),
                _link_to_charts(name, benchmarks[name]),
                *map(_times, figures),
                f"{sum(speed_up < 1 for speed_up in speed_ups)} of {len(cases)}",
                escape(", ".join(sorted({case.commit for case in cases}))),
            ]
        )
        table = _table(
            ["Case", "Speed-up", "Commit"],
            ([escape(case.case), _times(case.speed_up), escape(case.commit)] for case in cases),
        )
        details.append(f"<details><summary>{title}: every case</summary>{table}</details>")
    headings = "Peer", "Benchmark", "Median speed-up", "Worst", "Best", "Cases lost", "Commit"
    summary = f'<div class="speed-ups">\n{_table(headings, sorted(rows))}\n</div>'
    return "\n".join([summary, *details])


def _commits_table(dates: dict[str, int]) -> str:
    """List the commits, with the anchors to which the charts and asv's pages link."""
    rows = []
    for commit in sorted(dates, key=dates.__getitem__, reverse=True):
        date = datetime.fromtimestamp(dates[commit] / 1000, UTC)
        anchor = f'<code id="{escape(commit[:HASH_LENGTH])}">{escape(commit)}</code>'
        rows.append([anchor, f"{date:%Y-%m-%d %H:%M} UTC"])
    return "<h2>Measured commits</h2>\n" + _table(["Commit", "Date"], rows)


def _times(speed_up: float) -> str:
    text = f"{speed_up:,.1f}&times;" if speed_up >= 1 else f"{speed_up:.2g}&times;"
    return text if speed_up >= 1 else f'<span class="loss">{text}</span>'


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Join cells that are HTML already. Each names its heading, which a narrow screen shows."""
    lines = ["".join(f"<th>{heading}</th>" for heading in headings)]
    for row in rows:
        cells = zip(headings, row, strict=True)
        lines.append("".join(f'<td data-heading="{name}">{cell}</td>' for name, cell in cells))
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def mend_history(history: Path) -> None:
    """Change in asv's published pages what it has no setting for."""
    for file, old, new in _SCRIPT_EDITS:
        text = (history / file).read_text("utf-8")
        if new not in text:
            (history / file).write_text(text.replace(old, new), "utf-8")

    names = _read_json(history / "index.json")["benchmarks"]
    measured = {name for name in names if _has_points(history / f"graphs/summary/{name}.json")}
    groups = {name.split(".")[0] for name in measured}
    hidden = set()
    for name in names.keys() - measured:
        group = name.split(".")[0]
        hidden.add(
            f'.benchmark-container[href="#{name}"]' if group in groups else f"#group-{group}"
        )
    with open(history / "asv.css", "a", encoding="utf-8") as styles:
        styles.writelines(f"\n{selector} {{ display: none }}" for selector in sorted(hidden))


def _has_points(graph: Path) -> bool:
    return graph.exists() and any(value is not None for _, value in _read_json(graph))


def _read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def main(folder: Path = ASV_FOLDER) -> None:
    site = folder / "html"
    if not (site / "history" / "index.json").exists():
        sys.exit(f"asv has published nothing in {site}; run `make dashboard`")
    mend_history(site / "history")
    shutil.rmtree(site / "charts", ignore_errors=True)
    (site / "charts").mkdir()
    for path, html in pages(folder / "results").items():
        (site / path).write_text(html, "utf-8")
    print(f"Open {(site / 'index.html').resolve().as_uri()}")


if __name__ == "__main__":
    main()
