"""Accepts connections from the socket that all workers share, within this worker's shares."""

import asyncio
import ipaddress
import socket
from functools import lru_cache
from time import perf_counter

from OpenSSL import SSL

from tollhouse.proxy.core.deadlines import Deadlines
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.leaf import Leaf
from tollhouse.proxy.core.metrics import Tally
from tollhouse.proxy.evidence.leaves import Leaves
from tollhouse.proxy.http.connection import Connection, HttpServer

_LEAST_SECONDS, _MOST_SECONDS = 0.001, 0.015  # of accepting, in one turn of the loop
_PAUSE_SECONDS = 0.1  # after accepting has failed, as when descriptors have run out
_LINGER_AT_EXIT_SECONDS = 0.2


@lru_cache(maxsize=4096)
def _is_within(address: str, network: ipaddress.IPv4Network) -> bool:
    return ipaddress.ip_address(address) in network


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        server: HttpServer,
        leaves: Leaves,
        tally: Tally,
        app_subnet: ipaddress.IPv4Network,
    ) -> None:
        self.connections: set[Connection] = set()
        self._socket = sock
        self._server = server
        self._leaves = leaves
        leaves.admits = self._admits
        self._tally = tally
        self._accepted_at = 0.0
        self._app_subnet = app_subnet
        self._loop = asyncio.get_running_loop()
        limits = server.limits
        self._deadlines = Deadlines(
            min(
                limits.handshake_seconds,
                limits.head_seconds,
                limits.idle_seconds,
                limits.stall_seconds,
            )
        )

    def start(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        # Few at a time, so that the other workers get their share. And for only as long as the rest
        # of the turn took, so that neither newcomers nor calls in flight starve the others.
        began = perf_counter()
        until = began + min(max(began - self._accepted_at, _LEAST_SECONDS), _MOST_SECONDS)
        for _ in range(1 + len(self.connections) // 8):
            if not self._accept_one() or perf_counter() > until:
                break
        self._accepted_at = perf_counter()

    def _accept_one(self) -> bool:
        try:
            sock, (address, *_) = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return False
        except OSError:
            self._tally.connections_refused["no_descriptors"] += 1
            self._loop.remove_reader(self._socket.fileno())
            self._loop.call_later(_PAUSE_SECONDS, self.start)
            return False
        address = address.removeprefix("::ffff:") if "." in address else address.partition("%")[0]
        if _is_within(address, self._app_subnet):
            self._tally.connections_refused["app_network"] += 1
            sock.close()
            return True
        sock.setblocking(False)
        tls = self._leaves.accept(sock)
        connection = Connection(self._server, sock, address, tls, self._closed)
        self.connections.add(connection)
        self._deadlines.watch(connection)
        tls.set_app_data(connection)
        try:
            self._server.shares.handshakes.take(connection, ("", connection.client), 1)
        except Refusal:
            self._tally.connections_refused["limit"] += 1
            connection.cut()
        return True

    def _admits(self, tls: SSL.Connection, leaf: Leaf) -> bool:
        connection: Connection = tls.get_app_data()
        if not (admitted := connection.admit(leaf.workload.name if leaf.workload else "")):
            self._tally.connections_refused["limit"] += 1
        return admitted

    def _closed(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._deadlines.forget(connection)

    async def drain(self, seconds: float) -> None:
        """Stops accepting, lets calls in flight finish, and cuts whatever is left."""
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for connection in list(self.connections):
            connection.close_after_reply()
            if not connection.busy:
                connection.transport.close()
        await self._until_closed(seconds, only_busy=True)
        await self._until_closed(_LINGER_AT_EXIT_SECONDS)
        for connection in list(self.connections):
            connection.cut()
            if connection.task:
                connection.task.cancel()
        await self._until_closed(1)

    async def _until_closed(self, seconds: float, only_busy: bool = False) -> None:
        deadline = self._loop.time() + seconds
        while self._loop.time() < deadline and any(
            connection.busy or not only_busy for connection in self.connections
        ):
            await asyncio.sleep(0.01)
