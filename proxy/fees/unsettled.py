"""The fees that the ledger's figures do not include, by payer. It runs on the database's thread.

A fee counts against its payer in `queued` while it is in the ring, then in `acknowledged` until a
figure arrives that was read after its acknowledgement. Each move is part of the transaction that
causes it, so no crash counts a fee twice or not at all. A row for each fee would cost too much, so
those after the state's `counted` are summed in memory, and read again after any failure.
A fee paid with an API key counts in the same way against its cap, as if that were a second payer.

Fees are added up by `total` and `+`, which round past 2^53, as only calls that hold nothing can
go. `sum` would fail there, and so let an owner's own calls stop the feed.
"""

import contextlib
from collections.abc import Iterator
from sqlite3 import Connection

import msgspec

from tollhouse.proxy.core.holds import CAP_MARK
from tollhouse.proxy.core.messages import FeeBatch
from tollhouse.proxy.fees.database import Database, read_state, write_state

_MOST_IN_MEMORY = 20_000  # fees
_FEES_BY_PAYER = f"""SELECT CASE WHEN capped THEN '{CAP_MARK}' || api_key ELSE subject END AS payer,
        app, CAST(total(amount) AS INTEGER) AS credits
    FROM (SELECT json_extract(event, '$.caller_sub') AS subject, app,
            json_extract(event, '$.api_key') AS api_key,
            total(json_extract(event, '$.credits')) AS amount
        FROM fees WHERE seq BETWEEN ? AND ? GROUP BY 1, 2, 3),
        (SELECT false AS capped UNION ALL SELECT true)
    WHERE NOT capped OR api_key IS NOT NULL GROUP BY 1, 2"""
_RECENT = """SELECT payers.key AS payer, apps.key AS app, payers.value AS credits
    FROM json_each(?) AS apps, json_each(apps.value) AS payers"""
_NOT_THE_OWNERS = "(app, payer) NOT IN (SELECT app, payer FROM owners)"
_ADDING = "DO UPDATE SET credits = credits + excluded.credits"
_MAX_SEQ = 2**63 - 1

# Of the payer named `value`.
STORED = f"""coalesce((SELECT credits FROM acknowledged WHERE payer = value), 0)
    + (SELECT total(credits) FROM queued WHERE payer = value AND {_NOT_THE_OWNERS})"""


class Unsettled:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._loaded_after = -1  # so many failures of the database
        self._counting = False
        self._recent: dict[str, dict[str, int]] = {}  # by app and payer
        self._recent_fees = 0

    def _refresh(self, connection: Connection) -> bool:
        """Returns whether fees are being counted."""
        if self._loaded_after != self._database.failures:
            counted = read_state(connection, "counted")
            self._counting, self._recent, self._recent_fees = counted is not None, {}, 0
            if self._counting:
                rows = connection.execute(_FEES_BY_PAYER, (counted + 1, _MAX_SEQ))
                for payer, app, credits in rows:
                    self._recent.setdefault(app, {})[payer] = credits
                self._recent_fees = last_seq(connection) - counted
            self._loaded_after = self._database.failures
        return self._counting

    def start(self, connection: Connection) -> None:
        if not self._refresh(connection):
            connection.execute("DELETE FROM queued")
            connection.execute(f"INSERT INTO queued {_FEES_BY_PAYER}", (0, _MAX_SEQ))
            self._counting = True
            self._take_recent(connection)

    def stop(self, connection: Connection) -> None:
        for rows in ("queued", "acknowledged", "state WHERE name = 'counted'"):
            connection.execute(f"DELETE FROM {rows}")
        self._loaded_after = -1

    def add(self, connection: Connection, batch: FeeBatch) -> None:
        """Just before the batch enters the ring."""
        if not self._refresh(connection):
            return
        if self._recent_fees >= _MOST_IN_MEMORY:
            self._store_recent(connection)
        self._recent_fees += batch.count
        recent = self._recent.setdefault(batch.app, {})
        for payer, credits in batch.by_payer.items():
            recent[payer] = recent.get(payer, 0) + credits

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

    def _take_recent(self, connection: Connection) -> str:
        write_state(connection, "counted", last_seq(connection))
        recent, self._recent, self._recent_fees = self._recent, {}, 0
        return msgspec.json.encode(recent).decode()

    def _store_recent(self, connection: Connection) -> None:
        query = f"INSERT INTO queued {_RECENT} WHERE true ON CONFLICT (payer, app) {_ADDING}"
        connection.execute(query, (self._take_recent(connection),))

    @contextlib.contextmanager
    def acknowledging(self, connection: Connection, last: int) -> Iterator[None]:
        """Around the dropping of the fees up to `last`.

        It writes only afterwards, since on a full disk the room that they leave is all there is.
        """
        if not self._refresh(connection):
            yield
            return
        oldest = connection.execute("SELECT min(seq) FROM fees").fetchone()[0]
        newest = last_seq(connection)
        # Reading a fee is the cost. So if few remain, as is usual, all move, and those go back.
        few_remain = newest - last <= last - oldest
        read = (-1, last + 1, newest) if few_remain else (1, oldest, last)
        signed = "json_group_array(json_array(payer, app, credits * ?))"
        [moved] = connection.execute(f"SELECT {signed} FROM ({_FEES_BY_PAYER})", read).fetchone()
        yield
        if few_remain:
            connection.execute(
                f"""INSERT INTO acknowledged SELECT payer, credits
                    FROM (SELECT * FROM queued UNION ALL {_RECENT}) WHERE {_NOT_THE_OWNERS}
                    ON CONFLICT (payer) {_ADDING}""",
                (self._take_recent(connection),),
            )
            connection.execute("DELETE FROM queued")  # and with it any error of rounding
        else:
            self._store_recent(connection)
        _move(connection, moved)


def owners(connection: Connection) -> dict[str, str]:
    """By app. Their calls to it cost them nothing."""
    return dict(connection.execute("SELECT app, payer FROM owners"))


def last_seq(connection: Connection) -> int:
    """Of the newest fee, even if it has been dropped."""
    query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'fees'"
    seq: int = connection.execute(query).fetchone()[0]
    return seq


def _move(connection: Connection, moved: str) -> None:
    """These credits, from `queued` to `acknowledged`, or if they are negative the other way."""
    for statement in (
        f"""INSERT INTO acknowledged SELECT payer, credits FROM moved WHERE {_NOT_THE_OWNERS}
            ON CONFLICT (payer) {_ADDING}""",
        f"""INSERT INTO queued SELECT payer, app, -credits FROM moved WHERE true
            ON CONFLICT (payer, app) {_ADDING}""",
        "DELETE FROM queued WHERE credits <= 0 AND (payer, app) IN (SELECT payer, app FROM moved)",
    ):
        connection.execute(
            f"""WITH moved (payer, app, credits) AS (
                    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'),
                        json_extract(value, '$[2]') FROM json_each(?)
                ) {statement}""",
            (moved,),
        )
