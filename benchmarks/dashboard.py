"""The dashboard's front page: `python -m benchmarks.dashboard`, after `asv publish`.

It is one file without scripts, which shows the latest speed-up over each peer from asv's results.
asv's own pages lie beside it, in `history/`.
"""

import itertools
import json
import math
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
# `pretty_name`. An edit does nothing if another version of asv lacks its text.
_SCRIPT_EDITS = (
    ("summarygrid.js", "shadowSize: 0", "points: {show: true}, shadowSize: 0"),
    ("summarygrid.js", "min: 0", "autoscaleMargin: 0.3, min: 0"),
    (
        "graphdisplay.js",
        '$("#title").text(bm_name)',
        '$("#title").text($.asv.main_json.benchmarks[bm_name].pretty_name || bm_name)',
    ),
)

_OPENING = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>xlarray beside its peers</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 0.5em 0 1.5em; font-variant-numeric: tabular-nums }
th, td { padding: 0.2em 1.2em 0.2em 0; text-align: left; border-bottom: 1px solid #ddd }
summary { cursor: pointer }
.loss { color: #b3261e; font-weight: bold }
:target { background: #fff3bf }
</style>
<h1>xlarray beside its peers</h1>
<p>A speed-up is the peer's time over xlarray's in the same run. Below 1&times;,
<span class="loss">xlarray is slower</span>. Each figure is the latest that was measured on its
machine. A peer that was never installed there is left out. Each peer takes its best path,
compilers included, and reuses the memory of freed results as xlarray does. Only the row with
malloc's defaults also counts the peers' page faults. For hashing, a peer ends with xxhash.</p>
<p><a href="history/index.html">The history of every benchmark</a> is on asv's pages, where lower is
better. They load their scripts from the internet, and they need a web server: run
<code>python -m http.server --bind 127.0.0.1 --directory .asv/html</code> and open
<code>http://127.0.0.1:8000</code>.</p>
"""


class Measurement(NamedTuple):
    benchmark: str
    case: str
    speed_up: float
    commit: str


def read_runs(machine_folder: Path) -> list[dict[str, Any]]:
    """One for each commit and environment, the oldest commit first."""
    paths = sorted(path for path in machine_folder.glob("*.json") if path.name != "machine.json")
    return sorted(map(_read_json, paths), key=lambda run: run["date"])


def latest_speed_ups(runs: list[dict[str, Any]], benchmarks: Iterable[str]) -> list[Measurement]:
    latest = {}
    for benchmark in benchmarks:
        for run in runs:
            for case, ratio in _results(run, benchmark):
                # A case that failed is None, and one that was skipped is NaN.
                if ratio is not None and 0 < ratio < math.inf:
                    commit = run["commit_hash"][:HASH_LENGTH]
                    latest[benchmark, case] = Measurement(benchmark, case, 1 / ratio, commit)
    return list(latest.values())


def _results(run: dict[str, Any], benchmark: str) -> Iterator[tuple[str, float | None]]:
    fields = dict(zip(run["result_columns"], run["results"].get(benchmark, []), strict=False))
    cases = itertools.product(*fields.get("params") or [])
    for parameters, value in zip(cases, fields.get("result") or [], strict=False):
        yield ", ".join(parameter.strip("'") for parameter in parameters), value


def front_page(results: Path) -> str:
    described = _read_json(results / "benchmarks.json")
    beside_peers = {
        name: benchmark
        for name, benchmark in described.items()
        if name != "version" and benchmark["unit"].startswith(PEER_UNIT)
    }
    parts = [_OPENING]
    dates: dict[str, int] = {}
    for path in sorted(results.glob("*/machine.json")):
        runs = read_runs(path.parent)
        parts.append(_machine_heading(_read_json(path)))
        parts.append(_speed_up_tables(latest_speed_ups(runs, beside_peers), beside_peers))
        dates |= {run["commit_hash"]: run["date"] for run in runs}
    return "\n".join([*parts, _commits_table(dates)])


def _machine_heading(machine: dict[str, str]) -> str:
    cores = f"{machine['num_cpu']} cores" if machine.get("num_cpu") else None
    facts = ", ".join(filter(None, [machine.get("cpu"), cores, machine.get("os")]))
    return f"<h2>On {escape(machine['machine'])}</h2>\n<p>{escape(facts)}</p>"


def _speed_up_tables(measurements: list[Measurement], benchmarks: dict[str, Any]) -> str:
    """A row for each benchmark, and below those a folded table of each one's cases."""
    if not measurements:
        return "<p>No benchmark has been measured beside a peer here.</p>"
    groups = defaultdict(list)
    for measurement in measurements:
        groups[measurement.benchmark].append(measurement)
    rows, details = [], []
    for name, cases in groups.items():
        title = escape(benchmarks[name].get("pretty_name") or name)
        speed_ups = [case.speed_up for case in cases]
        figures = statistics.median(speed_ups), min(speed_ups), max(speed_ups)
        rows.append(
            [
                escape(benchmarks[name]["unit"].removeprefix(PEER_UNIT)),
                f'<a href="history/index.html#{quote(name)}">{title}</a>',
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
    return "\n".join([_table(headings, sorted(rows)), *details])


def _commits_table(dates: dict[str, int]) -> str:
    """asv's links to commits lead here."""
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
    """The cells are HTML already."""
    lines = ["".join(f"<th>{heading}</th>" for heading in headings)]
    lines += ("".join(f"<td>{cell}</td>" for cell in row) for row in rows)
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
    (site / "index.html").write_text(front_page(folder / "results"), "utf-8")
    print(f"Open {(site / 'index.html').resolve().as_uri()}")


if __name__ == "__main__":
    main()
