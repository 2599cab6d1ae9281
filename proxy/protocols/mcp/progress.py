"""The reply to a call that has a progress token: plain JSON until there is progress to report.

Words in an app's progress may be all that its caller came for. So once any are sent, the answer
has begun, as a stream's has with its head: a paid call then runs to its end even if the caller
leaves, and is charged if it succeeds. Bare numbers, and our own signs of life, begin nothing.
"""

import asyncio
import math
from collections import deque
from typing import Literal

import msgspec
from msgspec import Raw

from tollhouse.proxy.backends.mcp.messages import Members
from tollhouse.proxy.core.errors import CallerGone
from tollhouse.proxy.core.exchange import Reply, ReplyFilter, Request
from tollhouse.proxy.core.memory_budget import count_buffered
from tollhouse.wire import events, mcp
from tollhouse.wire.headers import NO_STORE, Headers
from tollhouse.wire.sizes import MIB

# The app never waits for a slow reader, who could otherwise make it fail and pay nothing.
_WAITING_BYTES = MIB
_STEP = 1e-6  # progress must grow each time, yet stay below whatever the app reports next
_HEAD = [(b"Content-Type", events.MEDIA_TYPE), NO_STORE, (b"X-Accel-Buffering", b"no")]
_FIELD = b"data: "


class _Numbers(msgspec.Struct, forbid_unknown_fields=True):
    progress: float
    total: float | None = None
    message: Literal[""] | None = None


class ProgressReply(ReplyFilter):
    """It takes one whole answer, and must be closed."""

    def __init__(self, inner: Reply, request: Request, token: Raw, quiet_seconds: float) -> None:
        super().__init__(inner)
        self._request = request
        self._token = token
        self._quiet_seconds = quiet_seconds
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(quiet_seconds, self._show_life)
        self._latest: Members = {}  # of the app's reports
        self._signs = 0  # of life, since that report
        self._waiting: deque[tuple[bytes, bool]] = deque()
        self._waiting_bytes = self._counted_bytes = 0
        self._writer: asyncio.Task[None] | None = None
        self._gone = self._begun = False

    @property
    def started(self) -> bool:
        return self._begun

    def relay(self, params: Members) -> None:
        """Raises Refusal."""
        params.pop("progressToken", None)
        self._latest, self._signs = params, 0
        self._notify(params, _numbers_in(params) is None)
        if (grown := self._waiting_bytes - self._counted_bytes) > 0:
            self._counted_bytes += grown
            count_buffered(self._request, grown)

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        self._timer.cancel()
        if self._writer is None:
            try:
                await self._inner.send(status, headers, body)
            finally:
                self._begun = self._inner.started
            return
        await self._writer
        if self._gone:
            raise CallerGone
        await self._write(body, begins=True, more=False)

    def close(self) -> None:
        self._timer.cancel()
        if self._writer:
            self._writer.cancel()

    def _show_life(self) -> None:
        latest = self._latest
        numbers = _numbers_in({key: latest[key] for key in ("progress", "total") if key in latest})
        reached, total = (numbers.progress, numbers.total) if numbers else (0, None)
        self._signs += 1
        progress = reached + self._signs * max(_STEP, math.ulp(reached))
        self._notify({"progress": progress} | ({"total": total} if total else {}), False)

    def _notify(self, params: Members | dict[str, float], begins: bool) -> None:
        self._timer.cancel()
        if self._gone:
            return
        self._timer = self._loop.call_later(self._quiet_seconds, self._show_life)
        if self._waiting_bytes < _WAITING_BYTES:
            text = mcp.notification(mcp.PROGRESS, {"progressToken": self._token, **params})
            self._waiting.append((text, begins))
            self._waiting_bytes += len(text)
            if self._writer is None or self._writer.done():
                self._writer = self._loop.create_task(self._write_waiting())

    async def _write_waiting(self) -> None:
        try:
            if not self._inner.started:
                await self._inner.send(200, _HEAD, b"", True)
            while self._waiting:
                text, begins = self._waiting.popleft()
                await self._write(text, begins, more=True)
                self._waiting_bytes -= len(text)
        except CallerGone:
            self._gone = True

    async def _write(self, message: bytes, begins: bool, more: bool) -> None:
        field = _FIELD
        if begins and not self._begun:
            # Apart, as a long body's head is: a caller who reads most of a message has had it.
            await self._inner.write(field, True)
            field, self._begun, context = b"", True, self._request.context
            if more and context.price:
                context.outlives_caller = True
        await self._inner.write(b"%b%b\n\n" % (field, events.one_line(message)), more)


def _numbers_in(params: Members) -> _Numbers | None:
    """None if there is anything else in them."""
    try:
        return msgspec.json.decode(msgspec.json.encode(params), type=_Numbers)
    except ValueError:
        return None
