"""Idempotency keys, kept answers and receipts, and single-use proofs, as SQL.

These functions run on the database's thread. They see only hashes and ciphertext of what belongs
to a key.
"""

import time
from collections.abc import Sequence
from sqlite3 import Connection

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.messages import KeyEnding, KeyHolder
from tollhouse.proxy.fees.database import read_state

_ROW_BYTES = 150  # what a row and its indexes take beside the content
_EXPIRED_AT_ONCE = 5_000
_ROWS_AT_ONCE = 64


class TooManyKeys:
    """No key is evicted early, or its call could be charged twice."""


Claim = tuple[bytes, KeyHolder]
Content = tuple[bytes, bytes]  # a name, and what is kept under it


def _insert(connection: Connection, table: str, rows: Sequence[tuple[object, ...]]) -> int:
    """Many rows to a statement, since each statement hands the GIL to and fro."""
    inserted = 0
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        values = [value for row in some for value in row]
        inserted += connection.execute(
            f"INSERT OR IGNORE INTO {table} VALUES {places}", values
        ).rowcount
    return inserted


def claim(
    connection: Connection, claims: Sequence[Claim], limits: Limits
) -> list[KeyHolder | TooManyKeys | None]:
    """For each, None if the claimant now has the key."""
    room = max(0, limits.stored_keys - read_state(connection, "keys"))
    expires = time.time() + limits.stored_answer_seconds
    rows = [(key, claimant.call_id, claimant.request, expires) for key, claimant in claims[:room]]
    if _insert(connection, "keys", rows) == len(claims):
        return [None] * len(claims)
    holders = [find(connection, key) or TooManyKeys() for key, _ in claims]
    return [
        None if holder == claimant else holder
        for holder, (_, claimant) in zip(holders, claims, strict=True)
    ]


def find(connection: Connection, key: bytes) -> KeyHolder | None:
    row = connection.execute("SELECT call_id, request FROM keys WHERE id = ?", (key,)).fetchone()
    return KeyHolder(row[0], row[1], fetch(connection, answer_id(row[0]))) if row else None


def answer_id(call_id: str) -> bytes:
    return b"answer " + call_id.encode()


def end(connection: Connection, endings: Sequence[KeyEnding], limits: Limits) -> None:
    for ending in endings:
        _end_claim(connection, ending)
    answers = [(answer_id(each.call_id), each.answer) for each in endings if each.answer]
    keep(connection, answers, limits)


def _end_claim(connection: Connection, ending: KeyEnding) -> None:
    held = (ending.key, ending.call_id)
    if ending.freed:
        connection.execute("DELETE FROM keys WHERE id = ? AND call_id = ?", held)
    elif ending.late_request:
        query = "UPDATE keys SET request = ? WHERE id = ? AND call_id = ?"
        connection.execute(query, (ending.late_request, *held))


def keep_owed(connection: Connection, ending: KeyEnding, limits: Limits) -> bool:
    _end_claim(connection, ending)
    # The key must last as long as the answer, or no retry could collect it.
    extended = connection.execute(
        "UPDATE keys SET expires = ? WHERE id = ? AND call_id = ?",
        (time.time() + limits.stored_answer_seconds, ending.key, ending.call_id),
    )
    if not extended.rowcount or ending.answer is None:
        return False
    return _keep_all(connection, [(answer_id(ending.call_id), ending.answer)], limits, owed=True)


def keep(connection: Connection, contents: Sequence[Content], limits: Limits) -> None:
    """Keeps as many as there is room for."""
    if contents and not _keep_all(connection, contents, limits, owed=False):
        for content in contents:
            _keep_all(connection, [content], limits, owed=False)


def _keep_all(
    connection: Connection, contents: Sequence[Content], limits: Limits, owed: bool
) -> bool:
    """Makes room by evicting the oldest content, though never what was paid for and is `owed`."""
    expires = time.time() + limits.stored_answer_seconds
    rows = [(name, owed, expires, len(kept) + _ROW_BYTES, kept) for name, kept in contents]
    most_before = limits.stored_bytes - sum(row[3] for row in rows)
    if most_before < 0:
        return False
    while (excess := read_state(connection, "kept_bytes") - most_before) > 0:
        if not _evict(connection, excess):
            return False
    return _insert(connection, "kept", rows) == len(rows)


def _evict(connection: Connection, wanted_bytes: int) -> bool:
    oldest = "SELECT rowid, size FROM kept WHERE owed = 0 ORDER BY expires LIMIT ?"
    evicted = connection.execute(
        "DELETE FROM kept WHERE rowid IN (SELECT id FROM (SELECT rowid AS id,"
        f" sum(size) OVER (ORDER BY rowid) - size AS before FROM ({oldest})) WHERE before < ?)",
        (_ROWS_AT_ONCE, wanted_bytes),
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
