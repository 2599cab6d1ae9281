"""A year of fees, written in bulk to a ledger of schema 3, which the migration then totals."""

import sqlalchemy as sa

from tests.ledger.feeds import ISSUER, MANAGER, raw_connection
from tests.ledger.schemas import create_schema

START = 1_767_225_600  # 1 January 2026
YEAR = 365 * 86_400
PAYERS, OWNERS, TOOLS = 1000, 10, 50
PRICE, TOPUP = 5000, 10**12
LAST_PAGE = 50_000  # fees, as many as one settlement can hold
PAGE = 100  # fees in each of the others
# Account 1 owns 41 tools, and account 11 pays four fifths of the fees.
BIG_OWNER, BIG_PAYER, SMALL_PAYER = "account-1", "account-11", "account-500"


def _numbers(count: int) -> str:
    return (
        "(WITH RECURSIVE counted(n) AS (SELECT CAST(0 AS bigint) UNION ALL SELECT n + 1"
        f" FROM counted WHERE n < {count - 1}) SELECT n FROM counted) AS numbers"
    )


def _statements(fees: int, *, sqlite: bool) -> list[str]:
    usual = fees - min(LAST_PAGE, fees // 2) // PAGE * PAGE
    pages, payer = usual // PAGE + 1, OWNERS + 1
    call = "CAST(printf('%016d', n) AS blob)" if sqlite else "int8send(0) || int8send(n)"
    return [
        f"""INSERT INTO accounts (id, name, credit, earnings, held, net_fees, unfunded, changed)
            SELECT n + 1, 'account-' || (n + 1), 0, 0, 0, 0, 0, 0
            FROM {_numbers(OWNERS + PAYERS)}""",
        f"""INSERT INTO registrations SELECT n + 1, '{MANAGER}', 'app-' || n, '{ISSUER}', n + 1,
            {START}, false FROM {_numbers(OWNERS)}""",
        f"""INSERT INTO tools SELECT n + 1, CASE WHEN n < {OWNERS} THEN n + 1 ELSE 1 END,
            'tool-' || n, '' FROM {_numbers(TOOLS)}""",
        f"""INSERT INTO transactions (id, time, credits, kind, account_id)
            SELECT n + 1, {START}, {TOPUP}, 'topup', n + {payer} FROM {_numbers(PAYERS)}""",
        "INSERT INTO entries SELECT account_id, id, 1, credits FROM transactions",
        "INSERT INTO entries SELECT 0, id, 6, -credits FROM transactions",
        f"""INSERT INTO fees (transaction_id, payer_id, position, call_id, tool_id, credits, usage)
            SELECT {PAYERS} + CASE WHEN n < {usual} THEN n / {PAGE} + 1 ELSE {pages} END,
                {payer} + CASE WHEN n % 5 = 0 THEN n / 5 % 997 + 1 ELSE 0 END,
                CASE WHEN n < {usual} THEN n % {PAGE} ELSE n - {usual} END,
                {call}, n / 7 % {TOOLS} + 1, {PRICE},
                CASE WHEN n / 7 % 10 = 0 THEN 'input_tokens=12, output_tokens=40' END
            FROM {_numbers(fees)} ORDER BY 1, 2, 3""",
        f"""INSERT INTO transactions (id, time, credits, kind)
            SELECT transaction_id, {START} + (transaction_id - {PAYERS}) * {YEAR - 1} / {pages},
                sum(credits), 'settlement' FROM fees GROUP BY transaction_id""",
        "INSERT INTO entries SELECT payer_id, transaction_id, 1, -sum(credits) FROM fees"
        " GROUP BY transaction_id, payer_id",
        """INSERT INTO entries SELECT registration_id, transaction_id, 2, sum(credits) * 85 / 100
            FROM fees JOIN tools ON tools.id = tool_id GROUP BY 2, 1""",
        "INSERT INTO entries SELECT 0, id, 4, credits * 15 / 100 FROM transactions"
        " WHERE kind = 'settlement'",
        f"UPDATE accounts SET credit = {_pocket('accounts.id', 1)},"
        f" earnings = {_pocket('accounts.id', 2)}",
        "UPDATE accounts SET net_fees = earnings * 100 / 85",
        f"""UPDATE house SET platform = {_pocket("0", 4)}, outside = {_pocket("0", 6)},
            volume = (SELECT sum(credits) FROM transactions),
            last_transaction = {PAYERS + pages}""",
    ]


def _pocket(account: str, pocket: int) -> str:
    theirs = f"account_id = {account} AND pocket = {pocket}"
    return f"(SELECT coalesce(sum(credits), 0) FROM entries WHERE {theirs})"


def write(location: str, fees: int) -> None:
    """`fees` is a multiple of 100."""
    sqlite = "://" not in location
    with raw_connection(location) as connection:
        if sqlite:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
        create_schema(connection, "0003")
        for statement in _statements(fees, sqlite=sqlite):
            connection.execute(sa.text(statement))
