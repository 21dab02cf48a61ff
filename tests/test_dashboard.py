"""These tests build the dashboard's pages from made-up results."""

import importlib
import json
import math
import re
from pathlib import Path

import pytest

BENCHMARKS = {
    "version": 2,
    "a.track_peer": {"pretty_name": "<i>Casts", "unit": "our time / time of <i>NumPy"},
    "a.track_alone": {"pretty_name": "Parsing", "unit": "our time / time of XLA"},
    "a.track_missing": {"pretty_name": "Missing", "unit": "our time / time of torch"},
    "a.track_seconds": {"pretty_name": "Seconds", "unit": "seconds"},
}
CASES = [["'<i>won'", "'lost'", "'failed'"], ["8"]]


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


@pytest.fixture
def dashboard(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.dashboard")


@pytest.fixture
def results(tmp_path):
    folder = tmp_path / "results"
    write(folder / "benchmarks.json", BENCHMARKS)
    write(folder / "box/machine.json", {"machine": "<i>box", "cpu": "<i>Zen", "num_cpu": "4"})
    write(folder / "idle/machine.json", {"machine": "idle"})
    older = {"a.track_peer": [[0.01, 0.01, 0.5], CASES], "a.track_alone": [[0.125], []]}
    newer = {
        "a.track_peer": [[0.25, 5, None], CASES],
        "a.track_alone": [None],
        "a.track_missing": [[math.nan], []],
        "a.track_seconds": [[1.0], []],
    }
    for date, (commit, measured) in enumerate({"b" * 40: older, "a" * 40: newer}.items()):
        run = {"commit_hash": commit, "date": date, "result_columns": ["result", "params"]}
        write(folder / "box" / f"{commit}.json", run | {"results": measured})
    return folder


def test_each_case_shows_its_latest_speed_up_or_loss(dashboard, results):
    page = dashboard.pages(results)["index.html"]
    rows = [re.sub("<.*?>", "", row.replace("</td><td", " | <td")) for row in page.splitlines()]
    assert {
        "&lt;i&gt;won, 8 | 4.0&times; | aaaaaaaa",
        "lost, 8 | 0.2&times; | aaaaaaaa",
        "failed, 8 | 2.0&times; | bbbbbbbb",
        "XLA | Parsing | 8.0&times; | 8.0&times; | 8.0&times; | 0 of 1 | bbbbbbbb",
        "On &lt;i&gt;box",
        "&lt;i&gt;Zen, 4 cores",
        "No benchmark has been measured beside a peer here.",
    } <= set(rows)
    assert "2.0&times; | 0.2&times; | 4.0&times; | 1 of 3" in "".join(rows)
    assert '<span class="loss">0.2&times;' in page
    assert "Missing" not in page
    assert [row for row in rows if "Seconds" in row] == ["Seconds"]


def test_the_pages_escape_text_and_fetch_nothing(dashboard, results):
    for page in dashboard.pages(results).values():
        assert not re.search("<i>|<link|src=|url[(]", page)


def test_a_chart_has_a_point_for_each_commit_that_measured_its_case(dashboard, results):
    page = dashboard.pages(results)["charts/a.track_peer.html"]
    charts = re.findall("<svg.*?</svg>", page)
    assert [re.findall("<title>(.*?)</title>", chart) for chart in charts] == [
        ["0.01 at bbbbbbbb", "0.25 at aaaaaaaa"],
        ["0.01 at bbbbbbbb", "5 at aaaaaaaa"],
        ["0.5 at bbbbbbbb"],
    ]
    assert 'points="0.0,76.8 300.0,0.0"' in charts[0]


@pytest.mark.parametrize(
    ("value", "shown"), [(0, "0"), (0.0009999, "1 ms"), (-0.01234, "-12.3 ms"), (4321, "4,320 s")]
)
def test_a_chart_scales_its_unit(dashboard, results, value, shown):
    run = {"commit_hash": "c" * 40, "date": 2, "result_columns": ["result"]}
    write(results / "idle/c.json", run | {"results": {"a.track_seconds": [[value]]}})
    assert f">{shown} at cccccccc<" in dashboard.pages(results)["charts/a.track_seconds.html"]


def test_results_of_a_benchmark_that_has_since_changed_are_left_out(dashboard):
    run = {"commit_hash": "c" * 40, "result_columns": ["result", "version"]}
    runs = [run | {"results": {"a": [[2.0], "old"]}}]
    assert dashboard.histories(runs, "a", "old") == {"": [("cccccccc", 2.0)]}
    assert not dashboard.histories(runs, "a", "new")


def test_thumbnails_get_points_and_empty_ones_are_hidden(dashboard, results, tmp_path):
    with pytest.raises(SystemExit, match="make dashboard"):
        dashboard.main(tmp_path)
    history = tmp_path / "html/history"
    write(history / "index.json", {"benchmarks": {"a.full": {}, "a.skipped": {}, "b.absent": {}}})
    write(history / "graphs/summary/a.full.json", [[1, 0.5]])
    write(history / "graphs/summary/a.skipped.json", [[1, None]])
    (history / "summarygrid.js").write_text("series: {shadowSize: 0}")
    (history / "index.html").write_text("of another version")
    (history / "graphdisplay.js").write_text("of another version")
    dashboard.main(tmp_path)
    assert (history / "summarygrid.js").read_text().count("points") == 1
    assert re.findall(r"#([\w.-]+)", (history / "asv.css").read_text()) == ["group-b", "a.skipped"]
    assert (tmp_path / "html/index.html").read_text() == dashboard.pages(results)["index.html"]
