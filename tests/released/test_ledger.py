"""The release's ledger opens whole, in each database, and its books go on."""

import json
import shutil

import psycopg
import pytest

from tests.released.release import SAID, STORED, run, upgrade, without_additions
from tollhouse.ledger import Ledger, read_page
from tollhouse.wire.balances import Copy

MANAGER = "https://manager.example"


@pytest.fixture
def books(location):
    """Runs a `ledger` command on the release's ledger. Whatever a test does, it must audit."""
    if location.startswith("postgresql://"):
        with psycopg.connect(location) as connection:
            connection.execute((STORED / "ledger.sql").read_bytes())
    else:
        shutil.copyfile(STORED / "ledger.db", location)

    def books(*arguments):
        return json.loads(run("ledger", "--db", location, *arguments, "--json"))

    yield books
    assert books("audit")["ok"] is True


def test_every_report_says_what_it_said(books):
    accounts = {"payer": 994_991, "developer": 11_157, "debtor": -5000, "regular": -5000}
    balances = books("balances")
    assert (balances["accounts"], balances["platform"]) == (accounts, 2352)
    today = {report: books(*report.split()) for report in SAID["reports"]}
    assert without_additions(today, SAID["reports"]) == SAID["reports"]


def test_what_was_done_once_is_not_done_again(books, location):
    before = books("balances")
    [refund] = [line for line in SAID["reports"]["statement payer"] if line["kind"] == "refund"]
    with Ledger(location) as ledger:
        topup = ledger.topup("payer", 1_000_000, key="order-1042", note="by card")
        assert (topup.repeated, topup.transaction) == (True, 1)
        again = ledger.refund(refund["call_id"])
        assert (again.repeated, again.transaction) == (True, refund["transaction"])
    assert books("balances") == before


def test_a_debt_is_still_owed_to_the_same_owner(books, location):
    with Ledger(location) as ledger:
        blocked = ledger.blocklist(MANAGER)
        assert (blocked.version, blocked.payers) == (SAID["blocked"]["version"], ["debtor"])
        ledger.topup("debtor", 5000)
        developer = ledger.balance("developer")
        assert (developer.earnings, developer.held) == (2657 + 4250, 8500 - 4250)
        freed = ledger.blocklist(MANAGER)
        assert freed.payers == [] and freed.version > blocked.version


def test_the_parked_event_can_still_settle(books, location):
    with Ledger(location) as ledger:
        ledger.register("paused", owner="newcomer", manager=MANAGER, issuer=SAID["issuer"])
    assert books("retry") == {"settled": 1, "parked": 0}
    assert books("balances")["accounts"]["newcomer"] == 4250


def test_managers_are_sent_its_balances_less_its_parked_fee(books, location):
    def figures(ledger):
        copy = Copy("version", SAID["issuer"], "epoch", 0, None, False, 0)
        return ledger.next_update(MANAGER, copy).spendable

    with Ledger(location) as ledger:
        expected = {"payer": 989_991, "developer": 2657, "debtor": -5000, "regular": 5000}
        assert (figures(ledger), ledger.overdrawn_count()) == (expected, 1)
        ledger.dismiss([each.id for each in ledger.parked()])
        ledger.set_default_overdraft(9)
        assert figures(ledger) == {
            "payer": 995_000,
            "developer": 2666,
            "debtor": -4991,
            "regular": 5000,
        }


def test_settling_goes_on_from_the_releases_fee_store(books, location, deploy):
    page = read_page(upgrade(deploy).admin("GET", "/api/v1/api-fees").body)
    with Ledger(location) as ledger:
        result = ledger.settle(MANAGER, page)
        assert (result.settled, result.duplicates) == (4, 1)
        assert (result.parked, result.incidents) == ([], [])
        assert ledger.balance("payer").credit == 994_991 - 4 * 5000
