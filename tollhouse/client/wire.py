"""One HTTP/1.1 connection over TLS: aiohttp's parser on the manager's pyOpenSSL transport."""

import asyncio
import functools
import io
import os
import socket
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Self, cast

from aiohttp import ClientError, StreamReader
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, RawResponseMessage
from cryptography import x509
from OpenSSL import SSL

from tollhouse.client.errors import BadRequest
from tollhouse.client.messages import Message, Origin
from tollhouse.wire.tls import TlsTransport, new_context

# The first tells a gateway to pass the connection through to the enclave.
ALPN = [b"privasys-ratls/1", b"http/1.1"]
CONTINUE_SECONDS = 1  # then a streamed body is sent unasked, as RFC 9110, section 10.1.1 allows
FIELD_BYTES = 64 * 1024
PIECE_BYTES = 256 * 1024


class TooLarge(Exception):
    pass


# All the ways in which the other end, or the network, can fail us.
WIRE_ERRORS = (OSError, ClientError, HttpProcessingError, SSL.Error, TooLarge)

Observer = Callable[[bytes], None]


class Wire(ResponseHandler):
    _tls: TlsTransport

    def __init__(self) -> None:
        super().__init__(asyncio.get_running_loop())
        self.body_taken = False  # whether a streamed request body has been read from
        self._handshake: asyncio.Future[BaseException | None] = self._loop.create_future()
        self._upload: asyncio.Task[None] | None = None
        self._settings: tuple[bool, float] | None = None
        self._answer_due = False

    @classmethod
    async def open(cls, origin: Origin, address: Origin) -> Self:
        """Accepts any certificate. The checklist judges it before a secret is sent."""
        sock = await _connect(address)
        tls = SSL.Connection(_context(), sock)
        tls.set_connect_state()
        if name := origin.server_name:
            tls.set_tlsext_host_name(name)
        wire = cls()
        wire._tls = TlsTransport(sock, tls, wire)
        try:
            if failure := await wire._handshake:
                raise ConnectionError(f"the TLS 1.3 handshake failed: {describe(failure)}")
        except BaseException:
            wire.drop()
            raise
        return wire

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if not self._handshake.done():
            self._handshake.set_result(None)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if not self._handshake.done():
            self._handshake.set_result(exc or ConnectionResetError())

    def feed_data(self, data: tuple[RawResponseMessage, StreamReader], size: int = 0) -> None:
        """aiohttp would queue unasked answers without limit, even from an unattested server."""
        if not self._answer_due:
            self._tls.abort()
            return
        self._answer_due = 100 <= data[0].code < 200
        super().feed_data(data, size)

    @property
    def reusable(self) -> bool:
        unsent = self._upload is not None or self.writing_paused
        return not (unsent or self._tls.is_closing() or self.should_close)

    def chain(self) -> list[x509.Certificate]:
        return self._tls.tls.get_peer_cert_chain(as_cryptography=True) or []

    def exported(self, label: bytes, context: bytes) -> bytes:
        return self._tls.tls.export_keying_material(label, 32, context)

    def drop(self) -> None:
        if self._upload:
            self._upload.cancel()
        self._tls.close()
        self._tls.abort()  # if bytes were still unsent

    async def send(
        self, message: Message, lines: bytes, timeout: float, observe: Observer | None = None
    ) -> tuple[RawResponseMessage, StreamReader]:
        """Returns at the final head. `timeout` bounds each silence, now and in the body."""
        settings = (message.method == "HEAD", timeout)
        if settings != self._settings:
            self._settings = settings
            self.set_response_params(
                skip_payload=settings[0],
                read_timeout=timeout,
                auto_decompress=False,
                max_line_size=FIELD_BYTES,
                max_field_size=FIELD_BYTES,
                max_headers=1024,
            )
        body, go_ahead = message.body, None
        self.body_taken, self._answer_due = False, True
        if isinstance(body, bytes) and len(body) <= PIECE_BYTES:
            self._tls.write(b"".join((message.head, lines, b"\r\n", body)))
            if observe:
                observe(body)
        else:
            self._tls.write(b"".join((message.head, lines, b"\r\n")))
            go_ahead = asyncio.Event()
            self._upload = self._loop.create_task(self._send_body(body, go_ahead, observe))
        self.start_timeout()
        while 100 <= (answer := await self.read())[0].code < 200:
            self.start_timeout()
            if go_ahead:
                go_ahead.set()
        return answer

    async def _send_body(
        self,
        body: bytes | Iterable[bytes] | AsyncIterable[bytes],
        go_ahead: asyncio.Event,
        observe: Observer | None,
    ) -> None:
        chunked = not isinstance(body, bytes)
        try:
            if chunked:
                timer = self._loop.call_later(CONTINUE_SECONDS, go_ahead.set)
                await go_ahead.wait()
                timer.cancel()
                self.body_taken = True
            async for piece in _pieces(body):
                if observe:
                    observe(piece)
                if piece:  # an empty chunk would end the body
                    await self._drain_helper()
                    self._tls.write(b"%x\r\n%s\r\n" % (len(piece), piece) if chunked else piece)
                    self.start_timeout()
            self._tls.write(b"0\r\n\r\n" if chunked else b"")
            self._upload = None
        except Exception as error:
            if not self._tls.is_closing():  # so it is the caller's source that failed
                self.set_exception(OSError(f"the request body could not be read: {error!r}"))
                self._tls.abort()


async def read_all(payload: StreamReader, most_bytes: int) -> bytes:
    pieces, size = [], 0
    while piece := await payload.readany():
        pieces.append(piece)
        if (size := size + len(piece)) > most_bytes:
            raise TooLarge(f"the answer is larger than {most_bytes} bytes")
    return b"".join(pieces)


def describe(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, HttpProcessingError):
        return "the answer is not valid HTTP"
    if isinstance(error, ClientError | SSL.SysCallError | SSL.ZeroReturnError):
        return "the connection was closed early"
    if isinstance(error, SSL.Error) and error.args and error.args[0]:
        return str(error.args[0][0][-1])
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)


async def _pieces(body: bytes | Iterable[bytes] | AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    if isinstance(body, bytes):
        for start in range(0, len(body), PIECE_BYTES):
            yield body[start : start + PIECE_BYTES]
    elif isinstance(body, AsyncIterable):
        async for piece in body:
            yield piece
    else:
        if isinstance(
            body, io.BufferedIOBase | io.RawIOBase
        ):  # whose own iterator would give lines
            body = iter(functools.partial(body.read, PIECE_BYTES), b"")
        source = iter(body)
        while (taken := await asyncio.to_thread(next, source, None)) is not None:
            if not isinstance(taken, bytes | bytearray | memoryview):
                raise BadRequest("a body's pieces must be bytes")
            yield bytes(taken)


@functools.cache
def _context() -> SSL.Context:
    context = new_context()
    context.set_alpn_protos(ALPN)
    return context


async def _connect(address: Origin) -> socket.socket:
    loop = asyncio.get_running_loop()
    # The loop resolves the name and tries each address. We then take the socket from it, since
    # TLS runs directly on that.
    transport, _ = await loop.create_connection(asyncio.Protocol, address.host, address.port)
    try:
        sock = cast(socket.socket, transport.get_extra_info("socket").dup())
    finally:
        transport.abort()
    sock.setblocking(False)
    return sock
