"""What the billing role may do to any account. Each happens once, however often it is sent."""

import logging
from typing import Annotated, Any

from msgspec import Meta

from tollhouse.ledger import Transfer
from tollhouse.ledger.server.operations import Access, Call, Input, Operations

log = logging.getLogger(__name__)

BILLING = Operations()

_REUSED = {422: "The Idempotency-Key was used for something else."}


class Noted(Input, kw_only=True):
    note: Annotated[str, Meta(description="Shown on the account's statement")] | None = None


class TopUp(Noted):
    account: Annotated[str, Meta(description="As `GET /v1/account` names it")]
    credits: int


class Refund(Noted):
    call_id: str


class Reversal(TopUp):
    transaction: int


def _logged(call: Call[Any], done: Transfer) -> Transfer:
    """The books do not say who asked."""
    if not done.repeated:
        what = f"{done.kind} of {done.credits:,} credits for {done.account!r}"
        log.info("transaction %d: %s, by %r", done.transaction, what, call.account)
    return done


@BILLING.declare("POST", "/v1/topups", Access.BILLING, needs_key=True, refusals=_REUSED)
def top_up(call: Call[TopUp]) -> Transfer:
    """Adds credit, opening the account if need be."""
    given, key = call.given, call.idempotency_key
    return _logged(call, call.ledger.topup(given.account, given.credits, key=key, note=given.note))


@BILLING.declare(
    "POST",
    "/v1/refunds",
    Access.BILLING,
    needs_key=False,
    refusals=_REUSED | {404: "No fee has been settled for this call."},
)
def refund(call: Call[Refund]) -> Transfer:
    """Returns a call's fee to its payer."""
    given, key = call.given, call.idempotency_key
    return _logged(call, call.ledger.refund(given.call_id, key=key, note=given.note))


@BILLING.declare(
    "POST",
    "/v1/reversals",
    Access.BILLING,
    needs_key=False,
    refusals=_REUSED | {404: "No top-up or bill has this number, account and amount."},
)
def reverse(call: Call[Reversal]) -> Transfer:
    """Takes a top-up back, as after a chargeback, or cancels a bill."""
    given, key = call.given, call.idempotency_key
    expected = given.account, given.credits
    done = call.ledger.reverse(given.transaction, expected=expected, key=key, note=given.note)
    return _logged(call, done)
