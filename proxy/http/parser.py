"""Turns a caller's bytes into requests, and refuses whatever is ambiguous. No I/O."""

from collections import deque
from datetime import UTC, datetime
from typing import Final

import httptools

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import Refusal, bad_request, body_too_large
from tollhouse.proxy.core.exchange import Context, Peer, Request
from tollhouse.proxy.core.logs import RequestRecord
from tollhouse.wire.headers import content_length
from tollhouse.wire.sizes import KIB

# httptools cannot be paused, so it is fed this much at a time. That bounds pipelined requests.
_SLICE_BYTES: Final = 8 * KIB
_READ_AHEAD_BYTES: Final = 128 * KIB


class Incoming:
    """One request, with as much of its body as has arrived."""

    request: Request | None = None  # None if its head is refused
    length: int | None = 0  # None: chunked, or a WebSocket
    complete: bool = False
    error: Exception | None = None
    http10: bool = False
    last: bool = False  # no request is served after it
    said_all: bool = False  # the caller has promised to send no more
    held_bytes: int = 0
    received_bytes: int = 0

    def __init__(self, context: Context) -> None:
        self.context = context
        self.pieces: list[bytes] = []

    def take(self) -> bytes:
        body = b"".join(self.pieces)
        self.pieces.clear()
        self.held_bytes = 0
        return body


class _Stop(Exception):
    pass


