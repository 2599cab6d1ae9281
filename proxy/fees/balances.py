"""The ledger's figures, as SQL on the database's thread. Nothing is in memory for an account."""

import secrets
from dataclasses import dataclass
from sqlite3 import Connection

import msgspec

from tollhouse.proxy.core.holds import CAP_MARK
from tollhouse.proxy.core.messages import ApiKey, Terms
from tollhouse.proxy.fees import api_keys, ring
from tollhouse.proxy.fees.database import read_state, write_state
from tollhouse.proxy.fees.unsettled import STORED, Unsettled, owners
from tollhouse.wire.balances import Copy, Update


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
    changes_keys: bool  # an API key may be good no longer


def _figure(payer: str) -> str:
    """As SQL. A payer who has not been named has the overdraft, and a cap has nothing."""
    return f"""coalesce((SELECT spendable FROM balances WHERE payer = {payer}),
        CASE WHEN substr({payer}, 1, 1) = '{CAP_MARK}' THEN 0 ELSE :default END)"""


def _progress(connection: Connection) -> _Progress:
    return msgspec.json.decode(read_state(connection, "balances") or "{}", type=_Progress)


def _save(connection: Connection, progress: _Progress) -> None:
    progress.stamp = secrets.token_hex(8)
    write_state(connection, "balances", msgspec.json.encode(progress))


def spendable(
    connection: Connection, payers: list[str], issuer: str, fees: Unsettled
) -> list[int | None]:
    """Each one's figure less the stored fees that it lacks. None if we have no figures."""
    progress = _progress(connection)
    if progress.issuer != issuer:
        return [None] * len(payers)
    [found] = connection.execute(
        f"""SELECT json_group_object(value, CAST({_figure("value")} - ({STORED}) AS INTEGER))
            FROM json_each(:payers)""",
        {"payers": msgspec.json.encode(payers).decode(), "default": progress.default_overdraft},
    ).fetchone()
    by_payer, recent = (
        msgspec.json.decode(found, type=dict[str, int]),
        fees.recent(connection, payers),
    )
    return [by_payer[payer] - owed for payer, owed in zip(payers, recent, strict=True)]


def find_api_keys(connection: Connection, hashes: list[str], issuer: str) -> list[ApiKey | None]:
    if _progress(connection).issuer != issuer:  # their subjects are someone else's
        return [None] * len(hashes)
    return api_keys.find(connection, hashes)


def terms(connection: Connection, issuer: str) -> Terms:
    progress = _progress(connection)
    return Terms(progress.heard, owners(connection) if progress.issuer == issuer else {})


def describe(connection: Connection, reader: Reader, blocked: int = 0) -> Copy:
    progress, epoch = _progress(connection), read_state(connection, "epoch")
    acknowledged = ring.acknowledged(connection)
    version = f"{reader.run}-{epoch}-{progress.stamp}-{acknowledged}"
    current = progress.included == acknowledged and progress.issuer == reader.issuer
    return Copy(version, reader.issuer, epoch, acknowledged, progress.cursor, current, blocked)


def apply(
    connection: Connection, reader: Reader, update: Update, fees: Unsettled
) -> Applied | None:
    """None, with nothing changed, unless the figures include just the acknowledged fees."""
    copy = describe(connection, reader)
    settled_here = min(update.settled, ring.last_seq(connection))
    if update.version != copy.version or settled_here > copy.acknowledged:
        return None
    progress = _progress(connection)
    if progress.issuer != reader.issuer:
        progress.issuer = None
    if update.first:
        progress.generation += 1
        progress.replacing = True
    poorer = _store_figures(connection, progress, update.spendable | api_keys.caps(update.api_keys))
    changes_keys = api_keys.store(connection, update.api_keys)
    changes_all = update.last and _finish(connection, progress, reader, update)
    if update.last:
        fees.start(connection)
    progress.cursor = update.cursor
    progress.included = copy.acknowledged if update.last else None
    _save(connection, progress)
    return Applied(poorer, changes_all, changes_keys or changes_all)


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
            f"""SELECT json_group_array(key) FROM json_each(:figures) WHERE value < {_figure("key")}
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
    before = progress.issuer, progress.default_overdraft, owners(connection)
    new = progress.replacing or before != (reader.issuer, update.default_overdraft, update.owners)
    connection.execute("DELETE FROM acknowledged")
    if progress.replacing:
        connection.execute("DELETE FROM balances WHERE generation < ?", (progress.generation,))
        api_keys.drop_the_capless(connection)
    if new:
        connection.execute("DELETE FROM owners")
        connection.executemany("INSERT INTO owners VALUES (?, ?)", update.owners.items())
    progress.heard, progress.replacing = True, False
    progress.issuer, progress.default_overdraft = reader.issuer, update.default_overdraft
    return new


def forget(connection: Connection, fees: Unsettled) -> None:
    fees.stop(connection)
    for table in ("balances", "owners", "api_keys"):
        connection.execute(f"DELETE FROM {table}")
    _save(connection, _Progress())
