"""What each of a manager's payers can spend, as pages of what has changed since its cursor."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
import sqlalchemy as sa

from tollhouse.ledger import continuity, names, overdrafts, registry, reserves, revisions, schema
from tollhouse.ledger.database import Session
from tollhouse.ledger.schema import accounts
from tollhouse.wire.balances import MAX_FIGURE, MAX_SUBJECT_BYTES, Copy, Update

# A manager stores a page in one transaction, which its new fees wait behind.
PAGE = 2000

# The view, the last change sent, and the number and mark of the revision that it was read at.
_CURSOR = re.compile(r"([0-9a-f]+)\.([0-9]{1,18})\.([0-9]{1,18})\.([0-9a-f]+)")


@dataclass(frozen=True, slots=True)
class _View:
    """All but the accounts that decides a manager's figures. A new view sends them all again."""

    manager: str
    issuer: str
    qualified: bool | None  # None if the manager may not bill this issuer, and so sees no account
    default_overdraft: int

    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]


def next_update(session: Session, manager: str, copy: Copy) -> Update | None:
    """None if the copy is up to date. `session` must have begun after the copy was read."""
    apps = [app for app in registry.in_force(session, manager) if app.issuer == copy.issuer]
    qualified = apps[0].qualified if apps else None
    view = _View(manager, copy.issuer, qualified, overdrafts.default(session))
    latest, mark = revisions.latest(session)
    after = _resume_after(session, view, copy.cursor)
    if after == latest and copy.current:
        return None
    changes = _changes(session, view, after or 0)
    last = len(changes) < PAGE
    return Update(
        version=copy.version,
        cursor=f"{view.digest()}.{latest if last else changes[-1][0]}.{latest}.{mark}",
        settled=continuity.settled_up_to(session, manager, copy.epoch),
        first=after is None,
        last=last,
        default_overdraft=view.default_overdraft,
        owners={app.app: owner for app in apps if (owner := _payer(app.subject_of(app.owner)))},
        spendable=_figures(session, view, {payer for _, payer in changes if payer}),
    )


def _resume_after(session: Session, view: _View, cursor: str | None) -> int | None:
    """None if the cursor is not from this view of this ledger's history."""
    match = _CURSOR.fullmatch(cursor or "")
    if match and match[1] == view.digest() and revisions.happened(session, int(match[3]), match[4]):
        return int(match[2])
    return None


def _payer(subject: str | None) -> str | None:
    """The subject, if a manager would take a token with it."""
    return subject if subject and len(subject.encode()) <= MAX_SUBJECT_BYTES else None


def _changes(session: Session, view: _View, after: int) -> list[tuple[int, str | None]]:
    """The next page of changes, each with its payer if that is one of this manager's."""

    def page_of(name: sa.Column[str], **match: str) -> sa.Result[int, str]:
        number = name.table.c.changed
        query = sa.select(number, name).filter_by(**match).where(number > after)
        return session.execute(query.order_by(number).limit(PAGE))

    parked = page_of(schema.reserves.c.subject, manager=view.manager, issuer=view.issuer)
    changes: list[tuple[int, str | None]] = [(number, subject) for number, subject in parked]
    if view.qualified is not None:
        changes += [
            (number, _payer(names.subject_of(view.issuer, name, qualified=view.qualified)))
            for number, name in page_of(accounts.c.name)
        ]
    return sorted(changes)[:PAGE]


def _figures(session: Session, view: _View, payers: Collection[str]) -> dict[str, int]:
    """Held earnings buy nothing, so they are left out."""
    default = view.default_overdraft
    figures = dict.fromkeys(payers, default)
    if (qualified := view.qualified) is not None:
        named = {names.account_name(view.issuer, who, qualified=qualified): who for who in payers}
        query = sa.select(*accounts.c["name", "credit", "earnings", "overdraft"])
        for name, credit, earnings, overdraft in session.among(query, accounts.c.name, named):
            figures[named[name]] = credit + earnings + overdrafts.limit(overdraft, default)
    for payer, credits in reserves.of(session, view.manager, view.issuer, payers).items():
        figures[payer] -= credits
    return {payer: max(-MAX_FIGURE, min(figure, MAX_FIGURE)) for payer, figure in figures.items()}
