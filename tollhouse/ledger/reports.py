"""Balances, statements, earnings and invoices. Each reads one snapshot."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger import overdrafts
from tollhouse.ledger.books import find_account
from tollhouse.ledger.database import Session
from tollhouse.ledger.errors import LedgerError
from tollhouse.ledger.money import owner_share
from tollhouse.ledger.schema import (
    Kind,
    accounts,
    entries,
    fees,
    house,
    registrations,
    tools,
    transactions,
)
from tollhouse.wire.price import Usage, usage_in

GROUPINGS = ("app", "tool", "day")
_DAY = 86_400
_SETTLED = sa.select(transactions.c.time).where(transactions.c.id == fees.c.transaction_id)
_CALLED = sa.func.coalesce(fees.c.time, _SETTLED.scalar_subquery())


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
class Line:
    transaction: int
    time: datetime
    kind: str
    credits: int
    balance: int
    app: str | None = None
    tool: str | None = None
    call_id: str | None = None
    note: str | None = None
    usage: Usage | None = None  # of a metered fee


@dataclass(frozen=True, slots=True)
class Earnings:
    owner: str
    manager: str | None
    app: str | None
    tool: str | None
    day: date | None
    calls: int  # paid ones
    fees: int
    refunds: int
    earnings: int
    platform: int
    usage: Usage | None = None  # of the metered calls, refunded or not


@dataclass(frozen=True, slots=True)
class Invoice:
    invoice: int
    account: str
    credits: int
    state: str  # issued, paid or void
    issued: datetime
    closed: datetime | None
    note: str | None


def _time(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def within(day: date, since: date | None, until: date | None) -> bool:
    return (since or day) <= day <= (until or day)


def _balance(row: Any, default_overdraft: int) -> Balance:
    _, name, credit, earnings, held, _, _, own_overdraft, _ = row
    overdraft = overdrafts.limit(own_overdraft, default_overdraft)
    total = credit + earnings + held
    return Balance(name, total, credit, earnings, held, overdraft, credit < -overdraft)


def balance(session: Session, name: str) -> Balance:
    return _balance(find_account(session, name), overdrafts.default(session))


def balances(session: Session) -> Balances:
    default = overdrafts.default(session)
    found = (_balance(row, default) for row in session.stream(accounts.select()))
    details = sorted(found, key=lambda each: each.account)
    return Balances(details, session.execute(sa.select(house.c.platform)).scalar_one())


def statement(session: Session, account_id: int) -> Iterator[Line]:
    """Every fee that the account paid, and every other change to its balance, as booked."""
    moved = (
        sa.select(entries.c.transaction_id, sa.func.sum(entries.c.credits).label("change"))
        .where(entries.c.account_id == account_id)
        .group_by(entries.c.transaction_id)
        .subquery()
    )
    paid = (fees.c.transaction_id == moved.c.transaction_id) & (fees.c.payer_id == account_id)
    query = (
        sa.select(
            transactions,
            moved.c.change,
            fees.c.usage,
            fees.c.call_id.label("call"),
            fees.c.credits.label("fee"),
            fees.c.time.label("called"),
            tools.c.name,
            registrations.c.app,
            registrations.c.owner_id,
        )
        .select_from(moved)
        .join(transactions, transactions.c.id == moved.c.transaction_id)
        .outerjoin(fees, paid)
        .outerjoin(tools, tools.c.id == fees.c.tool_id)
        .outerjoin(registrations, registrations.c.id == tools.c.registration_id)
        .order_by(moved.c.transaction_id, fees.c.position)
    )
    running = 0
    for number, rows in groupby(session.stream(query), key=lambda row: row[0]):
        opening = running
        for row in rows:
            *_, counts, call, fee, called, tool, app, owner_id = row
            if call is not None:
                kind, credits = ("own_call", 0) if owner_id == account_id else ("fee", -fee)
                running += credits
                time = _time(row.time if called is None else called)
                usage = usage_in(counts) if counts else None
                yield Line(number, time, kind, credits, running, app, tool, call.hex(), None, usage)
        rest = opening + int(row.change) - running
        running += rest
        time, refunded = _time(row.time), row.call_id and row.call_id.hex()
        if row.account_id == account_id:
            yield Line(number, time, row.kind, rest, running, call_id=refunded, note=row.note)
        elif rest:
            kind = "earnings" if row.kind == Kind.SETTLEMENT else "earnings_refunded"
            yield Line(number, time, kind, rest, running, call_id=refunded)


def earnings(
    session: Session, by: Sequence[str], owner: str | None, since: date | None, until: date | None
) -> list[Earnings]:
    """The rounding is carried from day to day, so an owner's rows add up to what they earned."""
    if unknown := [each for each in by if each not in GROUPINGS]:
        raise LedgerError(f"earnings can be grouped by app, tool and day, not {unknown[0]!r}")
    owner_id = None if owner is None else find_account(session, owner).id
    described = (
        sa.select(tools, *registrations.c["manager", "app"], accounts.c.name.label("owner"))
        .join(registrations, registrations.c.id == tools.c.registration_id)
        .join(accounts, accounts.c.id == registrations.c.owner_id)
    )
    tool_by_id = {tool.id: tool for tool in session.execute(described)}
    net: Counter[str] = Counter()
    groups: dict[tuple[Any, ...], Counter[str]] = {}
    usages: dict[tuple[Any, ...], Counter[str]] = {}
    daily_usage = _daily_usage(session, owner_id)
    for days, tool_id, refunded, calls, credits in _daily_totals(session, owner_id):
        tool, day = tool_by_id[tool_id], _time(days * _DAY).date()
        before = owner_share(net[tool.owner])
        net[tool.owner] += -credits if refunded else credits
        if within(day, since, until):
            app = (tool.manager, tool.app) if "app" in by or "tool" in by else (None, None)
            name = tool.name if "tool" in by else None
            key = (tool.owner, *app, name, day if "day" in by else None)
            group = groups.setdefault(key, Counter())
            group.update({"refunds": credits} if refunded else {"fees": credits, "calls": calls})
            group["earnings"] += owner_share(net[tool.owner]) - before
            if usage := daily_usage.pop((days, tool_id), None):
                usages.setdefault(key, Counter()).update(usage)
    return [_earnings(key, groups[key], usages.get(key)) for key in sorted(groups)]


