"""Serves the requests of one connection in turn, all in one task."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

from OpenSSL import SSL

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.deadlines import NEVER
from tollhouse.proxy.core.errors import CallerGone, Refusal, internal_error
from tollhouse.proxy.core.exchange import Context, Handler, Request, refuse
from tollhouse.proxy.core.logs import RequestRecord, log_bug
from tollhouse.proxy.http.parser import Incoming
from tollhouse.proxy.http.reply import HttpReply
from tollhouse.proxy.http.stream import CallerStream, Upload
from tollhouse.proxy.http.turns import WriteTurns
from tollhouse.wire.sizes import KIB

# Many clients write a body apart from its head. One that is whole can be checked before it is sent
# on, which lets the app keep its connection. The wait is brief, as the app may be meant to answer
# before the body ends.
_GATHERED_BYTES = 64 * KIB
_GATHER_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class HttpServer:
    """What the connections of one worker share."""

    handle: Handler
    observe: Callable[[RequestRecord], None]
    limits: Limits
    turns: WriteTurns = field(default_factory=WriteTurns)


class Connection(CallerStream):
    def __init__(
        self,
        server: HttpServer,
        sock: socket.socket,
        address: str,
        tls: SSL.Connection,
        on_closed: Callable[["Connection"], None],
    ) -> None:
        super().__init__(sock, address, tls, server.limits)
        self.task: asyncio.Task[None] | None = None
        self._server = server
        self._on_closed = on_closed
        self._call: Context | None = None  # the one being served

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.task = self.loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.task and not self.task.done():
            self.task.add_done_callback(self._forget)
            if not (self._call and self._call.outlives_caller):
                self.task.cancel()
        else:
            self._forget()

    def _forget(self, _task: object = None) -> None:
        # We are part of a cycle, so without this the bodies would wait for the garbage collector.
        self.task = None
        self.parser.requests.clear()
        self.parser.unparsed = memoryview(b"")
        self._on_closed(self)

    async def _serve(self) -> None:
        parser, transport, limits = self.parser, self.transport, self.limits
        said_all = False
        while not self.closing and not transport.is_closing():
            if parser.requests:
                self.busy, self.read_deadline = True, NEVER
                said_all = await self._serve_one(parser.requests.popleft())
                self.busy = False
                wait = limits.head_seconds if parser.head_bytes else limits.idle_seconds
                self.read_deadline = self.loop.time() + wait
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
        context = self._call = incoming.context
        server = self._server
        request, reply = incoming.request, HttpReply(self, incoming, server.turns)
        server.turns.calls += 1
        try:
            if request and not incoming.complete:
                await self._await_body(incoming, request, reply)
            if request is None or incoming.error:
                raise incoming.error or CallerGone
            if not reply.upload:
                request.body = b"".join(incoming.pieces)
                incoming.pieces.clear()
            await server.handle(request, reply)
        except CallerGone:
            self.transport.abort()
        except Exception as error:
            self.closing = True
            if not isinstance(error, Refusal):
                log_bug(error)
            with contextlib.suppress(CallerGone):
                await refuse(
                    context, reply, error if isinstance(error, Refusal) else internal_error()
                )
        finally:
            server.turns.calls -= 1
            self._call = None
            context.record.ms = int((perf_counter() - began) * 1e6) / 1e3
            server.observe(context.record)

        if not incoming.complete and not self.closing:
            await self._discard(incoming)
        if incoming.last:
            self.closing = True
        incoming.request = incoming.error = None  # an upload and its request are a cycle
        return incoming.said_all and incoming.complete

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
