"""Idempotency keys, as SQL. This runs on the database's thread, and sees only hashes of them.

No key is evicted early, or its call could be charged twice. A series has one row, for its latest
key: every lower number has been answered, and so is never run again. The first format knew no
series, so a key of one may instead have an ordinary row, which then decides.
"""

from collections.abc import Sequence
from sqlite3 import Connection

import msgspec

from tollhouse.proxy.core.messages import Claim, KeyEnding, KeyFee, KeyHolder, KeyName
from tollhouse.proxy.fees.database import ROWS_AT_ONCE, insert_rows
from tollhouse.proxy.fees.kept import KeptTable
from tollhouse.proxy.fees.shares import EXPIRED_AT_ONCE, StoredShares, owner_of

ROW_BYTES = 250  # with its indexes
_LEAST_RESERVE = 1000
_MOST_REMEMBERED = 16_384
_FREED = ""  # in place of a call's id, in the row of a series whose latest key may be used again
_FIRST_FORMATS_OWNER = "", 0  # of every row that it left; see `schema.py`
_ID_BYTES, _FINGERPRINT_BYTES = 32, 16
_HELD = "id = ? AND call_id = ?"
_TAKE_OVER = """ON CONFLICT (id) DO UPDATE SET (call_id, request, expires, number, credits)
    = (excluded.call_id, excluded.request, excluded.expires, excluded.number, 0)"""
_CLAIM = "INSERT INTO keys (id, call_id, request, expires, app, payer, number)"


class TooManyKeys:
    pass


def find(connection: Connection, kept: KeptTable, key: KeyName) -> KeyHolder | None:
    query = """SELECT id = ?1 AS ordinary, call_id, request, number FROM keys WHERE id IN (?1, ?2)
               ORDER BY ordinary DESC"""
    row = connection.execute(query, (key.id, key.series)).fetchone()
    if row is None:
        return None
    ordinary, call_id, request, number = row
    if ordinary:
        name = _answer_name(KeyName(key.id), call_id)
        return KeyHolder(call_id, request, kept.fetch(connection, name))
    if number < key.number or (number == key.number and call_id == _FREED):
        return None
    if content := kept.fetch(connection, _answer_name(key, call_id)):
        request, answer = (
            content[_ID_BYTES:][:_FINGERPRINT_BYTES],
            content[_ID_BYTES + _FINGERPRINT_BYTES :],
        )
        return KeyHolder(content[:_ID_BYTES].decode(), request, answer)
    return KeyHolder(call_id, request) if number == key.number else KeyHolder("", None)


def trace(connection: Connection, kept: KeptTable, key: KeyName) -> KeyHolder | None:
    if holder := find(connection, kept, key):
        query = "SELECT app, credits FROM keys WHERE id IN (?, ?) AND call_id = ?"
        row = connection.execute(query, (key.id, key.series, holder.call_id)).fetchone()
        holder.app, holder.credits = row or ("", 0)
    return holder


def note_fees(connection: Connection, fees: Sequence[KeyFee]) -> None:
    """In the transaction that stores them, so a key with none has not been charged."""
    matching = ") WHERE id = column1 AND call_id = column2"
    insert_rows(connection, "UPDATE keys SET credits = column3 FROM (", fees, matching)


def answer_of(ending: KeyEnding) -> tuple[bytes, bytes]:
    """The name and the content to keep."""
    claim, data = ending.claim, ending.answer or b""
    if claim.key.series:  # its row will be another key's, so the answer says what that row did
        data = claim.call_id.encode() + (claim.request or ending.late_request or b"") + data
    return _answer_name(claim.key, claim.call_id), data


def _answer_name(key: KeyName, call_id: str) -> bytes:
    """A series' names, like calls' ids, follow one another, and so share pages of the index."""
    if key.series:
        return b"s%b%b%b" % (key.series[:4], key.number.to_bytes(8), key.id)
    return b"answer " + call_id.encode()


class KeysTable:
    def __init__(self) -> None:
        self.capacity = 0
        self.shares = StoredShares("keys")
        self._least_free: dict[bytes, int] = {}  # what some rows say, so that they need not be read

    def load(self, connection: Connection) -> None:
        self.shares.load(connection)
        self._least_free.clear()

    def claim(self, connection: Connection, claims: Sequence[Claim], expires: float) -> list[bool]:
        """Which claimants now have their keys."""
        ids = [claim.key.row for claim in claims]
        if self.shares.usage.held(_FIRST_FORMATS_OWNER):
            ids += [claim.key.id for claim in claims if claim.key.series]
        least_free = self._least_free
        if len(least_free) > _MOST_REMEMBERED:
            least_free.clear()
        least_free |= _least_free_numbers(connection, [row for row in ids if row not in least_free])
        rows, granted = [], [False] * len(claims)
        for place, claim in enumerate(claims):
            if claim.key.series and claim.key.id in least_free:
                continue
            row, owner = claim.key.row, owner_of(claim.app, claim.payer)
            number = claim.key.number
            if number >= least_free[row] if row in least_free else self.admit(owner):
                least_free[row] = number + 1
                rows.append((row, claim.call_id, claim.request, expires, *owner, number))
                granted[place] = True
        insert_rows(connection, _CLAIM, rows, _TAKE_OVER)
        self.shares.save(connection)
        return granted

    def admit(self, owner: tuple[str, int]) -> bool:
        """Counts one more row, if the owner's share has room for it."""
        self.shares.add(owner, 1)
        if self.shares.usage.fits(owner, self.capacity, max(self.capacity // 4, _LEAST_RESERVE)):
            return True
        self.shares.add(owner, -1)
        return False

    def end(self, connection: Connection, ending: KeyEnding) -> None:
        claim = ending.claim
        held = claim.key.row, claim.call_id
        self._least_free.pop(claim.key.row, None)
        if ending.freed and claim.key.number:
            connection.execute(f"UPDATE keys SET call_id = ? WHERE {_HELD}", (_FREED, *held))
        elif ending.freed:
            query = f"DELETE FROM keys WHERE {_HELD} RETURNING app, payer"
            for owner in connection.execute(query, held).fetchall():
                self.shares.add(owner, -1)
            self.shares.save(connection)
        elif ending.late_request:
            query = f"UPDATE keys SET request = ? WHERE {_HELD}"
            connection.execute(query, (ending.late_request, *held))

    def extend(self, connection: Connection, claim: Claim, expires: float) -> bool:
        """Whether the call still has its key."""
        held = claim.key.row, claim.call_id
        query = f"UPDATE keys SET expires = ? WHERE {_HELD}"
        return connection.execute(query, (expires, *held)).rowcount > 0

    def expire_some(self, connection: Connection, now: float) -> int:
        self._least_free.clear()
        some = f"SELECT rowid AS id FROM keys WHERE expires < ? LIMIT {EXPIRED_AT_ONCE}"
        return self.shares.delete(connection, "keys", "1", some, (now,))


def _least_free_numbers(connection: Connection, rows: list[bytes]) -> dict[bytes, int]:
    """For each row that exists, the lowest number that may take it. An ordinary key is number 0."""
    found: dict[str, int] = {}
    for start in range(0, len(rows), ROWS_AT_ONCE):
        ids = rows[start : start + ROWS_AT_ONCE]
        query = f"""SELECT json_group_object(hex(id), number + (call_id != ?)) FROM keys
                    WHERE id IN ({",".join("?" * len(ids))})"""
        found |= msgspec.json.decode(connection.execute(query, (_FREED, *ids)).fetchone()[0])
    return {bytes.fromhex(row): number for row, number in found.items()}
