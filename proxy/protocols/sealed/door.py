"""Opens a sealed request, and hands it to the one gate with a Reply that seals.

Until the envelope is open and its counter accepted, refusals are plain text, which a client cannot
trust. From then on every answer is sealed.
"""

import time
from collections import OrderedDict
from functools import partial
from typing import Final

from tollhouse.attestation.encoding import from_b64u
from tollhouse.attestation.sealed.channel import (
    BOOTSTRAP_PATH,
    MAX_ENVELOPE_BYTES,
    SCHEME,
    SINGLE_TYPE,
    Channel,
    SealError,
    context_of,
    read_envelope,
)
from tollhouse.attestation.sealed.session_key import SESSION_KEY_PATH
from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.backends.wasm.backend import WasmTarget
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Handler, Reply, Request, refuse
from tollhouse.proxy.core.hub import Services
from tollhouse.proxy.core.memory_budget import count_buffered, read_counted
from tollhouse.proxy.core.messages import Session
from tollhouse.proxy.core.shares.heavy_work import HeavyWork
from tollhouse.proxy.protocols.sealed import contents
from tollhouse.proxy.protocols.sealed.bootstrap import Bootstrap, serve_session_key
from tollhouse.proxy.protocols.sealed.hosts import Host, Hosts
from tollhouse.proxy.protocols.sealed.repeats import once_by_content, once_by_id
from tollhouse.proxy.protocols.sealed.reply import SealedReply
from tollhouse.proxy.protocols.sealed.table import unknown_session
from tollhouse.tokens.identity import bearer

_SEALED_TYPE: Final = SINGLE_TYPE.encode()
_SCHEME = SCHEME.lower().encode()
_OWN_PATHS: Final = (BOOTSTRAP_PATH, SESSION_KEY_PATH)
_MOST_CHANNELS = 10_000  # in one worker; the hub lends a forgotten session again


def is_sealed(request: Request) -> bool:
    """Whether it is this module's to serve. Every request to an app is asked."""
    fields = request.fields
    return (
        fields.get(b"content-type", b"").lower().startswith(_SEALED_TYPE)
        or b"x-privasys-sealed" in fields
        or request.path in _OWN_PATHS
    )


