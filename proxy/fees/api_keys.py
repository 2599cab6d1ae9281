"""The ledger's API keys, as SQL on the database's thread. What is left of a cap is a balance."""

from sqlite3 import Connection

import msgspec

from tollhouse.proxy.core.holds import CAP_MARK
from tollhouse.proxy.core.messages import ApiKey
from tollhouse.wire.api_keys import id_of
from tollhouse.wire.balances import KeyFigure

_STORED = msgspec.json.Decoder(dict[str, ApiKey])


def caps(figures: dict[str, KeyFigure | None]) -> dict[str, int]:
    """Of a revoked key's cap, nothing is left."""
    return {CAP_MARK + name: figure.left if figure else 0 for name, figure in figures.items()}


def store(connection: Connection, figures: dict[str, KeyFigure | None]) -> bool:
    """After their caps. Returns whether a key that we had has changed or gone."""
    keys = {CAP_MARK + name: figure and _key(name, figure) for name, figure in figures.items()}
    given = (msgspec.json.encode(keys).decode(),)
    changed = connection.execute(
        """DELETE FROM api_keys WHERE cap IN (SELECT cap FROM json_each(?) AS given
               JOIN api_keys ON cap = given.key WHERE api_keys.key IS NOT given.value)""",
        given,
    ).rowcount
    for statement in (
        "INSERT OR IGNORE INTO api_keys SELECT key, value FROM json_each(?) WHERE value NOT NULL",
        "DELETE FROM balances WHERE payer IN (SELECT key FROM json_each(?) WHERE value IS NULL)",
    ):
        connection.execute(statement, given)
    return changed > 0


def _key(name: str, figure: KeyFigure) -> str:
    apps = None if figure.apps is None else tuple(figure.apps)
    key = ApiKey(name, figure.hash, figure.subject, figure.expires, apps)
    return msgspec.json.encode(key).decode()


def drop_the_capless(connection: Connection) -> None:
    connection.execute("DELETE FROM api_keys WHERE cap NOT IN (SELECT payer FROM balances)")


def find(connection: Connection, hashes: list[str]) -> list[ApiKey | None]:
    names = [CAP_MARK + id_of(each) for each in hashes]
    [stored] = connection.execute(
        """SELECT json_group_object(cap, json(key)) FROM api_keys
           WHERE cap IN (SELECT value FROM json_each(?))""",
        (msgspec.json.encode(names).decode(),),
    ).fetchone()
    by_hash = {key.hash: key for key in _STORED.decode(stored).values()}
    return [by_hash.get(each) for each in hashes]
