"""The tables as they are today; migrations/ builds them.

A settled page is one transaction, with one entry for each pocket that it moved, and `fees`
itemises it. So a fee costs one row and one random index insertion, which is for its call id.
There are no foreign keys, which PostgreSQL checks row by row: the audit checks the references.
Writers take turns, so they number new rows themselves, with no holes that could hide a deletion.
"""

import operator
from enum import IntEnum, StrEnum

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    UniqueConstraint,
)

REVISION = "0004"
VERSION_TABLE = "ledger_version"
# The platform's id in `entries` and `debts`. It has no row in `accounts`, so no name can reach it.
HOUSE = 0
# In a column's `info`: what an upsert makes of the old value and the new, if not just the new.
MERGE = "merge"


class Pocket(IntEnum):
    CREDIT = 1  # top-ups less spending; negative is debt
    EARNINGS = 2  # the owner's share of funded fees
    HELD = 3  # the owner's share of fees that their payers have yet to fund
    PLATFORM = 4  # the house's: its share of fees, and compute bills
    INVOICED = 5  # the house's: cash-outs issued and not yet paid or void
    OUTSIDE = 6  # the house's: cash paid out less cash paid in

    @property
    def column(self) -> str:
        return self.name.lower()


ACCOUNT_POCKETS = (Pocket.CREDIT, Pocket.EARNINGS, Pocket.HELD)
HOUSE_POCKETS = (Pocket.PLATFORM, Pocket.INVOICED, Pocket.OUTSIDE)


class Kind(StrEnum):
    SETTLEMENT = "settlement"
    TOPUP = "topup"
    REFUND = "refund"
    BILL = "bill"
    REVERSAL = "reversal"
    INVOICE = "invoice"
    PAID = "paid"
    VOID = "void"


metadata = MetaData()
# Only a column declared INTEGER is SQLite's own row key.
Id = BigInteger().with_variant(Integer(), "sqlite")


def _id() -> Column[int]:
    return Column("id", Id, primary_key=True, autoincrement=False)


def _integers(*names: str) -> list[Column[int]]:
    return [Column(name, BigInteger, nullable=False) for name in names]


def _keys(*names: str) -> list[Column[int]]:
    return [Column(name, BigInteger, primary_key=True, autoincrement=False) for name in names]


def _sums(*names: str) -> list[Column[int]]:
    return [Column(name, BigInteger, nullable=False, info={MERGE: operator.add}) for name in names]


def _texts(*names: str) -> list[Column[str]]:
    return [Column(name, Text, nullable=False) for name in names]


# History, which triggers keep from being changed. Times are Unix seconds.

transactions = Table(
    "transactions",
    metadata,
    _id(),
    *_integers("time", "credits"),
    *_texts("kind"),
    Column("account_id", BigInteger, index=True),
    Column("key", Text, unique=True),
    Column("call_id", LargeBinary, unique=True),  # the fee refunded
    Column("closes", BigInteger, unique=True),  # the invoice ended or the transaction reversed
    Column("note", Text),
)

entries = Table(
    "entries",
    metadata,
    Column("account_id", BigInteger, primary_key=True),
    Column("transaction_id", BigInteger, primary_key=True),
    Column("pocket", SmallInteger, primary_key=True),
    *_integers("credits"),
    sqlite_with_rowid=False,
)

