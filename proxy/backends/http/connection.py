"""One connection to an app: it sends a request, and is then the Answer to it."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Final, Protocol, cast

from tollhouse.proxy.backends.http.answer import AnswerReader
from tollhouse.proxy.backends.http.bodies import may_begin_with_request, may_hold_request
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.batch import Batch
from tollhouse.proxy.core.errors import AppFault, CallerGone, Refusal
from tollhouse.proxy.core.exchange import BodyStream, Request
from tollhouse.wire.sizes import KIB

# Few servers read the body of these.
_USUALLY_BODILESS: Final = frozenset(("GET", "HEAD", "OPTIONS", "TRACE", "DELETE"))
# Some apps even ignore `Connection: close`. So a body that begins like a request follows its head
# by this long, and is never sent to an app that has answered without it.
_WITHHELD_SECONDS: Final = 0.25
_ONE_WRITE_BYTES: Final = 16 * KIB  # a new socket's buffer takes this much at once


class Owner(Protocol):
    limits: Limits
    awaited: int  # a lone call does not wait for a batch
    writes: Batch[asyncio.Transport, bytes]
    parses: "Batch[AppConnection]"

    def reuse(self, connection: "AppConnection", request: Request) -> None:
        """The exchange has ended cleanly."""

    def withdraw(self, connection: "AppConnection") -> None:
        """The connection can serve no further request."""

    def lose(self, connection: "AppConnection") -> None: ...


def _message(request: Request, header_lines: bytes, framing: bytes, body: bytes = b"") -> bytes:
    start = f"{request.method} {request.target} HTTP/1.1\r\n".encode("utf-8", "surrogateescape")
    return b"".join((start, header_lines, framing, b"\r\n", body))


class AppConnection(AnswerReader):
    def __init__(self, owner: Owner) -> None:
        super().__init__(owner.limits)
        self.carried_body = False
        self._owner = owner
        self._batched = b""
        self._writable: asyncio.Future[None] | None = None
        self._upload: asyncio.Task[None] | None = None
        self._last_words: socket.socket | None = None
        self._on_verdict: Callable[[bool], None] | None = None

    def begin(self, request: Request, header_lines: bytes) -> asyncio.Future[None]:
        """Sends the request. The result is ready when the final head, or a fault, has arrived."""
        if self.transport.is_closing():
            raise AppFault("the app closed the connection", reached=False)
        body, method = request.body, request.method
        length: int | None = None
        if isinstance(body, bytes):
            length = len(body)
            suspect = length and (method in _USUALLY_BODILESS or may_hold_request(body))
        elif request.websocket:
            upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
            self.transport.write(_message(request, header_lines, upgrade))
            return self.expect_answer(request)
        else:
            length, suspect = body.length, True  # its head must leave before we have seen it
        framing = b""
        if length is None:
            framing = b"Transfer-Encoding: chunked\r\n"
        elif length or method == "POST" or b"content-length" in request.fields:
            framing = b"Content-Length: %d\r\n" % length
        if suspect:
            self.reusable = False
            framing += b"Connection: close\r\n"
        if body:
            self.carried_body = True

        if not suspect and isinstance(body, bytes) and len(body) <= _ONE_WRITE_BYTES:
            message = _message(request, header_lines, framing, body)
            if self._owner.awaited > 1:
                self._owner.writes.add(self.transport, message)
            else:
                self.transport.write(message)
        else:
            self._keep_last_words()
            self.transport.write(_message(request, header_lines, framing))
            self._upload = self._loop.create_task(self._send_body(body))
        return self.expect_answer(request)

    def data_received(self, data: bytes) -> None:
        if self._batched:
            self.parse_batched()
        # Bytes that nobody awaits are judged at once.
        elif not (self.status or self.complete) and self._owner.awaited > 1:
            self._batched = data
            self._owner.parses.add(self)
            return
        self.parse(data)

    def parse_batched(self) -> None:
        if data := self._batched:
            self._batched = b""
            self.parse(data)

    def eof_received(self) -> None:
        self.parse_batched()
        super().eof_received()

    def tunnel_opened(self) -> None:
        if self.request:
            self._upload = self._loop.create_task(self._pump(cast(BodyStream, self.request.body)))

    async def _send_body(self, body: bytes | BodyStream) -> None:
        if not isinstance(body, bytes):
            await self._pump(body)
            return
        if may_begin_with_request(body, whole=True):
            await asyncio.sleep(_WITHHELD_SECONDS)
        if self._wants_body():
            self.transport.write(body)
        else:
            self.reusable = False

    async def _pump(self, body: BodyStream) -> None:
        limits, holdups, now = self._limits, self.holdups, self._loop.time
        tunnel = self.status == 101
        chunked = body.length is None and not tunnel
        unchecked = body.length is not None  # a chunk begins with its size, and so with no request
        try:
            while True:
                holdups.await_upload(now())
                piece = await body.read()
                holdups.upload_moved(now())
                if piece and unchecked and may_begin_with_request(piece, len(piece) == body.length):
                    await asyncio.sleep(_WITHHELD_SECONDS)
                unchecked = False
                if not self._wants_body():
                    return
                if chunked:
                    self.transport.writelines((b"%x\r\n" % len(piece), piece, b"\r\n"))
                elif piece:
                    self.transport.write(piece)
                if not piece:
                    return
                if self._writable:
                    self.extend_deadline(limits.stall_seconds)
                    await self._writable
                self.extend_deadline(
                    limits.stall_seconds if self.status else limits.first_byte_seconds
                )
        except (Refusal, CallerGone) as error:
            self.fail(error)

    def _wants_body(self) -> bool:
        return not self.complete and not self.transport.is_closing()

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        if self._writable and not self._writable.done():
            self._writable.set_result(None)
        self._writable = None

    # An app may refuse an upload and close. Our next write then fails, and the event loop closes
    # the socket with the refusal unread. A second descriptor keeps it readable.

    def _keep_last_words(self) -> None:
        with contextlib.suppress(OSError):  # with no descriptor to spare, the caller gets 502
            self._last_words = self.transport.get_extra_info("socket").dup()

    def _read_last_words(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while not (self.complete or self.fault):
                if not (data := sock.recv(256 * KIB, socket.MSG_DONTWAIT)):
                    return
                self.parse(data)

    def _forget_last_words(self) -> None:
        if sock := self._last_words:
            self._last_words = None
            sock.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.parse_batched()
        if exc and self._last_words:
            self._read_last_words(self._last_words)
        self._forget_last_words()
        super().connection_lost(exc)
        self.resume_writing()
        if self._on_verdict:
            self._on_verdict(True)
        self._owner.lose(self)

    # The end of an exchange.

    def close(self) -> None:
        if self._upload:
            # If it had not finished, the app would take the next request for the rest of it.
            self.reusable = not self._upload.cancel() and self.reusable
            self._upload = None
            self._forget_last_words()
        request, self.request, self.fault = self.request, None, None
        finished = self.complete and not self._pieces and not self.transport.get_write_buffer_size()
        if request and finished and self.reusable:
            self._owner.reuse(self, request)
        else:
            self.complete = True
            self._pieces.clear()
            self.drop()

    def check_for_leftovers(self, on_verdict: Callable[[bool], None]) -> None:
        """Ends the connection to learn whether the app read the last body whole.

        Told that no more will come, an app answers whatever it had left as a bad request.
        """
        self.reusable, self._on_verdict = False, on_verdict
        self.transport.write_eof()

    def not_http(self) -> None:
        if on_verdict := self._on_verdict:
            self._on_verdict = None
            on_verdict(False)
        super().not_http()

    def drop(self) -> None:
        self._owner.withdraw(self)
        super().drop()
