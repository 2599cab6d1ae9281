"""`tollhouse explore`, started as a person starts it, and a browser for its page."""

import contextlib
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.explorer.driving import visit, watched
from tests.support.browser import chromium


def command(manager, *options, token=None):
    """With `token=False` it has none."""
    files = ["--ca", manager.ca]
    if token is not False:
        (manager.folder / "token").write_text(token or manager.token())
        files += ["--token-file", manager.folder / "token"]
    return [sys.executable, "-m", "tollhouse", "explore", manager.url, *files, *options]


@pytest.fixture(scope="module")
def explore_command():
    return command


@pytest.fixture(scope="module")
def launch():
    """Runs a command, and gives the link that it prints."""

    def stop(process):
        process.terminate()
        errors = process.communicate(timeout=30)[1]
        assert process.returncode == 0 and "Traceback" not in errors, errors

    with contextlib.ExitStack() as stack:

        def launch(arguments, **environment):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen(arguments, text=True, env=os.environ | environment, **pipes)
            stack.callback(stop, process)
            return process.stdout.readline().strip()

        yield launch


@pytest.fixture(scope="module")
def explore(launch):
    def explore(manager, *options, token=None, **environment):
        return launch(command(manager, "--allow-simulated", *options, token=token), **environment)

    return explore


@pytest.fixture(scope="module")
def link(explore, module_manager):
    return explore(module_manager)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def context(browser):
    with watched(browser.new_context(has_touch=True)) as context:
        yield context


@pytest.fixture
def page(context, link, manager):
    return visit(context, link)
