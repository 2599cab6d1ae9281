"""Month ends, pages of a statement, and the totals behind them."""

import base64
import csv
import io
import json
import random
from datetime import date

import pytest
import sqlalchemy as sa

from bench import ledger_history
from tests.ledger.feeds import ISSUER, MANAGER, NOW, OTHER_ISSUER, event, raw_connection, settle
from tests.ledger.schemas import create_schema
from tollhouse.ledger import KeyReused, Ledger, LedgerError, NotFound

DECEMBER = {"since": date(2026, 12, 1), "until": date(2026, 12, 31)}
JANUARY = {"since": date(2027, 1, 1), "until": date(2027, 1, 31)}
ACCOUNTS = ["owner", "rival", "payer"]


def days_ago(location, days):
    return Ledger(location, clock=lambda: NOW.timestamp() - days * 86_400)


def write_history(location, seed, *, metered=True):
    """The owners call each other, and the clock is now and then set back."""
    choose, now = random.Random(seed), NOW.timestamp() - 6 * 86_400
    with Ledger(location, clock=lambda: now) as ledger:
        for app, owner in (("browser", "owner"), ("search", "rival")):
            ledger.register(app, owner=owner, manager=MANAGER, issuer=ISSUER)
        for step in range(12):
            now += choose.choice([0, 1, 1, 2, -1]) * 86_400
            ledger.topup(ACCOUNTS[step % 3], choose.randint(1, 200))
            usage = {"events": step} if metered else None
            sold = event(50, app="search", usage=usage)
            calls = [
                event(choose.choice([1, 30]), payer, app=choose.choice(["browser", "search"]))
                for payer in choose.choices(ACCOUNTS, k=choose.randint(0, 9))
            ]
            settle(ledger, sold, *calls)
            if step % 4 == 0:
                ledger.refund(sold["call_id"])


def test_a_late_fee_has_one_date_and_leaves_december_as_it_was(ledger, location):
    def reports(period):
        page = ledger.statement_page("payer", **period)
        return (
            (page.opening, page.closing),
            [(line.time.date(), -line.credits) for line in page.lines if line.kind == "fee"],
            [(row.day, row.fees) for row in ledger.spending("payer", **period)],
            [(row.day, row.fees) for row in ledger.earnings(**period)],
            [(line.time.date(), line.credits) for line in ledger.statement("owner", **period)],
        )

    with days_ago(location, 2) as new_years_eve:
        new_years_eve.topup("payer", 1000)
        settle(new_years_eve, event(100, time="2026-12-31T11:00:00Z"))
    closed = reports(DECEMBER)
    settle(ledger, event(200, time="2026-12-31T23:59:59Z"))
    eve, today = date(2026, 12, 31), NOW.date()
    assert reports(DECEMBER) == closed == ((0, 900), *[[(eve, 100)]] * 3, [(eve, 85)])
    assert reports(JANUARY) == ((900, 700), *[[(today, 200)]] * 3, [(today, 170)])
    assert next(ledger.statement("payer", **JANUARY)).called.date() == eve


def paged(ledger, account, **options):
    pages = [ledger.statement_page(account, **options)]
    while pages[-1].next:
        pages.append(ledger.statement_page(account, cursor=pages[-1].next, **options))
    assert all(len(page.lines) == options["limit"] for page in pages[:-1])
    return [line for page in pages for line in page.lines]


def test_pages_of_any_size_and_order_give_the_same_lines(ledger, location):
    write_history(location, seed=1)
    for account in ACCOUNTS:
        december, january = (ledger.statement_page(account, **each) for each in (DECEMBER, JANUARY))
        assert december.closing == january.opening and december.lines and january.lines
        assert (december.opening, january.closing) == (0, ledger.balance(account).balance)
        for period, whole in ((DECEMBER, december), (JANUARY, january)):
            assert whole.lines[-1].balance == whole.closing
            for limit in (1, 4):
                assert paged(ledger, account, limit=limit, **period) == whole.lines
                backwards = paged(ledger, account, limit=limit, newest_first=True, **period)
                assert backwards == whole.lines[::-1]


