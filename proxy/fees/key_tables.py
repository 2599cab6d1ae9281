"""All that the fee store holds for a time, and its part of the disk. On the database's thread."""

import hashlib
import math
import time
from sqlite3 import Connection

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.messages import Claim, KeyEnding, KeyHolder, KeyName, Records
from tollhouse.proxy.fees import keys
from tollhouse.proxy.fees.clock import StoreClock
from tollhouse.proxy.fees.database import Database, read_state
from tollhouse.proxy.fees.kept import KeptTable
from tollhouse.proxy.fees.packs import pack_of
from tollhouse.proxy.fees.shares import EXPIRED_AT_ONCE
from tollhouse.proxy.fees.staging import STAGED_SECONDS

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

    def _load(self, connection: Connection) -> None:
        if self._loaded_after != self._database.failures:
            self.identify(connection)
            self._keys.load(connection)
            self._kept.load(connection)
            self._loaded_after, self._measured_at = self._database.failures, -math.inf

    def _refresh(self, connection: Connection) -> float:
        """Returns the expiry of what is stored now."""
        self._load(connection)
        if time.monotonic() - self._measured_at > _MEASURE_EVERY_SECONDS:
            self._measured_at = time.monotonic()
            held = self._kept.shares.usage.total + self._keys.shares.usage.total * keys.ROW_BYTES
            self._kept.free_on_disk = self._database.disk.room(connection)
            room = max(0, self._kept.free_on_disk + held)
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
        return self.find(connection, claim.key) or keys.TooManyKeys()

    def find(self, connection: Connection, key: KeyName) -> KeyHolder | None:
        self._load(connection)
        return keys.find(connection, self._kept, key)

    def trace(self, connection: Connection, key: KeyName) -> KeyHolder | None:
        self._load(connection)
        return keys.trace(connection, self._kept, key)

    def fetch(self, connection: Connection, name: bytes) -> bytes | None:
        self._load(connection)
        return self._kept.fetch(connection, name)

    def end(self, connection: Connection, records: Records) -> None:
        expires = self._refresh(connection)
        for ending in records.endings:
            self._keys.end(connection, ending)
        keys.note_fees(connection, records.key_fees)
        self._kept.keep(connection, records.packs, expires)

    def keep_owed(self, connection: Connection, ending: KeyEnding) -> bool:
        expires = self._refresh(connection)
        self._keys.end(connection, ending)
        # The key must last as long as the answer, or no retry could collect it.
        if not self._keys.extend(connection, claim := ending.claim, expires):
            return False
        pack = pack_of(claim.app, claim.payer, dict([keys.answer_of(ending)]))
        if not self._kept.keep_owed(connection, pack, expires):
            return False
        keys.note_fees(connection, [(claim.key.row, claim.call_id, ending.credits)])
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
        if self._kept.cannot_unstage:
            return True
        over = self._kept.shares.usage.total > self._kept.capacity
        query = """SELECT EXISTS (SELECT 1 FROM keys WHERE expires < ?1)
            OR EXISTS (SELECT 1 FROM kept WHERE owed IN (0, 1) AND expires < ?1)
            OR ?2 AND EXISTS (SELECT 1 FROM kept WHERE owed = 0)"""
        return bool(connection.execute(query, (self.clock.now(), over)).fetchone()[0])

    def tidy_some(self, connection: Connection, now: float) -> bool:
        """Deletes some of what had expired, or no longer fits. Returns whether more may have to go.

        It takes one kind at a time: on a full disk, the pages that it changes must fit the reserve.
        """
        expires = self._refresh(connection)
        self.clock.save(connection)
        lifetime = self._limits.stored_answer_seconds
        if proofs := _expire_some(connection, "used", now):
            self._keys.shares.add(_PROOFS_OWNER, -proofs)
            self._keys.shares.save(connection)
        return bool(
            proofs
            or _expire_some(connection, "spent_ids", now)
            or self._keys.expire_some(connection, now)
            or self._kept.expire_some(connection, now)
            or self._kept.shrink_some(connection)
            or self._kept.unstage_some(connection, now + max(lifetime - STAGED_SECONDS, 0), expires)
        )


def _expire_some(connection: Connection, table: str, now: float) -> int:
    some = f"SELECT id FROM {table} WHERE expires < ? LIMIT {EXPIRED_AT_ONCE}"
    return connection.execute(f"DELETE FROM {table} WHERE id IN ({some})", (now,)).rowcount
