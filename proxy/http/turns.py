"""Lets the replies of one turn of the event loop leave together.

Waking a process on another core, such as a gateway on this machine, costs about as much as the
write itself. In a batch it is woken once.
"""

import asyncio

from tollhouse.wire.tls import TlsTransport


class WriteTurns:
    def __init__(self) -> None:
        self.calls = 0  # in flight. A lone one has nothing to wait for.
        self._loop = asyncio.get_running_loop()
        self._waiting: list[tuple[TlsTransport, bytes, asyncio.Future[bool]]] = []

    def write(self, transport: TlsTransport, data: bytes) -> asyncio.Future[bool]:
        """The result is that of `write_now`. If it is cancelled first, nothing is written."""
        if not self._waiting:
            self._loop.call_soon(self._write_all)
        written = self._loop.create_future()
        self._waiting.append((transport, data, written))
        return written

    def _write_all(self) -> None:
        waiting, self._waiting = self._waiting, []
        for transport, data, written in waiting:
            if not written.done():
                written.set_result(write_now(transport, data))


def write_now(transport: TlsTransport, data: bytes) -> bool:
    """Whether the kernel has it all. That stays so even if the caller then leaves at once."""
    if not transport.is_reading():  # a write would seem to succeed even if the caller had left
        transport.notice_hang_up()
    transport.write(data)
    return transport.blocked_since is None and not transport.is_closing()
