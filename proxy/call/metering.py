"""Reads the meters of one call while its request and its answer pass."""

import re
from functools import partial
from time import perf_counter

from tollhouse.manifest.metering.events import Framing
from tollhouse.manifest.metering.reading import Reading, query_bytes
from tollhouse.manifest.price import Price
from tollhouse.proxy.call.relay import HELD_BYTES
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Answer, BodyStream, Reply, Request, gather
from tollhouse.proxy.core.memory_budget import count_buffered
from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.core.shares.heavy_work import HeavyWork, json_weight
from tollhouse.proxy.rules.charge import cost_of_answer
from tollhouse.wire.headers import Headers, media_of, states_at_most, without_length
from tollhouse.wire.price import price_text, usage_text
from tollhouse.wire.sizes import KIB

# Read and passed on at once. A caller who hangs up pays for at most this much that never left.
_SLICE_BYTES = 16 * KIB
_UNWEIGHED_BYTES = 512
_COSTLY = b"{[,\r\n"  # each of these can take the reader a step
_ACCEPT_ENCODING = re.compile(rb"^accept[-_]encoding:.*\n", re.IGNORECASE | re.MULTILINE)
_TRAILER = (b"Trailer", b"X-Billing-Charged, X-Billing-Usage")


class Metering:
    """For a price that depends on the answer."""

    def __init__(self, price: Price, fee: Fee, request: Request, heavy: HeavyWork) -> None:
        self.reading = request.context.reading = reading = Reading(price)
        self.streamed = False
        self.waited_seconds = 0.0  # for our turn to read, which is no fault of the caller's
        self._price = price
        self._fee = fee
        self._request = request
        self._heavy = heavy
        fee.usage = reading.usage if price.max else None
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

    async def relay(self, answer: Answer, headers: list[tuple[bytes, bytes]], reply: Reply) -> None:
        """Of a 2xx."""
        media_type, encoded = media_of(headers)
        if encoded:
            message = "the app compressed its answer, though we asked it not to: it has no price"
            raise Refusal(502, "answer_encoded", message)
        self.reading.framing = Framing.of(media_type)
        call_id = (b"X-Billing-Call-Id", self._fee.call_id.encode())
        if answer.complete:
            body = answer.take()
        elif states_at_most(headers, HELD_BYTES):
            body = await gather(answer, partial(count_buffered, self._request))
        else:
            self.streamed = True
            await self._relay_stream(answer, [*without_length(headers), call_id, _TRAILER], reply)
            return
        if len(body) <= _SLICE_BYTES:
            self.reading.read_document(body)
        if not self.reading.finished:
            for start in range(0, len(body), _SLICE_BYTES):
                await self._read(body[start : start + _SLICE_BYTES])
        headers += self._statement(answer.status)
        if self._fee.credits:
            headers.append(call_id)
        await reply.send(answer.status, headers, body, False, answer.reason)

    async def _relay_stream(self, answer: Answer, headers: Headers, reply: Reply) -> None:
        reading = self.reading
        await reply.send(answer.status, headers, b"", True, answer.reason)
        more = True
        while more:
            await answer.wait()
            more, arrived = not answer.complete, answer.take()
            if len(arrived) <= _UNWEIGHED_BYTES and more:
                reading.feed(arrived)
                await reply.write(arrived, True)
                continue
            for start in range(0, len(arrived), _SLICE_BYTES):
                await self._read(piece := arrived[start : start + _SLICE_BYTES])
                await reply.write(piece, True)
        await reply.write(b"", False, self._statement(answer.status))

    async def _read(self, piece: bytes) -> None:
        began, feed = perf_counter(), partial(self.reading.feed, piece)
        await self._heavy.run(self._request.owner, json_weight(piece, _COSTLY), feed)
        self.waited_seconds += perf_counter() - began

    def _statement(self, status: int) -> Headers:
        self.reading.finish()
        self._fee.credits = credits = cost_of_answer(self._price, status, self.reading)
        stated = [(b"X-Billing-Charged", price_text(credits).encode())]
        if usage := self._fee.usage:
            stated.append((b"X-Billing-Usage", usage_text(usage).encode()))
        return stated


class _CountedBody:
    def __init__(self, body: BodyStream, reading: Reading) -> None:
        self.length = body.length
        self._body = body
        self._reading = reading

    async def read(self) -> bytes:
        piece = await self._body.read()
        self._reading.add_request_bytes(len(piece))
        return piece
