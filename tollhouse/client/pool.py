"""The transport of attested connections to one origin. No other kind is ever handed out."""

import asyncio
import time

from OpenSSL import SSL

from tollhouse.client.attestation import Attestation
from tollhouse.client.attesting import ATTEST_SECONDS, Attester, LeafReplaced
from tollhouse.client.connection import HttpConnection
from tollhouse.client.errors import ConnectionFailed
from tollhouse.client.faults import describe
from tollhouse.client.messages import Message, Origin
from tollhouse.client.transport import AnswerHead, Request, ReuseFailed

# A paid request that crosses the manager's own close, at 75 s, would have an unknown outcome.
IDLE_SECONDS = 50

# The app, and maybe its price, has been replaced. Only a new connection can prove how.
_OUTDATED = ("misdirected", "approval_required", "approval_mismatch")


class AttestedConnection:
    """A Lease, from `Pool.acquire` until `release`."""

    def __init__(
        self, pool: "Pool", http: HttpConnection, attestation: Attestation, store: str
    ) -> None:
        self.store = store
        self.http = http
        self.attestation = attestation
        self.served = attestation.served
        # By the wall clock, which unlike the monotonic one also runs while a laptop sleeps.
        self.attested_at = time.time()
        self.idle_since = 0.0
        self._pool = pool
        self._outdated = False

    @property
    def reusable(self) -> bool:
        return self.http.reusable and not self._outdated

    async def prepare(self, request: Request) -> bool:
        return self.reusable

    async def send(self, request: Request) -> AnswerHead:
        try:
            head = await self.http.send(request)
        except ConnectionError as error:
            if self.idle_since:
                raise ReuseFailed(describe(error)) from error
            raise
        self._outdated = head.headers.get("X-Tollhouse-Refusal") in _OUTDATED
        # HEAD on a priced route is always answered with the price, as if approval were missing.
        if self._outdated and request.message.method != "HEAD":
            head.outdated = True
            self._pool.drop_idle()
        return head

    async def read(self) -> bytes:
        return await self.http.read()

    def release(self) -> None:
        self._pool.release(self)


class Pool:
    def __init__(
        self, origin: Origin, address: Origin, attester: Attester, size: int, lifetime: float
    ) -> None:
        self._origin = origin
        self._address = address
        self._attester = attester
        self._lifetime = lifetime
        self._places = asyncio.Semaphore(size)
        self._idle: list[AttestedConnection] = []
        self._busy: set[AttestedConnection] = set()
        self._closed = False

    def check(self, message: Message, wants_receipt: bool) -> None:
        """Any call can go this way."""

    async def acquire(self) -> AttestedConnection:
        await self._places.acquire()
        try:
            connection = self._take_idle() or await self._connect()
        except BaseException:
            self._places.release()
            raise
        self._busy.add(connection)
        return connection

    def release(self, connection: AttestedConnection) -> None:
        self._busy.remove(connection)
        self._places.release()
        if connection.reusable and not self._closed:
            connection.idle_since = time.time()
            self._idle.append(connection)
        else:
            connection.http.drop()

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().http.drop()

    async def close(self) -> None:
        self._closed = True
        self.drop_idle()
        for connection in self._busy:
            connection.http.drop()

    def _take_idle(self) -> AttestedConnection | None:
        """Re-attests by replacing a connection, since only a handshake shows the current leaf."""
        now = time.time()
        while self._idle:
            connection = self._idle.pop()
            fresh = 0 <= now - connection.attested_at < self._lifetime
            if fresh and now - connection.idle_since < IDLE_SECONDS and connection.reusable:
                return connection
            connection.http.drop()
        return None

    async def _connect(self) -> AttestedConnection:
        try:
            async with asyncio.timeout(ATTEST_SECONDS):
                try:
                    return await self._attested()
                except LeafReplaced:
                    return await self._attested()
        except (OSError, SSL.Error) as error:
            raise ConnectionFailed(f"cannot reach {self._address}: {describe(error)}") from error

    async def _attested(self) -> AttestedConnection:
        self._check_open()
        http = await HttpConnection.open(self._origin, self._address)
        try:
            attestation, store = await self._attester.attest(http)
            self._check_open()
            if not http.reusable:
                raise LeafReplaced(f"{self._origin} closes each connection once it is attested")
        except BaseException:
            http.drop()
            raise
        return AttestedConnection(self, http, attestation, store)

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectionFailed("the client is closed")
