"""Headless Chromium, for the tests of pages that are opened from disk."""

import contextlib
import os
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


@contextlib.contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        # Chromium does not start as root with its sandbox.
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        browser = driver.chromium.launch(
            executable_path=program, args=_FLAGS.split(), chromium_sandbox=not is_root
        )
        yield browser
        browser.close()


@contextlib.contextmanager
def opened(browser, path, width=1200, scheme="light"):
    """Open a file without a network, and check afterwards that its scripts raised no error."""
    viewport, errors = {"width": width, "height": 900}, []
    with browser.new_context(viewport=viewport, color_scheme=scheme, offline=True) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.goto(path.as_uri())
        yield page
    assert not errors


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
