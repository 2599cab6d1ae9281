import shutil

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


@pytest.fixture(scope="session")
def empty_sqlite(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "ledger.db"
    Ledger(path).close()
    return path


@pytest.fixture(scope="session")
def empty_postgres(postgres_server):
    postgres_server.run("CREATE DATABASE empty")
    Ledger(postgres_server.url("empty")).close()
    return "empty"


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    """Where no ledger is yet, in each database. For `ledger`, a copy saves it the migrations."""
    fixture, copied = request.getfixturevalue, "ledger" in request.fixturenames
    if request.param == "postgresql":
        template = f"TEMPLATE {fixture('empty_postgres')}" if copied else ""
        return fixture("postgres_server").new_database(template)
    if copied:
        shutil.copy(fixture("empty_sqlite"), tmp_path / "ledger.db")
    return str(tmp_path / "ledger.db")


@pytest.fixture
def ledger(location):
    """Has the app "browser", owned by "owner". Whatever a test does, the books must agree."""
    with Ledger(location, clock=NOW.timestamp) as ledger:
        ledger.register("browser", owner="owner", manager=MANAGER, issuer=ISSUER)
        yield ledger
        assert ledger.audit().listed == []
