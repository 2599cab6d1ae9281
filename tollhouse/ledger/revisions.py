"""Numbers each change to what a payer can spend, so that a manager is sent only what is new.

Writers take turns until they commit, so a reader that sees a number sees every lower one. A ledger
that is restored from a backup gives the same numbers out again, but with other marks.
"""

import secrets

import sqlalchemy as sa

from tollhouse.ledger.database import Session
from tollhouse.ledger.schema import revisions


def allot(session: Session, count: int) -> range:
    first = session.next_id(revisions)
    session.append(revisions, [(first + count - 1, secrets.token_hex(8))])
    return range(first, first + count)


def latest(session: Session) -> tuple[int, str]:
    query = revisions.select().order_by(revisions.c.id.desc()).limit(1)
    number, mark = session.execute(query).one()
    return number, mark


def happened(session: Session, number: int, mark: str) -> bool:
    query = sa.select(revisions.c.mark).filter_by(id=number)
    return bool(session.execute(query).scalar() == mark)
