"""Pooled HTTP/1.1 connections to an app. Nothing is decoded, followed or sent twice."""

import asyncio
from dataclasses import dataclass
from typing import cast

import httptools

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.deadlines import NEVER, Deadlines
from tollhouse.proxy.core.exchange import Answer, AppFault, BodyStream, CallerGone, Refusal, Request
from tollhouse.wire.headers import list_items
from tollhouse.wire.sizes import KIB

# A request that crosses the app's own close cannot be sent again, so we close first. Common
# servers keep an idle connection for two seconds or more.
_IDLE_SECONDS = 1.0
_MAX_HEAD_BYTES = 128 * KIB  # of the head with any 1xx before it, and likewise of trailers
_MAX_UNTAKEN_BYTES = 256 * KIB
# Some servers leave the body of these unread, and would parse it as a further, unpriced request.
_USUALLY_BODILESS = frozenset(("GET", "HEAD", "OPTIONS", "TRACE", "DELETE"))
_FRAMING_NAME_LENGTHS = frozenset((len(b"content-length"), len(b"transfer-encoding")))


@dataclass(frozen=True, slots=True)
class HttpTarget:
    host: str
    port: int

    async def open(self, limits: Limits) -> "Pool":
        return Pool(self, limits)


class Pool:
    def __init__(self, target: HttpTarget, limits: Limits) -> None:
        self.limits = limits
        self.loop = asyncio.get_running_loop()
        self.deadlines = Deadlines(min(limits.first_byte_seconds, limits.stall_seconds))
        self.connections: set[AppConnection] = set()
        self.idle: dict[AppConnection, None] = {}  # in the order that they were freed
        self.closed = False
        self._target = target
        self._outgoing: list[tuple[asyncio.Transport, bytes]] = []

    def write_soon(self, transport: asyncio.Transport, data: bytes) -> None:
        """The requests of one turn leave together, so the app is woken once and not for each."""
        if not self._outgoing:
            self.loop.call_soon(self._write_all)
        self._outgoing.append((transport, data))

    def _write_all(self) -> None:
        outgoing, self._outgoing = self._outgoing, []
        for transport, data in outgoing:
            if not transport.is_closing():
                transport.write(data)

    async def send(self, request: Request, header_lines: bytes) -> Answer:
        connection = self.idle.popitem()[0] if self.idle else await self._connect()
        try:
            await connection.begin(request, header_lines)
            connection.raise_any_fault()
        except BaseException:
            connection.close()
            raise
        return connection

    async def _connect(self) -> "AppConnection":
        if self.closed:  # its address may be another app's by now
            raise AppFault("the app has been stopped", reached=False)
        try:
            async with asyncio.timeout(self.limits.connect_seconds):
                _, connection = await self.loop.create_connection(
                    lambda: AppConnection(self), self._target.host, self._target.port
                )
        except OSError as error:
            raise AppFault(error.strerror or "connecting timed out", reached=False) from None
        return connection

    def close(self) -> None:
        self.closed = True
        for connection in list(self.connections):
            # Otherwise the app's being stopped would pass for the end of a body with no length.
            connection.fail(AppFault("the app was stopped"))


class _Unwanted(Exception):
    """Stops the parser."""


