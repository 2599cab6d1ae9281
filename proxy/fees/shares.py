"""Who has how much of one table. It is stored with the table, and ranked in memory."""

import hashlib
from collections import Counter
from functools import lru_cache
from sqlite3 import Connection

from tollhouse.proxy.core.shares.usage import Owner, Usage
from tollhouse.proxy.fees.database import insert_rows

EXPIRED_AT_ONCE = 256  # each may change a page of an index


@lru_cache(maxsize=4096)
def owner_of(app: str, payer: str) -> tuple[str, int]:
    return app, int.from_bytes(hashlib.sha256(payer.encode()).digest()[:7])


class StoredShares:
    def __init__(self, name: str) -> None:
        self.usage = Usage()
        self._name = name
        self._unsaved: Counter[Owner] = Counter()

    def load(self, connection: Connection) -> None:
        self.usage, self._unsaved = Usage(), Counter()
        query = "SELECT app, payer, amount FROM shares WHERE name = ?"
        for app, payer, amount in connection.execute(query, (self._name,)):
            self.usage.add((app, payer), amount)

    def add(self, owner: Owner, change: int) -> None:
        self.usage.add(owner, change)
        self._unsaved[owner] += change

    def save(self, connection: Connection) -> None:
        changed = [owner for owner, change in self._unsaved.items() if change]
        self._unsaved.clear()
        rows = [(self._name, *owner, self.usage.held(owner)) for owner in changed]
        insert_rows(connection, "REPLACE INTO shares", [row for row in rows if row[-1]])
        if gone := [row[:-1] for row in rows if not row[-1]]:
            connection.executemany("DELETE FROM shares WHERE (name, app, payer) = (?, ?, ?)", gone)

    def delete(
        self, connection: Connection, table: str, amount: str, some: str, values: tuple[object, ...]
    ) -> int:
        """Deletes the rows whose rowids the query `some` selects, and returns how many."""
        rows = f"{table} WHERE rowid IN (SELECT value FROM json_each(?))"
        ids = connection.execute(f"SELECT json_group_array(id) FROM ({some})", values).fetchone()
        query = f"SELECT app, payer, sum({amount}) FROM {rows} GROUP BY app, payer"
        for app, payer, freed in connection.execute(query, ids).fetchall():
            self.add((app, payer), -freed)
        self.save(connection)
        return connection.execute(f"DELETE FROM {rows}", ids).rowcount
