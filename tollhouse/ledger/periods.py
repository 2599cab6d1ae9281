"""Dates. All that a transaction holds has one: the day, in UTC, on which it was booked.

A manager's own time for a fee dates nothing, so no late fee can alter a day that has ended.
"""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Self

import sqlalchemy as sa

from tollhouse.ledger.errors import LedgerError

DAY = 86_400
_EPOCH = date(1970, 1, 1).toordinal()


def moment(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def date_of(day: int) -> date:
    return date.fromordinal(_EPOCH + day)


@dataclass(frozen=True, slots=True)
class Period:
    """In days since 1970, with both ends included."""

    first: int
    last: int

    @classmethod
    def of(cls, since: date | None, until: date | None) -> Self:
        first, last = since or date.min, until or date.max
        if first > last:
            raise LedgerError(f"the period ends on {last}, before it begins on {first}")
        return cls(first.toordinal() - _EPOCH, last.toordinal() - _EPOCH)

    def covers(self, day: sa.ColumnElement[int]) -> sa.ColumnElement[bool]:
        return day.between(self.first, self.last)
