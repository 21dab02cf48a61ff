"""These tests have asv publish made-up results, and open the dashboard from disk in Chromium."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from browser import chromium, give_up, opened, scrolls_sideways

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
CASES = ["'f32[4096,4096]{1,0:T(8,128)}->bf16[4096,4096]{0,1:T(8,128)(2,1)}'", "'small'"]
BENCHMARKS = {
    "casts.track_over_jax": ("Cast and transpose, beside JAX", "our time / time of JAX's compiler"),
    "casts.track_seconds": ("Cast and transpose", "seconds"),
}
MACHINE = {"machine": "box", "cpu": "Zen", "num_cpu": "4", "os": "Linux", "version": 1}


def run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def commit(repository):
    settings = "-c user.name=Test -c user.email=test@example.invalid -c commit.gpgsign=false"
    run(repository, "git", *settings.split(), "commit", "--allow-empty", "--message", "Change")
    return run(repository, "git", "rev-parse", "HEAD").strip()


def make_up_results(results, commits):
    shared = {"params": [CASES], "param_names": ["case"], "type": "track", "version": "1"}
    described = {
        name: {"name": name, "pretty_name": title, "unit": unit, **shared}
        for name, (title, unit) in BENCHMARKS.items()
    }
    write(results / "benchmarks.json", {**described, "version": 2})
    write(results / "box/machine.json", MACHINE)
    for number, commit_hash in enumerate(commits, start=1):
        measured = {
            "commit_hash": commit_hash,
            "date": 1_800_000_000_000 + number,
            "env_name": "existing",
            "params": {"machine": "box"},
            "python": "3",
            "requirements": {},
            "env_vars": {},
            "result_columns": ["result", "params", "version"],
            "results": {name: [[0.1 / number, 1.5 * number], [CASES], "1"] for name in BENCHMARKS},
            "version": 2,
        }
        write(results / f"box/{commit_hash[:8]}-existing.json", measured)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not importlib.util.find_spec("asv"):
        give_up("this test needs asv, from the extra `development`")
    repository = tmp_path_factory.mktemp("dashboard")
    run(repository, "git", "init", "--quiet", "--initial-branch=main")
    make_up_results(repository / ".asv/results", [commit(repository) for _ in range(3)])
    settings = "benchmarks/asv.conf.json"
    write(repository / settings, json.loads((ROOT / settings).read_text()))
    run(repository, sys.executable, "-m", "asv", "--config", settings, "publish")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT)
        importlib.import_module("benchmarks.dashboard").main(repository / ".asv")
    return repository / ".asv/html"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


def crawl(page):
    """Follow each visible link once, and yield its address while its page is open."""
    pending, seen = {page.url}, set()
    while pending:
        address = pending.pop()
        seen.add(address)
        page.goto(address)
        yield address
        links = page.locator("a:visible").evaluate_all("links => links.map(link => link.href)")
        pending |= set(links) - seen


def test_every_link_leads_to_a_chart_or_a_commit(browser, site):
    charted = set()
    with opened(browser, site / "index.html") as page:
        for address in crawl(page):
            assert page.url == address
            if "#" in address:
                assert page.locator(":target").is_visible()
            if page.locator("svg circle:visible").count():
                charted.add(page.title())
    assert charted == {title for title, _ in BENCHMARKS.values()}


def test_nothing_scrolls_sideways_on_a_phone(browser, site):
    with opened(browser, site / "index.html", 390) as page:
        for summary in page.locator("summary").all():
            summary.click()
        assert not scrolls_sideways(page)
        page.get_by_role("link", name="beside JAX").first.click()
        page.wait_for_selector("svg")
        assert not scrolls_sideways(page)


def test_without_their_scripts_the_pages_of_asv_lead_back(browser, site):
    with browser.new_context(offline=True) as context:
        context.route(re.compile("^(?!file:)"), lambda route: route.abort())
        page = context.new_page()
        page.goto((site / "history/index.html").as_uri(), wait_until="commit")
        assert "from the internet" in page.locator(":target").inner_text()
