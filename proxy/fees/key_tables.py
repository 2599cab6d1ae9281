"""All that the fee store holds for a time, and its part of the disk. On the database's thread."""

import hashlib
import time
from collections.abc import Sequence
from sqlite3 import Connection

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.messages import Claim, Content, KeyEnding, KeyHolder
from tollhouse.proxy.fees import keys
from tollhouse.proxy.fees.clock import StoreClock
from tollhouse.proxy.fees.database import Database, read_state
from tollhouse.proxy.fees.kept import KeptTable
from tollhouse.proxy.fees.shares import EXPIRED_AT_ONCE

# Of the room that they could take. Even with their reserves, that leaves over 40% of it for fees.
_KEPT_PART, _KEYS_PART = 0.3, 0.15
_MEASURE_EVERY_SECONDS = 0.25
_PROOFS_OWNER = "*", 0  # used proofs count as the keys of one more app; see `schema.py`


class KeyTables:
    def __init__(self, database: Database, limits: Limits) -> None:
        self.clock = StoreClock()
        self.store_id = ""
        self._database = database
        self._limits = limits
        self._keys = keys.KeysTable()
        self._kept = KeptTable()
        self._loaded_after = -1  # this many failed transactions
        self._measured_at = 0.0

    def identify(self, connection: Connection) -> None:
        # A longer lifetime must not vouch for keys that expired under a shorter one.
        terms = f"{read_state(connection, 'epoch')} {self._limits.stored_answer_seconds}"
        self.store_id = hashlib.sha256(terms.encode()).hexdigest()[:32]

    def _refresh(self, connection: Connection) -> float:
        """Returns the expiry of what is stored now."""
        stale = self._loaded_after != self._database.failures
        if stale:
            self.identify(connection)
            self._keys.shares.load(connection)
            self._kept.shares.load(connection)
            self._loaded_after = self._database.failures
        if stale or time.monotonic() - self._measured_at > _MEASURE_EVERY_SECONDS:
            self._measured_at = time.monotonic()
            held = self._kept.shares.usage.total + self._keys.shares.usage.total * keys.ROW_BYTES
            room = self._database.disk.room(connection) + held
            self._kept.capacity = min(self._limits.stored_bytes, int(room * _KEPT_PART))
            self._keys.capacity = min(
                self._limits.stored_keys, int(room * _KEYS_PART / keys.ROW_BYTES)
            )
        return self.clock.now() + self._limits.stored_answer_seconds

    def claim(self, connection: Connection, claims: list[Claim]) -> list[bool]:
        return self._keys.claim(connection, claims, self._refresh(connection))

    def claim_or_find(
        self, connection: Connection, claim: Claim
    ) -> KeyHolder | keys.TooManyKeys | None:
        """None if the claimant now has the key."""
        if self.claim(connection, [claim])[0]:
            return None
        return keys.find(connection, claim.key) or keys.TooManyKeys()

    def end(
        self, connection: Connection, endings: Sequence[KeyEnding], receipts: Sequence[Content]
    ) -> None:
        expires = self._refresh(connection)
        for ending in endings:
            self._keys.end(connection, ending)
        keys.note_fees(connection, endings)
        answers = [keys.answer_of(ending) for ending in endings if ending.answer]
        self._kept.keep(connection, [*answers, *receipts], False, expires)

    def keep_owed(self, connection: Connection, ending: KeyEnding) -> bool:
        expires = self._refresh(connection)
        self._keys.end(connection, ending)
        # The key must last as long as the answer, or no retry could collect it.
        if not self._keys.extend(connection, ending.claim, expires):
            return False
        if not self._kept.keep(connection, [keys.answer_of(ending)], True, expires):
            return False
        keys.note_fees(connection, [ending])
        return True

    def first_use(
        self, connection: Connection, name: bytes, expires: float
    ) -> bool | keys.TooManyKeys:
        self._refresh(connection)
        if connection.execute("SELECT 1 FROM used WHERE id = ?", (name,)).fetchone():
            return False
        if not self._keys.admit(_PROOFS_OWNER):
            return keys.TooManyKeys()
        connection.execute("INSERT INTO used VALUES (?, ?)", (name, expires))
        self._keys.shares.save(connection)
        return True

    def can_free_room(self, connection: Connection) -> bool:
        self._refresh(connection)
        over = self._kept.shares.usage.total > self._kept.capacity
        query = """SELECT EXISTS (SELECT 1 FROM keys WHERE expires < ?1)
            OR EXISTS (SELECT 1 FROM kept WHERE owed IN (0, 1) AND expires < ?1)
            OR ?2 AND EXISTS (SELECT 1 FROM kept WHERE owed = 0)"""
        return bool(connection.execute(query, (self.clock.now(), over)).fetchone()[0])

    def tidy_some(self, connection: Connection) -> bool:
        """Deletes what has expired or no longer fits. Returns whether more may have to go."""
        self._refresh(connection)
        now = self.clock.now()
        self.clock.save(connection)
        if proofs := _expire_some(connection, "used", now):
            self._keys.shares.add(_PROOFS_OWNER, -proofs)
            self._keys.shares.save(connection)
        removed = [
            proofs,
            _expire_some(connection, "spent_ids", now),
            self._keys.expire_some(connection, now),
            self._kept.expire_some(connection, now),
        ]
        return self._kept.shrink_some(connection) or EXPIRED_AT_ONCE in removed


def _expire_some(connection: Connection, table: str, now: float) -> int:
    some = f"SELECT id FROM {table} WHERE expires < ? LIMIT {EXPIRED_AT_ONCE}"
    return connection.execute(f"DELETE FROM {table} WHERE id IN ({some})", (now,)).rowcount
