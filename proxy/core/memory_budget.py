"""Bounds the memory that one app's calls hold in bodies that cannot be streamed."""

from tollhouse.proxy.core.errors import Refusal, retry_after
from tollhouse.proxy.core.exchange import BodyStream, Request
from tollhouse.wire.sizes import KIB, MIB

MAX_HELD_BYTES = 128 * MIB
_ALWAYS_ADMITTED_BYTES = 16 * KIB  # small calls go on whatever the large ones hold


class MemoryBudget:
    def __init__(self) -> None:
        self.held_bytes = 0


class Share:
    """One call's part of an allowance, from `with` to its end."""

    __slots__ = ("_allowance", "size")

    def __init__(self, allowance: MemoryBudget) -> None:
        self.size = 0
        self._allowance = allowance

    def __enter__(self) -> "Share":
        return self

    def __exit__(self, *_: object) -> None:
        self._allowance.held_bytes -= self.size

    def add(self, piece: bytes) -> bytes:
        self.size += len(piece)
        self._allowance.held_bytes += len(piece)
        if self._allowance.held_bytes > MAX_HELD_BYTES and self.size > _ALWAYS_ADMITTED_BYTES:
            message = "the app's calls hold as much memory as they may: retry shortly"
            raise Refusal(503, "app_busy", message, retry_after(1))
        return piece

    async def read(self, request: Request, limit: int) -> bytes:
        """The whole body, counted as it arrives."""
        if isinstance(request.body, bytes):
            self.add(request.body)
        else:
            request.body = _Counted(request.body, self)
        return await request.read(limit)


class _Counted:
    def __init__(self, body: BodyStream, share: Share) -> None:
        self.length = body.length
        self._body = body
        self._share = share

    async def read(self) -> bytes:
        return self._share.add(await self._body.read())
