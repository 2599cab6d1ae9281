"""An account's statement, a page at a time. A page costs the same however long the history is.

History only grows, so a cursor that names the last transaction fixes every later page.
"""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa

from tollhouse.ledger import registry
from tollhouse.ledger.books import find_account
from tollhouse.ledger.database import Session
from tollhouse.ledger.errors import LedgerError
from tollhouse.ledger.money import MAX_INTEGER
from tollhouse.ledger.periods import DAY, Period, moment
from tollhouse.ledger.schema import (
    Kind,
    daily_balances,
    entries,
    fees,
    registrations,
    tools,
    transactions,
)
from tollhouse.wire.price import Usage, usage_in

MAX_PAGE_LINES = 1000
# A transaction's lines are its fees, by position, and then one for the rest of what it moved.
_REST = 2**31 - 1

_Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Credits = Annotated[int, msgspec.Meta(ge=-MAX_INTEGER, le=MAX_INTEGER)]


@dataclass(frozen=True, slots=True)
class Line:
    transaction: int | None  # None for an opening or closing balance
    time: datetime | None  # when it was booked
    kind: str
    credits: int
    balance: int  # after it
    app: str | None = None
    tool: str | None = None
    call_id: str | None = None
    note: str | None = None
    api_key: str | None = None
    called: datetime | None = None  # by the manager's clock
    usage: Usage | None = None  # of a metered fee


@dataclass(frozen=True, slots=True)
class StatementPage:
    opening: int  # of the whole period
    closing: int
    lines: list[Line]
    next: str | None  # the cursor of the next page, if there is one


class _Cursor(msgspec.Struct, array_like=True):
    """It comes back from the reader, so it never says whose lines are read."""

    request: str
    opening: _Credits
    closing: _Credits
    first: _Number  # the transactions that remain
    last: _Number
    balance: _Credits  # where the next line begins, or ends if the newest come first
    shown: tuple[_Number, Annotated[int, msgspec.Meta(ge=0, le=_REST)]] | None = None  # the last


def page(
    session: Session,
    account: str,
    period: Period,
    *,
    limit: int,
    cursor: str | None,
    newest_first: bool,
) -> StatementPage:
    if not 1 <= limit <= MAX_PAGE_LINES:
        raise LedgerError(f"a page has from 1 to {MAX_PAGE_LINES:,} lines")
    account_id = find_account(session, account).id
    request = hashlib.sha256(msgspec.json.encode([account, period, newest_first])).hexdigest()[:12]
    opening, closing, first, last = _bounds(session, account_id, period)
    if cursor is None:
        balance = closing if newest_first else opening
        place = _Cursor(request, opening, closing, first, last, balance)
    else:
        place = _decode(cursor, request)
    reader = _Reader(session, account_id, period, newest_first, limit + 1)
    # Kept within the period, or a forged cursor could have a page search the whole history.
    first, last = max(first, place.first), min(last, place.last)
    found = list(islice(reader.lines(first, last, place.shown), limit + 1))
    lines = []
    for number, position, time, kind, credits, details in found[:limit]:
        after = place.balance if newest_first else place.balance + credits
        lines.append(Line(number, time, kind, credits, after, **details))
        place.balance += -credits if newest_first else credits
        place.shown = number, position
    following = _encode(place) if len(found) > limit else None
    return StatementPage(place.opening, place.closing, lines, following)


def _encode(cursor: _Cursor) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(cursor)).decode().rstrip("=")


def _decode(text: str, request: str) -> _Cursor:
    try:
        cursor = msgspec.json.decode(base64.urlsafe_b64decode(text + "=="), type=_Cursor)
        if cursor.request == request:
            return cursor
    except (ValueError, RecursionError):
        pass
    raise LedgerError("the cursor is not from a statement of this account, period and order")


def _bounds(session: Session, account_id: int, period: Period) -> tuple[int, int, int, int]:
    """The opening and closing balances, and the first and last transactions."""
    row = daily_balances.c
    during = row.day >= period.first
    query = sa.select(
        sa.func.sum(row.change).filter(~during),
        sa.func.sum(row.change),
        sa.func.min(row.first_transaction).filter(during),
        sa.func.max(row.last_transaction).filter(during),
    ).where(row.account_id == account_id, row.day <= period.last)
    opening, closing, first, last = (int(each or 0) for each in session.execute(query).one())
    return opening, closing, first, last


