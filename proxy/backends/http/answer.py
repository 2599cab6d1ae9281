"""The receiving half of a connection to an app. During an exchange it is the Answer."""

import asyncio
from typing import Final, cast

import httptools

from tollhouse.proxy.backends.http.holdups import Holdups
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.deadlines import NEVER
from tollhouse.proxy.core.errors import AppFault
from tollhouse.proxy.core.exchange import Request
from tollhouse.wire.headers import list_items
from tollhouse.wire.sizes import KIB

_MAX_HEAD_BYTES: Final = 128 * KIB  # of the head with any 1xx before it, and likewise of trailers
_MAX_UNTAKEN_BYTES: Final = 256 * KIB
_CODING: Final = b"transfer-encoding"
_CODING_LENGTH: Final = len(_CODING)


class _Unwanted(Exception):
    """Stops the parser."""


class AnswerReader:
    transport: asyncio.Transport

    def __init__(self, limits: Limits) -> None:
        self.status = 0  # until the final head has arrived
        self.reason = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.complete = True
        self.fault: Exception | None = None
        self.request: Request | None = None
        self.reusable = True
        self.deadline = NEVER
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._holdups: Holdups | None = None  # made once there is one
        self._bytes_without_body = 0
        self._untaken_bytes = 0
        self._fields: list[tuple[bytes, bytes]] = []  # of the head being parsed, or trailers

    def expect_answer(self, request: Request) -> asyncio.Future[None]:
        """The result is ready when the final head, or a fault, has arrived."""
        self.request, self.complete, self._holdups = request, False, None
        self.status = self._bytes_without_body = 0
        self.deadline = self._loop.time() + self._limits.first_byte_seconds
        self._waiter = waiter = self._loop.create_future()
        return waiter

    @property
    def holdups(self) -> Holdups:
        self._holdups = self._holdups or Holdups()
        return self._holdups

    def extend_deadline(self, seconds: float) -> None:
        if self._waiter:
            self.deadline = self._loop.time() + seconds

    def tunnel_opened(self) -> None:
        """The app has accepted a WebSocket."""

    def drop(self) -> None:
        self.reusable = False
        self.transport.abort()

    # As it arrives.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def parse(self, data: bytes) -> None:
        pieces_before = len(self._pieces)
        try:
            if self.status == 101:
                self._pieces.append(data)
            else:
                self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._open_tunnel(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.not_http()
        if not self.complete:
            self._bound_memory(len(data), len(self._pieces) > pieces_before)
        if self.status:
            self._wake()

    def not_http(self) -> None:
        """The app has sent what cannot be parsed, or what nobody asked for."""
        self._break_off(AppFault("the app's answer is not valid HTTP"))

    def _bound_memory(self, received: int, had_body: bool) -> None:
        self._bytes_without_body = 0 if had_body else self._bytes_without_body + received
        if self._bytes_without_body > _MAX_HEAD_BYTES:
            self.fail(AppFault("the head of the app's answer is too large"))
        elif had_body:
            self._untaken_bytes += received
            if self._untaken_bytes > _MAX_UNTAKEN_BYTES and not self.transport.is_closing():
                self.transport.pause_reading()
                self.holdups.stop_reading(self._loop.time())

    def on_message_begin(self) -> None:
        if self.complete:
            raise _Unwanted
        self.reason, self._fields = b"", []

    def on_status(self, reason: bytes) -> None:
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))
        if (
            len(name) == _CODING_LENGTH
            and name.lower() == _CODING
            and list_items(value) != [b"chunked"]
        ):
            raise _Unwanted

    def on_headers_complete(self) -> None:
        status: int = self._parser.get_status_code()
        if not 100 <= status <= 599:
            raise _Unwanted
        self.headers, self._fields = self._fields, []
        if status >= 200:
            self.status = status
            if self.request and self.request.method == "HEAD":
                # The parser cannot be told that no body follows.
                self.complete = True
                raise _Unwanted

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            self.reusable = self.reusable and self._parser.should_keep_alive()

    def _open_tunnel(self, received: bytes) -> None:
        request = self.request
        protocols = [value.lower() for name, value in self.headers if name.lower() == b"upgrade"]
        if self.status or not (request and request.websocket) or protocols != [b"websocket"]:
            self.fail(AppFault("the app switched protocols unasked"))
            return
        self.status = 101
        self.reusable = False
        self._pieces.append(received)
        self.tunnel_opened()

    # As it ends.

    def eof_received(self) -> None:
        if self.status and not self.fault and self._ends_with_close():
            self.complete = True
        self._break_off(AppFault("the app closed the connection early"))

    def connection_lost(self, exc: Exception | None) -> None:
        # Closing with an upload unread resets the connection. A broken pipe shows that the app had
        # ended its half before that, and no fee rests on where a refusal ends.
        ended = isinstance(exc, BrokenPipeError) or self.status >= 400
        if ended and self.status and not self.fault and self._ends_with_close():
            self.complete = True
        self._break_off(AppFault("the connection to the app broke"))

    def _ends_with_close(self) -> bool:
        framing = (b"content-length", _CODING)
        return self.status == 101 or not any(name.lower() in framing for name, _ in self.headers)

    def check_deadline(self, now: float) -> None:
        if now > self.deadline:
            self._break_off(AppFault("the app stalled", timed_out=True))

    def _break_off(self, fault: AppFault) -> None:
        if self._holdups:
            self._holdups.explain(fault, self._loop.time())
        self.fail(fault)

    def fail(self, fault: Exception) -> None:
        if not self.complete and not self.fault:
            self.fault = fault
        self.drop()
        self._wake()

    def _wake(self) -> None:
        if waiter := self._waiter:
            self._waiter = None
            self.deadline = NEVER
            if not waiter.done():
                waiter.set_result(None)

    # As it is read.

    def take(self) -> bytes:
        body = b"".join(self._pieces)
        self._pieces.clear()
        if self._untaken_bytes > _MAX_UNTAKEN_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()
            self.holdups.read_again(self._loop.time())
        self._untaken_bytes = 0
        return body

    def excuse(self, seconds: float) -> None:
        if self._holdups:
            self._holdups.excuse(seconds, self._loop.time())

    async def wait(self) -> None:
        if self._holdups:
            self._holdups.await_app(self._loop.time())
        while not self._pieces and not self.complete:
            if self.fault:
                raise self.fault
            self.deadline = self._loop.time() + self._limits.stall_seconds
            self._waiter = self._loop.create_future()
            await self._waiter
        if self._holdups:
            self._holdups.received(self._untaken_bytes, self._loop.time())
