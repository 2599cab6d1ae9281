"""The steps that a worker's connections take in batches. A lone call does not wait for one."""

import asyncio
from typing import Protocol

from tollhouse.proxy.core.batch import Batch
from tollhouse.wire.tls import TlsTransport


class Parsing(Protocol):
    def parse(self, data: bytes) -> None: ...


class Turns:
    def __init__(self) -> None:
        self.calls = 0  # in flight
        self.parses = Batch(_parse, patience=3)
        self.writes = Batch(_write)


def _parse(item: tuple[Parsing, bytes]) -> None:
    stream, data = item
    stream.parse(data)


def _write(item: tuple[TlsTransport, bytes, asyncio.Future[bool]]) -> None:
    """The result is that of `write_now`. If it is cancelled first, nothing is written."""
    transport, data, written = item
    if not written.done():
        written.set_result(write_now(transport, data))


def write_now(transport: TlsTransport, data: bytes) -> bool:
    """Whether the kernel has it all. That stays so even if the caller then leaves at once."""
    if not transport.is_reading():  # a write would seem to succeed even if the caller had left
        transport.notice_hang_up()
    transport.write(data)
    return transport.blocked_since is None and not transport.is_closing()
