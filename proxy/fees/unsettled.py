"""The fees that the ledger's figures do not include, by payer. It runs on the database's thread.

A fee counts against its payer in `queued` while it is in the ring, then in `acknowledged` until a
figure arrives that was read after its acknowledgement. Each move is part of the transaction that
causes it, so no crash counts a fee twice or not at all. A write for each fee would cost too much,
so those after the state's `counted` are summed in memory, and read again after any failure.
A fee paid with an API key counts in the same way against its cap, as if that were a second payer.

SQLite adds fees up by `total` and `+`, which round past 2^53, as only calls that hold nothing can
go. `sum` would fail there, and so let an owner's own calls stop the feed.
"""

from sqlite3 import Connection

import msgspec

from tollhouse.proxy.core.messages import FeeBatch
from tollhouse.proxy.fees import ring
from tollhouse.proxy.fees.database import Database, read_state, write_state

_MOST_IN_MEMORY = 20_000  # payers
_MOST_TO_READ_AGAIN = 100_000  # fees
_OWED = """SELECT payers.key AS payer, apps.key AS app, payers.value AS credits
    FROM json_each(?) AS apps, json_each(apps.value) AS payers"""
_NOT_THE_OWNERS = "(app, payer) NOT IN (SELECT app, payer FROM owners)"
_ADDING = "DO UPDATE SET credits = credits + excluded.credits"
_QUEUE = f"INSERT INTO queued {_OWED} WHERE true ON CONFLICT (payer, app) {_ADDING}"
_ACKNOWLEDGE = f"""INSERT INTO acknowledged SELECT payer, credits FROM ({{}})
    WHERE {_NOT_THE_OWNERS} ON CONFLICT (payer) {_ADDING}"""

# Of the payer named `value`.
STORED = f"""coalesce((SELECT credits FROM acknowledged WHERE payer = value), 0)
    + (SELECT total(credits) FROM queued WHERE payer = value AND {_NOT_THE_OWNERS})"""


class Unsettled:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._loaded_after = -1  # so many failures of the database
        self._counting = False
        self._recent: ring.Owed = {}
        self._recent_fees = 0

    def _refresh(self, connection: Connection) -> bool:
        """Returns whether fees are being counted."""
        if self._loaded_after != self._database.failures:
            counted, newest = read_state(connection, "counted"), ring.last_seq(connection)
            self._counting, self._recent = counted is not None, {}
            if self._counting:
                self._recent = ring.owed_for(connection, counted, newest)
                self._recent_fees = newest - counted
            self._loaded_after = self._database.failures
        return self._counting

    def start(self, connection: Connection) -> None:
        if not self._refresh(connection):
            connection.execute("DELETE FROM queued")
            connection.execute(
                f"""INSERT INTO queued SELECT key, app, value FROM batches, json_each(by_payer)
                    WHERE true ON CONFLICT (payer, app) {_ADDING}"""
            )
            self._counting = True
            self._replace_recent(connection, ring.last_seq(connection), {})

    def stop(self, connection: Connection) -> None:
        for rows in ("queued", "acknowledged", "state WHERE name = 'counted'"):
            connection.execute(f"DELETE FROM {rows}")
        self._loaded_after = -1

    def add(self, connection: Connection, batch: FeeBatch) -> None:
        """Just before the batch enters the ring."""
        if not self._refresh(connection):
            return
        payers = sum(map(len, self._recent.values()))
        if payers >= _MOST_IN_MEMORY or self._recent_fees >= _MOST_TO_READ_AGAIN:
            _run(
                connection, _QUEUE, self._replace_recent(connection, ring.last_seq(connection), {})
            )
        self._recent_fees += batch.count
        ring.add_to(self._recent, {batch.app: batch.by_payer})

    def recent(self, connection: Connection, payers: list[str]) -> list[int]:
        """What each owes beyond `STORED`."""
        self._refresh(connection)
        app_owners = owners(connection)
        owed = [0] * len(payers)
        for app, recent in self._recent.items():
            for index, payer in enumerate(payers):
                if payer in recent and payer != app_owners.get(app):
                    owed[index] += recent[payer]
        return owed

    def _replace_recent(self, connection: Connection, counted: int, after: ring.Owed) -> ring.Owed:
        """`after` is for the fees past `counted`. Returns the sums that it replaces."""
        write_state(connection, "counted", counted)
        replaced, self._recent = self._recent, after
        self._recent_fees = ring.last_seq(connection) - counted
        return replaced

    def acknowledge_some(self, connection: Connection, epoch: str, last: int) -> bool:
        """Drops the oldest fees up to `last`, and says whether any of those remain."""
        cut = ring.next_cut(connection, last) if epoch == read_state(connection, "epoch") else None
        if cut is None:
            return False
        dropped, newest = ring.acknowledged(connection), ring.last_seq(connection)
        rest = {cut.rest.app: cut.rest.by_payer} if cut.rest else {}
        # Each way writes only after the drop, so as to use the room that it leaves.
        if not self._refresh(connection):
            ring.drop(connection, cut)
        elif newest - cut.last <= cut.last - dropped:  # as is usual, so only these few are read
            remaining = ring.add_to(ring.owed_for(connection, cut.last, newest), rest)
            ring.drop(connection, cut)
            recent = self._replace_recent(connection, ring.acknowledged(connection), remaining)
            query = _ACKNOWLEDGE.format(f"SELECT * FROM queued UNION ALL {_OWED}")
            _run(connection, query, ring.add_to(recent, remaining, -1))
            connection.execute("DELETE FROM queued")  # and with it any error of rounding
        else:
            moved = ring.add_to(ring.owed_for(connection, dropped, cut.last), rest, -1)
            ring.drop(connection, cut)
            _run(connection, _ACKNOWLEDGE.format(_OWED), moved)
            recent = self._replace_recent(connection, newest, {})
            _run(connection, _QUEUE, ring.add_to(recent, moved, -1))
            paid_up = f"credits <= 0 AND (payer, app) IN (SELECT payer, app FROM ({_OWED}))"
            _run(connection, f"DELETE FROM queued WHERE {paid_up}", moved)
        return cut.last < last


def owners(connection: Connection) -> dict[str, str]:
    """By app. Their calls to it cost them nothing."""
    return dict(connection.execute("SELECT app, payer FROM owners"))


def _run(connection: Connection, query: str, owed: ring.Owed) -> None:
    connection.execute(query, (msgspec.json.encode(owed).decode(),))
