"""The steps that a worker's connections take in batches. A lone call does not wait for one."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from tollhouse.proxy.core.batch import Batch
from tollhouse.wire.tls import TlsTransport

Stream = TypeVar("Stream")


class Turns(Generic[Stream]):
    def __init__(self, parse: Callable[[Stream, bytes], None]) -> None:
        self.calls = 0  # in flight
        self.parses = Batch(parse, patience=3)
        self.writes = Batch(_write)


def _write(transport: TlsTransport, data: bytes, written: asyncio.Future[bool]) -> None:
    """The result is that of `write_now`. If it is cancelled first, nothing is written."""
    if not written.done():
        written.set_result(transport.write_now(data))
