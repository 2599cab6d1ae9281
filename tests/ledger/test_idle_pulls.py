"""A pull that finds nothing new does the same work however many accounts there are."""

import json
import shutil
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from tests.ledger import crowds
from tests.ledger.feeds import ISSUER, MANAGER, MockManager, event
from tests.support.platform import Platform
from tollhouse.ledger import Ledger, Puller

CROWD = 20_000


@contextmanager
def database_work():
    """Counts SQLite's instructions, or the blocks that PostgreSQL reads. Nothing may be written."""
    work = []

    def watch(connection, cursor, statement, parameters, context, many):
        assert statement.split()[0] in ("SELECT", "BEGIN", "SET")
        if connection.dialect.name == "sqlite":
            cursor.connection.set_progress_handler(lambda: work.append(1), 1)
        elif statement.startswith("SELECT"):
            explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}"
            [[[explained]]] = cursor.execute(explain, parameters).fetchall()
            work.append(sum(explained["Plan"][f"Shared {how} Blocks"] for how in ("Hit", "Read")))

    sa.event.listen(sa.Engine, "before_cursor_execute", watch)
    try:
        yield work
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", watch)


def idle_work(location, pull):
    """With a ledger that has just been opened, as for `settle --once`."""
    with Ledger(location) as ledger:
        pull(ledger)
    with Ledger(location) as ledger, database_work() as work:
        pull(ledger)
    return sum(work)


def test_with_a_manager_that_takes_balances(deploy, location):
    manager = deploy()
    with Ledger(location) as ledger:
        platform = Platform(ledger, manager)

    def pull(ledger):
        platform.ledger = ledger
        platform.pull()

    few = idle_work(location, pull)
    crowds.open_accounts(location, CROWD, -5)
    assert 0 < idle_work(location, pull) <= few + 20
    assert manager.metric("enclave_os_api_requests_total", method="PUT") <= 1 + CROWD / 2500 + 1
    assert (
        manager.pay(headers=manager.approval(subject=crowds.subject(7))).json()["missing"] == 5005
    )


def test_naming_a_tokens_account_takes_no_longer_with_many_apps(tmp_path):
    def work_with(apps):
        with Ledger(location := tmp_path / "ledger.db") as ledger:
            for app in apps:
                ledger.register(f"app{app}", owner="owner", manager=MANAGER, issuer=ISSUER)
        return idle_work(location, lambda ledger: ledger.account_of(ISSUER, "payer"))

    assert work_with(range(1)) == work_with(range(1, 20)) > 0


def test_with_a_manager_that_takes_blocked_payers(location):
    manager, sent = MockManager(), []
    block = manager.block
    manager.block = lambda document: (sent.append(len(json.dumps(document))), block(document))[1]
    with Ledger(location) as ledger:
        ledger.register("browser", owner="owner", manager=MANAGER, issuer=ISSUER)

    def pull(ledger):
        sent.clear()
        [result] = Puller(ledger, [MANAGER], lambda _: manager).once()
        assert (result.error, result.blocked) == (None, len(manager.blocked["payers"]))

    few = idle_work(location, pull)
    crowds.open_accounts(location, CROWD, -5)
    assert 0 < idle_work(location, pull) <= few + 20
    assert len(manager.blocked["payers"]) == CROWD and sum(sent) < 100

    with Ledger(location) as ledger:  # nor is the list read again for payers who are in credit
        ledger.topup("payer", 5000)
        manager.add(event())
        pull(ledger)
        assert sum(sent) < 100
        ledger.set_default_overdraft(5)
        pull(ledger)
        assert manager.blocked["payers"] == []


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_a_restored_ledger_does_not_take_the_managers_list_for_its_own(location, tmp_path):
    manager = MockManager()

    def pull_after_a_fee_from(payer, path):
        with Ledger(path) as ledger:
            ledger.register("browser", owner="owner", manager=MANAGER, issuer=ISSUER)
            manager.add(event(payer=payer))
            Puller(ledger, [MANAGER], lambda _: manager).once()

    pull_after_a_fee_from("a", location)
    backup = shutil.copy(location, tmp_path / "backup")
    pull_after_a_fee_from("b", location)
    pull_after_a_fee_from("c", backup)
    assert manager.blocked["payers"] == ["a", "c"]
