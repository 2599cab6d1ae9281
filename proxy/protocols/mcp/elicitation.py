"""Asks the person behind a client to approve a price, and checks the answer that comes back.

The question's state travels with the client. Its MAC key is derived from the app's leaf key, which
every worker holds and no disk does, so a restart voids all open questions. Its expiry is by the
monotonic clock, which workers share and nobody sets.
"""

import contextlib
import hmac
import os
import struct
import time
from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Raw, Struct

from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.manifest.model import Tool
from tollhouse.manifest.money import in_both_units
from tollhouse.manifest.price import Price
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.leaf import Leaf
from tollhouse.wire.mcp import PARSE_ERROR, Message, Result, RpcError

LIFETIME_SECONDS = 300

_TERMS = struct.Struct(">QQ16s")  # expiry, credits, nonce
_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Approve this payment"}},
    "required": ["approve"],
}


class _Modes(Struct):
    form: Raw = Raw(b"null")


class _Content(Struct):
    approve: bool


class _Response(Struct):
    action: str
    content: _Content


def can_be_asked(message: Message) -> bool:
    capabilities = message.params.meta.capabilities
    offered = bytes(capabilities.elicitation) if capabilities else b""
    if not (offered.startswith(b"{") and message.modern) or is_answer(message):
        return False
    empty = not offered[1:-1].strip()  # the older way to declare forms
    return empty or bytes(msgspec.json.decode(offered, type=_Modes).form) != b"null"


def is_answer(message: Message) -> bool:
    return message.params.request_state is not None or message.params.input_responses is not None


class Question:
    """Whether this payer pays for this call of this tool."""

    def __init__(self, leaf: Leaf, app: App, payer: str, tool: Tool, message: Message) -> None:
        secret = leaf.key.private_numbers().private_value.to_bytes(32)
        self._key = hmac.digest(secret, b"tollhouse mcp elicitation 1", "sha256")
        try:
            arguments = msgspec.json.decode(message.arguments())
        except ValueError as error:  # a number out of range, in an array too long to be checked
            raise RpcError(PARSE_ERROR, f"the arguments cannot be read: {error}") from None
        call = (app.image_digest, app.workload.manifest_hash, payer, message.params.name, arguments)
        self._call = msgspec.json.encode(call, order="sorted")
        self._name = f"{tool.name} on {app.name}"
        self._params = message.params

    def ask(self, credits: int, price: Price | None = None) -> Result:
        """`credits` is the most that the call can cost."""
        terms = _TERMS.pack(int(time.monotonic()) + LIFETIME_SECONDS, credits, os.urandom(16))
        text = f"Pay {price or in_both_units(credits)} for one call to {self._name}?"
        form = {"mode": "form", "message": text, "requestedSchema": _FORM}
        return {
            "resultType": "input_required",
            "requestState": b64u(terms + self._mac(terms)),
            "inputRequests": {"approve": {"method": "elicitation/create", "params": form}},
        }

    async def approved(self, first_use: Callable[[bytes, float], Awaitable[bool]]) -> int | None:
        """The credits that the answer approves. Any answer uses the question up."""
        try:
            state = from_b64u(self._params.request_state or "")
        except ValueError:
            return None
        terms, mac = state[: _TERMS.size], state[_TERMS.size :]
        if not hmac.compare_digest(mac, self._mac(terms)):
            return None
        expiry, credits, _ = _TERMS.unpack(terms)
        # It is remembered well past its expiry, so that the two cannot cross.
        if time.monotonic() > expiry or not await first_use(
            mac, time.time() + 2 * LIFETIME_SECONDS
        ):
            return None
        if responses := self._params.input_responses:
            with contextlib.suppress(ValueError):
                response = msgspec.json.decode(responses.approve, type=_Response)
                if response.action == "accept" and response.content.approve:
                    return int(credits)
        return None

    def _mac(self, terms: bytes) -> bytes:
        return hmac.digest(self._key, terms + self._call, "sha256")
