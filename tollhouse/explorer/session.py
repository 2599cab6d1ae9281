"""What the page is told, and the calls that it orders. The token never leaves this process."""

from collections.abc import Awaitable, Callable
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from msgspec import Struct

from tollhouse.attestation.errors import TollhouseError
from tollhouse.attestation.receipts import ReceiptError, read_receipt
from tollhouse.attestation.report import VerificationError
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.attestation import Attestation
from tollhouse.client.consent import Budget, Consent, Offer
from tollhouse.client.errors import BadRequest, OutcomeUnknown
from tollhouse.client.messages import invoke
from tollhouse.client.streams import AsyncStream
from tollhouse.manifest.invocation import callable_tools
from tollhouse.manifest.mcp_catalogue import object_schema
from tollhouse.manifest.model import Tool
from tollhouse.manifest.money import MAX_CREDITS, pounds
from tollhouse.wire.strict_json import read_json

Event = dict[str, Any]


class Order(Struct, frozen=True, forbid_unknown_fields=True):
    """One call, with the terms that the person saw when they agreed to it."""

    edition: str
    tool: int  # its place in that edition's list
    arguments: str  # JSON, as text, so that no number is rounded
    approved: int = 0
    key: str | None = None  # the same on a retry, which is then not charged again


class Session:
    def __init__(self, client: AsyncClient, budget: int | None) -> None:
        self._client = client
        self._limited = budget is not None
        self._budget = Budget(MAX_CREDITS if budget is None else budget)

    async def state(self) -> Event:
        state: Event = {"totals": self._totals(), "tools": []}
        try:
            attestation = await self._client.attest()
        except VerificationError as error:
            return state | {"error": str(error), "attestation": error.attestation.document()}
        except TollhouseError as error:
            return state | {"error": str(error)}
        return state | {
            "attestation": attestation.document(),
            "app": attestation.served.name if attestation.served else "Management API",
            "edition": _edition(attestation),
            "tools": [_describe(tool) for tool in _tools(attestation)],
        }

    async def call(self, order: Order, emit: Callable[[Event], Awaitable[None]]) -> None:
        """Emits `head`, any number of `piece`, then `end`; or at any point `failed`."""
        try:
            answer = await self._open(order)
            try:
                await emit({"kind": "head", **_head(answer)})
                async for piece in answer:
                    await emit({"kind": "piece", "data": piece})
            finally:
                answer.close()
            last = {"kind": "end", **_charge(answer)}
        except TollhouseError as error:
            unknown = isinstance(error, OutcomeUnknown)
            last = {"kind": "failed", "error": str(error), "unknown": unknown}
        await emit(last | {"totals": self._totals()})

    async def _open(self, order: Order) -> AsyncStream:
        attestation = await self._client.attest()
        served, tools = attestation.served, _tools(attestation)
        if not (served and order.edition == _edition(attestation) and 0 <= order.tool < len(tools)):
            raise BadRequest("the app has been replaced since this page showed it")
        arguments = order.arguments.encode()
        try:
            if not isinstance(read_json(arguments), dict):
                raise ValueError("they must be a JSON object")
            method, target, body, media = invoke(served, tools[order.tool], arguments, None)
        except (ValueError, BadRequest) as error:
            raise BadRequest(f"the arguments cannot be sent: {error}") from None

        async def was_approved(offer: Offer) -> bool:
            edition = offer.attestation and _edition(offer.attestation)
            return (offer.credits, edition) == (order.approved, order.edition)

        return await self._client.open(
            method,
            target,
            body=body,
            headers={"Content-Type": media} if media else None,
            consent=Consent(budget=self._budget, ask=was_approved),
            idempotency_key=order.key,
            receipt=True,
        )

    def _totals(self) -> Event:
        budget = self._budget
        return {
            "spent": _amount(budget.spent),
            "reserved": _amount(budget.reserved),
            "remaining": _amount(budget.remaining) if self._limited else None,
        }


def _tools(attestation: Attestation) -> list[Tool]:
    return callable_tools(attestation.served.manifest) if attestation.served else []


def _edition(attestation: Attestation) -> str:
    """It changes with the image or the price list."""
    return f"{attestation.image_digest} {(attestation.manifest_hash or b'').hex()}"


def _amount(credits: int) -> Event:
    return {"credits": credits, "pounds": pounds(credits)}


def _describe(tool: Tool) -> Event:
    return {
        "name": tool.name,
        "title": tool.title,
        "description": tool.description,
        "route": f"{tool.method or 'POST'} {tool.endpoint}" if tool.endpoint else "MCP",
        "schema": object_schema(tool),
        "price": tool.price and _amount(tool.price.most) | {"rates": tool.price.rates},
        "access": tool.access and tool.access.label,
    }


def _head(answer: AsyncStream) -> Event:
    return {
        "status": answer.status,
        "type": answer.headers.get("Content-Type", "").encode(errors="replace").decode(),
        "charged": _amount(answer.charged) if answer.charged else None,
    }


def _charge(answer: AsyncStream) -> Event:
    # The manager's 409 says that the first attempt may yet be charged.
    charge: Event = {"unknown": answer.refusal == "idempotency_conflict"}
    if not answer.charged:
        return charge
    charge |= {"charged": _amount(answer.charged), "replayed": answer.replayed}
    try:
        bundle = answer.bundle
    except ReceiptError as error:
        return charge | {"no_receipt": str(error)}
    key = answer.attestation and answer.attestation.leaf.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise TypeError("a checked receipt must have an attested ECDSA key")
    receipt = read_receipt(bundle.receipt, key).document()
    return charge | {"receipt": receipt, "bundle": bundle.to_json().decode()}
