"""What a caller agrees to pay."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from tollhouse.client.attestation import Attestation
from tollhouse.client.errors import BadRequest, ConsentRefused
from tollhouse.manifest.model import Tool
from tollhouse.manifest.price import Price

# Well inside the day for which a manager remembers a key. After that, a retry could be a second
# charge, so it needs credits of its own.
RETRY_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Offer:
    """One call's price, from the attested price list."""

    tool: Tool
    credits: int  # of a metered price, its maximum
    attestation: Attestation | None  # None in a sealed session, whose key was attested elsewhere

    def __str__(self) -> str:
        return str(self.price)

    @property
    def price(self) -> Price:
        return self.tool.price or Price(self.credits)

    def same_terms(self, other: "Offer") -> bool:
        return (self.tool.name, self.price.text) == (other.tool.name, other.price.text)


class Budget:
    """A total, which any number of calls, clients and threads may share."""

    def __init__(self, limit: int) -> None:
        self.limit = _whole_credits("a budget", limit)
        self._spent = 0
        self._reserved = 0
        self._unknown: dict[Hashable, float] = {}  # calls whose credits a retry may take over
        self._lock = threading.Lock()

    @property
    def spent(self) -> int:
        return self._spent

    @property
    def reserved(self) -> int:
        """For calls in flight, and calls whose outcome is unknown."""
        return self._reserved

    @property
    def remaining(self) -> int:
        with self._lock:
            return self.limit - self._spent - self._reserved

    def __repr__(self) -> str:
        return f"Budget(limit={self.limit}, spent={self._spent}, reserved={self._reserved})"

    def _reserve(self, offer: Offer, call: Hashable) -> float | None:
        """If this is a retry that took over an earlier reservation, the time of that."""
        with self._lock:
            since = self._unknown.pop(call, None)
            if since is not None and time.time() - since < RETRY_SECONDS:
                return since
            left = self.limit - self._spent - self._reserved
            if offer.credits > left:
                raise _refused(offer, f"the budget has only {left} left")
            self._reserved += offer.credits
            return None

    def _settle(self, reserved: int, spent: int) -> None:
        with self._lock:
            self._reserved -= reserved
            self._spent += spent

    def _keep(self, call: Hashable, since: float) -> None:
        with self._lock:
            self._unknown[call] = since


class Hold:
    """The approval of one call, and its credits in the budget. The first ending counts."""

    def __init__(self, offer: Offer, budget: Budget | None, call: Hashable) -> None:
        self.offer = offer
        self._budget = budget
        self._call = (call, offer.credits)
        self._unknown_since = budget._reserve(offer, self._call) if budget else None

    def charged(self, credits: int, *, replayed: bool) -> None:
        """Frees the rest."""
        # A replay is an earlier call's fee. It counts only if that call's outcome was unknown.
        if replayed and self._unknown_since is None:
            self.not_charged()
        elif budget := self._end():
            budget._settle(self.offer.credits, min(credits, self.offer.credits))

    def not_charged(self) -> None:
        if self._unknown_since is not None:  # which says nothing about the earlier attempt
            self.unknown()
        elif budget := self._end():
            budget._settle(self.offer.credits, 0)

    def unknown(self) -> None:
        if budget := self._end():
            budget._keep(self._call, self._unknown_since or time.time())

    def _end(self) -> Budget | None:
        budget, self._budget = self._budget, None
        return budget


@dataclass(frozen=True, slots=True, kw_only=True)
class Consent:
    """A price is approved if every condition that is given allows it. With none, nothing is."""

    max_price: int | None = None
    budget: Budget | None = None
    ask: Callable[[Offer], bool | Awaitable[bool]] | None = None

    def __post_init__(self) -> None:
        if self.max_price is not None:
            _whole_credits("max_price", self.max_price)
        if self.budget is not None and not isinstance(self.budget, Budget):
            raise BadRequest("budget must be a Budget, such as Budget(100_000)")

    async def approve(self, offer: Offer, call: Hashable) -> Hold:
        """Raises ConsentRefused. `call` is the same for retries of one call."""
        if self.max_price is None and self.budget is None and self.ask is None:
            raise _refused(offer, "no consent to pay was given")
        if self.max_price is not None and offer.credits > self.max_price:
            raise _refused(offer, f"the most allowed is {self.max_price}")
        hold = Hold(offer, self.budget, call)
        try:
            if self.ask is not None and await _answer(self.ask, offer) is not True:
                raise _refused(offer, "it was declined")
        except BaseException:
            hold.not_charged()
            raise
        return hold


async def _answer(ask: Callable[[Offer], bool | Awaitable[bool]], offer: Offer) -> object:
    # A plain function may wait for a person, which must not stall the other calls.
    answer = ask(offer) if inspect.iscoroutinefunction(ask) else await asyncio.to_thread(ask, offer)
    return await answer if inspect.isawaitable(answer) else answer


def _refused(offer: Offer, why: str) -> ConsentRefused:
    return ConsentRefused(
        f"{offer.tool.name} charges {offer}, but {why}", offer.credits, offer.price
    )


def _whole_credits(name: str, value: int) -> int:
    if type(value) is not int or value < 0:
        raise BadRequest(f"{name} must be a whole number of credits, not {value!r}")
    return value
