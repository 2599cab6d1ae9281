"""Asks the manager about a stream that has ended: for its receipt, or for what it cost."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from tollhouse.attestation.errors import TollhouseError
from tollhouse.attestation.receipts import ReceiptError
from tollhouse.client.responses import Response
from tollhouse.wire.price import Usage, price_text, usage_text

CHARGE_SECONDS = 5  # then the call's credits stay reserved

Fetch = Callable[[str], Awaitable[Response]]
Document = TypeVar("Document")


class _Receipt(msgspec.Struct):
    receipt: str


class _Charge(msgspec.Struct):
    credits: int
    usage: Usage | None = None


async def fetch_receipt(fetch: Fetch, call_id: str | None) -> str:
    return (await _kept(fetch, f"receipts/{call_id}", _Receipt)).receipt


async def fetch_charge(fetch: Fetch, call_id: str | None) -> dict[str, str] | None:
    """As the trailers would have said it. None if the manager does not say."""
    try:
        async with asyncio.timeout(CHARGE_SECONDS):
            charge = await _kept(fetch, f"charges/{call_id}", _Charge)
    except (TollhouseError, TimeoutError):
        return None
    usage = usage_text(charge.usage or {})
    return {"X-Billing-Charged": price_text(charge.credits), "X-Billing-Usage": usage}


async def _kept(fetch: Fetch, name: str, kind: type[Document]) -> Document:
    # The manager writes it after the call has ended there, so we may be a moment early.
    for pause in (0, 0.05, 0.5):
        await asyncio.sleep(pause)
        response = await fetch(f"/__privasys/{name}")
        if response.status != 404:
            break
    try:
        return msgspec.json.decode(response.raise_for_status().body, type=kind)
    except ValueError as error:
        raise ReceiptError("the manager's answer holds none") from error
