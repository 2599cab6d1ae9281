"""Serves the requests of one connection in turn, all in one task."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Final

from OpenSSL import SSL

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.deadlines import NEVER
from tollhouse.proxy.core.errors import CallerGone, Refusal, internal_error
from tollhouse.proxy.core.exchange import Context, Handler, Request, refuse
from tollhouse.proxy.core.link import PeerGone
from tollhouse.proxy.core.logs import RequestRecord, log_bug
from tollhouse.proxy.core.shares.holdings import Standing
from tollhouse.proxy.core.shares.usage import Owner
from tollhouse.proxy.http.parser import Incoming, RequestParser
from tollhouse.proxy.http.reply import HttpReply
from tollhouse.proxy.http.shares import ConnectionShares
from tollhouse.proxy.http.stream import CallerStream, Upload
from tollhouse.proxy.http.turns import Turns
from tollhouse.wire.sizes import KIB
from tollhouse.wire.sockets import client_of
from tollhouse.wire.tls import TlsTransport

# Many clients write a body apart from its head. One that is whole can be checked before it is sent
# on, which lets the app keep its connection. The wait is brief, as the app may be meant to answer
# before the body ends.
_GATHERED_BYTES = 64 * KIB
_GATHER_SECONDS = 0.05
_IDLE_AFTER_SECONDS = 2  # a connection that is about to be used is not idle
# Before a request has begun, and before one has reached the gate.
_NEW: Final = object()
_UNCHECKED: Final = object()


@dataclass(frozen=True, slots=True)
class HttpServer:
    """What the connections of one worker share."""

    handle: Handler
    observe: Callable[[RequestRecord], None]
    limits: Limits
    shares: ConnectionShares
    turns: Turns[CallerStream] = field(default_factory=lambda: Turns(CallerStream.parse))


class Connection(CallerStream):
    """It is the Peer of each request on it, and the Holder of its shares."""

    def __init__(
        self,
        server: HttpServer,
        sock: socket.socket,
        address: str,
        tls: SSL.Connection,
        on_closed: Callable[["Connection"], None],
    ) -> None:
        super().__init__(sock, tls, RequestParser(self, server.limits), server.limits, server.turns)
        self.address = address
        self.client = client_of(address)
        self.attestation = "none"
        self.task: asyncio.Task[None] | None = None
        self._server = server
        self._on_closed = on_closed
        self._reply: HttpReply | None = None  # to the request being served
        self._app: str | None = None  # that its hello named; "" for the management API
        self._counted_as: object = _NEW
        self._holds_memory = False
        self._shed_for: Refusal | None = None
        self._idle_since = self.loop.time()

    def connection_made(self, transport: TlsTransport) -> None:
        super().connection_made(transport)
        self._idle_since = self.loop.time()
        self.task = self.loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.task and not self.task.done():
            self.task.add_done_callback(self._forget)
            if not (self._reply and self._reply.incoming.context.outlives_caller):
                self.task.cancel()
        else:
            self._forget()

    def _forget(self, _task: object = None) -> None:
        self.task = None
        self.transport.tls.set_app_data(None)
        self.parser.discard()
        self._server.shares.handshakes.release(self)
        self._server.shares.connections.release(self)
        self._on_closed(self)

    # Shares.

    def admit(self, app: str) -> bool:
        """Whether there is room for a connection to that app. Its hello may be sent twice."""
        shares = self._server.shares
        if shares.handshakes.release(self):
            try:
                # Apart from the address's other connections, since it may turn out to be a payer's.
                shares.connections.take(self, (app, (_NEW, self.client)), 1)
            except Refusal:
                return False
            self._app = app
        return self._app is not None

    def count_as(self, payer: str | None) -> None:
        if payer != self._counted_as:
            try:
                self._server.shares.connections.refuse_if_greatest(self._move_to(payer))
            except Refusal:
                self.closing = True
                raise

    def _move_to(self, payer: str | None) -> Owner:
        owner = self._app or "", payer or (self.client,)
        self._counted_as = payer
        self._server.shares.connections.move(self, owner)
        return owner

    def hold_memory(self, owner: Owner, size: int) -> None:
        self._holds_memory = True
        self._server.shares.memory.take(self, owner, size)

    def standing(self) -> Standing:
        if reply := self._reply:
            return Standing.PAID if reply.begun and reply.incoming.context.price else Standing.BUSY
        if self.transport.blocked_since is None and (
            self._app is None or self.loop.time() - self._idle_since > _IDLE_AFTER_SECONDS
        ):
            return Standing.IDLE
        return Standing.BUSY

    def shed(self, refusal: Refusal) -> None:
        reply = self._reply
        if reply and not reply.begun and not self.transport.is_closing():
            self._shed_for = refusal
        else:
            self.cut()
        if self.task:
            self.task.cancel()

    # Serving.

    async def _serve(self) -> None:
        parser, transport, limits = self.parser, self.transport, self.limits
        said_all = False
        while not self.closing and not transport.is_closing():
            if parser.requests:
                self.busy, self.read_deadline = True, NEVER
                said_all = await self._serve_one(parser.requests.popleft())
                self.busy = False
                wait = limits.head_seconds if parser.head_bytes else limits.idle_seconds
                self._idle_since = now = self.loop.time()
                self.read_deadline = now + wait
            else:
                await self.arrival()
        self.read_deadline = self.loop.time() + limits.head_seconds
        if said_all:
            transport.close()
        else:
            transport.linger()

    async def _serve_one(self, incoming: Incoming) -> bool:
        """Returns whether the caller has promised to send nothing more."""
        began = perf_counter()
        context, request, server = incoming.context, incoming.request, self._server
        reply = self._reply = HttpReply(self, incoming)
        server.turns.calls += 1
        if self._counted_as is _NEW:
            self._move_to(None)
            self._counted_as = _UNCHECKED
        try:
            ending = None
            try:
                if request and not incoming.complete:
                    await self._await_body(incoming, request, reply)
                if request is None or incoming.error:
                    raise incoming.error or CallerGone
                if not reply.upload:
                    request.body = b"".join(incoming.pieces)
                    incoming.pieces.clear()
                await server.handle(request, reply)
            except (CallerGone, PeerGone):  # without its hub, this worker is about to end
                self.transport.abort()
            except (Exception, asyncio.CancelledError) as error:
                ending = self._end_with(error, context, reply)
            if ending:
                await ending
        finally:
            server.turns.calls -= 1
            self._reply = None
            if self._holds_memory:
                self._holds_memory = False
                server.shares.memory.release(self)
            context.record.ms = int((perf_counter() - began) * 1e6) / 1e3
            server.observe(context.record)
            if request and reply.upload:  # a streamed body and its request are a cycle
                request.body = b""

        if not incoming.complete and not self.closing:
            await self._discard(incoming)
        if incoming.last:
            self.closing = True
        return incoming.said_all and incoming.complete

    async def _end_with(self, error: BaseException, context: Context, reply: HttpReply) -> None:
        self.closing = True
        if isinstance(error, asyncio.CancelledError):
            if self._shed_for is None:
                raise error
            error = self._shed_for
        if not isinstance(error, Refusal):
            log_bug(error)
            error = internal_error()
        with contextlib.suppress(CallerGone):
            await refuse(context, reply, error.with_traceback(None))

    async def _await_body(self, incoming: Incoming, request: Request, reply: HttpReply) -> None:
        """Leaves the body complete, or else makes it a stream."""
        expects = request.fields.get(b"expect", b"").lower() == b"100-continue"
        expects = expects and not incoming.http10 and not request.websocket
        if incoming.length and incoming.length <= _GATHERED_BYTES and not expects:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GATHER_SECONDS):
                    while not incoming.complete and not incoming.error:
                        await self.arrival()
        if not incoming.complete:
            request.body = reply.upload = Upload(self, incoming, expects)

    async def _discard(self, incoming: Incoming) -> None:
        deadline = self.loop.time() + self.limits.head_seconds
        try:
            while await self.next_piece(incoming, deadline):
                pass
        except (Refusal, CallerGone):
            self.closing = True
