"""What owners earned and payers spent, from the daily totals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger.books import find_account
from tollhouse.ledger.database import Session
from tollhouse.ledger.errors import LedgerError
from tollhouse.ledger.money import owner_share
from tollhouse.ledger.periods import Period, date_of
from tollhouse.ledger.schema import accounts, daily_earnings, daily_spending, registrations, tools
from tollhouse.wire.price import Usage, usage_in

USUAL_GROUPINGS = ("app", "tool", "day")
GROUPINGS = (*USUAL_GROUPINGS, "month")


@dataclass(frozen=True, slots=True)
class Earnings:
    owner: str
    manager: str | None
    app: str | None
    tool: str | None
    day: date | None
    month: str | None  # as in 2026-12
    calls: int  # paid ones
    fees: int
    refunds: int
    earnings: int
    platform: int
    usage: Usage | None = None  # of the metered calls, refunded or not


@dataclass(frozen=True, slots=True)
class Spending:
    day: date
    manager: str
    app: str
    tool: str
    calls: int  # paid ones
    fees: int
    refunds: int


def spending(session: Session, account: str, period: Period) -> list[Spending]:
    row = daily_spending.c
    key = row.day, registrations.c.app, tools.c.name, registrations.c.manager
    query = (
        sa.select(*key, *map(sa.func.sum, row["calls", "fees", "refunds"]))
        .select_from(daily_spending)
        .join(tools, tools.c.id == row.tool_id)
        .join(registrations, registrations.c.id == tools.c.registration_id)
        .where(row.payer_id == find_account(session, account).id, period.covers(row.day))
        .group_by(*key)
    )
    return [
        Spending(date_of(day), manager, app, tool, *map(int, sums))
        for day, app, tool, manager, *sums in sorted(map(tuple, session.execute(query).all()))
    ]


def earnings(
    session: Session, by: Sequence[str], owner: str | None, period: Period
) -> list[Earnings]:
    """The rounding is carried from day to day, so an owner's rows add up to what they earned."""
    if unknown := [each for each in by if each not in GROUPINGS]:
        raise LedgerError(f"earnings are grouped by app, tool, day or month, not {unknown[0]!r}")
    owned = tools.join(registrations, registrations.c.id == tools.c.registration_id)
    theirs: sa.ColumnElement[bool] = sa.true()
    if owner is not None:
        theirs = registrations.c.owner_id == find_account(session, owner).id
    described = (
        sa.select(tools.c.id, accounts.c.name, *registrations.c["manager", "app"], tools.c.name)
        .select_from(owned.join(accounts, accounts.c.id == registrations.c.owner_id))
        .where(theirs)
    )
    tool_keys = {number: _tool_key(by, *names) for number, *names in session.execute(described)}
    row = daily_earnings.c
    of_tools = row.tool_id.in_(sa.select(tools.c.id).select_from(owned).where(theirs))

    net: Counter[str] = Counter()
    earlier = sa.select(row.tool_id, sa.func.sum(row.fees - row.refunds)).group_by(row.tool_id)
    for tool_id, credits in session.execute(earlier.where(of_tools, row.day < period.first)):
        net[tool_keys[tool_id][0]] += int(credits)

    during = daily_earnings.select().where(of_tools, period.covers(row.day))
    day_keys: dict[int, tuple[Any, ...]] = {}
    groups: dict[tuple[Any, ...], list[int]] = {}
    usages: dict[tuple[Any, ...], Counter[str]] = {}
    for tool_id, day, calls, paid, refunds, usage in session.stream(
        during.order_by(row.day, row.tool_id)
    ):
        if day not in day_keys:
            day_keys[day] = _day_key(by, date_of(day))
        key = tool_keys[tool_id] + day_keys[day]
        before = net[key[0]]
        after = net[key[0]] = before + paid - refunds
        earned = owner_share(after) - owner_share(before)
        group = groups.setdefault(key, [0] * 5)
        for index, amount in enumerate((calls, paid, refunds, earned, paid - refunds - earned)):
            group[index] += amount
        if usage:
            usages.setdefault(key, Counter()).update(usage_in(usage))
    return [_earnings(*key, *groups[key], usage=usages.get(key)) for key in sorted(groups)]


def _tool_key(by: Sequence[str], owner: str, manager: str, app: str, tool: str) -> tuple[Any, ...]:
    if "tool" in by:
        return owner, manager, app, tool
    return (owner, manager, app, None) if "app" in by else (owner, None, None, None)


def _day_key(by: Sequence[str], day: date) -> tuple[date | None, str | None]:
    return day if "day" in by else None, f"{day:%Y-%m}" if "month" in by else None


def _earnings(*fields: Any, usage: Counter[str] | None) -> Earnings:
    fields += (dict(usage) if usage else None,)
    return Earnings(*fields)
