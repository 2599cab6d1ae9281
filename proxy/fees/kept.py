"""Kept answers and receipts, as SQL. This runs on the database's thread.

A row of `kept` is a pack, under its number. (Earlier formats left single contents there, under
their names.) `packs` lists the names in each, and `kept_names` finds the pack for a name. That
index would have a page rewritten for nearly every answer, so names wait in memory. When there are
many, they enter it in its own order, some with each new pack. All up to the state's `filed` have.
"""

from collections.abc import Sequence
from sqlite3 import Connection

import msgspec

from tollhouse.proxy.core.messages import Pack
from tollhouse.proxy.core.shares.alerts import note_full
from tollhouse.proxy.core.shares.usage import Owner
from tollhouse.proxy.fees.database import insert_rows, read_state, write_state
from tollhouse.proxy.fees.packs import as_listed, content_of, names_in
from tollhouse.proxy.fees.shares import EXPIRED_AT_ONCE, StoredShares, owner_of
from tollhouse.proxy.fees.staging import Expiring, Staging
from tollhouse.wire.sizes import KIB

_ROW_BYTES = 100  # what a row and its indexes take beside the contents and their names
_EVICTED_AT_ONCE = 64
_TIDIED_AT_ONCE = 48 * KIB  # which hold about as many names as `EXPIRED_AT_ONCE`, or one pack
_MOST_UNFILED = 16_384
_SHARE = "stored_bytes"
_UNFILED = """SELECT value, packs.id FROM packs, json_each(names) WHERE packs.id > ?
    AND NOT EXISTS (SELECT 1 FROM kept_names WHERE name = value AND pack >= packs.id) ORDER BY 2"""
_LAST_PACK = "SELECT coalesce(max(id), 0) FROM packs"
_FILE = """REPLACE INTO kept_names SELECT key, value FROM json_each(?)
    WHERE EXISTS (SELECT 1 FROM packs WHERE packs.id = value)"""
# Each selects as many rows as it takes to reach the size that is its last parameter.
_EXPIRED = f"""SELECT id FROM (SELECT id, sum(size) OVER (ORDER BY id) - size AS before FROM (
        SELECT rowid AS id, size FROM kept WHERE owed IN (0, 1) AND expires < ?
        LIMIT {EXPIRED_AT_ONCE})
    ) WHERE before < ?"""
# One payer's rows are on a page each, so this reads no more of them than it selects.
_OLDEST = f"""WITH oldest(id, total) AS (
        VALUES (0, 0) UNION ALL SELECT kept.rowid, total + size FROM oldest, kept
        WHERE kept.rowid = (SELECT min(rowid) FROM kept
            WHERE app = ? AND payer = ? AND owed = 0 AND rowid > oldest.id)
        AND total < ? LIMIT 1 + {_EVICTED_AT_ONCE}
    ) SELECT id FROM oldest WHERE id"""


