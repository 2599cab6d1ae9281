import pytest

from tests.ledger import postgres
from tests.ledger.feeds import ISSUER, MANAGER, NOW
from tests.support.shared import unavailable
from tollhouse.ledger import Ledger


@pytest.fixture(scope="session")
def postgres_server():
    programs = postgres.find_programs()
    if programs is None:
        unavailable("PostgreSQL's initdb is neither on PATH nor under /usr/lib/postgresql")
    with postgres.running(programs, "fsync=off") as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    """Where no ledger is yet, in each database."""
    if request.param == "sqlite":
        return str(tmp_path / "ledger.db")
    return request.getfixturevalue("postgres_server").new_database()


@pytest.fixture
def ledger(location):
    """Has the app "browser", owned by "owner". Whatever a test does, the books must agree."""
    with Ledger(location, clock=NOW.timestamp) as ledger:
        ledger.register("browser", owner="owner", manager=MANAGER, issuer=ISSUER)
        yield ledger
        assert ledger.audit().listed == []
