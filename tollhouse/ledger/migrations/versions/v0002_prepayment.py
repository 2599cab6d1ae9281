"""Numbers the changes that managers are sent, and adds the default overdraft."""

import json
import secrets
from collections import Counter

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _number_accounts()
    _add_totals()
    last_account = op.get_bind().scalar(sa.text("SELECT coalesce(max(id), 0) FROM accounts"))
    last = _reserve_parked_fees(after=last_account)
    key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    revisions = op.create_table(
        "revisions",
        sa.Column("id", key, primary_key=True, autoincrement=False),
        sa.Column("mark", sa.Text, nullable=False),
    )
    op.bulk_insert(revisions, [{"id": last, "mark": secrets.token_hex(8)}])


def _number_accounts() -> None:
    op.add_column("accounts", sa.Column("changed", sa.BigInteger))
    with op.batch_alter_table("accounts") as accounts:
        accounts.alter_column("overdraft", nullable=True)
    op.execute("UPDATE accounts SET changed = id, overdraft = nullif(overdraft, 0)")
    # With no default, so that an earlier release that is still running can change no balance.
    with op.batch_alter_table("accounts") as accounts:
        accounts.alter_column("changed", nullable=False)
    op.create_index("ix_accounts_changed", "accounts", ["changed"])


def _add_totals() -> None:
    for table, names, start in (
        ("house", "default_overdraft overdrawn blocking_changed", "0"),
        ("blocklists", "read_at payers omitted", "-1"),
    ):
        for name in names.split():
            op.add_column(
                table, sa.Column(name, sa.BigInteger, nullable=False, server_default=start)
            )
    op.execute(
        "UPDATE house SET overdrawn ="
        " (SELECT count(*) FROM accounts WHERE credit < -coalesce(overdraft, 0))"
    )


def _reserve_parked_fees(after: int) -> int:
    """Returns the last change's number."""
    op.add_column(
        "parked", sa.Column("reserved", sa.Boolean, nullable=False, server_default=sa.false())
    )
    reserves = op.create_table(
        "reserves",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("manager", "issuer", "subject")),
        sa.Column("credits", sa.Text, nullable=False),
        sa.Column("changed", sa.BigInteger, nullable=False),
    )
    op.create_index("ix_reserves_changed", "reserves", ["manager", "issuer", "changed"])
    connection = op.get_bind()
    waiting = sa.text(
        "SELECT id, manager, event FROM parked"
        " WHERE state = 'parked' AND reason NOT IN ('malformed', 'conflict')"
    )
    settled = sa.text("SELECT 1 FROM fees WHERE call_id = :call")
    totals: Counter[tuple[str, str, str]] = Counter()
    reserved = []
    for number, manager, event in connection.execute(
        waiting, execution_options={"yield_per": 5000}
    ):
        fee = json.loads(event)
        call, subject = bytes.fromhex(fee["call_id"]), fee["caller_sub"]
        if len(subject.encode()) <= 255 and not connection.scalar(settled, {"call": call}):
            totals[manager, fee.get("issuer", ""), subject] += fee["credits"]
            reserved.append({"id": number})
    if reserved:
        connection.execute(sa.text("UPDATE parked SET reserved = true WHERE id = :id"), reserved)
        rows = [
            dict(zip(reserves.c.keys(), (*payer, str(credits), number), strict=True))
            for number, (payer, credits) in enumerate(totals.items(), after + 1)
        ]
        op.bulk_insert(reserves, rows)
    return after + len(totals)