# Transaction, position, time, kind, credits, and the rest of a line's fields.
_Found = tuple[int, int, datetime, str, int, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class _Reader:
    session: Session
    account_id: int
    period: Period
    newest_first: bool
    wanted: int

    def lines(self, first: int, last: int, shown: tuple[int, int] | None) -> Iterator[_Found]:
        """Only the first `wanted` may be taken, since no more fees than that are read."""
        if shown and self.newest_first:
            last = min(last, shown[0])
        elif shown:
            first = max(first, shown[0])
        while batch := self._transactions(first, last):
            # If a clock was once set back, other days' transactions lie among the period's.
            dated = [
                row for row in batch if self.period.first <= row.time // DAY <= self.period.last
            ]
            for found in self._itemised(dated, shown):
                if not shown or (found[:2] < shown if self.newest_first else found[:2] > shown):
                    yield found
            if len(batch) < self.wanted:
                return
            end = batch[-1].id
            first, last = (first, end - 1) if self.newest_first else (end + 1, last)

    def _ordered(self, *columns: sa.ColumnElement[int]) -> list[sa.ColumnElement[int]]:
        return [each.desc() if self.newest_first else each for each in columns]

    def _transactions(self, first: int, last: int) -> Sequence[Any]:
        number = entries.c.transaction_id
        moved = (
            sa.select(number, sa.func.sum(entries.c.credits).label("change"))
            .where(entries.c.account_id == self.account_id, number.between(first, last))
            .group_by(number)
            .order_by(*self._ordered(number))
            .limit(self.wanted)
            .subquery()
        )
        query = sa.select(transactions, moved.c.change).join(
            moved, moved.c.transaction_id == transactions.c.id
        )
        return self.session.execute(query.order_by(*self._ordered(moved.c.transaction_id))).all()

    def _itemised(self, booked: list[Any], shown: tuple[int, int] | None) -> Iterator[_Found]:
        paid = self._fees([row.id for row in booked], shown)
        # What an owner earned in a settlement is what it moved, apart from the fees that they paid.
        owner = registry.has_owned_an_app(self.session, self.account_id)
        spent = self._spent({booked[0].id, *paid}) if owner and booked else {}
        for row in booked:
            time = moment(row.time)
            found = [self._fee_line(fee, time) for fee in paid.get(row.id, ())]
            rest = int(row.change) + spent.get(row.id, 0)
            details = {"call_id": row.call_id and row.call_id.hex()}
            if row.account_id == self.account_id:
                found.append((row.id, _REST, time, row.kind, rest, details | {"note": row.note}))
            elif owner and rest:
                kind = "earnings" if row.kind == Kind.SETTLEMENT else "earnings_refunded"
                place = 0 if self.newest_first else len(found)
                found.insert(place, (row.id, _REST, time, kind, rest, details))
            yield from found

    def _fees(self, numbers: list[int], shown: tuple[int, int] | None) -> dict[int, list[Any]]:
        """The next `wanted` fees, by transaction."""
        fee = fees.c
        own = fees.select().where(fee.payer_id == self.account_id)
        parts = []
        if shown and shown[0] in numbers:
            beyond = fee.position < shown[1] if self.newest_first else fee.position > shown[1]
            parts.append(own.where(fee.transaction_id == shown[0], beyond))
            numbers = [number for number in numbers if number != shown[0]]
        parts.append(own.where(fee.transaction_id.in_(numbers)))
        found: list[Any] = []
        for part in parts:
            order = self._ordered(fee.transaction_id, fee.position)
            some = part.order_by(*order).limit(self.wanted - len(found)).subquery()
            found += self.session.execute(
                sa.select(some, tools.c.name, *registrations.c["app", "owner_id"])
                .join(tools, tools.c.id == some.c.tool_id)
                .join(registrations, registrations.c.id == tools.c.registration_id)
                .order_by(*self._ordered(some.c.transaction_id, some.c.position))
            )
        paid: dict[int, list[Any]] = {}
        for row in found:
            paid.setdefault(row.transaction_id, []).append(row)
        return paid

    def _spent(self, numbers: set[int]) -> dict[int, int]:
        own_tools = (
            sa.select(tools.c.id)
            .join(registrations, registrations.c.id == tools.c.registration_id)
            .where(registrations.c.owner_id == self.account_id)
        )
        query = (
            sa.select(fees.c.transaction_id, sa.func.sum(fees.c.credits))
            .where(fees.c.payer_id == self.account_id, fees.c.tool_id.not_in(own_tools))
            .group_by(fees.c.transaction_id)
        )
        found = self.session.among(query, fees.c.transaction_id, numbers)
        return {number: int(credits) for number, credits in found}

    def _fee_line(self, fee: Any, time: datetime) -> _Found:
        number, _, position, call, _, credits, called, usage, api_key, tool, app, owner_id = fee
        details = {
            "app": app,
            "tool": tool,
            "call_id": call.hex(),
            "api_key": api_key,
            "called": None if called is None else moment(called),
            "usage": usage_in(usage) if usage else None,
        }
        kind, change = ("own_call", 0) if owner_id == self.account_id else ("fee", -credits)
        return number, position, time, kind, change, details
