"""What a worker may ask of the hub.

A method that is awaited has a result. Any other is a message with none. In another process, each of
these is reached over the link.
"""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Protocol

from tollhouse.proxy.core.apps import Target
from tollhouse.proxy.core.messages import (
    ApiKey,
    Claim,
    KeyEnding,
    KeyHolder,
    KeyName,
    Loanable,
    Quoted,
    Records,
    Session,
)
from tollhouse.proxy.core.shares.usage import Owner

# In each answer of the management API: the route's pattern, for the log and the metrics.
ROUTE_HEADER = b"X-Tollhouse-Route"


class FeeRing(Protocol):
    """The queue of unacknowledged fees, which lends what a fee needs: a slot, and credit."""

    async def lend(
        self, worker: int, what: Loanable, name: str, need: int, recall: bool = True
    ) -> int:
        """Grants the worker at least `need` and returns 0, or returns how much is missing."""

    def take_back(self, worker: int, what: Loanable, amounts: dict[str, int]) -> None: ...

    def submit(self, worker: int, records: Records) -> None: ...


class KeyStore(Protocol):
    """Idempotency keys, what is kept for them, and whatever else is good only once."""

    async def claim_key(self, claim: Claim) -> KeyHolder | None:
        """The call that already has the key, or None once the claimant's hold on it is synced."""

    async def claim_new_keys(self, claims: list[Claim]) -> list[bool]:
        """Which of them now have their keys. The others learn why not from `claim_key`."""

    async def find_key(self, key: KeyName) -> KeyHolder | None: ...

    async def trace_key(self, key: KeyName) -> KeyHolder | None:
        """As `find_key`, with how far the call has got. Unless it is running, its fee is final."""

    async def store_id(self) -> str:
        """It differs for another manager, and after any loss of keys but their expiry."""

    async def keep_owed(self, ending: KeyEnding) -> bool:
        """Whether its answer is now on disk, where it will not be evicted."""

    async def fetch_kept(self, name: bytes, call_id: str) -> bytes | None:
        """What that call left under that name."""

    async def first_use(self, name: bytes, expires: float) -> bool:
        """True once for each name, until the Unix time `expires`, also across restarts."""

    def spend_id(self, name: bytes, expires: float, /) -> Awaitable[bool]:
        """As `first_use`, for what guards a fee: it waits for no disk."""


class QuoteSource(Protocol):
    async def challenge(self, report_data: bytes, client: str) -> Quoted: ...

    async def batched(self, value: bytes, client: str) -> Quoted: ...

    async def deterministic(self, spki_hash: bytes, client: str) -> Quoted: ...

    async def collateral(self) -> bytes: ...


class RateLimiter(Protocol):
    def allow(self, client: tuple[str, str], rps: float, burst: float, /) -> Awaitable[bool]: ...


class Sessions(Protocol):
    """Sealed sessions."""

    async def secret_for(self, terms: bytes) -> bytes: ...

    async def add(self, session_id: str, session: Session, owner: Owner) -> None: ...

    async def borrow(self, session_id: str) -> tuple[Session, range]:
        """The session, and counters for its answers."""

    def accept(self, session_id: str, counter: int, /) -> Awaitable[None]:
        """Admits the counter of a request that has been decrypted, once."""


class HubControl(Protocol):
    async def refresh_keys(self, name: str) -> None:
        """Fetches the signing keys of the "issuer" or the "wallet" provider, if that is due."""

    async def find_api_keys(self, hashes: list[str]) -> list[ApiKey | None]: ...

    async def configured(self, name: str, instance: str) -> None:
        """That start of that app has accepted its owner's configuration."""

    async def boot_log(self) -> bytes: ...

    async def release(self) -> bytes:
        """The publisher's signed statement."""


@dataclass(frozen=True, slots=True)
class Services:
    control: HubControl
    fees: FeeRing
    keys: KeyStore
    quotes: QuoteSource
    limiter: RateLimiter
    sessions: Sessions
    management: Target  # where the management API listens
