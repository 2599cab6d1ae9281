"""The payers to refuse, for a manager that takes no balances, under a version that orders lists.

A version is given out under the write lock, together with a fresh reading of the balances. So
whichever of two pullers is slower, a higher version never holds an older list.
"""

import hashlib
from dataclasses import dataclass

import msgspec
import sqlalchemy as sa

from tollhouse.ledger import overdrafts, registry
from tollhouse.ledger.database import Database, Session
from tollhouse.ledger.errors import FeedError
from tollhouse.ledger.money import MAX_INTEGER
from tollhouse.ledger.schema import accounts, blocklists, house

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


@dataclass(frozen=True, slots=True)
class Summary:
    version: int
    payers: int
    omitted: int
    current: bool  # nothing has happened since that could alter the list


def last_given_out(session: Session, manager: str) -> Summary | None:
    """It reads no account, so it costs the same however many are in debt."""
    row = blocklists.c
    unchanged = row.read_at == sa.select(house.c.blocking_changed).scalar_subquery()
    query = sa.select(row.version, row.payers, row.omitted, unchanged).where(row.manager == manager)
    found = session.execute(query).first()
    return Summary(*found) if found else None


def blocklist(database: Database, manager: str, above: int) -> Blocklist:
    """Today's list, with a version higher than `above`."""
    with database.write() as session:
        current, digest = _read(session, manager, above)
        read_at = session.execute(sa.select(house.c.blocking_changed)).scalar_one()
        sizes = len(current.payers), current.omitted
        session.upsert(blocklists, [(manager, current.version, digest, read_at, *sizes)])
    return current


def _read(session: Session, manager: str, above: int) -> tuple[Blocklist, bytes]:
    """The list and its digest. It keeps its version if it is unchanged."""
    apps = registry.in_force(session, manager)
    owners = {app.app: subject for app in apps if (subject := app.subject_of(app.owner))}
    issuers = {app.issuer: app for app in apps}.values()
    overdrawn = (
        sa.select(accounts.c.name)
        .where(overdrafts.overdrawn(overdrafts.default(session)))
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
        return Blocklist(stored.version, payers, owners, omitted), digest
    version = max(stored.version if stored else 0, above) + 1
    if version > MAX_INTEGER:
        raise FeedError("the manager's list of blocked payers has the highest possible version")
    return Blocklist(version, payers, owners, omitted), digest
