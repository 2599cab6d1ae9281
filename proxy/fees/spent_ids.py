"""The ids of paid sealed calls, each good once until it expires.

Every such call asks here, and a synced row for each would cost more than the call. So the answer
comes from memory, and ids are stored many to a row, never later than their fees. A crash that
forgets an id has lost its fee too.
"""

from collections import defaultdict
from collections.abc import Callable
from sqlite3 import Connection

NAME_BYTES = 8  # of a hash. A collision, once in some 10^11 calls at full load, only refuses one.
_PERIOD_SECONDS = 300  # ids that expire in one period are forgotten together
_SHARDS = 2**14

Rows = list[tuple[int, bytes]]  # an expiry, and names end to end


class SpentIds:
    """Names lie end to end in shards, at a tenth of the memory that a set would take."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._by_expiry: dict[int, defaultdict[int, bytearray]] = {}
        self._unstored: defaultdict[int, bytearray] = defaultdict(bytearray)

    def spend(self, name: bytes, expires: float) -> bool:
        """Whether this is its first use."""
        shard = hash(name) % _SHARDS  # which is keyed, so that no caller can crowd one shard
        for shards in self._by_expiry.values():
            if name in shards.get(shard, b""):
                return False
        until = (int(expires) // _PERIOD_SECONDS + 1) * _PERIOD_SECONDS
        self._expiring_at(until)[shard] += name
        self._unstored[until] += name
        return True

    def _expiring_at(self, until: int) -> defaultdict[int, bytearray]:
        if until not in self._by_expiry:
            now = self._now()
            self._by_expiry = {end: held for end, held in self._by_expiry.items() if end > now}
            self._by_expiry[until] = defaultdict(bytearray)
        return self._by_expiry[until]

    def take_unstored(self) -> Rows:
        rows = [(until, bytes(names)) for until, names in self._unstored.items()]
        self._unstored.clear()
        return rows

    def restore(self, connection: Connection) -> None:
        query = "SELECT expires, names FROM spent_ids WHERE expires > ?"
        for until, names in connection.execute(query, (self._now(),)):
            shards = self._expiring_at(until)
            for start in range(0, len(names), NAME_BYTES):
                name = names[start : start + NAME_BYTES]
                shards[hash(name) % _SHARDS] += name


def store(connection: Connection, rows: Rows) -> None:
    if rows:
        connection.executemany("INSERT INTO spent_ids (expires, names) VALUES (?, ?)", rows)