class SealedDoor:
    def __init__(
        self, services: Services, tokens: Tokens, heavy: HeavyWork, limits: Limits
    ) -> None:
        self._table = services.sessions
        self._store = services.keys
        self._tokens = tokens
        self._heavy = heavy
        self._limits = limits
        self._hosts = Hosts(self._table)
        self._bootstrap = Bootstrap(
            self._table, tokens.keys, services.limiter, limits.sealed_idle_seconds
        )
        self._channels: OrderedDict[str, tuple[Session, Channel]] = OrderedDict()

    async def serve(self, app: App, request: Request, reply: Reply, serve_app: Handler) -> None:
        """Raises Refusal, but only of a request that was not opened."""
        host = await self._hosts.of(app)
        path = request.path
        if path == BOOTSTRAP_PATH:
            await self._bootstrap.serve(host, request, reply)
        elif path == SESSION_KEY_PATH:
            await serve_session_key(host, request, reply)
        elif request.websocket:
            raise Refusal(400, "upgrade_refused", "a sealed request cannot be upgraded", plain=True)
        else:
            await self._serve_sealed(app, host, request, reply, serve_app)

    async def _serve_sealed(
        self,
        app: App,
        host: Host,
        outer: Request,
        outer_reply: Reply,
        serve_app: Handler,
    ) -> None:
        scheme, _, named = outer.fields.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != _SCHEME:
            raise unknown_session()
        session_id = named.strip().decode("latin-1")
        session, channel = self._channels.get(session_id) or await self._borrow(session_id)
        if session.terms != host.terms:
            raise unknown_session()

        context = context_of(outer.method, outer.target, session_id)
        envelope = await read_counted(outer, MAX_ENVELOPE_BYTES)
        weight = len(envelope) // 4  # decrypting is that much faster than reading text
        counter, plaintext = await self._heavy.run(
            outer.owner, weight, partial(_open, channel, envelope, outer, context)
        )
        outer.body = envelope = b""  # or it would stay in memory for as long as the call runs
        await self._table.accept(session_id, counter)

        outer.context.sender = session_id
        reply = SealedReply(outer_reply, channel, context, partial(count_buffered, outer))
        try:
            if (target := contents.without_marker(outer.target)) is None:
                request = self._without_head(app, host, outer, session_id, plaintext)
            else:
                request = self._with_head(app, outer, target, plaintext, reply)
            if session.subject and (
                host.trusts_gateway or await self._may_assert(session.subject, app, request)
            ):
                request.subject, request.subject_pays = session.subject, host.trusts_gateway
            await serve_app(request, reply)
        except Refusal as refusal:
            refusing = refuse(outer.context, reply, refusal.with_traceback(None))
        else:
            return
        await refusing

    async def _borrow(self, session_id: str) -> tuple[Session, Channel]:
        session, counters = await self._table.borrow(session_id)
        borrowed = self._channels[session_id] = (
            session,
            Channel(session.keys, counters, server=True),
        )
        if len(self._channels) > _MOST_CHANNELS:
            self._channels.popitem(last=False)
        return borrowed

    def _with_head(
        self, app: App, outer: Request, target: str, plaintext: bytes, reply: SealedReply
    ) -> Request:
        reply.request_id = ""  # for the refusal of a head that cannot be read
        head, body = contents.read_head(plaintext)
        reply.request_id = head.id
        contents.check_expiry(head, time.time())
        headers = contents.headers_of_head(head, self._limits.head_fields)
        outer.context.check_payer = partial(once_by_id, self._store, head.id, head.exp)
        return contents.inner_request(outer, app, target, headers, body)

    def _without_head(
        self, app: App, host: Host, outer: Request, session_id: str, body: bytes
    ) -> Request:
        if host.trusts_gateway:
            headers = contents.outer_headers(outer)
        elif not contents.may_be_charged(app, outer.method, outer.target):
            headers = contents.outer_headers(outer)
            # Or the gateway could have the call kept under a name of its own choosing. A Wasm
            # app's access rules take the token from there, unless the body has one.
            token = outer.fields.get(b"x-app-auth", b"")
            if not isinstance(app.target, WasmTarget) and self._tokens.must_withhold(token):
                headers = [header for header in headers if header[0].lower() != b"x-app-auth"]
            outer.context.check_payer = _never
        else:
            # Only a Wasm app, which reads the token and the approval from the body, can be paid.
            headers = []
            call, idle = (outer.method, outer.target, body), self._limits.sealed_idle_seconds
            outer.context.check_payer = partial(
                once_by_content, self._store, session_id, call, idle
            )
        return contents.inner_request(outer, app, outer.target, headers, body)

    async def _may_assert(self, subject: str, app: App, request: Request) -> bool:
        """A gateway can put any voucher that it has seen into anyone's bootstrap.

        So that no one pays for a call made in another's name, the sealed token must agree with it.
        """
        if not contents.may_be_charged(app, request.method, request.target):
            return True
        sent = bearer(request.fields.get(b"authorization", b""))
        token = await self._tokens.verify(sent) if sent else None
        return token is not None and token.claims.subject == subject


async def _never(_payer: str) -> None:
    """The last guard, should some route lead to a price without `may_be_charged` knowing."""
    raise Refusal(402, "payer_required", "payment required: send the token inside the seal")


def _open(channel: Channel, body: bytes, outer: Request, context: bytes) -> tuple[int, bytes]:
    try:
        if not body and outer.method in ("GET", "HEAD"):
            body = from_b64u(outer.fields.get(b"x-privasys-sealed", b"").decode())
        counter, sealed = read_envelope(body)
    except (SealError, ValueError) as error:
        raise Refusal(400, "bad_envelope", f"malformed envelope: {error}", plain=True) from None
    try:
        return counter, channel.open(counter, sealed, context)
    except SealError:
        raise Refusal(401, "bad_seal", "aead open", plain=True) from None
