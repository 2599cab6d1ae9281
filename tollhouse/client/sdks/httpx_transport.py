"""Transports for httpx2, which today's SDKs use, and for httpx, which older ones do.

The two have one interface, but each takes only its own classes. So a request is answered in the
library that made it, and neither is imported here.
"""

import asyncio
import functools
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, Unpack

from tollhouse.client.errors import OutcomeUnknown
from tollhouse.client.loop_thread import Blocking
from tollhouse.client.options import Settings
from tollhouse.client.sdks.answers import Answer
from tollhouse.client.sdks.forwarder import Forwarder, TimedOut, Timeouts

if TYPE_CHECKING:
    from httpx2 import AsyncBaseTransport, BaseTransport
else:
    AsyncBaseTransport = BaseTransport = object


class AsyncHttpxTransport(AsyncBaseTransport):
    """For `httpx2.AsyncClient(transport=…)`, on asyncio. It takes AsyncClient's arguments."""

    def __init__(self, url: str, **settings: Unpack[Settings]) -> None:
        self._forwarder = Forwarder(url, **settings)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._forwarder.close()

    async def handle_async_request(self, request: Any) -> Any:
        exchange = _Exchange(request)
        await exchange.begin(self._forwarder, request.stream)
        return exchange.response(
            _stream_class(_AsyncBody, exchange.httpx.AsyncByteStream)(exchange)
        )


class HttpxTransport(Blocking, BaseTransport):
    """For `httpx2.Client(transport=…)`. It takes Client's arguments, and threads may share it."""

    def __init__(self, url: str, **settings: Unpack[Settings]) -> None:
        self._forwarder = Forwarder(url, **settings)
        self._start(self._forwarder.close)

    def handle_request(self, request: Any) -> Any:
        exchange = _Exchange(request)
        self._thread.run(exchange.begin(self._forwarder, _off_the_loop(request.stream)))
        return exchange.response(
            _stream_class(_Body, exchange.httpx.SyncByteStream)(exchange, self)
        )


class _Exchange:
    """One request and its answer, with the exceptions that httpx's users expect."""

    answer: Answer

    def __init__(self, request: Any) -> None:
        self._request = request
        self._timeouts = Timeouts(**request.extensions.get("timeout", {}))
        self.httpx = sys.modules[type(request.url).__module__.partition(".")[0]]

    async def begin(self, forwarder: Forwarder, pieces: AsyncIterable[bytes]) -> None:
        request = self._request
        body = request.read() if isinstance(request.stream, self.httpx.ByteStream) else pieces
        try:
            self.answer = await forwarder.forward(
                request.method, str(request.url), request.headers.raw, body, self._timeouts
            )
        except TimedOut as error:
            raise getattr(self.httpx, f"{error.phase.title()}Timeout")(str(error)) from None

    def response(self, stream: object) -> Any:
        answer = self.answer
        headers = [(name, value.encode(errors="surrogateescape")) for name, value in answer.headers]
        extensions = {"http_version": b"HTTP/1.1", "tollhouse": answer.head}
        return self.httpx.Response(
            answer.status, headers=headers, stream=stream, extensions=extensions
        )

    async def next_piece(self) -> bytes:
        try:
            async with asyncio.timeout(self._timeouts.read):
                return await self.answer.next_piece()
        except TimeoutError:
            await self.answer.close()
            raise self.httpx.ReadTimeout(str(TimedOut("read"))) from None
        except OutcomeUnknown as error:
            await self.answer.close()
            raise self.httpx.ReadError(str(error)) from error


class _AsyncBody:
    def __init__(self, exchange: _Exchange) -> None:
        self._exchange = exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while piece := await self._exchange.next_piece():
                yield piece
        finally:  # a stream that is dropped must not run on at its reader's cost
            await self.aclose()

    async def aclose(self) -> None:
        await self._exchange.answer.close()


class _Body:
    def __init__(self, exchange: _Exchange, transport: HttpxTransport) -> None:
        self._exchange = exchange
        self._transport = transport  # whose thread ends when nothing refers to it

    def __iter__(self) -> Iterator[bytes]:
        try:
            while piece := self._transport._thread.run(self._exchange.next_piece()):
                yield piece
        finally:
            self.close()

    def close(self) -> None:
        self._transport._thread.clean_up(self._exchange.answer.close)


@functools.cache
def _stream_class(ours: type, theirs: type) -> type:
    return type(ours.__name__, (ours, theirs), {})


async def _off_the_loop(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    source = iter(pieces)
    while (piece := await asyncio.to_thread(next, source, None)) is not None:
        yield piece
