import contextlib

import pytest

from tests.ledger.server.served import Served
from tests.support.issuer import RunningIssuer


@pytest.fixture(scope="module")
def issuer():
    running = RunningIssuer()
    yield running
    running.stop()


@pytest.fixture
def served(location, issuer):
    """On each database. Has the app "browser", owned by "owner"."""
    with Served(location, issuer).running() as served:
        yield served


@pytest.fixture
def serve(tmp_path, issuer):
    """On SQLite. The options are those of `Served.running`."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            Served(tmp_path / "ledger.db", issuer).running(**options)
        )
