"""Events that could not be settled. They are kept for ever, and can be tried again."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger import reserves
from tollhouse.ledger.database import Database, Session
from tollhouse.ledger.errors import LedgerError
from tollhouse.ledger.events import Event, read_event
from tollhouse.ledger.money import MAX_INTEGER
from tollhouse.ledger.schema import parked
from tollhouse.ledger.settlement import Refused, settle

# Events retried in one transaction, which bounds memory and lets the puller in between.
RETRY_BATCH = 10_000


class State(StrEnum):
    PARKED = "parked"
    SETTLED = "settled"
    DISMISSED = "dismissed"


@dataclass(frozen=True, slots=True)
class Parked:
    id: int
    time: datetime
    manager: str
    state: str
    reason: str
    detail: str
    event: str  # JSON


@dataclass(slots=True)
class Retried:
    settled: int = 0
    parked: int = 0


def _by_fingerprint(manager: str, events: Iterable[Event]) -> dict[bytes, tuple[Event, str]]:
    texts = ((event, event.text) for event in events)
    return {hashlib.sha256(f"{manager} {each[1]}".encode()).digest(): each for each in texts}


def never_parked(
    session: Session, manager: str, events: Iterable[Event]
) -> dict[bytes, tuple[Event, str]]:
    """Those of `events` that are not on record, each with its text, by fingerprint."""
    new = _by_fingerprint(manager, events)
    for (known,) in session.among(sa.select(parked.c.fingerprint), parked.c.fingerprint, new):
        del new[known]
    return new


def park(session: Session, manager: str, refused: Sequence[Refused]) -> list[Refused]:
    """Returns those that were not parked already."""
    refusals = {id(each.event): each for each in refused}
    new = never_parked(session, manager, (each.event for each in refused))
    rows, reserved = [], []
    for number, (fingerprint, (event, text)) in enumerate(new.items(), session.next_id(parked)):
        why = refusals[id(event)]
        status = why.reason.value, why.detail, State.PARKED.value, session.now
        if due := reserves.is_due(why):
            reserved.append(event)
        rows.append((number, fingerprint, manager, text, *status, due))
    session.append(parked, rows)
    reserves.change(session, manager, reserved, 1)
    return [refusals[id(event)] for event, _ in new.values()]


def release_settled(session: Session, manager: str, settled: Iterable[Event]) -> None:
    """For fees that came again, and settled this time, in case they were parked before."""
    fingerprints = _by_fingerprint(manager, settled)
    _release(session, session.among(parked.select(), parked.c.fingerprint, fingerprints))


def _release(session: Session, rows: Iterable[Any]) -> None:
    for manager, held in _by_manager(row for row in rows if row.reserved).items():
        reserves.change(session, manager, (read_event(row.event) for row in held), -1)
        session.among(parked.update().values(reserved=False), parked.c.id, (r.id for r in held))


def _take_off_list(session: Session, rows: Sequence[Any], state: State) -> None:
    _release(session, rows)
    session.among(parked.update().values(state=state), parked.c.id, (row.id for row in rows))


def _by_manager(rows: Iterable[Any]) -> dict[str, list[Any]]:
    grouped: dict[str, list[Any]] = {}
    for row in rows:
        grouped.setdefault(row.manager, []).append(row)
    return grouped


def listing(session: Session, *, everything: bool) -> Iterator[Parked]:
    query = parked.select().order_by(parked.c.id)
    for row in session.stream(query if everything else query.filter_by(state=State.PARKED)):
        time = datetime.fromtimestamp(row.time, UTC)
        yield Parked(row.id, time, row.manager, row.state, row.reason, row.detail, row.event)


def count(session: Session) -> int:
    query = sa.select(sa.func.count()).where(parked.c.state == State.PARKED)
    return session.execute(query).scalar_one()


def retry(database: Database, ids: Collection[int] | None) -> Retried:
    """Tries these events, even if dismissed, or else all that are parked."""
    retried = Retried()
    if ids is not None:
        with database.write() as session:
            _retry_rows(session, _unsettled(session, ids), retried)
        return retried
    waiting = parked.select().filter_by(state=State.PARKED).order_by(parked.c.id)
    after = 0
    while True:
        with database.write() as session:
            rows = session.execute(waiting.where(parked.c.id > after).limit(RETRY_BATCH)).all()
            _retry_rows(session, rows, retried)
        if len(rows) < RETRY_BATCH:
            return retried
        after = rows[-1].id


def dismiss(session: Session, ids: Collection[int]) -> int:
    unsettled = _unsettled(session, ids)
    _take_off_list(session, unsettled, State.DISMISSED)
    return len(unsettled)


def _unsettled(session: Session, ids: Collection[int]) -> list[Any]:
    possible = {number for number in ids if 0 < number <= MAX_INTEGER}
    rows = session.among(parked.select().order_by(parked.c.id), parked.c.id, possible)
    if unknown := set(ids) - {row.id for row in rows}:
        raise LedgerError(f"there is no parked event {min(unknown)}")
    return [row for row in rows if row.state != State.SETTLED]


def _retry_rows(session: Session, rows: Sequence[Any], retried: Retried) -> None:
    for manager, waiting in _by_manager(rows).items():
        events = [read_event(row.event) for row in waiting]
        refused = {id(each.event): each for each in settle(session, manager, events).refused}
        settled, reworded = [], []
        for row, event in zip(waiting, events, strict=True):
            if (again := refused.get(id(event))) is None:
                settled.append(row)
            elif (again.reason, again.detail) != (row.reason, row.detail):
                now = row._asdict() | {"reason": again.reason.value, "detail": again.detail}
                reworded.append(tuple(now.values()))
        _take_off_list(session, settled, State.SETTLED)
        session.upsert(parked, reworded)
        retried.settled += len(settled)
        retried.parked += len(refused)
