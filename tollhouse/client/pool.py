"""Attested connections to one origin. No other kind is ever handed out."""

import asyncio
import time
from dataclasses import dataclass

from tollhouse.client.attesting import ATTEST_SECONDS, Attestation, Attester, LeafReplaced
from tollhouse.client.errors import ConnectionFailed
from tollhouse.client.messages import Origin
from tollhouse.client.wire import WIRE_ERRORS, Wire, describe

# A paid request that crosses the manager's own close, at 75 s, would have an unknown outcome.
IDLE_SECONDS = 50


@dataclass(eq=False, slots=True)
class Link:
    wire: Wire
    attestation: Attestation
    # By the wall clock, which unlike the monotonic one also runs while a laptop sleeps.
    attested_at: float
    idle_since: float = 0


class Pool:
    def __init__(
        self, origin: Origin, address: Origin, attester: Attester, size: int, lifetime: float
    ) -> None:
        self._origin = origin
        self._address = address
        self._attester = attester
        self._lifetime = lifetime
        self._places = asyncio.Semaphore(size)
        self._idle: list[Link] = []
        self._busy: set[Link] = set()
        self._closed = False

    async def acquire(self) -> Link:
        await self._places.acquire()
        try:
            link = self._take_idle() or await self._connect()
        except BaseException:
            self._places.release()
            raise
        self._busy.add(link)
        return link

    def release(self, link: Link, *, reuse: bool = True) -> None:
        self._busy.remove(link)
        self._places.release()
        if reuse and link.wire.reusable and not self._closed:
            link.idle_since = time.time()
            self._idle.append(link)
        else:
            link.wire.drop()

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().wire.drop()

    def close(self) -> None:
        self._closed = True
        self.drop_idle()
        for link in self._busy:
            link.wire.drop()

    def _take_idle(self) -> Link | None:
        """Re-attests by replacing a connection, since only a handshake shows the current leaf."""
        now = time.time()
        while self._idle:
            link = self._idle.pop()
            fresh = 0 <= now - link.attested_at < self._lifetime
            if fresh and now - link.idle_since < IDLE_SECONDS and link.wire.reusable:
                return link
            link.wire.drop()
        return None

    async def _connect(self) -> Link:
        try:
            async with asyncio.timeout(ATTEST_SECONDS):
                try:
                    return await self._attested()
                except LeafReplaced:
                    return await self._attested()
        except WIRE_ERRORS as error:
            raise ConnectionFailed(f"cannot reach {self._address}: {describe(error)}") from error

    async def _attested(self) -> Link:
        self._check_open()
        wire = await Wire.open(self._origin, self._address)
        try:
            attestation = await self._attester.attest(wire)
            self._check_open()
            if not wire.reusable:
                raise LeafReplaced(f"{self._origin} closes each connection once it is attested")
        except BaseException:
            wire.drop()
            raise
        return Link(wire, attestation, time.time())

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectionFailed("the client is closed")
