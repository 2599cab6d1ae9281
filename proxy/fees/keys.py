"""Idempotency keys, kept answers and receipts, and single-use proofs, as SQL.

These functions run on the database's thread. They see only hashes and ciphertext of what belongs
to a key.
"""

import time
from dataclasses import dataclass
from sqlite3 import Connection

from tollhouse.proxy.fees.database import read_state
from tollhouse.proxy.fees.ring import Fee
from tollhouse.proxy.settings import Limits

_ROW_BYTES = 150  # what a row and its indexes take beside the content
_EXPIRED_AT_ONCE = 5_000
_EVICTED_AT_ONCE = 64


@dataclass(frozen=True, slots=True)
class Holder:
    """The call that has a key."""

    call_id: str
    request: bytes | None  # its fingerprint, unless its body was never read to the end
    answer: bytes | None = None


@dataclass(frozen=True, slots=True)
class KeyEnding:
    """How a keyed call ended."""

    key: bytes
    call_id: str
    freed: bool = False
    late_request: bytes | None = None  # the fingerprint, if the claim could not give it
    answer: bytes | None = None
    # The caller has not had the answer, so this is charged only if the answer can be kept.
    fee_if_kept: Fee | None = None


class TooManyKeys:
    """No key is evicted early, or its call could be charged twice."""


def claim(
    connection: Connection, key: bytes, claimant: Holder, limits: Limits
) -> Holder | TooManyKeys | None:
    """None if the claimant now has the key."""
    inserted = connection.execute(
        "INSERT OR IGNORE INTO keys SELECT ?, ?, ?, ? FROM state WHERE name = 'keys' AND value < ?",
        (
            key,
            claimant.call_id,
            claimant.request,
            time.time() + limits.stored_answer_seconds,
            limits.stored_keys,
        ),
    )
    if inserted.rowcount:
        return None
    return find(connection, key) or TooManyKeys()


def find(connection: Connection, key: bytes) -> Holder | None:
    row = connection.execute("SELECT call_id, request FROM keys WHERE id = ?", (key,)).fetchone()
    return Holder(row[0], row[1], fetch(connection, answer_id(row[0]))) if row else None


def answer_id(call_id: str) -> bytes:
    return b"answer " + call_id.encode()


def end(connection: Connection, ending: KeyEnding, limits: Limits) -> bool:
    """Whether the answer was kept."""
    held = (ending.key, ending.call_id)
    if ending.freed:
        connection.execute("DELETE FROM keys WHERE id = ? AND call_id = ?", held)
    elif ending.late_request:
        query = "UPDATE keys SET request = ? WHERE id = ? AND call_id = ?"
        connection.execute(query, (ending.late_request, *held))
    if ending.answer is None:
        return False
    owed = ending.fee_if_kept is not None
    if owed:
        # The key must last as long as the answer, or no retry could collect it.
        query = "UPDATE keys SET expires = ? WHERE id = ? AND call_id = ?"
        expires = time.time() + limits.stored_answer_seconds
        if not connection.execute(query, (expires, *held)).rowcount:
            return False
    return keep(connection, answer_id(ending.call_id), ending.answer, limits, owed)


def keep(
    connection: Connection, name: bytes, content: bytes, limits: Limits, owed: bool = False
) -> bool:
    """Makes room by evicting the oldest content, though never what was paid for and is `owed`."""
    size = len(content) + _ROW_BYTES
    if size > limits.stored_bytes:
        return False
    row = (name, owed, time.time() + limits.stored_answer_seconds, size, content)
    while not connection.execute(
        "INSERT OR REPLACE INTO kept"
        " SELECT ?, ?, ?, ?, ? FROM state WHERE name = 'kept_bytes' AND value <= ?",
        (*row, limits.stored_bytes - size),
    ).rowcount:
        if not _evict(
            connection, read_state(connection, "kept_bytes") + size - limits.stored_bytes
        ):
            return False
    return True


def _evict(connection: Connection, wanted_bytes: int) -> bool:
    oldest = "SELECT rowid, size FROM kept WHERE owed = 0 ORDER BY expires LIMIT ?"
    evicted = connection.execute(
        "DELETE FROM kept WHERE rowid IN (SELECT id FROM (SELECT rowid AS id,"
        f" sum(size) OVER (ORDER BY rowid) - size AS before FROM ({oldest})) WHERE before < ?)",
        (_EVICTED_AT_ONCE, wanted_bytes),
    )
    return evicted.rowcount > 0


def fetch(connection: Connection, name: bytes) -> bytes | None:
    row = connection.execute("SELECT content FROM kept WHERE id = ?", (name,)).fetchone()
    return row[0] if row else None


def first_use(connection: Connection, name: bytes, expires: float) -> bool:
    return bool(
        connection.execute("INSERT OR IGNORE INTO used VALUES (?, ?)", (name, expires)).rowcount
    )


def expire_some(connection: Connection) -> bool:
    """Whether more may have expired."""
    bounds = (time.time(), _EXPIRED_AT_ONCE)
    removed = [
        connection.execute(
            f"DELETE FROM {table} WHERE id IN"
            f" (SELECT id FROM {table} WHERE {indexed} expires < ? LIMIT ?)",
            bounds,
        ).rowcount
        for table, indexed in (
            ("keys", ""),
            ("used", ""),
            ("spent_ids", ""),
            ("kept", "owed IN (0, 1) AND"),
        )
    ]
    return _EXPIRED_AT_ONCE in removed
