"""`tollhouse explore`, started as a person starts it, and a browser for its page."""

import contextlib
from functools import partial

import pytest

from tests.explorer.driving import visit, watched
from tests.support.forks import Fork
from tests.support.manager import eventually


def arguments(manager, *options, token=None):
    """With `token=False` it has none."""
    files = ["--ca", manager.ca]
    if token is not False:
        (manager.folder / "token").write_text(token or manager.token())
        files += ["--token-file", manager.folder / "token"]
    return ["explore", manager.url, *files, *options]


@pytest.fixture(scope="module")
def explore_arguments():
    return arguments


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Gives the link that a command prints. `start` is given the descriptor for its output."""

    def stop(process, log):
        process.terminate()
        assert process.wait(30) == 0 and "Traceback" not in log.read_text(), log.read_text()

    with contextlib.ExitStack() as stack:

        def launch(start):
            log = tmp_path_factory.mktemp("explorer") / "output"
            with log.open("wb") as output:
                stack.callback(stop, process := start(output.fileno()), log)
            eventually(lambda: "\n" in log.read_text() or process.poll() is not None)
            return log.read_text().partition("\n")[0]

        yield launch


@pytest.fixture(scope="module")
def explore(launch):
    def explore(manager, *options, token=None):
        return launch(partial(Fork, arguments(manager, "--allow-simulated", *options, token=token)))

    return explore


@pytest.fixture(scope="module")
def link(explore, module_manager):
    return explore(module_manager)


@pytest.fixture
def context(browser):
    with watched(browser.new_context(has_touch=True)) as context:
        context.clock.install(time=0)  # it runs as any clock does, but a test may put it forward
        yield context


@pytest.fixture
def page(context, link, manager):
    return visit(context, link)