def _earnings(key: tuple[Any, ...], group: Counter[str], usage: Counter[str] | None) -> Earnings:
    calls, paid, refunds, earned = (group[n] for n in ("calls", "fees", "refunds", "earnings"))
    owner, manager, app, tool, day = key
    sums = calls, paid, refunds, earned, paid - refunds - earned
    return Earnings(owner, manager, app, tool, day, *sums, dict(usage) if usage else None)


def _by_day(
    source: Any, time: Any, owner_id: int | None, *columns: Any
) -> sa.Select[*tuple[Any, ...]]:
    """The day and tool id of the fees that were paid, and then these columns."""
    query = (
        sa.select((time // _DAY).label("day"), fees.c.tool_id, *columns)
        .select_from(source)
        .join(tools, tools.c.id == fees.c.tool_id)
        .join(registrations, registrations.c.id == tools.c.registration_id)
        .where(fees.c.payer_id != registrations.c.owner_id)
    )
    return query if owner_id is None else query.where(registrations.c.owner_id == owner_id)


def _daily_totals(session: Session, owner_id: int | None) -> list[tuple[int, int, bool, int, int]]:
    """(day, tool id, whether refunds, calls, credits). A refund counts on the day it was made."""
    refunds = transactions.join(fees, fees.c.call_id == transactions.c.call_id)
    totals = []
    for refunded, source, time in ((False, fees, _CALLED), (True, refunds, transactions.c.time)):
        query = _by_day(source, time, owner_id, sa.func.count(), sa.func.sum(fees.c.credits))
        totals += [
            (days, tool, refunded, calls, int(credits))
            for days, tool, calls, credits in session.execute(query.group_by("day", fees.c.tool_id))
        ]
    return sorted(totals)


def _daily_usage(session: Session, owner_id: int | None) -> dict[tuple[int, int], Counter[str]]:
    query = _by_day(fees, _CALLED, owner_id, fees.c.usage).where(fees.c.usage.is_not(None))
    totals: defaultdict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    for days, tool, counts in session.stream(query):
        totals[days, tool].update(usage_in(counts))
    return totals


def invoices(session: Session) -> Iterator[Invoice]:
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
    for number, credits, issued, note, name, state, closed in session.stream(query):
        ended = None if closed is None else _time(closed)
        yield Invoice(number, name, credits, state or "issued", _time(issued), ended, note)