class AppConnection(asyncio.Protocol):
    """One connection. From `begin` to `close` it is also the Answer to that request."""

    _transport: asyncio.Transport

    def __init__(self, pool: Pool) -> None:
        self.status = 0  # until the final head has arrived
        self.reason = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.complete = True
        self._pool = pool
        self._loop = pool.loop
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._request: Request | None = None
        self.fault: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._upload: asyncio.Task[None] | None = None
        self._deadline = NEVER
        self._bytes_without_body = 0
        self._untaken_bytes = 0
        self._framed = False  # whether the body's end is marked by more than a close
        self._tunnel = False
        self._reusable = True

    # The request.

    def begin(self, request: Request, header_lines: bytes) -> asyncio.Future[None]:
        """Sends the request. The result is ready when the final head, or a fault, has arrived."""
        if self._transport.is_closing():
            raise AppFault("the app closed the connection", reached=False)
        self._request = request
        self.status = self._bytes_without_body = 0
        self.complete = False
        body = request.body
        start = f"{request.method} {request.target} HTTP/1.1\r\n".encode(errors="surrogateescape")
        if body and request.method in _USUALLY_BODILESS and not request.websocket:
            self._reusable = False
            header_lines += b"Connection: close\r\n"
        if isinstance(body, bytes):
            if body or b"content-length" in request.fields or request.method == "POST":
                header_lines += b"Content-Length: %d\r\n" % len(body)
            self._pool.write_soon(self._transport, b"".join((start, header_lines, b"\r\n", body)))
        else:
            self._transport.write(b"".join((start, header_lines, _framing(request, body), b"\r\n")))
            if not request.websocket:
                self._upload = self._loop.create_task(self._send_body(body))
        self._deadline = self._loop.time() + self._pool.limits.first_byte_seconds
        self._waiter = self._loop.create_future()
        return self._waiter

    async def _send_body(self, body: BodyStream) -> None:
        limits = self._pool.limits
        chunked = body.length is None and not self._tunnel
        try:
            while (piece := await body.read()) and not self._transport.is_closing():
                self._transport.writelines(
                    (b"%x\r\n" % len(piece), piece, b"\r\n") if chunked else (piece,)
                )
                if self._writable:
                    self._extend_deadline(limits.stall_seconds)
                    await self._writable
                self._extend_deadline(
                    limits.stall_seconds if self.status else limits.first_byte_seconds
                )
        except (Refusal, CallerGone) as error:
            self.fail(error)
            return
        if chunked and not self._transport.is_closing():
            self._transport.write(b"0\r\n\r\n")

    def _extend_deadline(self, seconds: float) -> None:
        if self._waiter:
            self._deadline = self._loop.time() + seconds

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        if self._writable and not self._writable.done():
            self._writable.set_result(None)
        self._writable = None

    # The answer, as it arrives.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pool.connections.add(self)
        self._pool.deadlines.watch(self)
        if self._pool.closed:
            self._drop()

    def data_received(self, data: bytes) -> None:
        pieces_before = len(self._pieces)
        try:
            if self._tunnel:
                self._pieces.append(data)
            else:
                self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._open_tunnel(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.fail(AppFault("the app's answer is not valid HTTP"))
        if not self.complete:
            self._bound_memory(len(data), len(self._pieces) > pieces_before)
        if self.status:
            self._wake()

    def _bound_memory(self, received: int, had_body: bool) -> None:
        self._bytes_without_body = 0 if had_body else self._bytes_without_body + received
        if self._bytes_without_body > _MAX_HEAD_BYTES:
            self.fail(AppFault("the head of the app's answer is too large"))
        elif had_body:
            self._untaken_bytes += received
            if self._untaken_bytes > _MAX_UNTAKEN_BYTES and not self._transport.is_closing():
                self._transport.pause_reading()

    def on_message_begin(self) -> None:
        if self.complete:
            raise _Unwanted
        self.reason = b""
        self.headers = []
        self._framed = False

    def on_status(self, reason: bytes) -> None:
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.status:
            return  # a trailer
        self.headers.append((name, value))
        if len(name) in _FRAMING_NAME_LENGTHS:
            lower = name.lower()
            if lower == b"content-length":
                self._framed = True
            elif lower == b"transfer-encoding":
                if list_items(value) != [b"chunked"]:
                    raise _Unwanted
                self._framed = True

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if not 100 <= status <= 599:
            raise _Unwanted
        if status >= 200:
            self.status = status
            if self._request and self._request.method == "HEAD":
                # The parser cannot be told that no body follows.
                self.complete = True
                raise _Unwanted

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            self._reusable = self._reusable and self._parser.should_keep_alive()

    def _open_tunnel(self, received: bytes) -> None:
        request = self._request
        protocols = [value.lower() for name, value in self.headers if name.lower() == b"upgrade"]
        if self.status or not (request and request.websocket) or protocols != [b"websocket"]:
            self.fail(AppFault("the app switched protocols unasked"))
            return
        self.status = 101
        self._tunnel = True
        self._framed = self._reusable = False
        self._pieces.append(received)
        self._upload = self._loop.create_task(self._send_body(cast(BodyStream, request.body)))

    def eof_received(self) -> None:
        if self.status and not self._framed and not self.fault:
            self.complete = True
        self.fail(AppFault("the app closed the connection early"))

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(AppFault("the connection to the app broke"))
        self.resume_writing()
        self._pool.connections.discard(self)
        self._pool.deadlines.forget(self)

    def check_deadline(self, now: float) -> None:
        if now > self._deadline:
            self.fail(AppFault("the app stalled", timed_out=True))

    def fail(self, fault: Exception) -> None:
        if not self.complete and not self.fault:
            self.fault = fault
        self._drop()
        self._wake()

    def _wake(self) -> None:
        if waiter := self._waiter:
            self._waiter = None
            self._deadline = NEVER
            if not waiter.done():
                waiter.set_result(None)

    # The answer, as it is read.

    def raise_any_fault(self) -> None:
        if self.fault:
            raise self.fault

    def take(self) -> bytes:
        body = b"".join(self._pieces)
        self._pieces.clear()
        if self._untaken_bytes > _MAX_UNTAKEN_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        self._untaken_bytes = 0
        return body

    async def wait(self) -> None:
        while not self._pieces and not self.complete:
            self.raise_any_fault()
            self._deadline = self._loop.time() + self._pool.limits.stall_seconds
            self._waiter = self._loop.create_future()
            await self._waiter

    def close(self) -> None:
        if self._upload:
            # If it had not finished, the app would take the next request for the rest of it.
            self._reusable = not self._upload.cancel() and self._reusable
            self._upload = None
        self._request = self.fault = None
        sent_all = not self._writable and not self._transport.get_write_buffer_size()
        if (
            self.complete
            and self._reusable
            and sent_all
            and not (self._pieces or self._pool.closed)
        ):
            self._deadline = self._loop.time() + _IDLE_SECONDS
            self._pool.idle[self] = None
        else:
            self.complete = True
            self._pieces.clear()
            self._drop()

    def _drop(self) -> None:
        self._reusable = False
        self._pool.idle.pop(self, None)
        self._transport.abort()


def _framing(request: Request, body: BodyStream) -> bytes:
    if request.websocket:
        return b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
    if body.length is None:
        return b"Transfer-Encoding: chunked\r\n"
    return b"Content-Length: %d\r\n" % body.length
