"""The two directions of a caller's connection, with their back-pressure and deadlines."""

import asyncio
import socket

from OpenSSL import SSL

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.deadlines import NEVER
from tollhouse.proxy.core.errors import CallerGone, Refusal
from tollhouse.proxy.core.leaf import Leaf
from tollhouse.proxy.http.parser import Incoming, RequestParser
from tollhouse.proxy.http.turns import Turns
from tollhouse.wire.tls import TlsTransport


class CallerStream:
    leaf: Leaf

    def __init__(
        self,
        sock: socket.socket,
        tls: SSL.Connection,
        parser: RequestParser,
        limits: Limits,
        turns: Turns["CallerStream"],
    ) -> None:
        self.gone = False
        self.limits = limits
        self.turns = turns
        self.loop = asyncio.get_running_loop()
        self.busy = False
        self.closing = False  # no request is served after the current one
        self.ends_with_close = False  # if so, only a reset shows that the body was cut short
        self.read_deadline = self.loop.time() + limits.handshake_seconds
        self.parser = parser
        self.transport = TlsTransport(sock, tls, self, accepted=True)
        self._cut = False
        self._arrived: asyncio.Future[None] | None = None
        self._flushed: asyncio.Future[bool] | None = None

    def export_keying_material(self, label: bytes, context: bytes) -> bytes:
        return self.transport.tls.export_keying_material(label, 32, context)

    def close_after_reply(self) -> None:
        self.closing = True

    def cut(self) -> None:
        """Drops the connection for a reason of ours or the app's, and not the caller's."""
        self._cut = self.closing = True
        if self.ends_with_close:
            self.transport.reset()
        else:
            self.transport.abort()

    def connection_made(self, transport: TlsTransport) -> None:
        self.leaf = self.transport.tls.get_context().get_app_data()
        self.read_deadline = self.loop.time() + self.limits.head_seconds

    def connection_lost(self, exc: Exception | None) -> None:
        self.gone = not self._cut
        if arriving := self.parser.arriving:
            arriving.error = CallerGone()
        self.parser.stop()
        self.wake()
        self._end_drain(False)

    def check_deadline(self, now: float) -> None:
        transport = self.transport
        if self.busy or self.parser.head_bytes:
            transport.notice_hang_up()
        blocked_since = transport.blocked_since
        if blocked_since is not None and now - blocked_since > self.limits.stall_seconds:
            transport.reset()
        elif now > self.read_deadline:
            self.read_deadline = NEVER
            if self.busy or transport.is_closing() or not transport.established:
                transport.abort()
            elif self.parser.head_bytes:
                self.parser.refuse(Refusal(408, "head_timeout", "the request head is too slow"))
                self.wake()
            else:
                transport.close()

    # Reading.

    def data_received(self, data: bytes) -> None:
        turns = self.turns
        if turns.calls > self.busy or turns.parses.items:  # which may hold our earlier bytes
            turns.parses.add(self, data)
        else:
            self.parse(data)

    def eof_received(self) -> None:
        """The connection is lost at once."""

    def parse(self, data: bytes) -> None:
        parser = self.parser
        head_had_begun = parser.head_bytes
        parser.feed(data)
        if parser.head_bytes and not head_had_begun and not self.busy:
            self.read_deadline = self.loop.time() + self.limits.head_seconds
        pipelined = self.busy and parser.requests
        if pipelined or ((parser.unparsed or parser.arriving) and parser.is_full):
            self.transport.pause_reading()
        self.wake()

    def arrival(self) -> asyncio.Future[None]:
        """Asks for more input. The result is ready when some has come, or none ever will."""
        if self.parser.unparsed:
            self.loop.call_soon(self.parse, b"")
        else:
            self.transport.resume_reading()
        self._arrived = arrived = self.loop.create_future()
        return arrived

    def wake(self) -> None:
        if arrived := self._arrived:
            self._arrived = None
            if not arrived.done():
                arrived.set_result(None)

    async def next_piece(self, incoming: Incoming, deadline: float) -> bytes:
        """Of a body; b"" at its end. Raises Refusal or CallerGone."""
        self.read_deadline = deadline
        try:
            while not (incoming.pieces or incoming.complete or incoming.error):
                await self.arrival()
        finally:
            if self.read_deadline == deadline:  # a cancelled read may end after the next began
                self.read_deadline = NEVER
        if incoming.error:
            raise incoming.error
        if not self.parser.unparsed:
            self.transport.resume_reading()
        return incoming.take()

    # Writing.

    def pause_writing(self) -> None:
        """Each write says for itself whether the kernel took it."""

    def resume_writing(self) -> None:
        self._end_drain(True)

    def _end_drain(self, flushed: bool) -> None:
        if self._flushed and not self._flushed.done():
            self._flushed.set_result(flushed)

    async def drain(self) -> None:
        """Returns once the kernel has all that was written, even if the caller has since left."""
        if not self.transport.is_closing():
            if self.transport.blocked_since is None:
                return
            self._flushed = self.loop.create_future()
            if await self._flushed:
                return
        self.gone = not self._cut
        raise CallerGone


class Upload:
    """A request body on its way in, or what the caller sends after a WebSocket handshake."""

    def __init__(self, stream: CallerStream, incoming: Incoming, awaits_continue: bool) -> None:
        self.length = incoming.length
        self.awaits_continue = awaits_continue  # the caller sends nothing until we ask
        self._stream = stream
        self._incoming = incoming
        # A WebSocket may talk in one direction only, so the app's side watches it for stalls.
        websocket = incoming.request is not None and incoming.request.websocket
        self._patience = NEVER if websocket else stream.limits.stall_seconds

    async def read(self) -> bytes:
        stream = self._stream
        if self.awaits_continue:
            self.awaits_continue = False
            stream.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return await stream.next_piece(self._incoming, stream.loop.time() + self._patience)
