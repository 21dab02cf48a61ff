"""The report in headless Chromium."""

import pytest

from xlarray import hlo
from xlarray.hlo.report.page import page as page_text
from xlarray.hlo.report.profile import Profile

import training
from browser import LOWEST_CONTRAST, chromium, opened, scrolls_sideways

pytestmark = pytest.mark.slow

MOSTLY_ARGUMENTS = """HloModule small, is_scheduled=true
ENTRY main {
  x = f32[1000000] parameter(0)
  a = f32[256] slice(x), slice={[0:256]}, metadata={source_file="<img src=x>" source_line=1}
  b = f32[512] concatenate(a, a), dimensions={0}, metadata={op_name="jit(f)/<b>/concatenate"}
  c = f32[1] slice(b), slice={[0:1]}
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    sources = {"small": MOSTLY_ARGUMENTS, "training": training.lowered(devices=4).compile()}
    for name, source in sources.items():
        (folder / f"{name}.html").write_text(page_text(Profile(hlo.parse(source))), "utf-8")
    return folder


@pytest.mark.parametrize("width", [390, 700, 1200])
def test_nothing_is_wider_than_the_screen_or_too_small_to_read(browser, pages, width):
    with opened(browser, pages / "training.html", width) as page:
        assert not scrolls_sideways(page)
        overflows = "all => all.filter((box) => box.scrollWidth > box.clientWidth).length"
        assert page.locator(".scroll").evaluate_all(overflows) == 0
        sizes = "all => all.map((each) => parseFloat(getComputedStyle(each).fontSize))"
        assert min(page.locator("main *").evaluate_all(sizes)) >= 12


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast(browser, pages, scheme):
    with opened(browser, pages / "training.html", scheme=scheme) as page:
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_large_arguments_leave_the_bars_their_height(browser, pages):
    with opened(browser, pages / "small.html", 390) as page:
        bars = page.locator(".way:visible path").first.bounding_box()
        band = page.locator(".way:visible .arguments").bounding_box()
        assert bars["height"] > 200
        assert bars["y"] + bars["height"] <= band["y"]


def test_a_click_shows_what_is_live_at_that_step(browser, pages):
    with opened(browser, pages / "small.html") as page:
        cells, chart = page.locator(".step td"), page.locator("svg:visible")
        assert "step 3, the peak: b" in page.inner_text(".step h3")
        assert cells.all_inner_texts()[:4] == ["2.00 KiB", "1", "f32[512]", "<b>"]
        chart.click(position={"x": 0.3 * chart.bounding_box()["width"], "y": 20})
        assert "step 2: a" in page.inner_text(".step h3")
        assert cells.all_inner_texts() == ["1.00 KiB", "1", "f32[256]", "<b>", "<img src=x>:1"]
        page.locator("[type=range]").press("ArrowLeft")
        assert page.inner_text(".step p") == "Only the arguments are live."
        assert page.locator("img, b").count() == 0


def test_the_chart_is_coloured_by_scope_or_by_phase(browser, pages):
    with opened(browser, pages / "training.html") as page:
        legend = page.locator(".way:visible .legend li")
        assert legend.first.inner_text() == "layer_*/attention"
        page.get_by_label("phase").check()
        assert legend.all_inner_texts()[:2] == ["forward", "backward"]


def test_a_table_sorts_by_a_column(browser, pages):
    with opened(browser, pages / "training.html") as page:
        table = page.locator("section", has_text="Live at the peak, by scope")
        before = table.locator("td.scope").all_inner_texts()
        table.get_by_role("button", name="scope").click()
        after = table.locator("td.scope").all_inner_texts()
        assert after != before
        assert after[-1] == "layer_*/mlp"
