"""A real browser."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from tests.support.shared import unavailable


@contextlib.contextmanager
def chromium():
    """Keep it to one module: while it is open, no async test can run."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
