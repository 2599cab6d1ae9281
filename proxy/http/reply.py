"""Writes responses, in place of aiohttp's writer."""

from http import HTTPStatus
from typing import TYPE_CHECKING

from aiohttp import StreamReader
from aiohttp.http import HttpVersion10, RawRequestMessage
from aiohttp.web_protocol import _ErrInfo

from tollhouse.proxy.core.exchange import CallerGone, Refusal
from tollhouse.proxy.http.body import Upload
from tollhouse.wire.headers import Headers, render
from tollhouse.wire.sizes import KIB
from tollhouse.wire.tls import RECORD_BYTES

if TYPE_CHECKING:
    from tollhouse.proxy.http.connection import Connection

_WORTH_DISCARDING_BYTES = 256 * KIB  # an unwanted body up to this size costs less than a handshake
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class HttpReply:
    """Writes a response with the headers given, plus only those that frame it."""

    __slots__ = (
        "_came_chunked",
        "_chunked",
        "_connection",
        "_payload",
        "asked_to_close",
        "http10",
        "method",
        "started",
        "upload",
    )

    def __init__(
        self, connection: "Connection", message: RawRequestMessage | _ErrInfo, payload: StreamReader
    ) -> None:
        self.started = False
        self.upload: Upload | None = None
        self._connection = connection
        self._payload = payload
        self._chunked = False
        if isinstance(message, _ErrInfo):
            self.method, self.http10, self._came_chunked = "OTHER", False, False
            self.asked_to_close = False
        else:
            self._came_chunked = message.chunked
            self.method, self.http10 = message.method, message.version is HttpVersion10
            self.asked_to_close = message.should_close
            if message.should_close or self.http10:
                connection.closing = True

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        connection = self._connection
        lines = render(headers)
        if status == 101:
            lines += b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        elif self.method == "HEAD" or status in (204, 304):
            body = b""
        elif b"\ncontent-length:" not in b"\n" + lines.lower():
            if not more:
                lines += b"Content-Length: %d\r\n" % len(body)
            elif self.http10:
                connection.ends_with_close = True
            else:
                self._chunked = True
                lines += b"Transfer-Encoding: chunked\r\n"
        if self.upload:
            self._decide_on_unread_body(self.upload)
        if self._came_chunked and connection.may_have_had_trailers():
            connection.closing = True
        if connection.closing and status != 101:
            lines += b"Connection: close\r\n"

        # A long body follows apart, so that we know exactly when the head has left.
        rest = b""
        if self._chunked or len(body) > RECORD_BYTES:
            body, rest = b"", body
        phrase = reason or _PHRASES.get(status, b"")
        wire = connection.wire
        wire.notice_hang_up()
        wire.write(b"HTTP/1.1 %d %b\r\n%b\r\n%b" % (status, phrase, lines, body))
        if wire.blocked_since is not None or wire.is_closing():
            await connection.drain()
        self.started = True
        connection.record.status = status
        if rest:
            await self.write(rest, more)

    def _decide_on_unread_body(self, upload: Upload) -> None:
        if not self._payload.is_eof():
            small = upload.length is not None and upload.length <= _WORTH_DISCARDING_BYTES
            if upload.awaits_continue or not small:
                self._connection.closing = True
        upload.awaits_continue = False

    async def write(self, piece: bytes, more: bool) -> None:
        if self._chunked:
            piece = b"%x\r\n%b\r\n" % (len(piece), piece) if piece else b""
            if not more:
                piece += b"0\r\n\r\n"
        self._connection.wire.write(piece)
        await self._connection.drain()

    def abort(self) -> None:
        self._connection.closing = True
        self._connection.cut()

    async def fail(self) -> None:
        self._connection.closing = True
        try:
            if self.started:
                self.abort()
            else:
                await self.send(*Refusal(500, "internal_error", "internal error").render())
        except CallerGone:
            pass
