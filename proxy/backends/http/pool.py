"""One worker's connections to one app."""

import asyncio
import socket
from dataclasses import dataclass
from functools import partial
from typing import Final, cast

from tollhouse.proxy.backends.http.bodies import begins_blank
from tollhouse.proxy.backends.http.connection import AppConnection
from tollhouse.proxy.backends.http.idle import IdleConnections
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.batch import Batch
from tollhouse.proxy.core.deadlines import Deadlines
from tollhouse.proxy.core.errors import AppFault
from tollhouse.proxy.core.exchange import Answer, Request
from tollhouse.wire.sockets import reset_on_close

# A request that crosses the app's own close cannot be sent again, so we close first. Common
# servers keep an idle connection for two seconds or more.
_IDLE_SECONDS: Final = 1.0
# After this many kinds of exchange with no body left unread, the app is taken to read them all.
_KINDS_CHECKED: Final = 256
# A closed connection keeps its port for a minute, and there are 28,000. So past this many new ones
# in a second, they end with a reset, which keeps none.
_OPENED_A_SECOND: Final = 50

Kind = int  # the hash of an exchange's method, path and status


@dataclass(frozen=True, slots=True)
class HttpTarget:
    host: str  # or, with no port, the address of a Unix socket
    port: int | None = None

    async def open(self, limits: Limits) -> "Pool":
        return Pool(self, limits)


class Pool:
    def __init__(self, target: HttpTarget, limits: Limits) -> None:
        self.limits = limits
        self.awaited = 0  # heads of answers
        self.writes = Batch(_write)
        self.parses = Batch(AppConnection.parse_batched, patience=2)
        self._target = target
        self._loop = asyncio.get_running_loop()
        self._deadlines = Deadlines(min(limits.first_byte_seconds, limits.stall_seconds))
        self._connections: set[AppConnection] = set()
        self._idle = IdleConnections[AppConnection]()
        self._reads_body: dict[Kind, bool] = {}
        self._leaves_bodies = False
        self._opened = 0, 0  # a second of the loop's time, and how many in it
        self._closed = False

    async def send(self, request: Request, header_lines: bytes) -> Answer:
        context = request.context
        connection = self._idle.take(context.sender, context.party) or await self._connect()
        self.awaited += 1
        try:
            await connection.begin(request, header_lines)
            if connection.fault:
                raise connection.fault
        except BaseException:
            connection.close()
            raise
        finally:
            self.awaited -= 1
        return connection

    def close(self) -> None:
        self._closed = True
        for connection in list(self._connections):
            # Otherwise the app's being stopped would pass for the end of a body with no length.
            connection.fail(AppFault("the app was stopped"))

    async def _connect(self) -> AppConnection:
        self._check_open()
        host, port = self._target.host, self._target.port
        connection = AppConnection(self)
        protocol = cast(asyncio.Protocol, connection)
        try:
            async with asyncio.timeout(self.limits.connect_seconds):
                if port is None:
                    await self._loop.create_unix_connection(lambda: protocol, sock=_unix(host))
                else:
                    await self._loop.create_connection(lambda: protocol, host, port)
        except OSError as error:
            raise AppFault(error.strerror or "connecting timed out", reached=False) from None
        if self._closed:
            connection.drop()
        elif not connection.transport.is_closing():
            self._connections.add(connection)
            self._deadlines.watch(connection)
            if self._count_opened() > _OPENED_A_SECOND:
                reset_on_close(connection.transport.get_extra_info("socket"))
        return connection

    def _check_open(self) -> None:
        if self._closed:  # its address may be another app's by now
            raise AppFault("the app has been stopped", reached=False)

    def _count_opened(self) -> int:
        second, (then, count) = int(self._loop.time()), self._opened
        self._opened = second, count + 1 if second == then else 1
        return self._opened[1]

    # Called by the connections.

    def reuse(self, connection: AppConnection, request: Request) -> None:
        connection.deadline = self._loop.time() + _IDLE_SECONDS
        if not connection.carried_body:
            self._idle.add_for_anyone(connection)
            return
        if isinstance(body := request.body, bytes) and body:
            # An unread body would spoil even its own sender's next call.
            kind = hash((request.method, request.path, connection.status))
            if not self._reads_body.get(kind):
                doubted = self._leaves_bodies if self._checked_enough() else begins_blank(body)
                if doubted or kind in self._reads_body:
                    connection.drop()
                    return
                if not self._checked_enough():
                    connection.check_for_leftovers(partial(self._note_verdict, kind))
                    return
        self._idle.add_for(connection, request.context.sender, request.context.party)

    def _checked_enough(self) -> bool:
        return len(self._reads_body) >= _KINDS_CHECKED

    def _note_verdict(self, kind: Kind, read_whole: bool) -> None:
        self._reads_body[kind] = read_whole and self._reads_body.get(kind, True)
        self._leaves_bodies = self._leaves_bodies or not read_whole

    def withdraw(self, connection: AppConnection) -> None:
        self._idle.remove(connection)

    def lose(self, connection: AppConnection) -> None:
        self._connections.discard(connection)
        self._deadlines.forget(connection)


def _write(transport: asyncio.Transport, data: bytes) -> None:
    if not transport.is_closing():
        transport.write(data)


def _unix(address: str) -> socket.socket:
    """uvloop cannot itself connect to an abstract address. Connecting succeeds or fails at once."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)
        sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock
