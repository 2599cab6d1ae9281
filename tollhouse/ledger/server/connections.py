"""Accepts connections, and bounds how many there are and how long each may dawdle."""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tollhouse.ledger.server.limits import Limits
from tollhouse.ledger.server.problems import try_later
from tollhouse.wire.sockets import client_of, reset_on_close

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Connection:
    socket: socket.socket
    address: str
    since: float = field(default_factory=time.monotonic)  # or when its last caller was served
    caller: str | None = None  # while a request with a good token is being served
    spared: bool = False

    @property
    def holder(self) -> tuple[str, str]:
        return ("address", self.address) if self.caller is None else ("caller", self.caller)


class Connections:
    """When they are full, whoever holds most loses their oldest."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._open: dict[int, _Connection] = {}
        self._requests: Counter[str] = Counter()

    async def accept(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        """Until cancelled. asyncio's own server would not count a handshake that never ends."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)

        async def shake_hands(accepted: socket.socket) -> None:
            with contextlib.suppress(OSError):
                await loop.connect_accepted_socket(protocol, accepted, ssl=tls)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._cut_the_idle())
            while True:
                try:
                    accepted, peer = await loop.sock_accept(listener)
                except OSError as error:
                    log.warning("cannot accept a connection: %s", error)
                    await asyncio.sleep(0.1)
                    continue
                self._make_room()
                self._open[accepted.fileno()] = _Connection(accepted, client_of(peer[0]))
                tasks.create_task(shake_hands(accepted))
                await asyncio.sleep(0)  # or a flood of connections would be all that is served

    @contextlib.contextmanager
    def serving(
        self, transport: asyncio.BaseTransport | None, caller: str, *, spared: bool
    ) -> Iterator[None]:
        """One who is `spared` is neither refused nor cut."""
        raw = transport and transport.get_extra_info("socket")
        if not raw or (connection := self._open.get(raw.fileno())) is None:
            raise ConnectionResetError
        most = self._limits.requests_per_caller
        if self._requests[caller] >= most and not spared:
            raise try_later(429, "too_many_requests", f"you have {most} requests in progress")
        self._requests[caller] += 1
        connection.caller, connection.spared = caller, spared
        try:
            yield
        finally:
            connection.caller, connection.spared, connection.since = None, False, time.monotonic()
            self._requests[caller] -= 1
            if not self._requests[caller]:
                del self._requests[caller]

    def _make_room(self) -> None:
        if len(self._open) >= self._limits.connections:
            self._forget_the_closed()
        if len(self._open) >= self._limits.connections:
            others = [each for each in self._open.values() if not each.spared]
            held = Counter(each.holder for each in others)
            if others:
                self._cut(max(others, key=lambda each: (held[each.holder], -each.since)))

    async def _cut_the_idle(self) -> None:
        """Those that send no token, or leave an answer unread, are idle too."""
        while True:
            await asyncio.sleep(self._limits.idle_seconds / 10)
            self._forget_the_closed()
            stale = time.monotonic() - self._limits.idle_seconds
            for each in list(self._open.values()):
                if each.caller is None and each.since < stale:
                    self._cut(each)

    def _forget_the_closed(self) -> None:
        self._open = {key: each for key, each in self._open.items() if each.socket.fileno() == key}

    def _cut(self, connection: _Connection) -> None:
        """Its transport owns the socket, and closes it on finding that it is shut."""
        del self._open[connection.socket.fileno()]
        reset_on_close(connection.socket)
        with contextlib.suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)
