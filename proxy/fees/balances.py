"""The ledger's figures, and the fees that they do not include, as SQL on the database's thread.

A fee counts against its payer in `queued` while it is in the ring, then in `acknowledged` until a
figure arrives that was read after its acknowledgement. Each move is part of the transaction that
causes it, so no crash counts a fee twice or not at all. Nothing is kept in memory for an account.

Fees are added up by `total` and `+`, which round past 2^53, as only calls that hold nothing can
go. `sum` would fail there, and so let an owner's own calls stop the feed.
"""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from sqlite3 import Connection

import msgspec

from tollhouse.proxy.core.messages import FeeBatch, Terms
from tollhouse.proxy.fees.database import read_state, write_state
from tollhouse.wire.balances import Copy, Update

_FEES_BY_PAYER = """SELECT json_extract(event, '$.caller_sub') AS payer, app,
    CAST(total(json_extract(event, '$.credits')) AS INTEGER) AS credits
    FROM fees WHERE seq BETWEEN ? AND ? GROUP BY 1, 2"""
_NOT_THE_OWNERS = "(app, payer) NOT IN (SELECT app, payer FROM owners)"
_ADDING = "DO UPDATE SET credits = credits + excluded.credits"
_ALL = 0, 2**63 - 1


class _Progress(msgspec.Struct):
    """Part of the fee store's format."""

    stamp: str = ""  # new with each update
    cursor: str | None = None
    heard: bool = False  # a whole set of figures has arrived
    issuer: str | None = None  # whose subjects they are for
    default_overdraft: int = 0
    included: int | None = None  # what had been acknowledged at the last update, if it was `last`
    generation: int = 0  # of the set that the figures belong to
    replacing: bool = False  # figures of an earlier generation remain


@dataclass(frozen=True, slots=True)
class Reader:
    """This run of the manager. A restored disk can repeat all else that is in a version."""

    issuer: str
    run: str


@dataclass(frozen=True, slots=True)
class Applied:
    poorer: list[str]  # payers who can spend less than before
    changes_all: bool  # so may any other


def _progress(connection: Connection) -> _Progress:
    return msgspec.json.decode(read_state(connection, "balances") or "{}", type=_Progress)


def _save(connection: Connection, progress: _Progress) -> None:
    progress.stamp = secrets.token_hex(8)
    write_state(connection, "balances", msgspec.json.encode(progress))


# Fees.


def count_queued(connection: Connection, batch: FeeBatch) -> None:
    if _progress(connection).heard:
        connection.execute(
            f"""INSERT INTO queued SELECT key, ?, value FROM json_each(?) WHERE true
                ON CONFLICT (payer, app) {_ADDING}""",
            (batch.app, batch.by_payer),
        )


@contextlib.contextmanager
def acknowledging(connection: Connection, last: int) -> Iterator[None]:
    """Around the dropping of the fees up to `last`.

    It writes only afterwards, since on a full disk the room that they leave is all there is.
    """
    if not _progress(connection).heard:
        yield
        return
    ends = "SELECT (SELECT min(seq) FROM fees), (SELECT max(seq) FROM fees)"
    oldest, newest = connection.execute(ends).fetchone()
    # Reading a fee is the cost. So if few remain, as is usual, all move, and those go back.
    few_remain = newest - last <= last - oldest
    read = (-1, last + 1, newest) if few_remain else (1, oldest, last)
    query = f"SELECT json_group_array(json_array(payer, app, credits * ?)) FROM ({_FEES_BY_PAYER})"
    [moved] = connection.execute(query, read).fetchone()
    yield
    if few_remain:
        connection.execute(
            f"""INSERT INTO acknowledged SELECT payer, credits FROM queued WHERE {_NOT_THE_OWNERS}
                ON CONFLICT (payer) {_ADDING}"""
        )
        connection.execute("DELETE FROM queued")  # and with it any error of rounding
    _move(connection, moved)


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


def spendable(connection: Connection, payers: list[str], issuer: str) -> list[int | None]:
    """Each one's figure less the stored fees that it lacks. None if we have no figures."""
    progress = _progress(connection)
    if progress.issuer != issuer:
        return [None] * len(payers)
    [found] = connection.execute(
        f"""SELECT json_group_object(value, CAST(
                coalesce((SELECT spendable FROM balances WHERE payer = value), :default)
                - coalesce((SELECT credits FROM acknowledged WHERE payer = value), 0)
                - (SELECT total(credits) FROM queued WHERE payer = value AND {_NOT_THE_OWNERS})
            AS INTEGER)) FROM json_each(:payers)""",
        {"payers": msgspec.json.encode(payers).decode(), "default": progress.default_overdraft},
    ).fetchone()
    by_payer = msgspec.json.decode(found, type=dict[str, int])
    return [by_payer[payer] for payer in payers]


