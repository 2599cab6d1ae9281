"""The one adapter around aiohttp's server.

aiohttp parses requests, queues pipelined ones and applies back-pressure. Its request loop and
response writer are replaced, because a proxy cannot live with their habits: they invent `Server`
and `Content-Type`, drop bytes that are not UTF-8, accept a 720 KB head with no deadline, and log
malformed headers. This leans on RequestHandler's internals, so aiohttp's minor version is pinned.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from itertools import chain
from time import perf_counter
from typing import cast

from aiohttp import StreamReader, web
from aiohttp.http import HttpVersion10, HttpVersion11, RawRequestMessage, WebSocketReader
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong
from aiohttp.streams import EMPTY_PAYLOAD
from aiohttp.web_protocol import _ErrInfo
from OpenSSL import SSL

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.deadlines import NEVER
from tollhouse.proxy.core.exchange import (
    BodyStream,
    CallerGone,
    Handler,
    Refusal,
    Request,
    body_too_large,
)
from tollhouse.proxy.core.logs import RequestRecord, log_bug
from tollhouse.proxy.evidence.leaves import Leaf
from tollhouse.proxy.http.body import Tunnel, Upload
from tollhouse.proxy.http.reply import HttpReply
from tollhouse.wire.headers import content_length
from tollhouse.wire.sizes import KIB
from tollhouse.wire.tls import TlsTransport

_READ_AHEAD_BYTES = 128 * KIB
_NOT_A_PATH = "the request target must be a path, with no #"


def _bad_request(message: str) -> Refusal:
    return Refusal(400, "bad_request", message)


class HttpServer(web.Server):
    """What the connections of one worker share."""

    def __init__(
        self, handle: Handler, observe: Callable[[RequestRecord], None], limits: Limits
    ) -> None:
        super().__init__(cast("Callable[[web.BaseRequest], asyncio.Future[web.Response]]", None))
        self.handle = handle
        self.observe = observe
        self.limits = limits


class Connection(web.RequestHandler):
    """One caller's connection: the Peer of each request on it."""

    leaf: Leaf
    record: RequestRecord

    def __init__(
        self,
        server: HttpServer,
        sock: socket.socket,
        address: str,
        tls: SSL.Connection,
        on_closed: Callable[["Connection"], None],
    ) -> None:
        limits = server.limits
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=0,
            tcp_keepalive=False,  # our own deadlines come long before the kernel's
            access_log=None,  # type: ignore[arg-type]
            max_line_size=limits.head_bytes,
            max_field_size=limits.head_bytes,
            max_headers=limits.head_fields,
            read_bufsize=_READ_AHEAD_BYTES,
            auto_decompress=False,
        )
        self.address = address
        self.attestation = "none"
        self.gone = False
        self.run_on = False
        self.before_sale: Callable[[str], Awaitable[None]] | None = None
        self.limits = limits
        self.closing = False  # no request is served after the current one
        self.ends_with_close = False  # if so, only a reset shows that the body was cut short
        self.busy = False
        self.task: asyncio.Task[None] | None = None
        self.read_deadline = self._loop.time() + limits.handshake_seconds
        self.wire = TlsTransport(sock, tls, self)
        self._server = server
        self._on_closed = on_closed
        self._cut = False
        self._arriving: StreamReader = EMPTY_PAYLOAD  # the body of the last request parsed
        self._said_all = False  # the caller has promised to send nothing more
        self._head_bytes = 0
        self._last_bytes = b""
        self._unparsable: Refusal | None = None

    def export_keying_material(self, label: bytes, context: bytes) -> bytes:
        return self.wire.tls.export_keying_material(label, 32, context)

    def close_after_reply(self) -> None:
        self.closing = True

    def cut(self) -> None:
        """Drops the connection for a reason of ours or the app's, which never earns a fee."""
        self._cut = True
        if self.ends_with_close:
            self.wire.reset()
        else:
            self.wire.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.leaf = self.wire.tls.get_context().get_app_data()
        self.read_deadline = self._loop.time() + self.limits.head_seconds
        super().connection_made(transport)
        self.task = self._task_handler

    def connection_lost(self, exc: BaseException | None) -> None:
        self.gone = not self._cut
        super().connection_lost(exc or ConnectionResetError())
        if not self._arriving.is_eof():
            self._arriving.set_exception(CallerGone())
        if self.task and not self.task.done():
            self.task.add_done_callback(self._forget)
            if not self.run_on:
                self.task.cancel()
        else:
            self._forget()

    def _forget(self, _task: object = None) -> None:
        # We are part of a cycle, so without this the bodies would wait for the garbage collector.
        self.task, self._arriving = None, EMPTY_PAYLOAD
        self._messages.clear()
        self._on_closed(self)

    def data_received(self, data: bytes) -> None:
        if self._unparsable:
            return
        self._last_bytes = self._last_bytes[-6:] + data[-6:]
        parsed_before = self._request_count
        in_head = self._arriving.is_eof() and not self._upgraded
        try:
            super().data_received(data)
        except (IndexError, ValueError):  # from yarl, for some targets in absolute form
            self._give_up_on_head(_bad_request(_NOT_A_PATH))
            return
        if self.busy and self._messages and self._is_far_behind():
            self._pause_reading_for_buffer()
        if self._request_count != parsed_before:
            self._head_bytes = 0
            message, payload = self._messages[-1]
            if isinstance(message, _ErrInfo):
                self._stop_parsing(self._explain(message.exc))
            else:
                self._arriving = payload
        elif in_head and data:
            if not self._head_bytes and not self.busy:
                self.read_deadline = self._loop.time() + self.limits.head_seconds
            self._head_bytes += len(data)
            if self._head_bytes > self.limits.head_bytes:
                self._give_up_on_head(self._head_too_large())

    def may_have_had_trailers(self) -> bool:
        """aiohttp's parser takes a request's last trailer for a header of the next request."""
        return bool(self._messages) or not self._last_bytes.endswith(b"\n0\r\n\r\n")

    def _explain(self, error: BaseException) -> Refusal:
        if isinstance(error, LineTooLong) or "Too many headers" in str(error):
            return self._head_too_large()
        # Later lines of aiohttp's message quote the request.
        reason = cast(HttpProcessingError, error).message.partition(":")[0][:80]
        return _bad_request(f"the request is not valid HTTP/1.1: {reason}")

    def _head_too_large(self) -> Refusal:
        size, fields = self.limits.head_bytes, self.limits.head_fields
        message = f"the request head exceeds {size} bytes or {fields} fields"
        return Refusal(431, "head_too_large", message)

    def _stop_parsing(self, refusal: Refusal) -> None:
        self._unparsable = refusal
        if not self._arriving.is_eof():
            self._arriving.set_exception(refusal)

    def _give_up_on_head(self, refusal: Refusal) -> None:
        self._stop_parsing(refusal)
        self._messages.append((_ErrInfo(refusal.status, refusal, ""), EMPTY_PAYLOAD))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def check_deadline(self, now: float) -> None:
        if self.busy:
            self.wire.notice_hang_up()
        blocked_since = self.wire.blocked_since
        if blocked_since is not None and now - blocked_since > self.limits.stall_seconds:
            self.wire.reset()
        elif now > self.read_deadline:
            self.read_deadline = NEVER
            if self.busy or self.wire.is_closing() or not self.task:
                self.wire.abort()
            elif self._head_bytes:
                self._give_up_on_head(Refusal(408, "head_timeout", "the request head is too slow"))
            else:
                self.wire.close()

    async def start(self) -> None:
        """Serves requests in turn. Unlike aiohttp's own loop, it starts no task for each."""
        limits = self.limits
        while not self.closing and not self.wire.is_closing():
            if not self._messages:
                self._waiter = self._loop.create_future()
                await self._waiter
                self._waiter = None
            self.busy = True
            self.read_deadline = NEVER
            await self._serve_next()
            self.busy = False
            wait = limits.head_seconds if self._head_bytes else limits.idle_seconds
            self.read_deadline = self._loop.time() + wait
        self.read_deadline = self._loop.time() + limits.head_seconds
        if self._said_all:
            self.wire.close()
        else:
            self.wire.linger()

    async def _serve_next(self) -> None:
        """A method of its own, so that an idle connection holds nothing of its last request."""
        began = perf_counter()
        message, payload = self._messages.popleft()
        if self._parser:
            self._parser.message_consumed()
        if self._buffer_paused and not self._is_far_behind():
            self._resume_reading_if_drained()

        reply = HttpReply(self, message, payload)
        record = self.record = RequestRecord(datetime.now(UTC), reply.method)
        try:
            try:
                request = self._request(message, payload, reply)
            except Refusal as refusal:
                self.closing = True
                record.code = refusal.code
                await reply.send(*refusal.render())
            else:
                await self._server.handle(request, reply)
        except CallerGone:
            self.wire.abort()
        except Exception as error:
            log_bug(error)
            await reply.fail()
        finally:
            self.run_on = False
            record.ms = int((perf_counter() - began) * 1e6) / 1e3
            self._server.observe(record)

        if not payload.is_eof() and not self.closing:
            await self._discard(payload)
        if self._arriving is payload and payload.is_eof():
            self._arriving = EMPTY_PAYLOAD
            self._said_all = reply.asked_to_close

    def _is_far_behind(self) -> bool:
        """aiohttp bounds each pipelined body, but not all of them together."""
        queued = sum(payload.total_bytes for _, payload in self._messages)
        return queued > _READ_AHEAD_BYTES or len(self._messages) > self._msg_queue_resume_size

    def _request(
        self, message: RawRequestMessage | _ErrInfo, payload: StreamReader, reply: HttpReply
    ) -> Request:
        if isinstance(message, _ErrInfo):
            raise cast(Refusal, self._unparsable)
        target, headers = message.path, message.raw_headers
        size = len(target) + sum(map(len, chain.from_iterable(headers))) + 4 * len(headers)
        if size > self.limits.head_bytes:
            raise self._head_too_large()
        if message.version is not HttpVersion11 and message.version is not HttpVersion10:
            raise _bad_request("only HTTP/1.1 and HTTP/1.0 are spoken here")
        if target[0] != "/" or "#" in target or message.method == "CONNECT":
            raise _bad_request(_NOT_A_PATH)

        request = Request(message.method, target, headers, b"", self)
        fields = request.fields
        coding = fields.get(b"transfer-encoding")
        if coding is not None and (coding.lower() != b"chunked" or reply.http10):
            raise _bad_request("the only Transfer-Encoding is chunked, in HTTP/1.1")
        if payload.is_eof():
            request.body = b"" if payload is EMPTY_PAYLOAD else b"".join(payload._buffer)
            length: int | None = len(request.body)
        else:
            length = None if coding else content_length(fields[b"content-length"])
            waiting = fields.get(b"expect", b"").lower() == b"100-continue" and not reply.http10
            request.body = reply.upload = Upload(self, payload, length, waiting)
        if length and length > self.limits.body_bytes:
            raise body_too_large(self.limits.body_bytes)
        if message.upgrade:
            self.closing = True  # the parser has stopped at this request
            # Any other protocol, such as h2c, would carry requests past the gate.
            if fields.get(b"upgrade", b"").lower() == b"websocket" and message.method == "GET":
                if request.body:
                    raise _bad_request("a WebSocket handshake has no body")
                request.websocket = True
                request.body = self._open_tunnel()
        return request

    def _open_tunnel(self) -> BodyStream:
        tunnel = Tunnel(StreamReader(self, _READ_AHEAD_BYTES, loop=self._loop))
        self.set_parser(cast(WebSocketReader, tunnel))
        return tunnel

    async def _discard(self, payload: StreamReader) -> None:
        self.read_deadline = self._loop.time() + self.limits.head_seconds
        try:
            await asyncio.sleep(0)  # a cancelled upload must first stop waiting on the payload
            while await payload.readany():
                pass
        except (Refusal, CallerGone):
            self.closing = True

    async def drain(self) -> None:
        if self.wire.blocked_since is not None:
            with contextlib.suppress(ConnectionError):
                await self._drain_helper()
        if self.wire.is_closing():
            self.gone = not self._cut
            raise CallerGone
