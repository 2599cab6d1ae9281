"""The queue of unacknowledged fees, as SQL. These functions run on the database's thread.

A row is a batch, under the `seq` of its last fee. Seqs have no gaps, and begin after the state's
`acknowledged`. Rows are read many to a statement, since each hands the GIL to and fro.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from sqlite3 import Connection

import msgspec

from tollhouse.proxy.core.messages import Fee, FeeBatch
from tollhouse.proxy.fees.batches import batch_of, unpack
from tollhouse.proxy.fees.database import read_state, write_state

# Dropping more in one transaction would hold up new fees for too long.
_ROWS_DROPPED_AT_ONCE, _FEES_DROPPED_AT_ONCE = 5_000, 100_000

Owed = dict[str, dict[str, int]]  # credits, by app and payer

_ROWS, _OWED = msgspec.json.Decoder(list[tuple[int, int, str]]), msgspec.json.Decoder(Owed)


@dataclass(frozen=True, slots=True)
class Ack:
    seq: int
    epoch: str
    call_id: str | None


@dataclass(frozen=True, slots=True)
class Cut:
    """Drops the rows up to `last`, and puts back what is not acknowledged of the last one."""

    last: int
    rest: FeeBatch | None


def acknowledged(connection: Connection) -> int:
    seq: int = read_state(connection, "acknowledged") or 0
    return seq


def last_seq(connection: Connection) -> int:
    """Of the newest fee, even if it has been dropped."""
    seq: int | None = connection.execute("SELECT max(last) FROM batches").fetchone()[0]
    return seq or acknowledged(connection)


def append(connection: Connection, batch: FeeBatch) -> None:
    _insert(connection, last_seq(connection) + batch.count, batch)


def _insert(connection: Connection, last: int, batch: FeeBatch) -> None:
    by_payer = msgspec.json.encode(batch.by_payer).decode()
    row = last, batch.count, batch.app, by_payer, batch.events
    connection.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?)", row)
    _count(connection, batch.app, batch.count)


def _count(connection: Connection, app: str, change: int) -> None:
    connection.execute(
        "INSERT INTO backlog VALUES (?, ?) ON CONFLICT (app) DO UPDATE SET count = count + ?",
        (app, change, change),
    )


def backlog(connection: Connection) -> Counter[str]:
    return Counter(dict(connection.execute("SELECT app, count FROM backlog WHERE count")))


def listing(connection: Connection, seqs: range) -> str:
    """Of the rows that hold any of these fees, which must all be in the ring."""
    found: str = connection.execute(
        """SELECT json_group_array(json_array(last, count, hex(events))) FROM batches
           WHERE last BETWEEN ? AND (SELECT min(last) FROM batches WHERE last >= ?)""",
        (seqs.start, seqs[-1]),
    ).fetchone()[0]
    return found


def rows_in(listed: str) -> Iterator[tuple[range, bytes]]:
    """The seqs and the events of each. This needs no database, and so not its thread."""
    for last, count, events in sorted(_ROWS.decode(listed)):
        yield range(last - count + 1, last + 1), bytes.fromhex(events)


def fee_at(connection: Connection, seq: int) -> Fee | None:
    if not acknowledged(connection) < seq <= last_seq(connection):
        return None
    [(held, events)] = rows_in(listing(connection, wanted := range(seq, seq + 1)))
    return unpack(events, held, wanted)[0]


def oldest_time(connection: Connection) -> datetime | None:
    oldest = fee_at(connection, acknowledged(connection) + 1)
    return oldest.time if oldest else None


def add_to(owed: Owed, more: Owed, sign: int = 1) -> Owed:
    """Changes `owed`, and returns it."""
    for app, by_payer in more.items():
        sums = owed.setdefault(app, {})
        for payer, credits in by_payer.items():
            sums[payer] = sums.get(payer, 0) + sign * credits
    return owed


def owed_for(connection: Connection, after: int, last: int) -> Owed:
    """The rows that end after the one seq, and no later than the other."""
    [found] = connection.execute(
        """SELECT group_concat('{' || json_quote(app) || ':' || by_payer || '}', char(10))
           FROM batches WHERE last > ? AND last <= ?""",
        (after, last),
    ).fetchone()
    owed: Owed = {}
    for row in found.split("\n") if found else ():
        add_to(owed, _OWED.decode(row))
    return owed


def acknowledged_up_to(connection: Connection, ack: Ack) -> int:
    """The last `seq` that this acknowledgement may drop, or 0."""
    if ack.epoch != read_state(connection, "epoch"):
        return 0
    if ack.call_id is None:
        return min(ack.seq, last_seq(connection))
    # After a disk is restored, the same `seq` may name a fee that nobody has pulled.
    named = fee_at(connection, ack.seq)
    return ack.seq if named and named.call_id == ack.call_id else 0


def next_cut(connection: Connection, last: int) -> Cut | None:
    """The next step in dropping the fees up to `last`, if any of them remain."""
    if last <= (dropped := acknowledged(connection)):
        return None
    [end] = connection.execute(
        f"""SELECT max(last) FROM (SELECT last FROM batches WHERE last <= ?
            ORDER BY last LIMIT {_ROWS_DROPPED_AT_ONCE})""",
        (min(last, dropped + _FEES_DROPPED_AT_ONCE),),
    ).fetchone()
    after = end or dropped
    if after == last:
        return Cut(last, None)
    [(held, events)] = rows_in(listing(connection, range(after + 1, after + 2)))
    if held[-1] <= last:
        return Cut(held[-1], None)
    return Cut(held[-1], batch_of(unpack(events, held, range(last + 1, held.stop))))


def drop(connection: Connection, cut: Cut) -> None:
    query = "SELECT app, sum(count) FROM batches WHERE last <= ? GROUP BY app"
    for app, count in connection.execute(query, (cut.last,)).fetchall():
        _count(connection, app, -count)
    connection.execute("DELETE FROM batches WHERE last <= ?", (cut.last,))
    if cut.rest:
        _insert(connection, cut.last, cut.rest)
    write_state(connection, "acknowledged", cut.last - (cut.rest.count if cut.rest else 0))
