"""What /rpc adds to a plain call: credentials in the body, a schema, and its form of refusal.

It stands ahead of the gate and decides nothing. Callers that build a body from a model's
arguments, as MCP does, must go round it, or the model could approve its own spending.
"""

from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Raw, Struct

from tollhouse.manifest.routes import route_key
from tollhouse.manifest.wit.rules import SCHEMA, rpc_path
from tollhouse.proxy.core.errors import Refusal, method_not_allowed
from tollhouse.proxy.core.exchange import Reply, Request
from tollhouse.proxy.core.memory_budget import read_counted
from tollhouse.wire.headers import JSON, NO_STORE
from tollhouse.wire.sizes import KIB

_LONGEST_FIELD = 32 * KIB


class _Envelope(Struct):
    """No WIT name has an underscore, so these never stand for a parameter."""

    app_auth: Raw = Raw()
    billing_approved: Raw = Raw()


_ENVELOPE = msgspec.json.Decoder(_Envelope)


class Rpc:
    def __init__(self, app: str, schema: bytes, body_limit: int) -> None:
        self._schema_key = route_key(rpc_path(app, SCHEMA))
        self._schema = schema
        self._body_limit = body_limit

    async def serve(
        self, key: str, request: Request, reply: Reply, gate: Callable[[], Awaitable[None]]
    ) -> None:
        """`gate` serves this same request. Raises Refusal."""
        try:
            if key == self._schema_key:
                if request.method not in ("GET", "HEAD"):
                    raise method_not_allowed("GET", "HEAD")
                await reply.send(200, [JSON, NO_STORE], self._schema)
                return
            if request.method == "POST" and not request.websocket:
                _take_credentials(request, await read_counted(request, self._body_limit))
            await gate()
        except Refusal as refusal:
            details = {**refusal.details, "status": "error", "message": refusal.message}
            raise Refusal(
                refusal.status, refusal.code, refusal.message, refusal.headers, details=details
            ) from None


def _take_credentials(request: Request, body: bytes) -> None:
    """Puts them where the gate looks."""
    fields = request.fields
    if b"authorization" not in fields and (token := fields.get(b"x-app-auth")):
        fields[b"authorization"] = b"Bearer " + token
    if b"app_auth" not in body and b"billing_approved" not in body:
        return
    try:
        envelope = _ENVELOPE.decode(body.decode("utf-8-sig"))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return  # the runner says what is wrong with it, if the gate lets it through
    # A relay sends its own bearer, and in the body that of the user who is to pay.
    if token := _text(envelope.app_auth):
        fields[b"authorization"] = b"Bearer " + token
        fields.pop(b"x-app-auth", None)
    if approval := _text(envelope.billing_approved):
        fields.setdefault(b"x-billing-approved", approval)


def _text(raw: Raw) -> bytes:
    """Anything but a short string stays as it was written, and so verifies or approves nothing."""
    written = bytes(raw)[:_LONGEST_FIELD]
    try:
        text: str | None = msgspec.json.decode(written or b"null", type=str | None)
    except (ValueError, msgspec.DecodeError):
        return written
    return (text or "").encode()