class KeptTable:
    """When it is full, whoever has most loses their oldest; but never what is `owed` to them."""

    def __init__(self) -> None:
        self.capacity = self.free_on_disk = 0
        self.shares = StoredShares("kept_bytes")
        self._staging = Staging()
        self._unwritten: list[tuple[int, bool, float, int, bytes, str, int]] = []
        self._unlisted: list[tuple[int, str]] = []
        self._unfiled: dict[str, int] = {}
        self._filing: list[str] = []  # from last to first, those left of the packs up to:
        self._filing_up_to = self._last_pack = 0

    def load(self, connection: Connection) -> None:
        self.shares.load(connection)
        self._staging.load(connection)
        filed = read_state(connection, "filed")
        self._unfiled = dict(connection.execute(_UNFILED, (filed,)))
        self._last_pack = max(filed, connection.execute(_LAST_PACK).fetchone()[0])
        self._unwritten, self._unlisted, self._filing = [], [], []

    def fetch(self, connection: Connection, name: bytes) -> bytes | None:
        listed = as_listed(name)
        if (content := self._staging.fetch(listed)) is not None:
            return content
        row = connection.execute(
            """SELECT names, content FROM kept LEFT JOIN packs ON packs.id = kept.id
               WHERE kept.id = coalesce(?, (SELECT pack FROM kept_names WHERE name = ?), ?)""",
            (self._unfiled.get(listed), listed, name),
        ).fetchone()
        if row is None:
            return None
        return content_of(listed, row[0], row[1]) if row[0] else bytes(row[1])

    def keep(self, connection: Connection, packs: Sequence[Pack], expires: float) -> None:
        """As many as there is room for."""
        staging, staged = self._staging, 0
        due: Expiring = []
        for pack in packs:
            if size := staging.add(pack, expires, self.capacity):
                staged += size
            else:
                due += staging.take_namesakes(names_in(pack.names), self.capacity)
                due.append((pack, expires))
        # Enough to keep up, and no more: the pages must fit the reserve of a full disk.
        due += staging.take_due(2 * staged, self.capacity, 0, expires)
        staging.save(connection, expires, staged)
        self._store(connection, due, False)

    def keep_owed(self, connection: Connection, pack: Pack, expires: float) -> bool:
        """Whether there was room."""
        earlier = self._staging.take_namesakes(names_in(pack.names), self.capacity)
        self._staging.save(connection, expires, 0)
        self._store(connection, earlier, False)
        return self._store(connection, [(pack, expires)], True)

    def unstage_some(self, connection: Connection, soonest: float, latest: float) -> bool:
        """Returns whether more may have to go."""
        due = self._staging.take_due(_TIDIED_AT_ONCE, self.capacity, soonest, latest)
        dropped = self._staging.save(connection, 0, _TIDIED_AT_ONCE)
        self._store(connection, due, False)
        return dropped or bool(due)

    def _store(self, connection: Connection, packs: Expiring, owed: bool) -> bool:
        """Whether any had room."""
        kept = 0
        for pack, expires in packs:
            owner = owner_of(pack.app, pack.payer)
            size = len(pack.contents) + 2 * len(pack.names) + _ROW_BYTES
            if size <= self.capacity and self._make_room(connection, owner, size):
                self._last_pack = number = self._last_pack + 1
                self._unwritten.append((number, owed, expires, size, pack.contents, *owner))
                self._unlisted.append((number, pack.names))
                for name in names_in(pack.names):
                    self._unfiled[name] = number
                    kept += 1
            else:
                note_full(_SHARE, "refused")
        self._write(connection)
        if kept and (self._filing or len(self._unfiled) >= _MOST_UNFILED):
            self._file_some(connection, 2 * kept)
        self.shares.save(connection)
        return kept > 0

    def _write(self, connection: Connection) -> None:
        insert_rows(connection, "INSERT INTO kept", self._unwritten)
        insert_rows(connection, "INSERT INTO packs", self._unlisted)
        self._unwritten, self._unlisted = [], []

    def _file_some(self, connection: Connection, count: int) -> None:
        if not self._filing:
            self._filing, self._filing_up_to = sorted(self._unfiled, reverse=True), self._last_pack
        names = [self._filing.pop() for _ in range(min(count, len(self._filing)))]
        some = {name: self._unfiled.pop(name) for name in names}
        # A name is there already if its key has run anew while its last answer had yet to expire.
        connection.execute(_FILE, (msgspec.json.encode(some).decode(),))
        if not self._filing:
            write_state(connection, "filed", self._filing_up_to)

    def _make_room(self, connection: Connection, owner: Owner, size: int) -> bool:
        usage = self.shares.usage
        self.shares.add(owner, size)
        while usage.total > self.capacity:
            greatest = usage.greatest(owner)
            if self._evict(connection, greatest, self._worth_evicting(greatest)):
                continue
            if usage.fits(owner, self.capacity, self.capacity // 4):
                break
            if greatest == owner or not self._evict(connection, owner, self._worth_evicting(owner)):
                self.shares.add(owner, -size)
                return False
        return True

    def _worth_evicting(self, owner: Owner) -> int:
        """A little more than is needed, so that a full table costs no eviction for each pack."""
        usage = self.shares.usage
        return max(usage.total - self.capacity, min(self.capacity // 1024, usage.held(owner) // 16))

    @property
    def cannot_unstage(self) -> bool:
        """Merging takes room before it leaves any."""
        return (
            min(self.capacity, self.free_on_disk) < _TIDIED_AT_ONCE and not self._staging.is_empty
        )

    def shrink_some(self, connection: Connection) -> bool:
        """For when the disk has less room than it had. Returns whether more may have to go."""
        usage = self.shares.usage
        if self.cannot_unstage:
            note_full(_SHARE, "cut", self._staging.drop_all(connection))
            return True
        if usage.total <= self.capacity:
            return False
        wanted = min(usage.total - self.capacity, _TIDIED_AT_ONCE)
        return self._evict(connection, usage.greatest(("", None)), wanted)

    def _evict(self, connection: Connection, owner: Owner, wanted: int) -> bool:
        self._write(connection)
        if evicted := self.shares.delete(connection, "kept", "size", _OLDEST, (*owner, wanted)):
            note_full(_SHARE, "cut", evicted)
        return evicted > 0

    def expire_some(self, connection: Connection, now: float) -> int:
        return self.shares.delete(connection, "kept", "size", _EXPIRED, (now, _TIDIED_AT_ONCE))
