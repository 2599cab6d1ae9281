"""Writes one response."""

import asyncio
import re
from functools import lru_cache
from http import HTTPStatus
from typing import Final

from tollhouse.proxy.http.parser import Incoming
from tollhouse.proxy.http.stream import CallerStream, Upload
from tollhouse.wire.headers import Headers, render
from tollhouse.wire.sizes import KIB
from tollhouse.wire.tls import RECORD_BYTES

_WORTH_DISCARDING_BYTES = 256 * KIB  # an unwanted body up to this size costs less than a handshake
_PHRASES: Final = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATES_LENGTH: Final = re.compile(rb"\n(?i:content-length):")


@lru_cache(maxsize=64)
def _status_line(status: int, reason: bytes) -> bytes:
    return b"HTTP/1.1 %d %b\r\n" % (status, reason or _PHRASES.get(status, b""))


class HttpReply:
    """Writes the headers given, plus only those that frame the response."""

    def __init__(self, stream: CallerStream, incoming: Incoming) -> None:
        self.incoming = incoming
        self.begun = False  # whether its head may have left
        self.started = False
        self.upload: Upload | None = None
        self._stream = stream
        self._chunked = False

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        stream, incoming = self._stream, self.incoming
        record = incoming.context.record
        lines = _status_line(status, reason) + render(headers)
        if status == 101:
            lines += b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        elif record.method == "HEAD" or status == 204 or status == 304:
            body = b""
        elif not _STATES_LENGTH.search(lines):
            if not more:
                lines += b"Content-Length: %d\r\n" % len(body)
            elif incoming.http10:
                stream.ends_with_close = True
            else:
                self._chunked = True
                lines += b"Transfer-Encoding: chunked\r\n"
        if self.upload:
            self._decide_on_unread_body(self.upload)
        if stream.closing or incoming.last:
            stream.closing = True
            if status != 101:
                lines += b"Connection: close\r\n"

        # A long body follows apart, so that we know exactly when the head has left.
        rest = b""
        if self._chunked or len(body) > RECORD_BYTES:
            body, rest = b"", body
        transport, data = stream.transport, b"".join((lines, b"\r\n", body))
        self.begun = True
        if stream.turns.calls > 1:
            written: asyncio.Future[bool] = stream.loop.create_future()
            stream.turns.writes.add(transport, data, written)
            sent = await written
        else:
            sent = transport.write_now(data)
        if not sent:
            await stream.drain()
        self.started = True
        record.status = status
        if rest:
            await self.write(rest, more)

    def _decide_on_unread_body(self, upload: Upload) -> None:
        if not self.incoming.complete:
            small = upload.length is not None and upload.length <= _WORTH_DISCARDING_BYTES
            if upload.awaits_continue or not small:
                self._stream.closing = True
        upload.awaits_continue = False

    async def write(self, piece: bytes, more: bool, trailers: Headers = ()) -> None:
        if self._chunked:
            piece = b"%x\r\n%b\r\n" % (len(piece), piece) if piece else b""
            if not more:
                piece += b"0\r\n%b\r\n" % render(trailers)
        if not self._stream.transport.write_now(piece):
            await self._stream.drain()

    def abort(self) -> None:
        self._stream.cut()