# Figures.


def terms(connection: Connection, issuer: str) -> Terms:
    progress = _progress(connection)
    return Terms(progress.heard, _owners(connection) if progress.issuer == issuer else {})


def _owners(connection: Connection) -> dict[str, str]:
    return dict(connection.execute("SELECT app, payer FROM owners"))


def _oldest_seq(connection: Connection) -> int | None:
    oldest: int | None = connection.execute("SELECT min(seq) FROM fees").fetchone()[0]
    return oldest


def describe(connection: Connection, reader: Reader, blocked: int = 0) -> Copy:
    progress, epoch = _progress(connection), read_state(connection, "epoch")
    if oldest := _oldest_seq(connection):
        acknowledged = oldest - 1
    else:
        query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'fees'"
        acknowledged = connection.execute(query).fetchone()[0]
    version = f"{reader.run}-{epoch}-{progress.stamp}-{acknowledged}"
    current = progress.included == acknowledged and progress.issuer == reader.issuer
    return Copy(version, reader.issuer, epoch, acknowledged, progress.cursor, current, blocked)


def apply(connection: Connection, reader: Reader, update: Update) -> Applied | None:
    """None, with nothing changed, unless the figures include just the acknowledged fees."""
    copy, oldest = describe(connection, reader), _oldest_seq(connection)
    if update.version != copy.version or (oldest and oldest <= update.settled):
        return None
    progress = _progress(connection)
    if progress.issuer != reader.issuer:
        progress.issuer = None
    if update.first:
        progress.generation += 1
        progress.replacing = True
    poorer = _store_figures(connection, progress, update.spendable)
    changes_all = update.last and _finish(connection, progress, reader, update)
    progress.cursor = update.cursor
    progress.included = copy.acknowledged if update.last else None
    _save(connection, progress)
    return Applied(poorer, changes_all)


def _store_figures(
    connection: Connection, progress: _Progress, figures: dict[str, int]
) -> list[str]:
    given = {
        "figures": msgspec.json.encode(figures).decode(),
        "default": progress.default_overdraft,
        "generation": progress.generation,
    }
    poorer = "[]"
    if progress.heard:
        [poorer] = connection.execute(
            """SELECT json_group_array(key) FROM json_each(:figures) WHERE value <
                   coalesce((SELECT spendable FROM balances WHERE payer = key), :default)
                   - coalesce((SELECT credits FROM acknowledged WHERE payer = key), 0)""",
            given,
        ).fetchone()
        query = "DELETE FROM acknowledged WHERE payer IN (SELECT key FROM json_each(:figures))"
        connection.execute(query, given)
    query = (
        "INSERT OR REPLACE INTO balances SELECT key, value, :generation FROM json_each(:figures)"
    )
    connection.execute(query, given)
    return msgspec.json.decode(poorer, type=list[str])


def _finish(connection: Connection, progress: _Progress, reader: Reader, update: Update) -> bool:
    """Every figure is now as of one moment. Returns whether the terms are new."""
    before = progress.issuer, progress.default_overdraft, _owners(connection)
    new = progress.replacing or before != (reader.issuer, update.default_overdraft, update.owners)
    connection.execute("DELETE FROM acknowledged")
    if progress.replacing:
        connection.execute("DELETE FROM balances WHERE generation < ?", (progress.generation,))
    if not progress.heard:
        connection.execute(f"INSERT INTO queued {_FEES_BY_PAYER}", _ALL)
    if new:
        connection.execute("DELETE FROM owners")
        connection.executemany("INSERT INTO owners VALUES (?, ?)", update.owners.items())
    progress.heard, progress.replacing = True, False
    progress.issuer, progress.default_overdraft = reader.issuer, update.default_overdraft
    return new


def forget(connection: Connection) -> None:
    for table in ("balances", "queued", "acknowledged", "owners"):
        connection.execute(f"DELETE FROM {table}")
    _save(connection, _Progress())
