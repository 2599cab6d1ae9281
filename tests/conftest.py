import contextlib
import gc
import zlib

import pytest
from playwright.sync_api import expect

import tests.support.bytecode  # noqa: F401
from tests.support.browser import chromium
from tests.support.manager import Manager
from tests.support.oidc import running_oidc


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """Keeps the commands under test from the logins of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported now lives for good, and looking through it for garbage doubles the time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    """Files are mixed, so that some compute while others wait, and none is left to run alone.

    Those with a test that asks for more time go first. The manager's wait most, and end early.
    """
    slow = {item.path for item in items if item.get_closest_marker("timeout")}

    def place(item):
        file = item.nodeid.partition("::")[0]
        quick = file.startswith(("tests/attestation/", "tests/manifest/", "tests/wire/"))
        span = 0.7 if file.startswith("tests/proxy/") else 1
        return item.path not in slow, quick, span * zlib.crc32(file.encode())

    items.sort(key=place)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@contextlib.contextmanager
def _deployer(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def deploy(start=True, forked=True, **options):
            manager = Manager(tmp_path_factory.mktemp("manager"), forked=forked, **options)
            stack.callback(manager.close)
            return manager.start() if start else manager

        yield deploy


@pytest.fixture
def deploy(tmp_path_factory):
    """Starts managers of the test's own. The options are those of `Manager`."""
    with _deployer(tmp_path_factory) as deploy:
        yield deploy


@pytest.fixture(scope="module")
def manager_options():
    """A module overrides this to shape its `manager`."""
    return {}


@pytest.fixture(scope="module")
def module_deploy(tmp_path_factory):
    with _deployer(tmp_path_factory) as deploy:
        yield deploy


@pytest.fixture(scope="module")
def module_manager(tmp_path_factory, manager_options):
    with _deployer(tmp_path_factory) as deploy:
        yield deploy(**manager_options)


@pytest.fixture(scope="session")
def oidc():
    with running_oidc() as provider:
        yield provider


@pytest.fixture
def manager(module_manager):
    """One manager for the whole module, with no fees and a fresh script for each test."""
    module_manager.app.reset()
    module_manager.acknowledge_all()
    return module_manager
