"""Who holds how much of one bounded thing, and who must give way. No I/O."""

import heapq
import itertools
from typing import Generic, TypeVar

Owner = tuple[str, object]  # an app, and in it a payer or an address

Key = TypeVar("Key")

_order = itertools.count()


class Ranking(Generic[Key]):
    """Amounts by key. It is ranked only while someone asks, and then costs a logarithm a change."""

    __slots__ = ("_heap", "amounts")

    def __init__(self) -> None:
        self.amounts: dict[Key, int] = {}
        self._heap: list[tuple[int, int, Key]] = []  # no key's amount is above all its entries

    def add(self, key: Key, change: int) -> None:
        if amount := self.amounts.get(key, 0) + change:
            self.amounts[key] = amount
        else:
            self.amounts.pop(key, None)
        if self._heap:
            if len(self._heap) > 2 * len(self.amounts) + 8:
                self._heap.clear()
            elif change > 0:
                heapq.heappush(self._heap, (-amount, next(_order), key))

    def greatest(self, on_a_tie: Key | None = None) -> Key:
        heap, amounts = self._heap, self.amounts
        if not heap:
            heap += [(-amount, next(_order), key) for key, amount in amounts.items()]
            heapq.heapify(heap)
        while (amount := amounts.get(key := heap[0][2], 0)) != -heap[0][0]:
            if amount:
                heapq.heapreplace(heap, (-amount, heap[0][1], key))
            else:
                heapq.heappop(heap)
        return on_a_tie if on_a_tie is not None and amounts.get(on_a_tie) == amount else key


class Usage:
    def __init__(self) -> None:
        self.total = 0
        self._apps = Ranking[str]()
        self._within: dict[str, Ranking[object]] = {}

    def add(self, owner: Owner, change: int) -> None:
        app, who = owner
        self.total += change
        self._apps.add(app, change)
        if app not in self._within:
            self._within[app] = Ranking()
        self._within[app].add(who, change)
        if app not in self._apps.amounts:
            del self._within[app]

    def held(self, owner: Owner) -> int:
        within = self._within.get(owner[0])
        return within.amounts.get(owner[1], 0) if within else 0

    def exceeds(self, one: Owner, other: Owner) -> bool:
        """Whether one holds more than the other, in an app that holds no less."""
        apps = self._apps.amounts
        return self.held(one) > self.held(other) and apps[one[0]] >= apps[other[0]]

    def greatest(self, newcomer: Owner) -> Owner:
        """Whoever holds most in the app that holds most. A tie goes against the newcomer."""
        app = self._apps.greatest(newcomer[0])
        return app, self._within[app].greatest(newcomer[1] if app == newcomer[0] else None)

    def fits(self, newcomer: Owner, capacity: int, reserve: int) -> bool:
        """Whether what has just been added for the newcomer may stay, with nothing taken back.

        Past the capacity there is a reserve for all but whoever holds most. Nobody gets more than
        half of what is left of it, and an app that is over its share can reach only half of it.
        """
        if self.total <= capacity:
            return True
        if self.greatest(newcomer) == newcomer:
            return False
        apps = self._apps.amounts
        if apps[newcomer[0]] * len(apps) > capacity:
            reserve //= 2
        return self.held(newcomer) <= capacity + reserve - self.total