class RequestParser:
    __deletable__ = ("_peer",)  # for mypyc

    def __init__(self, peer: Peer, limits: Limits) -> None:
        self.requests: deque[Incoming] = deque()
        self.arriving: Incoming | None = None  # the request whose body is still coming
        self.head_bytes = 0  # received since the last end of a head or piece of a body
        self.unparsed = memoryview(b"")
        self._peer = peer
        self._limits = limits
        self._target: list[bytes] = []
        self._pieces: list[bytes] = []
        self.on_url, self.on_body = self._target.append, self._pieces.append
        self._headers: list[tuple[bytes, bytes]] = []
        self._upgrading = False
        self._tunnel = False
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)

    @property
    def is_full(self) -> bool:
        """Whether further bytes should wait in the kernel."""
        arriving = self.arriving
        return bool(self.unparsed) or (
            arriving is not None and arriving.held_bytes > _READ_AHEAD_BYTES
        )

    def feed(self, data: bytes) -> None:
        """Parses until a whole request is waiting. Feed b"" to go on once it has been taken."""
        if len(data) <= _SLICE_BYTES and not self.requests and not self.unparsed:
            self._parse(data)
            return
        rest = self.unparsed
        if data:
            rest = memoryview(bytes(rest) + data if rest else data)
        while rest and len(self.requests) <= (self.arriving is not None):
            arriving = self.arriving
            size = _SLICE_BYTES
            if arriving and arriving.length:
                size = arriving.length - arriving.received_bytes
            self._parse(rest[:size])
            rest = rest[size:]
        self.unparsed = rest or memoryview(b"")  # an empty slice would keep the whole buffer

    def refuse(self, refusal: Refusal, method: str = "OTHER") -> None:
        """Fails the request that is arriving, and parses no more."""
        if self._parser is None:
            return
        incoming = self.arriving
        if incoming is None:
            incoming = self._new(method)
            self.requests.append(incoming)
        incoming.error, incoming.last = refusal, True
        self.stop()

    def stop(self) -> None:
        self._parser, self.arriving, self._tunnel = None, None, False
        self._headers, self.head_bytes = [], 0
        self._pieces.clear()

    def discard(self) -> None:
        """Breaks the cycle with the peer, whose memory would wait for the garbage collector."""
        self.stop()
        self.requests.clear()
        self.unparsed = memoryview(b"")
        del self._peer

    def _parse(self, data: bytes | memoryview) -> None:
        if self._tunnel:
            self.on_body(bytes(data))
        elif parser := self._parser:
            self.head_bytes += len(data)
            try:
                parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._go_on_after_upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                # Junk straight after a request suggests a wrong length, and so a body cut short.
                while self._parser and self.requests and self.requests[0].complete:
                    self.requests.popleft()
                self.refuse(bad_request(f"the request is not valid HTTP/1.1: {error}"))
        if self._pieces and self.arriving:
            self._collect(self.arriving)
        elif self.head_bytes and (
            self.head_bytes > self._limits.head_bytes
            or len(self._headers) > self._limits.head_fields
        ):
            self.refuse(self._head_too_large())

    def _collect(self, incoming: Incoming) -> None:
        """Moves the pieces of a body that have just been parsed to their request."""
        piece = b"".join(self._pieces)
        self._pieces.clear()
        if piece:
            incoming.pieces.append(piece)
            incoming.held_bytes += len(piece)
            incoming.received_bytes += len(piece)
            self.head_bytes = 0
            if incoming.received_bytes > self._limits.body_bytes and not self._tunnel:
                self.refuse(body_too_large(self._limits.body_bytes))

    def _go_on_after_upgrade(self, rest: bytes | memoryview) -> None:
        """httptools skips the body of any request that asks for an upgrade."""
        incoming, self._upgrading = self.arriving, False
        if incoming and incoming.request and incoming.request.websocket:
            self._tunnel = True
        elif incoming and incoming.length == 0:
            self.on_message_complete()
            self.stop()
        elif incoming:
            framing = b"Transfer-Encoding: chunked"
            if incoming.length is not None:
                framing = b"Content-Length: %d" % incoming.length
            self._parser = httptools.HttpRequestParser(self)
            self._parse(b"POST / HTTP/1.1\r\nConnection: close\r\n%b\r\n\r\n" % framing)
        if rest:
            self._parse(rest)

    def _new(self, method: str) -> Incoming:
        return Incoming(Context(RequestRecord(datetime.now(UTC), method), self._peer))

    def _head_too_large(self) -> Refusal:
        size, fields = self._limits.head_bytes, self._limits.head_fields
        message = f"the request head exceeds {size} bytes or {fields} fields"
        return Refusal(431, "head_too_large", message)

    # Called by httptools.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value.rstrip()))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser and not self.arriving:
            method = parser.get_method().decode()
            try:
                self.arriving = incoming = self._read_head(parser, method)
            except Refusal as refusal:
                self.refuse(refusal, method)
                raise _Stop from None
            self.requests.append(incoming)
        self._target.clear()
        self._headers, self.head_bytes = [], 0

    def on_message_complete(self) -> None:
        if (incoming := self.arriving) and not self._upgrading:
            if incoming.length is None:
                self._collect(incoming)
            else:
                incoming.pieces += self._pieces
                self._pieces.clear()
            incoming.complete = incoming.error is None
            self.arriving, self.head_bytes = None, 0
            if self._headers:  # trailers, which nothing may take for the next request's headers
                incoming.last, self._headers = True, []

    def _read_head(self, parser: httptools.HttpRequestParser, method: str) -> Incoming:
        target, headers, limits = b"".join(self._target), self._headers, self._limits
        # A head may have begun, uncounted, in the slice that ended the request before it.
        if len(headers) > limits.head_fields or (
            self.head_bytes + _SLICE_BYTES > limits.head_bytes
            and len(target) + sum(len(n) + len(v) + 4 for n, v in headers) > limits.head_bytes
        ):
            raise self._head_too_large()
        incoming = self._new(method)
        path = target.decode("latin-1")  # httptools admits only ASCII
        if path[0] != "/" or "#" in path or method == "CONNECT":
            raise bad_request("the request target must be a path, with no #")

        request = incoming.request = Request(
            method, path, headers, b"", self._peer, incoming.context
        )
        fields = request.fields
        # Only HTTP/1.1 keeps a connection unasked, so most requests need no further look.
        if (
            b"connection" in fields
            or b"proxy-connection" in fields
            or not parser.should_keep_alive()
        ):
            _read_persistence(parser, incoming)
        if b"host" not in fields and not incoming.http10:
            raise bad_request("an HTTP/1.1 request needs a Host header")
        if b"transfer-encoding" in fields:
            if fields[b"transfer-encoding"].lower() != b"chunked" or incoming.http10:
                raise bad_request("the only Transfer-Encoding is chunked, in HTTP/1.1")
            incoming.length = None
        elif b"content-length" in fields:
            incoming.length = length = content_length(fields[b"content-length"])
            if length > limits.body_bytes:
                raise body_too_large(limits.body_bytes)
        if b"upgrade" in fields and parser.should_upgrade():
            incoming.last = self._upgrading = True
            # Any other protocol, such as h2c, would carry requests past the gate.
            if fields.get(b"upgrade", b"").lower() == b"websocket" and method == "GET":
                if incoming.length != 0:
                    raise bad_request("a WebSocket handshake has no body")
                request.websocket, incoming.length = True, None
        return incoming


def _read_persistence(parser: httptools.HttpRequestParser, incoming: Incoming) -> None:
    if (version := parser.get_http_version()) not in ("1.1", "1.0"):
        raise bad_request("only HTTP/1.1 and HTTP/1.0 are spoken here")
    incoming.http10, incoming.said_all = version == "1.0", not parser.should_keep_alive()
    incoming.last = incoming.http10 or incoming.said_all
