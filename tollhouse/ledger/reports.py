"""Balances and invoices."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger import overdrafts, registry
from tollhouse.ledger.books import find_account
from tollhouse.ledger.database import Session
from tollhouse.ledger.errors import NotFound
from tollhouse.ledger.periods import moment
from tollhouse.ledger.schema import Kind, accounts, house, transactions


@dataclass(frozen=True, slots=True)
class Balance:
    account: str
    balance: int  # credit + earnings + held
    credit: int
    earnings: int  # can be spent, offset or cashed out
    held: int  # earned from fees that their payers have not funded
    overdraft: int
    blocked: bool


@dataclass(frozen=True, slots=True)
class Balances:
    details: list[Balance]
    platform: int

    @property
    def accounts(self) -> dict[str, int]:
        return {each.account: each.balance for each in self.details}


@dataclass(frozen=True, slots=True)
class Summary(Balance):
    spendable: int  # credit + earnings + overdraft
    exists: bool
    owner: bool  # it has, or had, an app


@dataclass(frozen=True, slots=True)
class Invoice:
    invoice: int
    account: str
    credits: int
    state: str  # issued, paid or void
    issued: datetime
    closed: datetime | None
    note: str | None


def _balance(row: Any, default_overdraft: int) -> Balance:
    _, name, credit, earnings, held, _, _, own_overdraft, _ = row
    overdraft = overdrafts.limit(own_overdraft, default_overdraft)
    total = credit + earnings + held
    return Balance(name, total, credit, earnings, held, overdraft, credit < -overdraft)


def balance(session: Session, name: str) -> Balance:
    return _balance(find_account(session, name), overdrafts.default(session))


def summary(session: Session, name: str) -> Summary:
    default = overdrafts.default(session)
    try:
        row = find_account(session, name)
    except NotFound:
        return Summary(name, 0, 0, 0, 0, default, False, default, exists=False, owner=False)
    found = _balance(row, default)
    spendable = found.credit + found.earnings + found.overdraft
    owner = registry.has_owned_an_app(session, row.id)
    return Summary(**asdict(found), spendable=spendable, exists=True, owner=owner)


def balances(session: Session) -> Balances:
    default = overdrafts.default(session)
    found = (_balance(row, default) for row in session.stream(accounts.select()))
    details = sorted(found, key=lambda each: each.account)
    return Balances(details, session.execute(sa.select(house.c.platform)).scalar_one())


def invoices(session: Session, account: str | None) -> Iterator[Invoice]:
    issue, close = transactions.c, transactions.alias()
    query = (
        sa.select(
            *issue["id", "credits", "time", "note"], accounts.c.name, *close.c["kind", "time"]
        )
        .select_from(transactions)
        .join(accounts, accounts.c.id == issue.account_id)
        .outerjoin(close, close.c.closes == issue.id)
        .where(issue.kind == Kind.INVOICE)
        .order_by(issue.id)
    )
    if account is not None:
        query = query.where(issue.account_id == find_account(session, account).id)
    for number, credits, issued, note, name, state, closed in session.stream(query):
        ended = None if closed is None else moment(closed)
        yield Invoice(number, name, credits, state or "issued", moment(issued), ended, note)
