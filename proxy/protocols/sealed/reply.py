"""Seals an answer on its way out, as one envelope or as a stream of frames."""

from collections.abc import Callable

import msgspec

from tollhouse.attestation.encoding import from_b64u
from tollhouse.attestation.sealed.channel import (
    DATA,
    END,
    END_OF_STREAM,
    FRAME,
    HEAD,
    LENGTH,
    SINGLE_TYPE,
    STREAM_TYPE,
    Channel,
    ResponseHead,
    with_head,
)
from tollhouse.proxy.core.exchange import Reply, ReplyFilter
from tollhouse.wire.headers import NO_STORE, Headers, states_at_most
from tollhouse.wire.sizes import MIB

_SINGLE = (b"Content-Type", SINGLE_TYPE.encode())
_STREAM = (b"Content-Type", STREAM_TYPE.encode())
_UNBUFFERED = (b"X-Accel-Buffering", b"no")  # or nginx, as a gateway, would hold events back
_HINTS = (b"x-billing-price", b"x-billing-charged", b"x-billing-usage")
_PIECE_BYTES = MIB  # the most that is held for one envelope, or put in one frame


class SealedReply(ReplyFilter):
    """`started` stays the inner reply's, so an answer that is only being held earns no fee."""

    def __init__(
        self, inner: Reply, channel: Channel, context: bytes, count: Callable[[int], None]
    ) -> None:
        super().__init__(inner)
        self.request_id: str | None = None  # set if the answer is to have a sealed head
        self._channel = channel
        self._context = context
        self._count = count  # is told of what is held
        self._frames = 0
        self._held: tuple[int, Headers, bytearray] | None = None

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        self._held = None
        if more and states_at_most(headers, _PIECE_BYTES):
            self._count(len(body))
            self._held = status, headers, bytearray(body)
            return
        outer = [NO_STORE, (b"X-Privasys-Inner-Status", b"%d" % status)]
        head = None
        if self.request_id is None:
            outer += [header for header in headers if header[0].lower() in _HINTS]
        else:
            head = ResponseHead(self.request_id, status, _by_name(headers))
        if more or len(body) > _PIECE_BYTES:
            first = self._frame(HEAD, msgspec.json.encode(head)) if head else b""
            outer += _STREAM, _UNBUFFERED
            await self._inner.send(200, outer, first + self._framed(body, more), more)
        else:
            envelope = self._channel.seal(with_head(head, body) if head else body, self._context)
            outer.append(_SINGLE)
            # Some clients read only the outer status of a single envelope.
            await self._inner.send(status if status >= 400 else 200, outer, envelope)

    async def write(self, piece: bytes, more: bool, trailers: Headers = ()) -> None:
        if self._held is None:
            hints = trailers if self.request_id is None else ()
            await self._inner.write(self._framed(piece, more, trailers), more, hints)
            return
        status, headers, body = self._held
        self._count(len(piece))
        body += piece
        if not more:
            await self.send(status, headers, bytes(body))

    def _framed(self, body: bytes, more: bool, trailers: Headers = ()) -> bytes:
        starts = range(0, len(body), _PIECE_BYTES)
        frames = [self._frame(DATA, body[start : start + _PIECE_BYTES]) for start in starts]
        if not more:
            if self.request_id is not None:
                said = msgspec.json.encode(_by_name(trailers)) if trailers else b""
                frames.append(self._frame(END, said))
            frames.append(END_OF_STREAM)
        return b"".join(frames)

    def _frame(self, kind: int, payload: bytes) -> bytes:
        if self.request_id is not None:
            payload = FRAME.pack(from_b64u(self.request_id), self._frames, kind) + payload
            self._frames += 1
        envelope = self._channel.seal(payload, self._context)
        return LENGTH.pack(len(envelope)) + envelope


def _by_name(headers: Headers) -> dict[str, str]:
    fields: dict[str, str] = {}
    for raw_name, raw_value in headers:
        name, value = raw_name.decode().lower(), raw_value.decode("latin-1")
        fields[name] = f"{fields[name]}, {value}" if name in fields else value
    return fields
