"""Keeps a gateway from having one approval charged twice.

It cannot replay an envelope. But it can deliver one, say that the session has expired, and have
the client seal the same call again in a new session.
"""

import asyncio
import hashlib
import time

from tollhouse.attestation.receipts import request_hasher
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.hub import KeyStore
from tollhouse.proxy.fees.spent_ids import NAME_BYTES

_SLACK_SECONDS = 60  # between the check of a head's `exp` and the check of its id


def _name(*parts: bytes) -> bytes:
    """Only the last part, the payer, may vary in length."""
    return hashlib.sha256(b"".join(parts)).digest()


def _repeated(message: str) -> Refusal:
    return Refusal(409, "sealed_duplicate", message)


async def once_by_id(store: KeyStore, request_id: str, exp: int, payer: str) -> None:
    name = _name(b"sealed id", request_id.encode(), payer.encode())
    if not await store.spend_id(name[:NAME_BYTES], exp + _SLACK_SECONDS):
        raise _repeated("a call with this id has already been received")


async def once_by_content(
    store: KeyStore,
    session_id: str,
    call: tuple[str, str, bytes],
    idle_seconds: float,
    payer: str,
) -> None:
    """For a call with no head, and so no id.

    If another session has lately carried the very same call, its first appearance in this one is
    taken for a resend. Within a session a caller may repeat it at will.
    """
    method, target, body = call
    content = request_hasher(method, target)
    content.update(body)
    # Each call marks the next period too, so it is remembered for as long as an abandoned session,
    # in which the gateway may still hold a copy, can live.
    period = int(time.monotonic() // idle_seconds)
    expires = time.time() + 2 * idle_seconds + _SLACK_SECONDS
    names = [
        _name(b"sealed content", content.digest(), when.to_bytes(8), where, payer.encode())
        for when in (period, period + 1)
        for where in (b"-" * len(session_id), session_id.encode())
    ]
    new_anywhere, new_here, *_ = await asyncio.gather(
        *(store.first_use(name, expires) for name in names)
    )
    if new_here and not new_anywhere:
        raise _repeated(
            "another session has just carried this same call: send it again to pay for another"
        )
