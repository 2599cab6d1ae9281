"""What a caller agrees to pay."""

import asyncio
import inspect
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from tollhouse.client.attestation import Attestation
from tollhouse.client.errors import BadRequest, ConsentRefused
from tollhouse.manifest.model import Tool
from tollhouse.manifest.price import Price

Doubt: TypeAlias = Any  # as `afterwards.py` makes it. A budget only keeps it, for asking later.

# Well inside the day for which a manager remembers a key. After that, a retry could be a second
# charge, so it needs credits of its own.
RETRY_SECONDS = 3600
_MOST_PAID = 10_000  # confirmed calls that are remembered, so that their replay needs no credits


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
        self._unconfirmed: OrderedDict[Hold, Doubt] = OrderedDict()  # the last to be asked, last
        self._retriable: dict[Hashable, Hold] = {}  # of those, the latest of each call
        self._paid: OrderedDict[Hashable, tuple[float, str | None]] = OrderedDict()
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

    def doubts_for(self, credits: int) -> Iterator[Doubt]:
        """The calls to ask about, if that could leave room for so many credits. They take turns."""
        with self._lock:
            holds = list(self._unconfirmed)
        if self.remaining + sum(hold._reserved for hold in holds) >= credits:
            for hold in holds:
                with self._lock:
                    if doubt := self._unconfirmed.get(hold):
                        self._unconfirmed.move_to_end(hold)
                if doubt:
                    yield doubt

    def _reserve(self, hold: "Hold") -> None:
        call, credits, oldest = hold._call, hold.offer.credits, time.time() - RETRY_SECONDS
        with self._lock:
            earlier = self._retriable.pop(call, None)
            if earlier and earlier._since > oldest:
                hold.earlier, hold._is_retry = self._unconfirmed.pop(earlier), True
                hold._since, hold._reserved = earlier._since, earlier._reserved
            elif call in self._paid and self._paid[call][0] > oldest:
                hold._since, hold._is_retry = self._paid[call][0], True
            elif credits > (left := self.limit - self._spent - self._reserved):
                raise _refused(hold.offer, f"the budget has only {left} left", over_budget=True)
            else:
                hold._reserved = credits
                self._reserved += credits

    def _settle(self, hold: "Hold", spent: int) -> None:
        with self._lock:
            self._reserved -= hold._reserved
            self._spent += min(spent, hold.offer.credits)
            if spent and self._paid:  # so the manager had forgotten that call
                self._paid.pop(hold._call, None)

    def _keep(self, hold: "Hold", doubt: Doubt) -> None:
        with self._lock:
            self._unconfirmed[hold] = doubt
            self._retriable[hold._call] = hold

    def _confirm(self, hold: "Hold", credits: int, call_id: str | None) -> None:
        call = hold._call
        with self._lock:
            if self._unconfirmed.pop(hold, None) is None:
                return
            if self._retriable.get(call) is hold:
                del self._retriable[call]
            self._reserved -= hold._reserved
            if credits and (call not in self._paid or self._paid[call][1] != call_id):
                self._spent += min(credits, hold.offer.credits)
                self._paid[call] = hold._since, call_id
                if len(self._paid) > _MOST_PAID:
                    self._paid.popitem(last=False)


class Hold:
    """The approval of one call, and its credits in the budget. The first ending counts."""

    def __init__(self, offer: Offer, budget: Budget | None, call: Hashable, store: str) -> None:
        self.offer = offer
        self.earlier: Doubt | None = None  # of a retry that took over that attempt's credits
        self._budget = budget
        self._name = call
        self._store = store  # of keys. Another knows nothing of this call, and charges a retry.
        self._is_retry = False  # so it counts on credits that were set aside at that store
        self._since = time.time()
        self._reserved = 0
        self._ended = False
        if budget:
            budget._reserve(self)

    @property
    def _call(self) -> Hashable:
        return self._name, self.offer.credits, self._store

    def move_to(self, store: str) -> bool:
        """Before a request is sent there. Returns whether this approval covers it."""
        if not self._is_retry:
            self._store = store
        return store == self._store

    @property
    def unconfirmed(self) -> bool:
        return self._budget is not None and self in self._budget._unconfirmed

    def charged(self, credits: int, *, replayed: bool) -> None:
        """Frees the rest."""
        # A replay is an earlier call's fee. It counts only if that call's credits are held here.
        if replayed and not (self.earlier and self._reserved):
            credits = 0
        if budget := self._end():
            budget._settle(self, credits)

    def not_charged(self) -> None:
        if self.earlier:  # which says nothing about that attempt
            self.unknown(self.earlier)
        elif budget := self._end():
            budget._settle(self, 0)

    def unknown(self, doubt: Doubt | None = None) -> None:
        """A call with no key cannot be asked about, so its credits stay reserved."""
        if (budget := self._end()) and doubt:
            budget._keep(self, doubt)
            doubt.cover(self)

    def confirm(self, credits: int, call_id: str | None) -> None:
        """After `unknown`, with the manager's last word. A retry that took over settles itself."""
        if self._budget:
            self._budget._confirm(self, credits, call_id)

    def _end(self) -> Budget | None:
        ended, self._ended = self._ended, True
        return None if ended else self._budget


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

    async def approve(self, offer: Offer, call: Hashable, store: str = "") -> Hold:
        """Raises ConsentRefused. `call` is the same for retries of one call."""
        if self.max_price is None and self.budget is None and self.ask is None:
            raise _refused(offer, "no consent to pay was given")
        if self.max_price is not None and offer.credits > self.max_price:
            raise _refused(offer, f"the most allowed is {self.max_price}")
        hold = Hold(offer, self.budget, call, store)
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


def _refused(offer: Offer, why: str, over_budget: bool = False) -> ConsentRefused:
    return ConsentRefused(
        f"{offer.tool.name} charges {offer}, but {why}", offer.credits, offer.price, over_budget
    )


def _whole_credits(name: str, value: int) -> int:
    if type(value) is not int or value < 0:
        raise BadRequest(f"{name} must be a whole number of credits, not {value!r}")
    return value
