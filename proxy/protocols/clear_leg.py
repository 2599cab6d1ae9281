"""Unsealed requests from a gateway that terminated TLS. Only declared surfaces serve them."""

import ipaddress

from tollhouse.manifest.surfaces import Surface
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.errors import Refusal, retry_after
from tollhouse.proxy.core.exchange import Handler, Reply, ReplyFilter, Request, refuse
from tollhouse.proxy.core.hub import RateLimiter
from tollhouse.proxy.core.metrics import Tally
from tollhouse.proxy.protocols.cors import ALLOW_ORIGIN, preflight_headers, preflight_method
from tollhouse.wire.headers import Headers, list_items
from tollhouse.wire.sockets import client_of

_CROSS_IN = frozenset(
    b"accept accept-encoding accept-language cache-control content-type content-length host"
    b" if-none-match if-modified-since range user-agent origin".split()
)
_CROSS_OUT = frozenset(
    b"content-type content-length content-encoding content-disposition content-range"
    b" accept-ranges cache-control expires etag last-modified location retry-after vary date"
    b" x-tollhouse-refusal".split()
)
_CREDENTIALS = frozenset((b"authorization", b"cookie", b"x-app-auth"))


def is_clear_leg(request: Request) -> bool:
    edge = request.fields.get(b"x-privasys-edge")
    return edge is not None and not {b"terminate", b"direct"}.isdisjoint(list_items(edge))


class _ClearReply(ReplyFilter):
    def __init__(self, inner: Reply, surface: Surface, cors_open: bool) -> None:
        super().__init__(inner)
        self.status = 0
        self._added = [(b"X-Privasys-Transport", b"public")]
        if not surface.public:
            self._added.append((b"Referrer-Policy", b"same-origin"))
        elif cors_open:
            self._added.append((ALLOW_ORIGIN, b"*"))

    def rewrite(self, status: int, headers: Headers) -> Headers:
        self.status = status
        return [header for header in headers if header[0].lower() in _CROSS_OUT] + self._added


async def serve_clear(
    app: App, request: Request, reply: Reply, serve: Handler, limiter: RateLimiter, tally: Tally
) -> None:
    request.context.sender = None
    surfaces, host = app.manifest.surfaces, app.hostname or ""
    if surfaces.cors_open and (method := preflight_method(request)):
        asked = surfaces.match(method.decode("latin-1"), request.path)
        if asked and asked.public:
            tally.public[host, "preflight"] += 1
            allowed = b", ".join(sorted((_CROSS_IN | asked.headers) - {b"host"}))
            await reply.send(204, [(ALLOW_ORIGIN, b"*"), *preflight_headers(method, allowed)], b"")
            return

    surface = surfaces.match(request.method, request.path)
    if surface is None:
        raise Refusal(403, "sealed_transport_required", "sealed-transport-required", plain=True)
    if surface.public and any(name.lower() in _CREDENTIALS for name, _ in request.headers):
        tally.credentials_seen[host] += 1

    reply = clear = _ClearReply(reply, surface, surfaces.cors_open)
    outcome = None
    try:
        if b"upgrade" in request.fields:
            outcome = "refused"
            raise Refusal(403, "upgrade_refused", "no upgrade on a public route")
        client = host, _client(request)
        if surface.public and not await limiter.allow(client, surfaces.rps, surfaces.burst):
            outcome = "limited"
            message = "too many requests on a public route"
            raise Refusal(429, "rate_limited", message, retry_after(1))
        crossing = _CROSS_IN | surface.headers
        headers = [header for header in request.headers if header[0].lower() in crossing]
        await serve(
            request.unwrapped(request.method, request.target, headers, request.body, "public"),
            reply,
        )
    except Refusal as refusal:
        await refuse(request.context, reply, refusal)
    finally:
        if surface.public and clear.status:
            tally.public[host, outcome or f"{clear.status // 100}xx"] += 1


def _client(request: Request) -> str:
    """The gateway appends the address that it saw. Entries before that are the client's own."""
    last = request.fields.get(b"x-forwarded-for", b"").rpartition(b",")[2].strip().decode("latin-1")
    try:
        return client_of(str(ipaddress.ip_address(last)))
    except ValueError:
        return request.peer.client
