"""A real browser."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from tests.support.shared import unavailable

# The first has no window to furnish, so it opens a page for a third of the work.
PROGRAMS = "chromium-headless-shell", "chromium", "chromium-browser"
# A page lives for a second, which repays neither a process for drawing nor optimised scripts.
FRUGAL = "--disable-gpu", "--in-process-gpu", "--js-flags=--no-opt --no-maglev --no-sparkplug"


@contextlib.contextmanager
def chromium():
    """Keep it to one module: while it is open, no async test can run."""
    if not (program := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        unavailable("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FRUGAL)
