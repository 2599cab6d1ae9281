"""Parked fees that may yet settle. They count against their payer, at their own manager only.

Otherwise an app that is not registered would sell the same credit again after every pull. Counted
everywhere, they would let one manager lock up the credit of another's payers.
"""

from collections import Counter
from collections.abc import Collection, Iterable

import sqlalchemy as sa

from tollhouse.ledger import revisions
from tollhouse.ledger.database import Session
from tollhouse.ledger.events import Event, Fee
from tollhouse.ledger.schema import reserves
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
    for fee in events:
        if isinstance(fee, Fee):
            by_issuer.setdefault(fee.issuer, Counter())[fee.caller_sub] += sign * fee.credits
    for issuer, totals in by_issuer.items():
        totals.update(of(session, manager, issuer, totals))
        numbered = zip(totals.items(), revisions.allot(session, len(totals)), strict=True)
        rows = [(manager, issuer, payer, str(total), number) for (payer, total), number in numbered]
        session.upsert(reserves, rows)


def of(session: Session, manager: str, issuer: str, subjects: Collection[str]) -> dict[str, int]:
    query = sa.select(*reserves.c["subject", "credits"]).filter_by(manager=manager, issuer=issuer)
    return {
        row.subject: int(row.credits) for row in session.among(query, reserves.c.subject, subjects)
    }
