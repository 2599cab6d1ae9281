"""Shares of a place in a queue. Apps take turns, then an app's owners. Items keep their order."""

from collections import OrderedDict
from typing import Generic, TypeVar

from tollhouse.proxy.core.shares.alerts import note_full
from tollhouse.proxy.core.shares.usage import Owner, Usage

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    def __init__(self, name: str) -> None:
        self._name = name
        self._usage = Usage()
        self._apps: OrderedDict[str, OrderedDict[Owner, OrderedDict[Item, None]]] = OrderedDict()

    def __len__(self) -> int:
        return self._usage.total

    def add(self, owner: Owner, item: Item, capacity: float) -> Item | None:
        """When it is full, whoever has most waiting loses their newest, which is returned."""
        self._usage.add(owner, 1)
        lines = self._apps.setdefault(owner[0], OrderedDict())
        lines.setdefault(owner, OrderedDict())[item] = None
        if self._usage.total <= capacity:
            return None
        loser = self._usage.greatest(owner)
        lost = next(reversed(self._apps[loser[0]][loser]))
        self.remove(loser, lost)
        note_full(self._name, "refused" if lost is item else "cut")
        return lost

    def put_back(self, owner: Owner, item: Item) -> None:
        """Makes it the very next."""
        self.add(owner, item, float("inf"))
        self._apps[owner[0]][owner].move_to_end(item, last=False)
        self._move(owner, last=False)

    def peek(self) -> Item:
        return self._first()[1]

    def pop(self) -> Item:
        owner, item = self._first()
        self._move(owner, last=True)
        self.remove(owner, item)
        return item

    def remove(self, owner: Owner, item: Item) -> None:
        lines = self._apps.get(owner[0])
        if lines and item in lines.get(owner, ()):
            self._usage.add(owner, -1)
            del lines[owner][item]
            if not lines[owner]:
                del lines[owner]
            if not lines:
                del self._apps[owner[0]]

    def _first(self) -> tuple[Owner, Item]:
        lines = next(iter(self._apps.values()))
        owner = next(iter(lines))
        return owner, next(iter(lines[owner]))

    def _move(self, owner: Owner, last: bool) -> None:
        self._apps.move_to_end(owner[0], last)
        self._apps[owner[0]].move_to_end(owner, last)
