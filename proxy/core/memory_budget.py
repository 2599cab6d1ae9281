"""Counts what a call holds in memory because it cannot be streamed."""

from tollhouse.proxy.core.exchange import CountedBody, Request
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

    def count(size: int) -> None:
        count_buffered(request, MESSAGE_COPIES * size)

    if isinstance(request.body, bytes):
        count(len(request.body))
    else:
        request.body = CountedBody(request.body, count)
    return await request.read(limit)
