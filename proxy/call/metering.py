"""Reads the meters of one call while its request and its answer pass."""

import re
from collections.abc import Awaitable
from functools import partial
from time import perf_counter

from tollhouse.manifest.metering.events import framing_of
from tollhouse.manifest.metering.reading import Reading, query_bytes
from tollhouse.manifest.price import REQUEST_BYTES, Price
from tollhouse.proxy.call.relay import HELD_BYTES
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Answer, BodyStream, Reply, Request, gather
from tollhouse.proxy.core.memory_budget import count_buffered
from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.core.shares.heavy_work import HeavyWork, json_weight
from tollhouse.wire.headers import Headers, media_of, states_at_most, without_length
from tollhouse.wire.price import price_text
from tollhouse.wire.sizes import KIB

# Read and passed on at once. A caller who hangs up pays for at most this much that never left.
_SLICE_BYTES = 16 * KIB
_COSTLY = b"{[,\r\n"  # each of these can take the reader a step
_ACCEPT_ENCODING = re.compile(rb"^accept[-_]encoding:.*\n", re.IGNORECASE | re.MULTILINE)
_TRAILER = (b"Trailer", b"X-Billing-Charged, X-Billing-Usage")

HeaderList = list[tuple[bytes, bytes]]


class Metering:
    """For a price that depends on the answer."""

    __slots__ = ("_fee", "_heavy", "_price", "_request", "reading", "streamed", "waited_seconds")

    def __init__(self, price: Price, fee: Fee, request: Request, heavy: HeavyWork) -> None:
        self.reading = request.context.reading = reading = Reading(price)
        self.streamed = False
        self.waited_seconds = 0.0  # for our turn to read, which is no fault of the caller's
        self._price = price
        self._fee = fee
        self._request = request
        self._heavy = heavy
        if price.max:
            fee.usage = reading.usage
        if REQUEST_BYTES in reading.usage:
            reading.add_request_bytes(query_bytes(request.target))
            if isinstance(request.body, bytes):
                reading.add_request_bytes(len(request.body))
            else:
                request.body = _CountedBody(request.body, reading)

    def header_lines(self, lines: bytes) -> bytes:
        fields = self._request.fields
        if b"accept-encoding" in fields or b"accept_encoding" in fields:
            lines = _ACCEPT_ENCODING.sub(b"", lines)
        return lines + b"Accept-Encoding: identity\r\n"

    def relay(self, answer: Answer, headers: HeaderList, reply: Reply) -> Awaitable[None]:
        """Of a 2xx."""
        reading = self.reading
        content_type, encoded = media_of(answer.headers)
        if encoded:
            message = "the app compressed its answer, though we asked it not to: it has no price"
            raise Refusal(502, "answer_encoded", message)
        reading.framing = framing_of(content_type)
        if not (answer.complete or states_at_most(headers, HELD_BYTES)):
            return self._relay_stream(answer, headers, reply)
        body = answer.take()
        if answer.complete and (
            reading.finished or (len(body) <= _SLICE_BYTES and reading.read_whole(body, True))
        ):
            return self._send_whole(answer, headers, body, reply)
        return self._read_whole(answer, headers, body, reply)

    async def _read_whole(
        self, answer: Answer, headers: HeaderList, start: bytes, reply: Reply
    ) -> None:
        count_buffered(self._request, len(start))
        body = start + await gather(answer, partial(count_buffered, self._request))
        if len(body) > _SLICE_BYTES or not self.reading.read_whole(body, only_if_plain=True):
            for at in range(0, len(body), _SLICE_BYTES):
                await self._read(body[at : at + _SLICE_BYTES])
        await self._send_whole(answer, headers, body, reply)

    def _send_whole(
        self, answer: Answer, headers: HeaderList, body: bytes, reply: Reply
    ) -> Awaitable[None]:
        headers += self._statement()
        return reply.send(answer.status, headers, body, False, answer.reason)

    async def _relay_stream(self, answer: Answer, headers: Headers, reply: Reply) -> None:
        self.streamed, reading = True, self.reading
        head = [*without_length(headers), _TRAILER]
        await reply.send(answer.status, head, b"", True, answer.reason)
        more = True
        while more:
            await answer.wait()
            more, arrived = not answer.complete, answer.take()
            if len(arrived) <= _SLICE_BYTES and reading.feed(arrived, only_if_plain=True):
                await reply.write(arrived, True)
                continue
            for at in range(0, len(arrived), _SLICE_BYTES):
                await self._read(piece := arrived[at : at + _SLICE_BYTES])
                await reply.write(piece, True)
        await reply.write(b"", False, self._statement())

    async def _read(self, piece: bytes) -> None:
        began, feed = perf_counter(), partial(self.reading.feed, piece)
        await self._heavy.run(self._request.owner, json_weight(piece, _COSTLY), feed)
        self.waited_seconds += perf_counter() - began

    def _statement(self) -> Headers:
        self._fee.credits = credits = self.reading.fee()
        charged = b"X-Billing-Charged", price_text(credits).encode()
        if self._price.max:
            return charged, (b"X-Billing-Usage", self.reading.usage_text())
        return (charged,)


class _CountedBody:
    def __init__(self, body: BodyStream, reading: Reading) -> None:
        self.length = body.length
        self._body = body
        self._reading = reading

    async def read(self) -> bytes:
        piece = await self._body.read()
        self._reading.add_request_bytes(len(piece))
        return piece
