"""These tests open the manual from disk in headless Chromium, after `make docs` has built it."""

import doctest
import pkgutil
import re
from pathlib import Path

import pytest

from browser import chromium, give_up, opened, scrolls_sideways

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build" / "site"

PYTHON_EXAMPLE = """\
>>> for n in range(2):
...     print(n)
0
1
>>> print("$ 1",
...       ">>> 2")
$ 1 >>> 2
...
"""
PYTHON_TYPED = 'for n in range(2):\n    print(n)\n\nprint("$ 1",\n      ">>> 2")'
SHELL_EXAMPLE = "$ xlarray convert a \\\n    b\nwrote b\n$ ls\na b\n"
SHELL_TYPED = "xlarray convert a \\\n    b\nls"


@pytest.fixture(scope="module")
def browser():
    front_page = SITE / "index.html"
    sources = [ROOT / "mkdocs.yml", ROOT / "tools/manual.py", *ROOT.glob("tools/assets/*")]
    last_change = max(source.stat().st_mtime for source in sources)
    if not front_page.exists() or front_page.stat().st_mtime < last_change:
        give_up("the manual is missing or out of date; run `make docs`")
    with chromium() as running:
        yield running


def copied(page, block):
    """Click a block's copy button, and return what the clipboard then holds."""
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    block.get_by_title("Copy to clipboard").click()
    return page.evaluate("navigator.clipboard.readText()").rstrip()


def test_search_finds_a_page_and_its_link_opens_it(browser):
    with opened(browser, SITE / "specifications/hash.html") as page:
        page.locator(".md-search__button").click()
        page.get_by_role("combobox").fill("BlockLike")
        page.locator('[role=option][href*="aliases.html#"]').first.click()
        page.wait_for_url((SITE / "api/aliases.html").as_uri() + "*")
        assert "BlockLike" in page.locator(":target").inner_text()


def test_a_copy_button_gives_the_statements_that_doctest_runs(browser):
    with opened(browser, SITE / "api/xlarray.algebra.html") as page:
        block = page.locator("pre", has_text=">>>").first
        examples = doctest.DocTestParser().get_examples(block.inner_text())
        assert any(example.want for example in examples)
        assert copied(page, block) == "".join(example.source for example in examples).rstrip()


def test_a_copy_button_leaves_out_prompts_and_output(browser, tmp_path):
    typed = {PYTHON_EXAMPLE: PYTHON_TYPED, SHELL_EXAMPLE: SHELL_TYPED, "make docs\n": "make docs"}
    blocks = "".join(
        f'<div class="highlight"><pre><code>{text}</code></pre></div>' for text in typed
    )
    html = (SITE / "index.html").read_text("utf-8")
    html = html.replace("<head>", f'<head><base href="{SITE.as_uri()}/">')
    html = html.replace("</h1>", f'</h1><div id="examples">{blocks}</div>')
    (tmp_path / "index.html").write_text(html, "utf-8")
    with opened(browser, tmp_path / "index.html") as page:
        found = [copied(page, block) for block in page.locator("#examples pre").all()]
    assert found == list(typed.values())


def test_an_alias_in_a_signature_links_to_its_entry(browser):
    with opened(browser, SITE / "api/xlarray.checkpoint.html") as page:
        page.locator(".doc-signature").get_by_role("link", name="PathLike").first.click()
        page.wait_for_url((SITE / "api/aliases.html").as_uri() + "*")
        assert "PathLike = str | os.PathLike" in page.locator(":target + *").inner_text()


@pytest.mark.usefixtures("browser")
def test_no_alias_in_the_reference_lacks_a_link():
    html = "".join(path.read_text("utf-8") for path in SITE.glob("api/*.html"))
    unlinked = set(re.findall(r'<span title="(xlarray\.[\w.]+)">', html))
    assert unlinked
    # The reference leaves out the classes that are not public.
    assert not [name for name in unlinked if not isinstance(pkgutil.resolve_name(name), type)]


def test_the_front_page_fits_a_phone_and_asks_no_host(browser):
    with opened(browser, SITE / "index.html", 390) as page:
        assert not scrolls_sideways(page)
