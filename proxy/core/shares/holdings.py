"""Shares of what can be taken back from its holder, such as a connection or a buffer."""

from collections.abc import Callable
from enum import Enum, auto
from itertools import islice
from typing import Protocol

from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.shares.alerts import note_full
from tollhouse.proxy.core.shares.usage import Owner, Ranking, Usage

_LOOKED_AT = 32  # of the owners, or of one's holdings, to find one to cut
_LEAST_RESERVE = 16


class Standing(Enum):
    IDLE = auto()  # nothing is lost by cutting it
    BUSY = auto()  # cut only when the reserve is no help
    PAID = auto()  # never cut: that would make its answer free


class Holder(Protocol):
    def standing(self) -> Standing: ...

    def shed(self, refusal: Refusal) -> None:
        """What it held has been taken back."""


class Holdings:
    def __init__(self, name: str, capacity: int, refusal: Callable[[], Refusal]) -> None:
        self._name = name
        self._capacity = capacity
        self._reserve = max(capacity // 4, _LEAST_RESERVE)
        self._refusal = refusal
        self._usage = Usage()
        self._owners: dict[Holder, Owner] = {}
        self._by_owner: dict[Owner, Ranking[Holder]] = {}

    def take(self, holder: Holder, owner: Owner, amount: int) -> None:
        """Adds to what it holds, making room if it must. If it is refused, it holds nothing."""
        owner = self._owners.get(holder, owner)
        usage = self._usage
        self._add(holder, owner, amount)
        while usage.total > self._capacity:
            greatest = usage.greatest(owner)
            if self._cut(greatest, Standing.IDLE, holder):
                continue
            if usage.fits(owner, self._capacity, self._reserve):
                return
            if self._cut(greatest, Standing.BUSY, holder):
                continue
            if greatest == owner or not self._cut_another(owner, holder):
                self.release(holder)
                raise self._refused()

    def move(self, holder: Holder, owner: Owner) -> None:
        if amount := self.release(holder):
            self._add(holder, owner, amount)

    def refuse_if_greatest(self, owner: Owner) -> None:
        if self._usage.total > self._capacity and self._usage.greatest(owner) == owner:
            raise self._refused()

    def release(self, holder: Holder) -> int:
        """Returns how much it held."""
        if (owner := self._owners.get(holder)) is None:
            return 0
        amount = self._by_owner[owner].amounts[holder]
        self._add(holder, owner, -amount)
        return amount

    def _add(self, holder: Holder, owner: Owner, change: int) -> None:
        self._usage.add(owner, change)
        held = self._by_owner.get(owner) or self._by_owner.setdefault(owner, Ranking())
        held.add(holder, change)
        if holder in held.amounts:
            self._owners[holder] = owner
            return
        self._owners.pop(holder, None)
        if not held.amounts:
            del self._by_owner[owner]

    def _cut(self, owner: Owner, standing: Standing, newcomer: Holder) -> bool:
        """Takes back the largest of that owner's holdings or, failing that, one of the oldest."""
        held = self._by_owner[owner]
        amounts = held.amounts
        # An owner's call gives way only to a smaller one of their own.
        smallest = amounts.get(newcomer, 0) + 1 if standing is Standing.BUSY else 0
        oldest = list(islice(amounts, _LOOKED_AT))
        for holder in (held.greatest(), *oldest):
            may_go = holder is not newcomer and amounts[holder] >= smallest
            if may_go and holder.standing() is standing:
                self.release(holder)
                note_full(self._name, "cut")
                holder.shed(self._refusal())
                return True
        for holder in oldest:  # so that the next look is at others
            amounts[holder] = amounts.pop(holder)
        return False

    def _cut_another(self, owner: Owner, newcomer: Holder) -> bool:
        """When all that the greatest holds is paid for, others must not sit on the reserve."""
        by_owner = self._by_owner
        others = list(islice(by_owner, _LOOKED_AT))
        for other in others:
            by_owner[other] = by_owner.pop(other)  # so that the next look is at others
        larger = [other for other in others if self._usage.exceeds(other, owner)]
        return any(self._cut(other, Standing.IDLE, newcomer) for other in others) or any(
            self._cut(other, Standing.BUSY, newcomer) for other in larger
        )

    def _refused(self) -> Refusal:
        note_full(self._name, "refused")
        return self._refusal()
