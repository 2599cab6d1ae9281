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
from tollhouse.proxy.core.exchange import Answer, CountedBody, Reply, Request, gather
from tollhouse.proxy.core.memory_budget import count_buffered
from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.core.shares.heavy_work import HeavyWork, json_weight
from tollhouse.wire.headers import Headers, media_of, states_at_most, without_length
from tollhouse.wire.price import price_text
from tollhouse.wire.sizes import KIB

# Read and passed on at once. A caller who hangs up pays for at most this much that never left.
_SLICE_BYTES = 16 * KIB
_COSTLY = b"{[]},\r\n"  # each of these can take the reader a step
_ACCEPT_ENCODING = re.compile(rb"^accept[-_]encoding:.*\n", re.IGNORECASE | re.MULTILINE)
_TRAILER = (b"Trailer", b"X-Billing-Charged, X-Billing-Usage")

HeaderList = list[tuple[bytes, bytes]]


class Metering(Reading):
    """For a price that depends on the answer."""

    __slots__ = ("_heavy", "_request", "_sold", "streamed")

    def __init__(self, price: Price, fee: Fee, request: Request, heavy: HeavyWork) -> None:
        Reading.__init__(self, price)
        self.streamed = False
        self._sold = fee
        self._request = request
        self._heavy = heavy
        if price.max:
            fee.usage = self.usage
        if REQUEST_BYTES in self.usage:
            self.add_request_bytes(query_bytes(request.target))
            if isinstance(request.body, bytes):
                self.add_request_bytes(len(request.body))
            else:
                request.body = CountedBody(request.body, self.add_request_bytes)

    def header_lines(self, lines: bytes) -> bytes:
        fields = self._request.fields
        if b"accept-encoding" in fields or b"accept_encoding" in fields:
            lines = _ACCEPT_ENCODING.sub(b"", lines)
        return lines + b"Accept-Encoding: identity\r\n"

    def relay(self, answer: Answer, headers: HeaderList, reply: Reply) -> Awaitable[None]:
        """Of a 2xx."""
        content_type, encoded = media_of(answer.headers)
        if encoded:
            message = "the app compressed its answer, though we asked it not to: it has no price"
            raise Refusal(502, "answer_encoded", message)
        self.framing = framing_of(content_type)
        if not (answer.complete or states_at_most(headers, HELD_BYTES)):
            return self._relay_stream(answer, headers, reply)
        body = answer.take()
        if answer.complete and len(body) <= _SLICE_BYTES and self.read_if_document(body):
            headers += self._statement()
            return reply.send(answer.status, headers, body, False, answer.reason)
        return self._relay_whole(answer, headers, body, reply)

    async def fee_of_whole(self, body: bytes) -> int:
        """A backend that states the fee inside its answer asks before it adds that."""
        if not self.finished and (len(body) > _SLICE_BYTES or not self.read_if_document(body)):
            for at in range(0, len(body), _SLICE_BYTES):
                await self._read_in_turn(body[at : at + _SLICE_BYTES])
        return self.fee()

    async def _relay_whole(
        self, answer: Answer, headers: HeaderList, start: bytes, reply: Reply
    ) -> None:
        count_buffered(self._request, len(start))
        body = start + await gather(answer, partial(count_buffered, self._request))
        await self.fee_of_whole(body)
        headers += self._statement()
        await reply.send(answer.status, headers, body, False, answer.reason)

    async def _relay_stream(self, answer: Answer, headers: Headers, reply: Reply) -> None:
        self.streamed = True
        await reply.send(
            answer.status, [*without_length(headers), _TRAILER], b"", True, answer.reason
        )
        more = True
        while more:
            await answer.wait()
            more, arrived = not answer.complete, answer.take()
            if len(arrived) <= _SLICE_BYTES and self.feed(arrived, only_if_plain=True):
                await reply.write(arrived, True)
                continue
            for at in range(0, len(arrived), _SLICE_BYTES):
                began = perf_counter()
                await self._read_in_turn(piece := arrived[at : at + _SLICE_BYTES])
                answer.excuse(perf_counter() - began)
                await reply.write(piece, True)
        await reply.write(b"", False, self._statement())

    async def _read_in_turn(self, piece: bytes) -> None:
        weight = json_weight(piece, _COSTLY)
        await self._heavy.run(self._request.owner, weight, partial(self.feed, piece))

    def _statement(self) -> Headers:
        self._sold.credits = credits = self.fee()
        charged = b"X-Billing-Charged", price_text(credits).encode()
        if usage := self.usage:
            return charged, (b"X-Billing-Usage", self.plan.text % tuple(usage.values()))
        return (charged,)
