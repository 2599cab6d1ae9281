"""Which apps may bill, through which manager, for whose users, and for which owner."""

from dataclasses import dataclass

import sqlalchemy as sa

from tollhouse.ledger import names, overdrafts
from tollhouse.ledger.books import Books
from tollhouse.ledger.database import Session
from tollhouse.ledger.errors import LedgerError
from tollhouse.ledger.schema import accounts, registrations, tools

_HAS_SETTLED = sa.exists().where(tools.c.registration_id == registrations.c.id)


@dataclass(frozen=True, slots=True)
class Registration:
    id: int
    manager: str
    app: str
    issuer: str
    qualified: bool  # its payers' accounts are named ISSUER#SUBJECT
    owner_id: int
    owner: str

    def account_of(self, subject: str) -> str:
        return names.account_name(self.issuer, subject, qualified=self.qualified)

    def subject_of(self, account: str) -> str | None:
        return names.subject_of(self.issuer, account, qualified=self.qualified)


def in_force(session: Session, manager: str | None = None) -> list[Registration]:
    row = registrations.c
    latest = sa.select(sa.func.max(row.id)).group_by(row.manager, row.app)
    if manager is not None:
        latest = latest.where(row.manager == manager)
    query = (
        sa.select(
            row.id, row.manager, row.app, row.issuer, row.qualified, row.owner_id, accounts.c.name
        )
        .join(accounts, accounts.c.id == row.owner_id)
        .where(row.id.in_(latest))
        .order_by(row.id)
    )
    return [Registration(*found) for found in session.execute(query)]


def register(
    session: Session,
    app: str,
    *,
    owner: str,
    manager: str,
    issuer: str,
    replace: bool,
    same_accounts: bool,
) -> Registration:
    names.check_text("app name", app)
    names.check_issuer(issuer)
    manager = names.manager_origin(manager)
    books = Books(session)
    account = books.open_account(owner)

    others = {(each.manager, each.app): each for each in in_force(session)}
    current = others.pop((manager, app), None)
    naming = _naming_in_use(session) | {each.issuer: each.qualified for each in others.values()}
    if same_accounts and naming.get(issuer):
        raise LedgerError(f"{issuer} already has accounts of its own, named {issuer}#SUBJECT")
    if current and current.issuer == issuer:
        naming.setdefault(issuer, current.qualified)
    # A subject is unique only within its issuer, so a second issuer gets names of its own.
    qualified = not same_accounts and naming.get(issuer, bool(naming))

    if current:
        if (current.owner, current.issuer, current.qualified) == (owner, issuer, qualified):
            return current
        if not replace:
            raise LedgerError(
                f"{app!r} on {manager} is already registered, to {current.owner!r} with issuer "
                f"{current.issuer}; replace it to change where its later fees go"
            )
    books.save()
    overdrafts.note_new_terms(session)
    number = session.next_id(registrations)
    row = (number, manager, app, issuer, account.id, session.now, qualified)
    session.append(registrations, [row])
    return Registration(number, manager, app, issuer, qualified, account.id, owner)


def account_of(session: Session, issuer: str, subject: str) -> str:
    """The account that would pay a fee of this subject's. Each request of the API asks this."""
    row, later = registrations.c, registrations.alias().c
    replaced = sa.exists().where(
        later.id > row.id, later.manager == row.manager, later.app == row.app
    )
    counting = sa.select(row.qualified).where(row.issuer == issuer, _HAS_SETTLED | ~replaced)
    qualified = session.execute(counting.order_by(row.id.desc()).limit(1)).scalar()
    if qualified is None:
        qualified = session.next_id(registrations) > 1  # another issuer came first
    return names.account_name(issuer, subject, qualified=qualified)


def has_owned_an_app(session: Session, account_id: int) -> bool:
    query = sa.select(registrations.c.id).filter_by(owner_id=account_id).limit(1)
    return session.execute(query).first() is not None


def _naming_in_use(session: Session) -> dict[str, bool]:
    """Issuers under which fees have settled. One that was mistyped and replaced leaves no mark."""
    row = registrations.c
    query = sa.select(row.issuer, row.qualified).where(_HAS_SETTLED)
    return {found.issuer: found.qualified for found in session.execute(query)}
