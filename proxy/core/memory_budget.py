"""Counts what a call holds in memory because it cannot be streamed."""

from tollhouse.proxy.core.exchange import BodyStream, Request
from tollhouse.wire.sizes import KIB

# A message is held as it came, as it was decoded, and in the buffer that sends it on.
MESSAGE_COPIES = 3
_UNCOUNTED_BYTES = 64 * KIB  # as much as any connection may hold anyway


def count_buffered(request: Request, size: int) -> None:
    """It is counted until the call ends. Raises Refusal."""
    context = request.context
    context.uncounted_bytes += size
    if context.uncounted_bytes > _UNCOUNTED_BYTES:
        size, context.uncounted_bytes = context.uncounted_bytes, 0
        request.peer.hold_memory(request.owner, size)


async def read_counted(request: Request, limit: int) -> bytes:
    """The whole body, counted as it arrives."""
    if isinstance(request.body, bytes):
        count_buffered(request, MESSAGE_COPIES * len(request.body))
    else:
        request.body = _Counted(request.body, request)
    return await request.read(limit)


class _Counted:
    def __init__(self, body: BodyStream, request: Request) -> None:
        self.length = body.length
        self._body = body
        self._request = request

    async def read(self) -> bytes:
        piece = await self._body.read()
        count_buffered(self._request, MESSAGE_COPIES * len(piece))
        return piece
