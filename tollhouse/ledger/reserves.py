"""Parked fees that may yet settle. They count against their payer, at their own manager only.

Otherwise an app that is not registered would sell the same credit again after every pull. Counted
everywhere, they would let one manager lock up the credit of another's payers.
"""

from collections import Counter
from collections.abc import Collection, Iterable

import sqlalchemy as sa

from tollhouse.ledger import api_keys, revisions
from tollhouse.ledger.database import Session
from tollhouse.ledger.events import Event, Fee
from tollhouse.ledger.schema import key_reserves, reserves
from tollhouse.ledger.settlement import Reason, Refused
from tollhouse.wire.balances import MAX_SUBJECT_BYTES


def is_due(refused: Refused) -> bool:
    fee = refused.event
    return (
        isinstance(fee, Fee)
        and refused.reason != Reason.CONFLICT
        and len(fee.caller_sub.encode()) <= MAX_SUBJECT_BYTES
    )


def change(session: Session, manager: str, events: Iterable[Event], sign: int) -> None:
    """Adds these fees, or with a `sign` of -1 takes them off."""
    by_issuer: dict[str, Counter[str]] = {}
    by_key: Counter[tuple[str, str, str]] = Counter()
    for fee in events:
        if isinstance(fee, Fee):
            by_issuer.setdefault(fee.issuer, Counter())[fee.caller_sub] += sign * fee.credits
            if fee.api_key:
                by_key[fee.api_key, fee.issuer, fee.caller_sub] += sign * fee.credits
    _change_keys(session, manager, by_key)
    for issuer, totals in by_issuer.items():
        totals.update(of(session, manager, issuer, totals))
        numbered = zip(totals.items(), revisions.allot(session, len(totals)), strict=True)
        rows = [(manager, issuer, payer, str(total), number) for (payer, total), number in numbered]
        session.upsert(reserves, rows)


def _change_keys(session: Session, manager: str, totals: Counter[tuple[str, str, str]]) -> None:
    ids = {key_id for key_id, _, _ in totals}
    stored = key_reserves.select().filter_by(manager=manager)
    for key_id, _, issuer, subject, credits in session.among(stored, key_reserves.c.api_key, ids):
        totals[key_id, issuer, subject] += int(credits)
    rows = [(key_id, manager, *payer, str(total)) for (key_id, *payer), total in totals.items()]
    session.upsert(key_reserves, rows)
    api_keys.send_again(session, ids)


def of_keys(
    session: Session, manager: str, issuer: str, ids: Collection[str]
) -> dict[tuple[str, str], int]:
    """By key and subject."""
    query = key_reserves.select().filter_by(manager=manager, issuer=issuer)
    found = session.among(query, key_reserves.c.api_key, ids)
    return {(row.api_key, row.subject): int(row.credits) for row in found}


def of(session: Session, manager: str, issuer: str, subjects: Collection[str]) -> dict[str, int]:
    query = sa.select(*reserves.c["subject", "credits"]).filter_by(manager=manager, issuer=issuer)
    return {
        row.subject: int(row.credits) for row in session.among(query, reserves.c.subject, subjects)
    }