fees = Table(
    "fees",
    metadata,
    Column("transaction_id", BigInteger, primary_key=True),
    Column("payer_id", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("call_id", LargeBinary, nullable=False, unique=True),
    *_integers("tool_id", "credits"),
    Column("time", BigInteger),  # the manager's, if it gave one
    Column("usage", Text),  # of a metered price, as `X-Billing-Usage` has it
    Column("api_key", Text),  # the id that the manager gave, which need not be a key of the payer's
    sqlite_with_rowid=False,
)

# The latest row for a manager and an app is in force.
registrations = Table(
    "registrations",
    metadata,
    _id(),
    *_texts("manager", "app", "issuer"),
    *_integers("owner_id", "time"),
    Column("qualified", Boolean, nullable=False),
)

tools = Table(
    "tools",
    metadata,
    _id(),
    *_integers("registration_id"),
    *_texts("name", "image_digest"),
    UniqueConstraint("registration_id", "name", "image_digest"),
)

incidents = Table(
    "incidents",
    metadata,
    _id(),
    *_texts("manager", "epoch", "kind", "detail"),
    *_integers("time", "missing"),
)

# Running totals, which the audit recomputes from the history.

house = Table(
    "house",
    metadata,
    _id(),
    *_integers("platform", "invoiced", "outside", "volume", "last_transaction"),
    *_integers("default_overdraft"),
    *_integers("overdrawn"),  # how many accounts are past their limit
    *_integers("blocking_changed"),  # the last change that may alter a list of blocked payers
)

accounts = Table(
    "accounts",
    metadata,
    _id(),
    Column("name", Text, nullable=False, unique=True),
    *_integers("credit", "earnings", "held", "net_fees", "unfunded"),
    Column("overdraft", BigInteger),  # if it has one of its own
    Column("changed", BigInteger, nullable=False, index=True),
)

# Whom each negative credit is owed to. A payer's debts are repaid in order of position.
debts = Table(
    "debts",
    metadata,
    Column("payer_id", BigInteger, primary_key=True),
    Column("creditor_id", BigInteger, primary_key=True),
    *_integers("position", "credits"),
    sqlite_with_rowid=False,
)

# Totals by the day of booking, in days since 1970. Owners' own calls are left out.

daily_balances = Table(
    "daily_balances",
    metadata,
    *_keys("account_id", "day"),
    *_sums("change"),
    Column("first_transaction", BigInteger, nullable=False, info={MERGE: lambda old, _: old}),
    *_integers("last_transaction"),
    sqlite_with_rowid=False,
)

daily_spending = Table(
    "daily_spending",
    metadata,
    *_keys("payer_id", "day", "tool_id"),
    *_sums("calls", "fees", "refunds"),
    sqlite_with_rowid=False,
)

daily_earnings = Table(
    "daily_earnings",
    metadata,
    *_keys("tool_id", "day"),
    *_sums("calls", "fees", "refunds"),
    Column("usage", Text),
    sqlite_with_rowid=False,
)

# A revoked key stays, so that a manager that was away still hears of it.
api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    *_texts("hash"),
    *_integers("account_id", "cap", "spent", "created", "expires"),
    Column("revoked", BigInteger),
    Column("name", Text),
    Column("apps", Text),  # a JSON list
    Column("changed", BigInteger, nullable=False, index=True),
    Index("ix_api_keys_account", "account_id", "created"),
)

# The puller's state.

parked = Table(
    "parked",
    metadata,
    _id(),
    Column("fingerprint", LargeBinary, nullable=False, unique=True),
    *_texts("manager", "event", "reason", "detail"),
    Column("state", Text, nullable=False, index=True),
    *_integers("time"),
    Column("reserved", Boolean, nullable=False),  # it is counted in `reserves`
)

reserves = Table(
    "reserves",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("manager", "issuer", "subject")),
    *_texts("credits"),  # in digits, since no limit applies to what is parked
    *_integers("changed"),
    Index("ix_reserves_changed", "manager", "issuer", "changed"),
)

# The part of each reserve that names an API key.
key_reserves = Table(
    "key_reserves",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("api_key", "manager", "issuer", "subject")),
    *_texts("credits"),
)

# The last `changed` that each write gave out, with a random mark.
revisions = Table("revisions", metadata, _id(), *_texts("mark"))

cursors = Table(
    "cursors",
    metadata,
    Column("manager", Text, primary_key=True),
    Column("epoch", Text, primary_key=True),
    *_integers("seq"),
)

blocklists = Table(
    "blocklists",
    metadata,
    Column("manager", Text, primary_key=True),
    *_integers("version"),
    Column("digest", LargeBinary, nullable=False),
    *_integers("read_at"),  # the house's `blocking_changed` at the time
    *_integers("payers", "omitted"),
)
