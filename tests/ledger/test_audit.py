"""Each record is damaged in turn, behind the ledger's back, and the audit must say so."""

import pytest
import sqlalchemy as sa

from tests.ledger.feeds import ISSUER, MANAGER, event, raw_connection, settle
from tollhouse.ledger import Ledger, LedgerError, audit
from tollhouse.ledger.database import Session

OWNER, PAYER, GUEST = 1, 2, 3
SETTLEMENT, REFUND, BILL, INVOICE, PAID = 2, 3, 4, 5, 6


def entry(change, account, pocket, transaction=SETTLEMENT):
    return (
        f"UPDATE entries SET credits = credits + {change} "
        f"WHERE account_id = {account} AND pocket = {pocket} AND transaction_id = {transaction}"
    )


def account(change, number):
    return f"UPDATE accounts SET {change} WHERE id = {number}"


DAMAGE = [
    ([account("credit = credit + 1", PAYER)], "'payer': credit is 7,001, but its entries give"),
    ([account("earnings = earnings + 1", OWNER)], "'owner': earnings is"),
    ([account("net_fees = 0", OWNER)], "net fees is 0"),
    ([account("unfunded = 0", OWNER)], "unfunded is 0"),
    (["UPDATE house SET platform = platform + 1"], "the platform total is"),
    (["UPDATE house SET volume = 0"], "the total is 0"),
    ([entry(1, PAYER, 1)], "transaction 2 sums to 1"),
    # Credit is moved, with entries and balances that agree.
    (
        [
            entry(-5, PAYER, 1),
            entry(5, OWNER, 2),
            account("credit = credit - 5", PAYER),
            account("earnings = earnings + 5", OWNER),
        ],
        "'payer': balance is 6,995, but its fees and transfers give 7,000",
    ),
    # Held earnings are freed, likewise.
    (
        [
            entry(-5, OWNER, 3),
            entry(5, OWNER, 2),
            account("held = held - 5, earnings = earnings + 5", OWNER),
        ],
        "held is 420, but its payers' debts give 425",
    ),
    (["DELETE FROM entries WHERE transaction_id = 1"], "transaction 1 has no entries"),
    ([f"DELETE FROM transactions WHERE id = {BILL}"], "transaction 4 has entries but no record"),
    (["UPDATE fees SET credits = 1 WHERE credits = 3000"], "2 is not the sum of its fees"),
    ([f"DELETE FROM fees WHERE payer_id = {OWNER}"], "has lost or gained a fee"),
    ([f"UPDATE fees SET payer_id = {GUEST} WHERE credits = 3000"], "'guest': balance is"),
    (["DELETE FROM tools"], "name no registered tool"),
    ([f"UPDATE transactions SET account_id = {GUEST} WHERE id = {REFUND}"], "not match a fee"),
    ([f"UPDATE transactions SET closes = 1 WHERE id = {PAID}"], "does not match the one"),
    ([entry(-1, OWNER, 1, INVOICE), entry(1, OWNER, 2, INVOICE)], "other than earnings"),
    (["DELETE FROM debts"], "'guest': debt is 500"),
    ([f"DELETE FROM accounts WHERE id = {GUEST}"], "number 3 is used but does not exist"),
    (["UPDATE entries SET pocket = 9 WHERE pocket = 3"], "pocket 9"),
    (["UPDATE daily_balances SET change = change + 1"], "daily_balances differs"),
    (["UPDATE daily_balances SET first_transaction = 9"], "daily_balances differs"),
    ([f"DELETE FROM daily_spending WHERE payer_id = {GUEST}"], "daily_spending differs"),
    (["UPDATE daily_earnings SET day = day + 1"], "daily_earnings differs"),
    (["UPDATE daily_earnings SET refunds = 0"], "daily_earnings differs"),
    (["UPDATE daily_earnings SET usage = 'events=1'"], "is not that of its fees"),
    (["UPDATE api_keys SET spent = 5"], "spent is 5, but its fees give 0"),
]


@pytest.fixture
def history(location):
    with Ledger(location) as ledger:
        ledger.register("browser", owner="owner", manager=MANAGER, issuer=ISSUER)
        ledger.topup("payer", 10_000)
        ledger.create_api_key("payer", cap=100)
        settle(ledger, event(1, "owner"), event(3000), refunded := event(70), event(500, "guest"))
        ledger.refund(refunded["call_id"])
        ledger.bill("owner", 10)
        ledger.pay_invoice(ledger.invoice("owner", 100).transaction)
        settle(ledger, event(app="search"))
        yield ledger


def drop_triggers(connection):
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("DROP FUNCTION ledger_refuse_change CASCADE")
        return
    triggers = connection.exec_driver_sql("SELECT name FROM sqlite_master WHERE type = 'trigger'")
    for (name,) in triggers.all():
        connection.exec_driver_sql(f"DROP TRIGGER {name}")


def test_the_audit_finds_each_kind_of_damage(history, location):
    clean = history.audit()
    assert (clean.ok, clean.transactions, clean.fees, clean.accounts) == (True, 6, 4, 3)
    with raw_connection(location) as connection:
        drop_triggers(connection)
        for statements, expected in DAMAGE:
            with connection.begin_nested() as savepoint:
                for statement in statements:
                    assert connection.exec_driver_sql(statement).rowcount, statement
                found = audit.audit(Session(connection, None, 0))
                savepoint.rollback()
            assert not found.ok and expected in "\n".join(found.listed), statements
    assert history.audit().ok


def test_history_cannot_be_changed(history, location):
    statements = [
        f"UPDATE {table} SET credits = 1" for table in ("entries", "fees", "transactions")
    ]
    statements += ["UPDATE registrations SET owner_id = 2", "UPDATE tools SET name = 'x'"]
    statements += [f"DELETE FROM {t}" for t in ("entries", "fees", "transactions", "parked")]
    if "://" in location:
        statements.append("TRUNCATE entries")
    for statement in statements:
        with pytest.raises(sa.exc.DBAPIError, match="append-only"), raw_connection(location) as raw:
            raw.exec_driver_sql(statement)


def test_nothing_is_booked_on_damaged_debts(history, location):
    with raw_connection(location) as connection:
        connection.exec_driver_sql("DELETE FROM debts")
    with pytest.raises(LedgerError, match="damaged"):
        history.topup("guest", 1000)
    with raw_connection(location) as connection:
        connection.exec_driver_sql("DELETE FROM house")
    with pytest.raises(LedgerError, match="damaged"):
        history.audit()
