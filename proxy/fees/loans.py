"""Workers borrow what is scarce from the hub in pieces, so that a usual call sends no message.

A loan covers what a worker has free, what its calls hold, and what it has used but not yet handed
in. Before the hub refuses anyone, it recalls what is free from the workers that have such a loan.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from tollhouse.proxy.core.hub import FeeRing
from tollhouse.proxy.core.link import PeerGone
from tollhouse.proxy.core.messages import Loanable
from tollhouse.proxy.core.tasks import Tasks
from tollhouse.proxy.core.worker import Borrower

# A piece is this part of a worker's share of what is left, so that recalls are rare until the end.
_PIECES_IN_A_SHARE = 4


@dataclass(frozen=True, slots=True)
class _Ask:
    worker: int
    need: int
    recall: bool  # whether other workers may be troubled for it
    missing: asyncio.Future[int]


class Lender:
    """The hub's side. `supply(name)` is how much has not been used, whether it is lent or not."""

    def __init__(
        self,
        what: Loanable,
        supply: Callable[[str], Awaitable[int]],
        borrowers: Mapping[int, Borrower],
    ) -> None:
        self._what = what
        self._supply = supply
        self._borrowers = borrowers
        self._lent: dict[int, dict[str, int]] = {}  # by worker and name, and never 0
        self._waiting: dict[str, list[_Ask]] = {}
        self._serving = Tasks()

    async def lend(self, worker: int, name: str, need: int, recall: bool) -> int:
        """Grants the worker at least `need` and returns 0, or returns how much is missing."""
        if name not in self._waiting:
            self._waiting[name] = []
            self._serving.start(self._serve(name))
        ask = _Ask(worker, need, recall, asyncio.get_running_loop().create_future())
        self._waiting[name].append(ask)
        return await ask.missing

    def take_back(self, worker: int, amounts: Mapping[str, int]) -> None:
        loans = self._lent.get(worker, {})
        for name, amount in amounts.items():
            if (left := loans.get(name, 0) - amount) > 0:
                loans[name] = left
            else:
                loans.pop(name, None)

    def write_off(self, worker: int) -> None:
        """What a dead worker had not handed in is never charged, so all of it is free again."""
        self._lent.pop(worker, None)

    async def recall(self, names: list[str]) -> None:
        theirs = {worker: loans.keys() & names for worker, loans in self._lent.items()}
        await asyncio.gather(
            *(self._recall_from(worker, list(lent)) for worker, lent in theirs.items() if lent)
        )

    async def recall_all(self) -> None:
        await asyncio.gather(*(self._recall_from(worker, None) for worker in self._borrowers))

    async def _recall_from(self, worker: int, names: list[str] | None) -> None:
        try:
            if worker in self._borrowers:
                await self._borrowers[worker].give_back(self._what, names)
        except PeerGone:
            self.write_off(worker)

    async def _serve(self, name: str) -> None:
        """In rounds, so that asks share a recall and nothing is lent again behind its back."""
        while asks := self._waiting[name]:
            self._waiting[name] = []
            try:
                room = await self._room(name)
                short = room < sum(ask.need for ask in asks)
                if short and self._lent_under(name) and any(ask.recall for ask in asks):
                    await self.recall([name])
                    room = await self._room(name)
                self._share_out(name, room, asks)
            except Exception as error:
                for ask in _still_waiting(asks):
                    ask.missing.set_exception(error)
        del self._waiting[name]

    async def _room(self, name: str) -> int:
        supply = await self._supply(name)
        return supply - self._lent_under(name)

    def _lent_under(self, name: str) -> int:
        return sum(loans.get(name, 0) for loans in self._lent.values())

    def _share_out(self, name: str, room: int, asks: list[_Ask]) -> None:
        granted: Counter[int] = Counter()
        for ask in _still_waiting(asks):
            if ask.need > room or ask.worker not in self._borrowers:
                ask.missing.set_result(max(ask.need - room, 1))
            else:
                ask.missing.set_result(0)  # which its asker hears after the grant below
                granted[ask.worker] += ask.need
                room -= ask.need
        for worker, needed in granted.items():
            amount = needed + room // (_PIECES_IN_A_SHARE * len(self._borrowers))
            loans = self._lent.setdefault(worker, {})
            loans[name] = loans.get(name, 0) + amount
            self._borrowers[worker].grant(self._what, name, amount)


def _still_waiting(asks: list[_Ask]) -> list[_Ask]:
    return [ask for ask in asks if not ask.missing.done()]


class Borrowed:
    """A worker's side. It keeps loans under at most `most` names, and returns the oldest."""

    def __init__(self, what: Loanable, worker: int, hub: FeeRing, most: int) -> None:
        self._what = what
        self._worker = worker
        self._hub = hub
        self._most = most
        self._free: OrderedDict[str, int] = OrderedDict()

    def take(self, name: str, amount: int) -> bool:
        left = self._free.get(name, 0) - amount
        if left < 0:
            return False
        self._free[name] = left
        return True

    async def borrow_and_take(self, name: str, amount: int, recall: bool = True) -> int:
        """For when `take` has failed. Returns 0, or how much is missing."""
        while True:
            missing = await self._hub.lend(self._worker, self._what, name, amount, recall)
            if self.take(name, amount):
                return 0
            if missing:
                return missing

    def release(self, name: str, amount: int) -> None:
        if name in self._free:
            self._free[name] += amount
        else:  # it was recalled, and may no longer exist, so it must not be used again
            self._hub.take_back(self._worker, self._what, {name: amount})

    def grant(self, name: str, amount: int) -> None:
        self._free[name] = self._free.pop(name, 0) + amount
        if len(self._free) > self._most:
            self.give_back([next(iter(self._free))])

    def give_back(self, names: list[str] | None) -> None:
        amounts = {
            name: amount
            for name in (list(self._free) if names is None else names)
            if (amount := self._free.pop(name, 0))
        }
        if amounts:
            self._hub.take_back(self._worker, self._what, amounts)
