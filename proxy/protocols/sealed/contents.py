"""What the gate is shown of a sealed request. None of this does I/O.

The gateway can write anything that is outside the seal. So unless the app was loaded to trust
it, nothing from there reaches a call that can be charged.
"""

import re

import msgspec

from tollhouse.attestation.sealed.channel import (
    ID_BYTES,
    MARKER,
    MAX_HEAD_BYTES,
    MAX_LIFE_SECONDS,
    RequestHead,
    SealError,
    split_head,
)
from tollhouse.manifest.mcp_paths import is_endpoint
from tollhouse.manifest.routes import BadPath, route_key
from tollhouse.proxy.backends.wasm.backend import WasmTarget
from tollhouse.proxy.call.calls import bad_path
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Request
from tollhouse.proxy.protocols.mcp.wasm_routes import is_tools_route
from tollhouse.wire.headers import JSON, is_well_formed

_HEAD = msgspec.json.Decoder(RequestHead)
_ID = re.compile(r"[A-Za-z0-9_-]{21}[AQgw]")  # each id has this one spelling
_PLAIN_HOST = re.compile(rb"[\w.-]+(:\d{1,5})?")
# These describe the envelope. An answer with no head could not say how it was encoded.
_OF_THE_ENVELOPE = frozenset(
    b"accept-encoding authorization content-encoding content-length content-type expect host"
    b" transfer-encoding".split()
)

Fields = list[tuple[bytes, bytes]]


def _bad_head(why: object) -> Refusal:
    return Refusal(400, "bad_sealed_head", f"the sealed head is not usable: {why}")


def without_marker(target: str) -> str | None:
    """The target that the app is to get, if this one says that a head is inside."""
    last = target.partition("?")[2].rpartition("&")[2]
    if last == MARKER:
        return target[: -len(MARKER) - 1]
    if last.startswith("__sealed="):
        raise _bad_head(f"the only version known is {MARKER}")
    return None


def read_head(plaintext: bytes) -> tuple[RequestHead, bytes]:
    """The head and the body."""
    try:
        text, body = split_head(plaintext)
        if len(text) > MAX_HEAD_BYTES:
            raise SealError(f"it exceeds {MAX_HEAD_BYTES} bytes")
        head = _HEAD.decode(text)
        if not _ID.fullmatch(head.id):
            raise SealError(f"its id must be {ID_BYTES} bytes, in base64url with no padding")
    except (SealError, ValueError, RecursionError) as error:
        raise _bad_head(error) from None
    return head, body


def check_expiry(head: RequestHead, now: float) -> None:
    if not now < head.exp <= now + MAX_LIFE_SECONDS:
        raise Refusal(
            400,
            "sealed_head_expired",
            f"exp must lie in the next {MAX_LIFE_SECONDS} seconds, and the time here is {now:.0f}:"
            " the request was held up, or a clock is wrong",
        )


def headers_of_head(head: RequestHead, most_fields: int) -> Fields:
    """No HTTP parser has seen these."""
    if len(head.headers) > most_fields:
        raise _bad_head(f"it has more than {most_fields} headers")
    fields = []
    for name, value in head.headers.items():
        try:
            field = name.encode("latin-1").lower(), value.encode("latin-1").strip(b" \t")
        except UnicodeEncodeError:
            field = b"", b""
        if not is_well_formed(*field):
            raise _bad_head(f"the header {name[:64]!r} has a character that HTTP does not allow")
        if field[0] != b"host":
            fields.append(field)
    return fields


def may_be_charged(app: App, method: str, target: str) -> bool:
    """MCP's routes count, since they lead to any tool."""
    try:
        key = route_key(path := target.partition("?")[0])
        is_wasm_tool = isinstance(app.target, WasmTarget) and is_tools_route(key)
        if is_wasm_tool or is_endpoint(app.manifest.mcp, key):
            return True
        route = app.manifest.mcp_route_at(path) or app.manifest.route(key)
        return route.price_for(method) is not None
    except BadPath as error:
        raise bad_path(error) from None


def outer_headers(outer: Request) -> Fields:
    return [header for header in outer.headers if header[0].lower() not in _OF_THE_ENVELOPE]


def inner_request(outer: Request, app: App, target: str, headers: Fields, body: bytes) -> Request:
    host = outer.fields[b"host"]
    # Routing read no further than the name, and an app may build links from the rest.
    headers.append(
        (b"Host", host if _PLAIN_HOST.fullmatch(host) else (app.hostname or "").encode())
    )
    if body and b"content-type" not in dict(headers):
        headers.append(JSON)
    return outer.unwrapped(outer.method, target, headers, body, "sealed")
