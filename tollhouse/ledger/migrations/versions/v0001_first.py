"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

HISTORY = ("transactions", "entries", "fees", "registrations", "tools", "incidents")


def _id() -> sa.Column[int]:
    kind = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    return sa.Column("id", kind, primary_key=True, autoincrement=False)


def _required(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def upgrade() -> None:
    _create_history()
    _create_totals()
    _create_puller_state()
    _protect_history()


def _create_history() -> None:
    op.create_table(
        "transactions",
        _id(),
        *_required(sa.BigInteger, "time credits"),
        *_required(sa.Text, "kind"),
        sa.Column("account_id", sa.BigInteger, index=True),
        sa.Column("key", sa.Text, unique=True),
        sa.Column("call_id", sa.LargeBinary, unique=True),
        sa.Column("closes", sa.BigInteger, unique=True),
        sa.Column("note", sa.Text),
    )
    op.create_table(
        "entries",
        *_required(sa.BigInteger, "account_id transaction_id"),
        *_required(sa.SmallInteger, "pocket"),
        *_required(sa.BigInteger, "credits"),
        sa.PrimaryKeyConstraint("account_id", "transaction_id", "pocket"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "fees",
        *_required(sa.BigInteger, "transaction_id payer_id"),
        *_required(sa.Integer, "position"),
        *_required(sa.LargeBinary, "call_id"),
        *_required(sa.BigInteger, "tool_id credits"),
        sa.Column("time", sa.BigInteger),
        sa.PrimaryKeyConstraint("transaction_id", "payer_id", "position"),
        sa.UniqueConstraint("call_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "registrations",
        _id(),
        *_required(sa.Text, "manager app issuer"),
        *_required(sa.BigInteger, "owner_id time"),
        *_required(sa.Boolean, "qualified"),
    )
    op.create_table(
        "tools",
        _id(),
        *_required(sa.BigInteger, "registration_id"),
        *_required(sa.Text, "name image_digest"),
        sa.UniqueConstraint("registration_id", "name", "image_digest"),
    )
    op.create_table(
        "incidents",
        _id(),
        *_required(sa.Text, "manager epoch kind detail"),
        *_required(sa.BigInteger, "time missing"),
    )


def _create_totals() -> None:
    totals = _required(sa.BigInteger, "platform invoiced outside volume last_transaction")
    house = op.create_table("house", _id(), *totals)
    op.bulk_insert(house, [dict.fromkeys(house.c.keys(), 0)])
    op.create_table(
        "accounts",
        _id(),
        sa.Column("name", sa.Text, nullable=False, unique=True),
        *_required(sa.BigInteger, "credit earnings held net_fees unfunded overdraft"),
    )
    op.create_table(
        "debts",
        *_required(sa.BigInteger, "payer_id creditor_id position credits"),
        sa.PrimaryKeyConstraint("payer_id", "creditor_id"),
        sqlite_with_rowid=False,
    )


def _create_puller_state() -> None:
    op.create_table(
        "parked",
        _id(),
        sa.Column("fingerprint", sa.LargeBinary, nullable=False, unique=True),
        *_required(sa.Text, "manager event reason detail"),
        sa.Column("state", sa.Text, nullable=False, index=True),
        *_required(sa.BigInteger, "time"),
    )
    op.create_table(
        "cursors",
        *_required(sa.Text, "manager epoch"),
        *_required(sa.BigInteger, "seq"),
        sa.PrimaryKeyConstraint("manager", "epoch"),
    )
    op.create_table(
        "blocklists",
        sa.Column("manager", sa.Text, primary_key=True),
        *_required(sa.BigInteger, "version"),
        *_required(sa.LargeBinary, "digest"),
    )


def _protect_history() -> None:
    forbidden = dict.fromkeys(HISTORY, ("UPDATE", "DELETE")) | {"parked": ("DELETE",)}
    message = "'the ledger is append-only'"
    if op.get_bind().dialect.name == "sqlite":
        for table, actions in forbidden.items():
            for action in actions:
                op.execute(
                    f"CREATE TRIGGER {table}_no_{action.lower()} BEFORE {action} ON {table} "
                    f"BEGIN SELECT RAISE(ABORT, {message}); END"
                )
        return
    op.execute(
        "CREATE FUNCTION ledger_refuse_change() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN RAISE EXCEPTION {message}; END $$"
    )
    for table, actions in forbidden.items():
        op.execute(
            f"CREATE TRIGGER {table}_no_change BEFORE {' OR '.join(actions)} OR TRUNCATE "
            f"ON {table} EXECUTE FUNCTION ledger_refuse_change()"
        )
