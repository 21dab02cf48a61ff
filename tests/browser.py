"""Headless Chromium, for the tests of pages that are opened from disk."""

import contextlib
import importlib.util
import os
import re
import shutil

import pytest

_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
# WCAG's ratio, for each element with text of its own, against the first background behind it.
LOWEST_CONTRAST = """() => {
  const parts = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const light = (rgb) => [0.2126, 0.7152, 0.0722]
    .reduce((sum, weight, at) => sum + weight * linear(rgb[at] / 255), 0.05);
  const behind = (element) => {
    const colour = parts(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  };
  const hasText = (node) => node.nodeType === Node.TEXT_NODE && node.data.trim();
  return Math.min(...[...document.querySelectorAll("main *")]
    .filter((element) => [...element.childNodes].some(hasText))
    .map((element) => {
      const ratio = light(parts(getComputedStyle(element).color)) / light(behind(element));
      return Math.max(ratio, 1 / ratio);
    }));
}"""


def give_up(reason):
    """Skip a test that lacks something, or fail it if XLARRAY_NEEDS_BROWSER is set, as in CI."""
    if os.environ.get("XLARRAY_NEEDS_BROWSER"):
        pytest.fail(reason)
    pytest.skip(reason)


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program or not importlib.util.find_spec("playwright"):
        give_up("this test needs Chromium and the extra `browser`")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        # Chromium does not start as root with its sandbox.
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        browser = driver.chromium.launch(
            executable_path=program, args=_FLAGS.split(), chromium_sandbox=not is_root
        )
        yield browser
        browser.close()


@contextlib.contextmanager
def opened(browser, path, width=1200, scheme="light"):
    """Open a file without a network. Check afterwards that no script failed or asked a host."""
    viewport, errors, asked = {"width": width, "height": 900}, [], []

    def refuse(route):
        asked.append(route.request.url)
        route.abort()

    with browser.new_context(viewport=viewport, color_scheme=scheme, offline=True) as context:
        context.route(re.compile("^(?!file:)"), refuse)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.goto(path.as_uri())
        yield page
    assert not errors, errors
    assert not asked, asked


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
