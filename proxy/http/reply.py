"""Writes one response."""

from http import HTTPStatus

from tollhouse.proxy.http.parser import Incoming
from tollhouse.proxy.http.stream import CallerStream, Upload
from tollhouse.wire.headers import Headers, render
from tollhouse.wire.sizes import KIB
from tollhouse.wire.tls import RECORD_BYTES

_WORTH_DISCARDING_BYTES = 256 * KIB  # an unwanted body up to this size costs less than a handshake
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class HttpReply:
    """Writes the headers given, plus only those that frame the response."""

    __slots__ = ("_chunked", "_incoming", "_stream", "started", "upload")

    def __init__(self, stream: CallerStream, incoming: Incoming) -> None:
        self.started = False
        self.upload: Upload | None = None
        self._stream = stream
        self._incoming = incoming
        self._chunked = False

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        stream, incoming = self._stream, self._incoming
        record = incoming.context.record
        lines = render(headers)
        if status == 101:
            lines += b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        elif record.method == "HEAD" or status == 204 or status == 304:
            body = b""
        elif (b"\n" + lines).lower().find(b"\ncontent-length:") < 0:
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
        phrase = reason or _PHRASES.get(status, b"")
        transport = stream.transport
        transport.notice_hang_up()
        transport.write(b"HTTP/1.1 %d %b\r\n%b\r\n%b" % (status, phrase, lines, body))
        if transport.blocked_since is not None or transport.is_closing():
            await stream.drain()
        self.started = True
        record.status = status
        if rest:
            await self.write(rest, more)

    def _decide_on_unread_body(self, upload: Upload) -> None:
        if not self._incoming.complete:
            small = upload.length is not None and upload.length <= _WORTH_DISCARDING_BYTES
            if upload.awaits_continue or not small:
                self._stream.closing = True
        upload.awaits_continue = False

    async def write(self, piece: bytes, more: bool) -> None:
        if self._chunked:
            piece = b"%x\r\n%b\r\n" % (len(piece), piece) if piece else b""
            if not more:
                piece += b"0\r\n\r\n"
        self._stream.transport.write(piece)
        await self._stream.drain()

    def abort(self) -> None:
        self._stream.cut()
