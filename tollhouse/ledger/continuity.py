"""Notices when a manager's feed does not go on from where it left off.

The cursor decides nothing about settling: every pull starts at the oldest unacknowledged fee, and
call ids alone say what is new. It is kept so that a loss is reported, and so that a manager can be
told which fees the balances include.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from tollhouse.ledger.database import Session
from tollhouse.ledger.events import Fee, Page
from tollhouse.ledger.parking import never_parked
from tollhouse.ledger.schema import cursors, incidents
from tollhouse.ledger.settlement import Refused

GAP, NEW_EPOCH, RESTORED = "gap", "new_epoch", "restored"


@dataclass(frozen=True, slots=True)
class Incident:
    time: datetime
    manager: str
    epoch: str
    kind: str
    missing: int  # fees known not to have reached this ledger
    detail: str


def follow(
    session: Session, manager: str, page: Page, settled: list[Fee], parked: list[Refused]
) -> list[Incident]:
    """`settled` and `parked` are what this page has just added to the ledger."""
    query = sa.select(cursors.c.epoch, cursors.c.seq).where(cursors.c.manager == manager)
    epochs = {row.epoch: row.seq for row in session.execute(query)}
    cursor = epochs.get(page.epoch, 0)
    seqs = sorted({event.seq for event in page.events if event.seq is not None})
    found = []
    if epochs and page.epoch not in epochs:
        detail = "the manager has a new fee store; fees left in the old one were not pulled"
        found.append((NEW_EPOCH, 0, detail))
    # A fee that was parked, and came again once it could settle, is not new.
    behind = never_parked(session, manager, [fee for fee in settled if fee.seq <= cursor])
    new = [event.seq for event, _ in behind.values()] + [each.event.seq for each in parked]
    if first_new := min((seq for seq in new if seq and seq <= cursor), default=None):
        detail = (
            f"seq {first_new} names a new fee though seq {cursor} was pulled before: "
            "the manager's disk was restored, and fees that it had not handed over are lost"
        )
        found.append((RESTORED, 0, detail))
        cursor = first_new - 1
    if ahead := [seq for seq in seqs if seq > cursor]:
        # An event with no usable seq is parked, and may well be what fills a hole.
        unplaced = sum(event.seq is None for event in page.events)
        if (missing := ahead[-1] - cursor - len(ahead) - unplaced) > 0:
            first = next(due for due, seq in enumerate(ahead, cursor + 1) if seq != due)
            detail = (
                f"{missing:,} fees from seq {first} on never reached this ledger: something else "
                "acknowledged them, or the ledger was restored from a backup"
            )
            found.append((GAP, missing, detail))
        cursor = ahead[-1]
    session.upsert(cursors, [(manager, page.epoch, cursor)])
    for kind, missing, detail in found:
        row = (session.next_id(incidents), manager, page.epoch, kind, detail, session.now, missing)
        session.append(incidents, [row])
    now = datetime.fromtimestamp(session.now, UTC)
    return [Incident(now, manager, page.epoch, *each) for each in found]


def knows_epoch(session: Session, manager: str, epoch: str) -> bool:
    query = cursors.select().filter_by(manager=manager, epoch=epoch)
    return session.execute(query).first() is not None


def settled_up_to(session: Session, manager: str, epoch: str) -> int:
    query = sa.select(cursors.c.seq).filter_by(manager=manager, epoch=epoch)
    return session.execute(query).scalar() or 0


def listing(session: Session) -> Iterator[Incident]:
    for row in session.stream(incidents.select().order_by(incidents.c.id)):
        time = datetime.fromtimestamp(row.time, UTC)
        yield Incident(time, row.manager, row.epoch, row.kind, row.missing, row.detail)
