"""What MCP asks of the HTTP request around a message, and which headers go on to the tool."""

import functools

from tollhouse.proxy.core.errors import Refusal, method_not_allowed
from tollhouse.proxy.core.exchange import Request
from tollhouse.wire import events, mcp
from tollhouse.wire.headers import Headers, is_well_formed
from tollhouse.wire.mcp import Message, RpcError
from tollhouse.wire.mcp_headers import Mirror, mirrored, says

_HANDSHAKE_VERSIONS = frozenset(version.encode() for version in mcp.HANDSHAKE_VERSIONS)
# These describe the JSON-RPC message or its answer, not the tool's.
_OF_THE_MESSAGE = (
    *(b"accept", b"content-", b"digest", b"expect", b"if-", b"last-event-id"),
    *(b"mcp-", b"range", b"repr-digest", b"transfer-encoding", b"upgrade"),
    *(b"x-billing-approved", b"x-http-method", b"x-method-override"),
)
_ACCEPT = [(b"Accept", b"application/json, */*;q=0.8"), (b"Accept-Encoding", b"identity")]


def admit(request: Request, origins: frozenset[bytes]) -> None:
    """Raises Refusal."""
    if request.leg == "public":  # a static prefix must not open every tool to a gateway
        raise Refusal(403, "sealed_transport_required", "sealed-transport-required", plain=True)
    origin = request.fields.get(b"origin")
    foreign = origin is not None and origin != b"https://" + request.fields[b"host"].lower()
    if foreign and origins.isdisjoint((origin, b"*")):
        raise Refusal(403, "origin_forbidden", "pages of that origin may not use MCP here")
    if request.method != "POST":
        raise method_not_allowed("POST")


def sort_headers(request: Request) -> tuple[dict[bytes, bytes], list[tuple[bytes, bytes]]]:
    """MCP's own headers by lower-case name, and those that the tool's request inherits."""
    routing: dict[bytes, bytes] = {}
    inherited = []
    for header in request.headers:
        lower = _name_if_withheld(header[0])
        if lower is None:
            inherited.append(header)
        elif lower.startswith(b"mcp-"):
            routing[lower] = routing[lower] + b"\n" + header[1] if lower in routing else header[1]
    return routing, inherited


@functools.lru_cache(maxsize=256)
def _name_if_withheld(name: bytes) -> bytes | None:
    lower = name.lower()
    withheld = lower.replace(b"_", b"-").startswith(_OF_THE_MESSAGE)
    return lower if withheld and lower != b"accept-language" else None


def check_version(message: Message, routing: dict[bytes, bytes]) -> None:
    """In the order that the protocol gives. Raises RpcError."""
    version = routing.get(b"mcp-protocol-version")
    by_handshake = version is None or version in _HANDSHAKE_VERSIONS
    if not message.modern and (by_handshake or message.method == "initialize"):
        return
    mcp.require_envelope(message)
    expected = {"MCP-Protocol-Version": message.params.meta.version, "Mcp-Method": message.method}
    if message.method == "tools/call" and message.params.name is not None:
        expected["Mcp-Name"] = message.params.name
    for name, value in expected.items():
        if not says(routing.get(name.lower().encode()), (value or "").encode()):
            raise _mismatch(name)
    mcp.require_known_version(message)


def check_mirrors(
    mirrors: tuple[Mirror, ...], arguments: bytes, routing: dict[bytes, bytes]
) -> None:
    """Raises RpcError."""
    for mirror, value in mirrored(mirrors, arguments):
        if not mirror.agrees(routing.get(mirror.header.lower()), value):
            raise _mismatch(mirror.header.decode())


def _mismatch(header: str) -> RpcError:
    return RpcError(mcp.HEADER_MISMATCH, f"the {header} header does not match the body")


def takes_events(request: Request) -> bool:
    accept = request.fields.get(b"accept", b"").lower()
    return events.MEDIA_TYPE in accept or b"*/*" in accept


def tool_headers(
    request: Request, inherited: Headers, message: Message, approval: bytes, content_type: str
) -> Headers:
    """`_meta` may say what a header would, for clients whose headers are the same on every call."""
    headers = [*inherited, *_ACCEPT, (b"X-Billing-Approved", approval)]
    if content_type:
        headers.append((b"Content-Type", content_type.encode()))
    meta = message.params.meta
    if meta.receipt:
        headers.append((b"X-Billing-Receipt", b"request"))
    if meta.idempotency_key is not None:
        key = b"Idempotency-Key", meta.idempotency_key.encode().strip(b" \t")  # as a header is
        in_header = request.fields.get(b"idempotency-key")
        if not is_well_formed(*key) or len(key[1]) > 255 or in_header not in (None, key[1]):
            reason = "must be up to 255 printable characters, and agree with any Idempotency-Key"
            raise RpcError(mcp.INVALID_PARAMS, f"{mcp.IDEMPOTENCY_KEY} {reason}", 200)
        if in_header is None:
            headers.append(key)
    return headers
