"""Adds API keys, and the daily totals from which reports are read."""

from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

PAID_FEES = """
    JOIN tools ON tools.id = fees.tool_id
    JOIN registrations ON registrations.id = tools.registration_id
    WHERE fees.payer_id <> registrations.owner_id
"""


def _required(kind: Any, names: str, *, key: bool = False) -> list[sa.Column[Any]]:
    return [
        sa.Column(name, kind, nullable=False, primary_key=key, autoincrement=False)
        for name in names.split()
    ]


def upgrade() -> None:
    _create_keys()
    for table, key, totals, more in (
        ("daily_balances", "account_id day", "change first_transaction last_transaction", []),
        ("daily_spending", "payer_id day tool_id", "calls fees refunds", []),
        ("daily_earnings", "tool_id day", "calls fees refunds", [sa.Column("usage", sa.Text)]),
    ):
        columns = *_required(sa.BigInteger, key, key=True), *_required(sa.BigInteger, totals)
        op.create_table(table, *columns, *more, sqlite_with_rowid=False)
    if op.get_bind().dialect.name == "postgresql":
        op.execute("SET LOCAL enable_seqscan = on")  # unlike other writers, this reads everything
    _total_days()
    _total_usage()


def _create_keys() -> None:
    op.add_column("fees", sa.Column("api_key", sa.Text))
    op.create_table(
        "api_keys",
        *_required(sa.Text, "id", key=True),
        *_required(sa.Text, "hash"),
        *_required(sa.BigInteger, "account_id cap spent created expires"),
        sa.Column("revoked", sa.BigInteger),
        sa.Column("name", sa.Text),
        sa.Column("apps", sa.Text),
        sa.Column("changed", sa.BigInteger, nullable=False, index=True),
    )
    op.create_index("ix_api_keys_account", "api_keys", ["account_id", "created"])
    op.create_table(
        "key_reserves",
        *_required(sa.Text, "api_key manager issuer subject", key=True),
        *_required(sa.Text, "credits"),
    )


def _total_days() -> None:
    op.execute("""
        INSERT INTO daily_balances
        SELECT entries.account_id, time / 86400, sum(entries.credits), min(id), max(id)
        FROM entries JOIN transactions ON transactions.id = entries.transaction_id
        WHERE entries.account_id <> 0
        GROUP BY 1, 2
    """)
    op.execute(f"""
        INSERT INTO daily_spending
        SELECT payer_id, day, tool_id, sum(calls), sum(paid), sum(refunded) FROM (
            SELECT payer_id, transactions.time / 86400 AS day, tool_id,
                1 AS calls, fees.credits AS paid, 0 AS refunded
            FROM fees JOIN transactions ON transactions.id = fees.transaction_id {PAID_FEES}
            UNION ALL
            SELECT payer_id, transactions.time / 86400, tool_id, 0, 0, fees.credits
            FROM transactions JOIN fees ON fees.call_id = transactions.call_id
        ) AS items
        GROUP BY 1, 2, 3
    """)
    op.execute("""
        INSERT INTO daily_earnings (tool_id, day, calls, fees, refunds)
        SELECT tool_id, day, sum(calls), sum(fees), sum(refunds) FROM daily_spending GROUP BY 1, 2
    """)


def _total_usage() -> None:
    connection = op.get_bind()
    metered = sa.text(f"""
        SELECT tool_id, transactions.time / 86400, usage
        FROM fees JOIN transactions ON transactions.id = fees.transaction_id {PAID_FEES}
        AND usage IS NOT NULL
    """)
    totals: defaultdict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    for tool, day, usage in connection.execute(metered, execution_options={"yield_per": 5000}):
        for unit, count in (each.split("=") for each in usage.split(", ")):
            totals[tool, day][unit] += int(count)
    rows = [
        {"tool": tool, "day": day, "usage": ", ".join(f"{u}={n}" for u, n in counts.items())}
        for (tool, day), counts in totals.items()
    ]
    if rows:
        update = "UPDATE daily_earnings SET usage = :usage WHERE tool_id = :tool AND day = :day"
        connection.execute(sa.text(update), rows)
