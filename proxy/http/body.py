"""What a caller sends after a request's head."""

import asyncio
from typing import TYPE_CHECKING

from aiohttp import StreamReader

from tollhouse.proxy.core.deadlines import NEVER
from tollhouse.proxy.core.exchange import body_too_large

if TYPE_CHECKING:
    from tollhouse.proxy.http.connection import Connection


class Upload:
    """A request body on its way in."""

    def __init__(
        self, connection: "Connection", payload: StreamReader, length: int | None, waiting: bool
    ) -> None:
        self.length = length
        self.awaits_continue = waiting  # the caller sends nothing until we ask
        self._connection = connection
        self._payload = payload

    async def read(self) -> bytes:
        connection = self._connection
        if self.awaits_continue:
            self.awaits_continue = False
            connection.wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        deadline = asyncio.get_running_loop().time() + connection.limits.stall_seconds
        connection.read_deadline = deadline
        try:
            piece = await self._payload.readany()
        finally:
            if connection.read_deadline == deadline:
                connection.read_deadline = NEVER
        if self._payload.total_bytes > connection.limits.body_bytes:
            raise body_too_large(connection.limits.body_bytes)
        return piece


class Tunnel:
    """What the caller sends after a WebSocket handshake, unparsed."""

    length: int | None = None

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self._reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self._reader.feed_eof()

    async def read(self) -> bytes:
        return await self._reader.readany()
