"""The overdraft of accounts that have none of their own, and who is past their limit."""

import sqlalchemy as sa

from tollhouse.ledger import revisions
from tollhouse.ledger.database import Session
from tollhouse.ledger.schema import accounts, debts, house


def limit(own: int | None, default: int) -> int:
    return default if own is None else own


def default(session: Session) -> int:
    return int(session.execute(sa.select(house.c.default_overdraft)).scalar_one())


def stored_count(session: Session) -> int:
    return int(session.execute(sa.select(house.c.overdrawn)).scalar_one())


def overdrawn(default: int) -> sa.ColumnElement[bool]:
    in_debt = accounts.c.id.in_(sa.select(debts.c.payer_id))
    return in_debt & (accounts.c.credit < -sa.func.coalesce(accounts.c.overdraft, default))


def count_overdrawn(session: Session, default: int) -> int:
    return session.execute(sa.select(sa.func.count()).where(overdrawn(default))).scalar_one()


def set_default(session: Session, credits: int) -> None:
    totals = {"default_overdraft": credits, "overdrawn": count_overdrawn(session, credits)}
    session.execute(house.update(), totals)
    note_new_terms(session)


def note_new_terms(session: Session) -> None:
    """For a change that every manager must hear of, though it alters no account."""
    session.execute(house.update(), {"blocking_changed": revisions.allot(session, 1)[0]})
