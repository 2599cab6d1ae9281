"""Kept answers and receipts, as SQL. This runs on the database's thread."""

from collections.abc import Sequence
from sqlite3 import Connection

from tollhouse.proxy.core.messages import Content
from tollhouse.proxy.core.shares.alerts import note_full
from tollhouse.proxy.core.shares.usage import Owner
from tollhouse.proxy.fees.database import insert_rows
from tollhouse.proxy.fees.shares import StoredShares, owner_of

_ROW_BYTES = 150  # what a row and its indexes take beside the content
_EVICTED_AT_ONCE = 64
_SHARE = "stored_bytes"


def fetch(connection: Connection, name: bytes) -> bytes | None:
    row = connection.execute("SELECT content FROM kept WHERE id = ?", (name,)).fetchone()
    return row[0] if row else None


class KeptTable:
    """When it is full, whoever has most loses their oldest; but never what is `owed` to them."""

    def __init__(self) -> None:
        self.capacity = 0
        self.shares = StoredShares("kept_bytes")
        self._unwritten: list[tuple[object, ...]] = []

    def keep(
        self, connection: Connection, contents: Sequence[Content], owed: bool, expires: float
    ) -> int:
        """Keeps as many as there is room for, and returns how many."""
        kept, self._unwritten = 0, []
        for content in contents:
            owner, size = owner_of(content.app, content.payer), len(content.data) + _ROW_BYTES
            if size <= self.capacity and self._make_room(connection, owner, size):
                self._unwritten.append((content.name, owed, expires, size, content.data, *owner))
                kept += 1
            else:
                note_full(_SHARE, "refused")
        self._write(connection)
        self.shares.save(connection)
        return kept

    def _write(self, connection: Connection) -> None:
        rows, self._unwritten = self._unwritten, []
        if insert_rows(connection, "INSERT OR IGNORE INTO kept", rows) == len(rows):
            return
        for row in rows:  # a key has run anew while its last answer had yet to expire
            query = "DELETE FROM kept WHERE id = ? AND content != ? RETURNING app, payer, size"
            for app, payer, size in connection.execute(query, (row[0], row[4])).fetchall():
                self.shares.add((app, payer), -size)
                insert_rows(connection, "INSERT INTO kept", [row])

    def _make_room(self, connection: Connection, owner: Owner, size: int) -> bool:
        usage = self.shares.usage
        self.shares.add(owner, size)
        while usage.total > self.capacity:
            greatest = usage.greatest(owner)
            if self._evict(connection, greatest):
                continue
            if usage.fits(owner, self.capacity, self.capacity // 4):
                break
            if greatest == owner or not self._evict(connection, owner):
                self.shares.add(owner, -size)
                return False
        return True

    def shrink_some(self, connection: Connection) -> bool:
        """For when the disk has less room than it had. Returns whether more may have to go."""
        usage = self.shares.usage
        if usage.total <= self.capacity:
            return False
        evicted = self._evict(connection, usage.greatest(("", None)))
        self.shares.save(connection)
        return evicted

    def _evict(self, connection: Connection, owner: Owner) -> bool:
        self._write(connection)
        # A little more than is needed, so that a full table costs no eviction for each answer.
        wanted = max(self.shares.usage.total - self.capacity, self.capacity // 1024)
        ids, freed = connection.execute(
            """SELECT json_group_array(id), sum(size) FROM (
                   SELECT id, size, sum(size) OVER (ORDER BY id) - size AS before FROM (
                       SELECT rowid AS id, size FROM kept WHERE app = ? AND payer = ? AND owed = 0
                       ORDER BY rowid LIMIT ?)
               ) WHERE before < ?""",
            (*owner, _EVICTED_AT_ONCE, wanted),
        ).fetchone()
        if freed:
            query = "DELETE FROM kept WHERE rowid IN (SELECT value FROM json_each(?))"
            note_full(_SHARE, "cut", connection.execute(query, (ids,)).rowcount)
            self.shares.add(owner, -freed)
        return bool(freed)

    def expire_some(self, connection: Connection, now: float) -> int:
        expired = "owed IN (0, 1) AND expires < ?"
        return self.shares.expire_some(connection, "kept", "size", expired, now)
