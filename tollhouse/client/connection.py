"""One HTTP/1.1 connection over TLS, which carries one request at a time."""

import asyncio
import contextlib
import functools
import math
import socket
from typing import Self

from cryptography import x509
from multidict import CIMultiDictProxy
from OpenSSL import SSL

from tollhouse.client.answer_parser import AnswerParser
from tollhouse.client.faults import CLOSED_EARLY, describe
from tollhouse.client.messages import PIECE_BYTES, Origin
from tollhouse.client.transport import AnswerHead, Request
from tollhouse.wire.sizes import KIB
from tollhouse.wire.tls import TlsTransport, new_context

# The first tells a gateway to pass the connection through to the enclave.
ALPN = [b"privasys-ratls/1", b"http/1.1"]
CONTINUE_SECONDS = 1  # then a streamed body is sent unasked, as RFC 9110, section 10.1.1 allows
UNREAD_BYTES = 512 * KIB  # beyond that, the server must wait for our reader


class HttpConnection(asyncio.Protocol):
    """Whatever the other end or the network does wrong is raised as an OSError."""

    def __init__(self, sock: socket.socket, tls: SSL.Connection) -> None:
        self._loop = asyncio.get_running_loop()
        self._tls = tls
        self._fault: OSError | None = None
        self._answer: AnswerParser | None = None
        self._unread_bytes = 0
        self._news = asyncio.Event()  # of the handshake, the answer or a fault
        self._writable = asyncio.Event()
        self._writable.set()
        self._go_ahead = asyncio.Event()
        self._upload: asyncio.Task[None] | None = None
        self._timeout = self._deadline = self._alarm_time = math.inf
        self._alarm: asyncio.TimerHandle | None = None
        self._transport = TlsTransport(sock, tls, self)

    @classmethod
    async def open(cls, origin: Origin, address: Origin) -> Self:
        """Accepts any certificate. The checklist judges it before a secret is sent."""
        sock = await _connect(address)
        tls = SSL.Connection(_context(), sock)
        tls.set_connect_state()
        if name := origin.server_name:
            tls.set_tlsext_host_name(name)
        connection = cls(sock, tls)
        try:
            await connection._news.wait()
            if not connection._transport.established:
                raise ConnectionError(f"the TLS 1.3 handshake failed: {connection._fault}")
        except BaseException:
            connection.drop()
            raise
        return connection

    @property
    def reusable(self) -> bool:
        answered = self._answer is None or self._answer.keep_alive
        sent = self._upload is None and self._writable.is_set()
        return answered and sent and not self._transport.is_closing()

    def chain(self) -> list[x509.Certificate]:
        return self._tls.get_peer_cert_chain(as_cryptography=True) or []

    def exported(self, label: bytes, context: bytes) -> bytes:
        return self._tls.export_keying_material(label, 32, context)

    def drop(self) -> None:
        self._transport.close()
        self._fail(ConnectionError(CLOSED_EARLY))

    # The request.

    async def send(self, request: Request) -> AnswerHead:
        """Returns at the final head, even if the request's body is not all sent by then."""
        message, body = request.message, request.message.body
        answer = self._answer = AnswerParser(message.method)
        self._unread_bytes = 0
        self._timeout = request.timeout
        self._restart_timeout()
        if isinstance(body, bytes) and len(body) <= PIECE_BYTES:
            self._transport.write(b"".join((message.head, request.lines, b"\r\n", body)))
            if request.observe:
                request.observe(body)
        else:
            self._transport.write(b"".join((message.head, request.lines, b"\r\n")))
            self._go_ahead.clear()
            self._upload = self._loop.create_task(self._send_body(request))
        while not answer.status:
            await self._wait()
        return AnswerHead(answer.status, CIMultiDictProxy(answer.headers), answer.trailers)

    async def _send_body(self, request: Request) -> None:
        chunked = not isinstance(request.message.body, bytes)
        if chunked:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._go_ahead.wait(), CONTINUE_SECONDS)
        try:
            async for piece in request.message.pieces():
                if request.observe:
                    request.observe(piece)
                if piece:  # an empty chunk would end the body
                    await self._writable.wait()
                    framed = b"%x\r\n%s\r\n" % (len(piece), piece) if chunked else piece
                    self._transport.write(framed)
                    self._restart_timeout()
                await asyncio.sleep(0)  # or a fast upload would hide an early answer
        except Exception as error:
            self._fail(OSError(f"the request body could not be read: {error!r}"))
        else:
            self._transport.write(b"0\r\n\r\n" if chunked else b"")
            self._upload = None

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    # The answer.

    async def read(self) -> bytes:
        """What has arrived of the body, as soon as anything has; b"" at its end."""
        if (answer := self._answer) is None:
            raise RuntimeError("no request has been sent")
        while not (answer.pieces or answer.complete):
            await self._wait()
        body = b"".join(answer.pieces)
        answer.pieces.clear()
        self._unread_bytes = 0
        if not self._transport.is_reading():
            self._transport.resume_reading()
            self._restart_timeout()
        return body

    async def _wait(self) -> None:
        if self._fault:
            raise self._fault
        self._news.clear()
        await self._news.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._news.set()

    def data_received(self, data: bytes) -> None:
        answer = self._answer
        try:
            if answer is None or answer.complete:
                raise ConnectionError("bytes came that nobody asked for")
            answer.feed(data)
        except ConnectionError as fault:
            self._fail(fault)
            return
        if answer.interim:
            self._go_ahead.set()
        if answer.status:
            self._news.set()
        if not answer.complete:
            self._restart_timeout()
            if answer.pieces:
                self._unread_bytes += len(data)
                if self._unread_bytes > UNREAD_BYTES:
                    self._transport.pause_reading()

    def eof_received(self) -> None:
        if self._answer and not self._fault:
            self._answer.feed_close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(ConnectionError(describe(exc) if isinstance(exc, SSL.Error) else CLOSED_EARLY))

    def _fail(self, fault: OSError) -> None:
        """Ends the connection. What has arrived can still be read, and then `fault` is raised."""
        self._fault = self._fault or fault
        self._transport.abort()
        if self._upload:
            self._upload.cancel()
        if self._alarm:
            self._alarm.cancel()
        self._news.set()

    # The timeout. One timer serves many calls, since setting one costs more than parsing a head.

    def _restart_timeout(self) -> None:
        self._deadline = self._loop.time() + self._timeout
        if self._deadline < self._alarm_time and not self._fault:
            self._set_alarm()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_time = self._deadline
        self._alarm = self._loop.call_at(self._deadline, self._check_deadline)

    def _check_deadline(self) -> None:
        answer_due = self._answer and not self._answer.complete
        if not (answer_due and self._transport.is_reading()):  # so the silence is not the server's
            self._alarm_time = math.inf
        elif self._deadline > self._alarm_time:
            self._set_alarm()
        else:
            self._fail(TimeoutError())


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
        sock: socket.socket = transport.get_extra_info("socket").dup()
    finally:
        transport.abort()
    sock.setblocking(False)
    return sock
