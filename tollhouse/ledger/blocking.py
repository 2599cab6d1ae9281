"""The payers that a manager must refuse, under a version that orders the lists.

A version is given out under the write lock, together with a fresh reading of the balances. So
whichever of two pullers is slower, a higher version never holds an older list.
"""

import hashlib
from dataclasses import dataclass

import msgspec
import sqlalchemy as sa

from tollhouse.ledger import registry
from tollhouse.ledger.database import Database, Session
from tollhouse.ledger.errors import FeedError
from tollhouse.ledger.money import MAX_INTEGER
from tollhouse.ledger.schema import accounts, blocklists, debts

# A manager takes 16 MiB. The rest is left for the owners.
MAX_PAYER_BYTES = 15 * 2**20


@dataclass(frozen=True, slots=True)
class Blocklist:
    version: int
    payers: list[str]  # token subjects
    owners: dict[str, str]  # by app: the subject who may call it though blocked
    omitted: int  # the smallest debtors, if the list would be too long

    def body(self) -> bytes:
        document = {"version": self.version, "payers": self.payers, "owners": self.owners}
        return msgspec.json.encode(document)


def blocklist(database: Database, manager: str, above: int) -> Blocklist:
    """Today's list, with a version higher than `above`."""
    with database.read() as session:
        current, changed = _read(session, manager, above)
    if changed is None:
        return current
    with database.write() as session:
        current, changed = _read(session, manager, above)
        if changed is not None:
            session.upsert(blocklists, [(manager, current.version, changed)])
    return current


def _read(session: Session, manager: str, above: int) -> tuple[Blocklist, bytes | None]:
    """The list, and its digest if it needs the new version that it has been given."""
    apps = registry.in_force(session, manager)
    owners = {app.app: subject for app in apps if (subject := app.subject_of(app.owner))}
    issuers = {app.issuer: app for app in apps}.values()
    overdrawn = (
        sa.select(accounts.c.name)
        .where(accounts.c.id.in_(sa.select(debts.c.payer_id)))
        .where(accounts.c.credit < -accounts.c.overdraft)
        .order_by(accounts.c.credit, accounts.c.id)
    )
    subjects: set[str] = set()
    size = omitted = 0
    for (name,) in session.stream(overdrawn):
        for subject in {app.subject_of(name) for app in issuers} - subjects:
            if subject is not None:
                size += len(msgspec.json.encode(subject)) + 1
                if size <= MAX_PAYER_BYTES:
                    subjects.add(subject)
                else:
                    omitted += 1
    payers = sorted(subjects)
    digest = hashlib.sha256(msgspec.json.encode([payers, owners], order="sorted")).digest()
    stored = session.execute(blocklists.select().filter_by(manager=manager)).first()
    if stored and stored.digest == digest and stored.version > above:
        return Blocklist(stored.version, payers, owners, omitted), None
    version = max(stored.version if stored else 0, above) + 1
    if version > MAX_INTEGER:
        raise FeedError("the manager's list of blocked payers has the highest possible version")
    return Blocklist(version, payers, owners, omitted), digest