def test_a_cursor_outlasts_new_fees_and_fits_no_other_statement(ledger):
    settle(ledger, event(1), event(2))
    cursor = ledger.statement_page("payer", limit=1).next
    settle(ledger, event(4))
    page = ledger.statement_page("payer", cursor=cursor)
    assert ([line.balance for line in page.lines], page.closing, page.next) == ([-3], -3, None)
    for account, options in [
        ("owner", {"cursor": cursor}),
        ("payer", {"cursor": cursor, "newest_first": True}),
        ("payer", {"cursor": cursor, **JANUARY}),
        *(("payer", {"cursor": text}) for text in ("", "é", "A", cursor[:-4], "W1tb" * 999)),
    ]:
        with pytest.raises(LedgerError, match="cursor"):
            ledger.statement_page(account, **options)


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_forged_cursor_cannot_make_a_page_read_the_whole_history(ledger, location, newest_first):
    def queries(cursor):
        made = []
        sa.event.listen(sa.Engine, "before_execute", count := lambda *_: made.append(1))
        try:
            ledger.statement_page("payer", cursor=cursor, **asked)
        finally:
            sa.event.remove(sa.Engine, "before_execute", count)
        return len(made)

    for days, count in ((3, 20), (2, 2), (1, 20)):
        with days_ago(location, days) as earlier:
            for _ in range(count):
                earlier.topup("payer", 1)
    eve = date(2026, 12, 31)
    asked = {"since": eve, "until": eve, "limit": 1, "newest_first": newest_first}
    honest = ledger.statement_page("payer", **asked).next
    fields = json.loads(base64.urlsafe_b64decode(honest + "=="))
    for shown in (None, [2**62 if newest_first else 0, 0]):
        forged = json.dumps([*fields[:3], 0, 2**62, 0, shown]).encode()
        assert queries(base64.urlsafe_b64encode(forged).decode()) <= queries(honest) + 3


def test_the_csv_has_both_balances_and_runs_no_formula(ledger):
    with pytest.raises(NotFound):
        ledger.statement_csv("payer")
    ledger.topup("payer", 9, note="=1+1")
    rows = csv.DictReader(io.StringIO("".join(ledger.statement_csv("payer"))))
    found = [(row["kind"], row["balance"], row["note"]) for row in rows]
    assert found == [("opening", "0", ""), ("topup", "9", "'=1+1"), ("closing", "9", "")]


def test_each_account_has_its_own_summary_and_invoices(ledger):
    ledger.set_default_overdraft(5)
    stranger = ledger.summary(ledger.account_of(OTHER_ISSUER, "owner"))
    assert (stranger.exists, stranger.spendable) == (False, 5)
    assert [ledger.topup("payer", 100, key="k").opened for _ in range(2)] == [True, False]
    with pytest.raises(KeyReused):
        ledger.topup("payer", 101, key="k")
    settle(ledger, event(200))
    ledger.invoice("owner", 10)
    owner = ledger.summary(ledger.account_of(ISSUER, "owner"))
    assert (owner.owner, owner.balance, owner.spendable) == (True, 160, 80)
    assert [len(list(ledger.invoices(each))) for each in ("owner", "payer")] == [1, 0]


@pytest.mark.parametrize("revision", ["0002", "0003"])
def test_a_migration_totals_the_days_as_settling_does(location, tmp_path, revision):
    """tests/released opens a ledger of the first schema."""
    source = str(tmp_path / "source.db")
    write_history(source, seed=2, metered=revision == "0003")
    with raw_connection(source) as new, raw_connection(location) as old:
        create_schema(old, revision)
        tables = sa.MetaData()
        tables.reflect(old, only=lambda name, _: name != "ledger_version")
        for table in tables.tables.values():
            if rows := new.execute(table.select()).mappings().all():
                if table.name in ("house", "revisions"):
                    old.execute(table.delete())
                old.execute(table.insert(), list(map(dict, rows)))

    def reports(place):
        with Ledger(place) as ledger:
            assert ledger.audit().listed == []
            pages = [ledger.statement_page(each, **JANUARY) for each in ACCOUNTS]
            return ledger.earnings(), ledger.spending("payer"), pages

    assert reports(location) == reports(source)


def test_the_benchmarks_history_passes_the_audit(location):
    ledger_history.write(location, 2000)
    with Ledger(location) as ledger:
        audit = ledger.audit()
    assert (audit.fees, audit.listed) == (2000, [])
