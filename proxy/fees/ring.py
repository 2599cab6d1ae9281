"""The queue of unacknowledged fees, as SQL. These functions run on the database's thread."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from sqlite3 import Connection

from tollhouse.proxy.core.messages import FeeBatch
from tollhouse.proxy.fees.database import read_state
from tollhouse.proxy.fees.unsettled import Unsettled

# Dropping more in one transaction would hold up new fees for too long.
_DROPPED_AT_ONCE = 10_000


@dataclass(frozen=True, slots=True)
class Ack:
    seq: int
    epoch: str
    call_id: str | None


def append(connection: Connection, batch: FeeBatch) -> None:
    connection.execute(
        "INSERT INTO fees (app, event) SELECT ?, value FROM json_each(?)",
        (batch.app, batch.events),
    )
    _count(connection, batch.app, batch.count)


def _count(connection: Connection, app: str, change: int) -> None:
    connection.execute(
        "INSERT INTO backlog VALUES (?, ?) ON CONFLICT (app) DO UPDATE SET count = count + ?",
        (app, change, change),
    )


def backlog(connection: Connection) -> Counter[str]:
    return Counter(dict(connection.execute("SELECT app, count FROM backlog WHERE count")))


def oldest_time(connection: Connection) -> datetime | None:
    query = "SELECT json_extract(event, '$.time') FROM fees ORDER BY seq LIMIT 1"
    row = connection.execute(query).fetchone()
    return datetime.fromisoformat(row[0]) if row else None


def acknowledged_up_to(connection: Connection, ack: Ack) -> int:
    """The last `seq` that this acknowledgement may drop, or 0."""
    if ack.epoch != read_state(connection, "epoch"):
        return 0
    last: int = min(ack.seq, connection.execute("SELECT max(seq) FROM fees").fetchone()[0] or 0)
    if ack.call_id is None:
        return last
    # After a disk is restored, the same `seq` may name a fee that nobody has pulled.
    query = "SELECT 1 FROM fees WHERE seq = ? AND json_extract(event, '$.call_id') = ?"
    found = last == ack.seq and connection.execute(query, (last, ack.call_id)).fetchone()
    return last if found else 0


def drop_some(connection: Connection, epoch: str, last: int, unsettled: Unsettled) -> bool:
    """Drops the oldest fees up to `last`, and says whether any of those remain."""
    first = connection.execute("SELECT min(seq) FROM fees").fetchone()[0]
    if first is None or epoch != read_state(connection, "epoch"):
        return False
    end: int = min(last, first + _DROPPED_AT_ONCE - 1)
    query = "SELECT app, count(*) FROM fees WHERE seq <= ? GROUP BY app"
    for app, count in connection.execute(query, (end,)).fetchall():
        _count(connection, app, -count)
    with unsettled.acknowledging(connection, end):
        connection.execute("DELETE FROM fees WHERE seq <= ?", (end,))
    return end < last


def page(connection: Connection, after: int, limit: int) -> bytes:
    """The feed's JSON. SQLite joins the events, so no Python runs for each of them."""
    events, last = connection.execute(
        """SELECT CAST(group_concat('{"seq":' || seq || ',' || substr(event, 2)) AS BLOB), max(seq)
           FROM (SELECT seq, event FROM fees WHERE seq > ? ORDER BY seq LIMIT ?)""",
        (after, limit),
    ).fetchone()
    more = connection.execute("SELECT 1 FROM fees WHERE seq > ? LIMIT 1", (last,)).fetchone()
    return b'{"api_fees":[%b],"epoch":"%b","more":%b}\n' % (
        events or b"",
        read_state(connection, "epoch").encode(),
        b"true" if more else b"false",
    )
