"""What the hub may ask of one worker, and what its own parts may ask of them all."""

from typing import Protocol

from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.messages import BlockedPayers, Loanable, Snapshot, Terms
from tollhouse.proxy.core.metrics import Tally
from tollhouse.tokens.signatures import Jwks


class WorkerControl(Protocol):
    async def install(self, snapshot: Snapshot) -> None:
        """If it raises, nothing has changed."""

    async def drain(self, instance: str, seconds: float) -> None: ...

    def set_keys(self, issuer: Jwks, wallet: Jwks) -> None: ...

    async def set_blocked(self, blocked: BlockedPayers) -> None: ...

    async def forget_api_keys(self) -> None: ...

    async def take_tally(self) -> tuple[Tally, int]:
        """What has been counted since the last call, and the connections now open."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...


class Borrower(Protocol):
    """A worker's fee recorder."""

    def grant(self, what: Loanable, name: str, amount: int) -> None: ...

    async def give_back(self, what: Loanable, names: list[str] | None) -> None:
        """Returns what is free under these names, or under all, and the rest as calls free it."""

    def set_terms(self, terms: Terms) -> None: ...

    def set_writable(self, writable: bool) -> None: ...

    async def hand_in(self) -> None: ...

    async def is_running(self, call_id: str) -> bool:
        """Of a keyed call. If it is not, what it recorded has been handed in."""


class Workers(Protocol):
    """Whatever is changed here has reached every worker by the time that the method returns."""

    blocked: BlockedPayers

    async def publish(self, apps: tuple[App, ...]) -> None:
        """Routes new calls by `apps`, under leaves that describe them.

        Raises LoadError, with nothing changed, if no worker can.
        """

    async def reissue_leaves(self) -> None: ...

    async def drain(self, instance: str, seconds: float) -> None:
        """Returns once no call to that instance is in flight, or after `seconds`.

        If the instance is no longer published, its remaining calls are then cut, at no charge.
        """

    async def set_blocked(self, blocked: BlockedPayers) -> None: ...

    async def count(self) -> tuple[Tally, list[int]]:
        """All that has been counted, and each worker's open connections."""
