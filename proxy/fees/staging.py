"""Small packs on their way to `kept`, as SQL. This runs on the database's thread.

With many payers most packs hold one answer, and as a row of `kept` each would change a page of
every index as it came and again as it went. So they wait in memory, to be merged by payer.
Meanwhile they are in the log `staged`, where an empty pack says that its payer's have left.
"""

from collections import OrderedDict
from sqlite3 import Connection
from typing import Final

import msgspec

from tollhouse.proxy.core.messages import Pack
from tollhouse.proxy.fees.packs import Packer, content_of, names_in, unpacked
from tollhouse.wire.sizes import KIB

STAGED_SECONDS: Final = 30
_SMALL_BYTES: Final = 8 * KIB
_ENOUGH_BYTES: Final = 32 * KIB  # of one payer's, to be worth a row
_SMALL_PART: Final = 4096  # of the capacity
_LOG_PART: Final = 32  # likewise. It may double while the payers in its oldest rows leave.
_PACKS: Final = msgspec.msgpack.Decoder(list[Pack])

Payer = tuple[str, str]  # at an app
Expiring = list[tuple[Pack, float]]


class _Waiting:
    def __init__(self, first_row: int) -> None:
        self.first_row = first_row
        self.packs: Expiring = []
        self.size = 0


def _size(pack: Pack) -> int:
    """In memory, which is more than in the log."""
    return len(pack.contents) + 3 * len(pack.names) + 2 * len(pack.payer) + 400


class Staging:
    """A row's id is the size of all that was logged before it, so ids tell the log's length."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Payer, _Waiting] = OrderedDict()
        self._ripe: OrderedDict[Payer, None] = OrderedDict()
        self._by_name: dict[str, Pack] = {}
        self._unlogged: list[Pack] = []
        self._start = self._end = 0

    @property
    def is_empty(self) -> bool:
        return self._start == self._end

    def load(self, connection: Connection) -> None:
        self._waiting, self._ripe = OrderedDict(), OrderedDict()
        self._by_name, self._unlogged = {}, []
        rows = connection.execute("SELECT expires, packs, id FROM staged ORDER BY id").fetchall()
        self._start = self._end = rows[0][2] if rows else 0
        for expires, logged, row in rows:
            self._end, packs = row, _PACKS.decode(logged)
            for pack in packs:
                if pack.contents:
                    self._remember(pack, expires)
                elif (pack.app, pack.payer) in self._waiting:
                    self._forget((pack.app, pack.payer))
            self._end += sum(map(_size, packs))

    def drop_all(self, connection: Connection) -> int:
        """Returns how many payers lost theirs."""
        payers = len(self._waiting)
        connection.execute("DELETE FROM staged")
        self.load(connection)
        return payers

    def fetch(self, name: str) -> bytes | None:
        pack = self._by_name.get(name)
        return content_of(name, pack.names, pack.contents) if pack else None

    def add(self, pack: Pack, expires: float, capacity: int) -> int:
        """Returns its size, or 0 if it is too large."""
        if len(pack.contents) >= min(_SMALL_BYTES, capacity // _SMALL_PART):
            return 0
        self._remember(pack, expires)
        self._unlogged.append(pack)
        return _size(pack)

    def take_due(self, size: int, capacity: int, soonest: float, latest: float) -> Expiring:
        """About that much, of the payers that have enough or have waited longest.

        The rest expire between those times. A later one, from a longer lifetime, would block them.
        """
        merged: Expiring = []
        while size > 0 and self._waiting:
            payer = next(iter(self._ripe or self._waiting))
            waiting = self._waiting[payer]
            is_far_back = self._end - waiting.first_row > capacity // _LOG_PART
            if not (self._ripe or is_far_back) and soonest <= waiting.packs[0][1] <= latest:
                break
            size -= waiting.size
            merged += self._take(payer, capacity)
        return merged

    def take_namesakes(self, names: list[str], capacity: int) -> Expiring:
        """They must be stored before later contents under those names are."""
        merged: Expiring = []
        for name in names:
            if pack := self._by_name.get(name):
                merged += self._take((pack.app, pack.payer), capacity)
        return merged

    def save(self, connection: Connection, expires: float, dropping: int) -> bool:
        """Logs what has come and gone. Returns whether it dropped rows, of about that size."""
        if self._unlogged:
            row = self._end, expires, msgspec.msgpack.encode(self._unlogged)
            connection.execute("INSERT INTO staged VALUES (?, ?, ?)", row)
            logged = sum(map(_size, self._unlogged))
            self._end, self._unlogged, dropping = self._end + logged, [], dropping + logged
        needed = next(iter(self._waiting.values())).first_row if self._waiting else self._end
        if (start := min(needed, self._start + dropping)) <= self._start:
            return False
        self._start = start
        connection.execute("DELETE FROM staged WHERE id < ?", (start,))
        return True

    def _remember(self, pack: Pack, expires: float) -> None:
        payer = pack.app, pack.payer
        waiting = self._waiting.get(payer)
        if waiting is None:
            waiting = self._waiting[payer] = _Waiting(self._end)
        waiting.packs.append((pack, expires))
        waiting.size += _size(pack)
        if waiting.size >= _ENOUGH_BYTES:
            self._ripe[payer] = None
        for name in names_in(pack.names):
            self._by_name[name] = pack

    def _forget(self, payer: Payer) -> list[tuple[bytes, bytes, float]]:
        """Returns the names, contents and expiries that no later pack has replaced."""
        self._ripe.pop(payer, None)
        latest = []
        for pack, expires in self._waiting.pop(payer).packs:
            for listed, name, content in unpacked(pack):
                if self._by_name.get(listed) is pack:
                    del self._by_name[listed]
                    latest.append((name, content, expires))
        return latest

    def _take(self, payer: Payer, capacity: int) -> Expiring:
        """A pack expires with its last content, so only those that came close together merge."""
        self._unlogged.append(Pack(payer[0], payer[1], "", b""))
        merged: Expiring = []
        packer, first, last = Packer(capacity), 0.0, 0.0
        for name, content, expires in self._forget(payer):
            if not first <= expires <= first + STAGED_SECONDS:
                merged += [(pack, last) for pack in packer.take()]
                first = last = expires
            packer.add(payer[0], payer[1], name, content)
            last = max(last, expires)
        return merged + [(pack, last) for pack in packer.take()]
