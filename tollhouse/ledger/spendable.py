"""What each of a manager's payers can spend, as pages of what has changed since its cursor.

A manager with no usable cursor is also sent every account. They go in order of name, which it
stores several times faster, and beside the changes, so that no top-up waits for them.
"""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Annotated

import msgspec
import sqlalchemy as sa

from tollhouse.ledger import (
    continuity,
    key_figures,
    names,
    overdrafts,
    registry,
    reserves,
    revisions,
    schema,
)
from tollhouse.ledger.database import Session
from tollhouse.ledger.schema import accounts
from tollhouse.wire.balances import MAX_FIGURE, MAX_SUBJECT_BYTES, Copy, Seq, Update

# Of changes, and of listed accounts. A manager's new fees wait while it stores a page.
PAGE = 2500


@dataclass(frozen=True, slots=True)
class _View:
    """All but the accounts that decides a manager's figures. A new view sends them all again."""

    manager: str
    issuer: str
    qualified: bool | None  # None if the manager may not bill this issuer, and so sees no account
    default_overdraft: int

    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]

    def payers(self, account_names: Iterable[str]) -> list[str]:
        if (qualified := self.qualified) is None:
            return []
        subjects = (names.subject_of(self.issuer, n, qualified=qualified) for n in account_names)
        return [each for each in subjects if each and len(each.encode()) <= MAX_SUBJECT_BYTES]


class _Cursor(msgspec.Struct, array_like=True):
    view: str
    revision: tuple[Seq, str]  # that it was read at
    accounts: Seq  # the last change sent, of each kind
    reserves: Seq
    listed: Seq | None  # the id of the last account listed, or 0, until all have been
    keys: Seq  # the same two, for API keys
    listed_key: Annotated[str, msgspec.Meta(pattern=r"^\w*\Z")] | None


def next_update(session: Session, manager: str, copy: Copy) -> Update | None:
    """None if the copy is up to date. `session` must have begun after the copy was read."""
    apps = [app for app in registry.in_force(session, manager) if app.issuer == copy.issuer]
    qualified = apps[0].qualified if apps else None
    view = _View(manager, copy.issuer, qualified, overdrafts.default(session))
    revision = revisions.latest(session)
    latest = revision[0]
    caught_up = _Cursor(view.digest(), revision, latest, latest, None, latest, None)
    earlier = _own_cursor(session, copy.cursor)
    stored = earlier if earlier and earlier.view == caught_up.view else None
    if stored == caught_up and copy.current:
        return None
    # A new set drops old keys only at its end, and no revocation should wait for that.
    keys_sent = earlier.keys if earlier else latest
    cursor = stored or _Cursor(view.digest(), revision, latest, 0, 0, keys_sent, "")
    cursor.revision = revision
    payers = _next_changed(session, view, cursor) + _next_listed(session, view, cursor)
    changed_keys, cursor.keys = key_figures.changed(session, cursor.keys, latest)
    listed_keys, cursor.listed_key = key_figures.listed(session, cursor.listed_key)
    keys = [*changed_keys, *listed_keys]
    return Update(
        version=copy.version,
        cursor=msgspec.json.encode(cursor).decode(),
        settled=continuity.settled_up_to(session, manager, copy.epoch),
        first=stored is None,
        last=cursor == caught_up,
        default_overdraft=view.default_overdraft,
        owners={app.app: owner for app in apps for owner in view.payers([app.owner])},
        spendable=_figures(session, view, payers),
        api_keys=key_figures.figures(session, manager, view.issuer, view.payers, keys),
    )


def _own_cursor(session: Session, text: str | None) -> _Cursor | None:
    """None unless it is from this ledger's history."""
    try:
        cursor = msgspec.json.decode(text or "", type=_Cursor)
    except (msgspec.DecodeError, RecursionError):
        return None
    return cursor if revisions.happened(session, *cursor.revision) else None


def _next_changed(session: Session, view: _View, cursor: _Cursor) -> list[str]:
    """Moves the cursor past the payers that it returns."""

    def page(name: sa.Column[str], after: int, **match: str) -> tuple[list[str], int]:
        number = name.table.c.changed
        query = sa.select(number, name).filter_by(**match).where(number > after)
        rows = session.execute(query.order_by(number).limit(PAGE)).all()
        return [row[1] for row in rows], rows[-1][0] if len(rows) == PAGE else cursor.revision[0]

    changed, cursor.accounts = page(accounts.c.name, cursor.accounts)
    here = {"manager": view.manager, "issuer": view.issuer}
    parked, cursor.reserves = page(schema.reserves.c.subject, cursor.reserves, **here)
    return view.payers(changed) + parked


def _next_listed(session: Session, view: _View, cursor: _Cursor) -> list[str]:
    """Moves the cursor past the payers that it returns."""
    if cursor.listed is None:
        return []
    after = session.execute(sa.select(accounts.c.name).filter_by(id=cursor.listed)).scalar() or ""
    query = sa.select(*accounts.c["id", "name"]).where(accounts.c.name > after)
    rows = session.execute(query.order_by(accounts.c.name).limit(PAGE)).all()
    cursor.listed = rows[-1].id if len(rows) == PAGE else None
    return view.payers(row.name for row in rows)


def _figures(session: Session, view: _View, payers: Collection[str]) -> dict[str, int]:
    """Held earnings buy nothing, so they are left out."""
    default = view.default_overdraft
    figures = dict.fromkeys(payers, default)
    if (qualified := view.qualified) is not None:
        named = {names.account_name(view.issuer, who, qualified=qualified): who for who in figures}
        query = sa.select(*accounts.c["name", "credit", "earnings", "overdraft"])
        for name, credit, earnings, overdraft in session.among(query, accounts.c.name, named):
            figures[named[name]] = credit + earnings + overdrafts.limit(overdraft, default)
    for payer, credits in reserves.of(session, view.manager, view.issuer, figures).items():
        figures[payer] -= credits
    return {payer: max(-MAX_FIGURE, min(figure, MAX_FIGURE)) for payer, figure in figures.items()}
