"""The API keys in an update: those that have changed, and for a new set, all that are in force."""

from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger import reserves
from tollhouse.ledger.api_keys import apps_in, with_accounts
from tollhouse.ledger.database import Session
from tollhouse.ledger.schema import api_keys
from tollhouse.wire.balances import MAX_FIGURE, KeyFigure

# Of changes, and of listed keys. A key with many apps takes over 2 kB.
PAGE = 1000


def changed(session: Session, after: int, latest: int) -> tuple[Sequence[Any], int]:
    """A page of keys, and the change to go on from."""
    rows = _page(session, with_accounts(), api_keys.c.changed, after)
    return rows, rows[-1].changed if len(rows) == PAGE else latest


def listed(session: Session, after: str | None) -> tuple[Sequence[Any], str | None]:
    """A page of keys, and the id to go on from. That is None once all have been listed."""
    if after is None:
        return [], None
    rows = _page(session, with_accounts().where(api_keys.c.revoked.is_(None)), api_keys.c.id, after)
    return rows, rows[-1].id if len(rows) == PAGE else None


def _page(session: Session, query: Any, column: sa.Column[Any], after: object) -> Sequence[Any]:
    return session.execute(query.where(column > after).order_by(column).limit(PAGE)).all()


def figures(
    session: Session,
    manager: str,
    issuer: str,
    payers: Callable[[list[str]], list[str]],
    rows: Sequence[Any],
) -> dict[str, KeyFigure | None]:
    """`payers` turns accounts into subjects, and drops those that this manager may not see."""
    parked = reserves.of_keys(session, manager, issuer, {row.id for row in rows})
    found: dict[str, KeyFigure | None] = {}
    for row in rows:
        for subject in payers([row.account]):
            left = max(row.cap - row.spent - parked.get((row.id, subject), 0), -MAX_FIGURE)
            figure = KeyFigure(row.hash, subject, left, row.expires, apps_in(row.apps))
            found[row.id] = figure if row.revoked is None else None
    return found
