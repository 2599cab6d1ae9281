"""Shares of a place in a queue. Owners take turns, and each one's items keep their order."""

from collections import OrderedDict
from typing import Generic, TypeVar

from tollhouse.proxy.core.shares.alerts import note_full
from tollhouse.proxy.core.shares.usage import Owner, Usage

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    def __init__(self, name: str) -> None:
        self._name = name
        self._usage = Usage()
        self._lines: OrderedDict[Owner, OrderedDict[Item, None]] = OrderedDict()

    def __len__(self) -> int:
        return self._usage.total

    def add(self, owner: Owner, item: Item, capacity: float) -> Item | None:
        """When it is full, whoever has most waiting loses their newest, which is returned."""
        self._usage.add(owner, 1)
        self._lines.setdefault(owner, OrderedDict())[item] = None
        if self._usage.total <= capacity:
            return None
        loser = self._usage.greatest(owner)
        lost = next(reversed(self._lines[loser]))
        self.remove(loser, lost)
        note_full(self._name, "refused" if lost is item else "cut")
        return lost

    def put_back(self, owner: Owner, item: Item) -> None:
        """Makes it the very next."""
        self.add(owner, item, float("inf"))
        self._lines[owner].move_to_end(item, last=False)
        self._lines.move_to_end(owner, last=False)

    def peek(self) -> Item:
        return next(iter(next(iter(self._lines.values()))))

    def pop(self) -> Item:
        owner, item = next(iter(self._lines)), self.peek()
        self._lines.move_to_end(owner)
        self.remove(owner, item)
        return item

    def remove(self, owner: Owner, item: Item) -> None:
        line = self._lines.get(owner)
        if line and item in line:
            self._usage.add(owner, -1)
            del line[item]
            if not line:
                del self._lines[owner]
