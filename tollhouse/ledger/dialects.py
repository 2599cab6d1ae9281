"""All that differs between SQLite and PostgreSQL: connecting, locking and moving rows in bulk."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tollhouse.extras import how_to_install
from tollhouse.ledger.errors import LedgerError
from tollhouse.ledger.schema import MERGE

# A writer holds the lock for one page, about a second at most. Past this, something is stuck.
LOCK_SECONDS = 60

Rows = Sequence[tuple[Any, ...]]


class Dialect(Protocol):
    name: str  # for messages, so never with a password
    engine: sa.Engine
    driver_error: type[Exception]

    def prepare(self, connection: sa.Connection) -> None:
        """Readies a database that holds no ledger yet."""

    def begin_read(self, connection: sa.Connection) -> None:
        """Starts a transaction that sees one snapshot and delays nobody."""

    def begin_write(self, connection: sa.Connection) -> None:
        """Starts the only writing transaction, whose commit is durable."""

    def append(self, connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
        """Inserts tuples that are in the order of the table's columns."""

    def upsert(self, connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
        """Like `append`, replacing any row with the same primary key, or merging with it."""

    def among(self, column: sa.Column[Any], values: list[Any]) -> Iterator[sa.ColumnElement[bool]]:
        """Conditions that together select the rows whose `column` is one of `values`."""


def open_dialect(location: str | os.PathLike[str], *, create: bool) -> Dialect:
    location = os.fspath(location)
    if "://" not in location:
        return SQLite(location, create=create)
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise LedgerError("the database URL is malformed") from None
    if url.get_backend_name() == "sqlite":
        return SQLite(url.database or "", create=create)
    if url.get_backend_name() in ("postgresql", "postgres"):
        return PostgreSQL(url)
    raise LedgerError(f"the ledger runs on SQLite or PostgreSQL, not {url.get_backend_name()}")


def _replacing(insert: sqlite.Insert | postgresql.Insert, table: sa.Table) -> sa.Insert:
    values = {
        column.name: column.info.get(MERGE, lambda _, new: new)(
            column, insert.excluded[column.name]
        )
        for column in table.c
        if not column.primary_key
    }
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=values)


def _untyped(values: list[Any]) -> sa.BindParameter[Any]:
    """Values that reach the driver as they are, with no call in Python for each."""
    return sa.bindparam(None, values, type_=sa.types.TypeEngine())


class SQLite:
    driver_error: type[Exception] = sqlite3.Error
    MAX_PARAMETERS = 5000

    def __init__(self, path: str, *, create: bool) -> None:
        if path in ("", ":memory:"):
            raise LedgerError("a ledger needs a file: give its path")
        self.name = path
        file = Path(path).absolute()
        try:
            if not file.exists():
                if not create:
                    raise no_ledger(path)
                file.touch(0o600)
        except OSError as error:
            raise LedgerError(f"cannot open {path}: {error.strerror}") from None
        self.engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(file)),
            # We say BEGIN ourselves. The last connection used is the one with a warm cache.
            connect_args={"timeout": LOCK_SECONDS, "isolation_level": None},
            pool_use_lifo=True,
            max_overflow=-1,
        )
        sa.event.listen(self.engine, "connect", self._configure)

    @staticmethod
    def _configure(connection: sqlite3.Connection, _record: object) -> None:
        # A manager forgets the fees that we acknowledge, so a commit must survive a power cut.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA cache_size = -65536")
        # Each page of fees rewrites much of the call id index. Rare checkpoints copy it less often.
        connection.execute("PRAGMA wal_autocheckpoint = 32768")
        connection.execute("PRAGMA journal_size_limit = 268435456")

    def prepare(self, connection: sa.Connection) -> None:
        # SQLite does not wait for the lock that this needs, so two first users take turns here.
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            try:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                return
            except sa.exc.OperationalError as error:
                busy = getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def begin_read(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    def begin_write(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def append(self, connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
        self._run_many(connection, table.insert(), rows)

    def upsert(self, connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
        self._run_many(connection, _replacing(sqlite.insert(table), table), rows)

    @staticmethod
    def _run_many(connection: sa.Connection, statement: sa.Insert, rows: Rows) -> None:
        connection.exec_driver_sql(str(statement.compile(connection)), rows)

    def among(self, column: sa.Column[Any], values: list[Any]) -> Iterator[sa.ColumnElement[bool]]:
        for start in range(0, len(values), self.MAX_PARAMETERS):
            yield column.in_(_untyped(values[start : start + self.MAX_PARAMETERS]))


class PostgreSQL:
    WRITE_LOCK = int.from_bytes(b"tollhous")

    def __init__(self, url: sa.URL) -> None:
        try:
            import psycopg
        except ImportError:
            raise LedgerError(f"PostgreSQL needs an extra: {how_to_install('postgres')}") from None
        self.driver_error: type[Exception] = psycopg.Error
        self.name = url.set(query={}).render_as_string(hide_password=True)
        defaults = {"connect_timeout": "10", "client_encoding": "utf8"}
        self.engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg", query=defaults | dict(url.query)),
            pool_pre_ping=True,
            max_overflow=-1,
        )
        sa.event.listen(self.engine, "connect", self._configure)

    @staticmethod
    def _configure(connection: Any, _record: object) -> None:
        from psycopg.types.array import ListBinaryDumper

        # As text, an array of call ids takes longer to write out than to look up.
        connection.adapters.register_dumper(list, ListBinaryDumper)

    def prepare(self, connection: sa.Connection) -> None:
        # In another encoding, one payer's name could fail a page and so block the feed.
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise LedgerError(f"the database's encoding must be UTF8, not {encoding}")

    def begin_read(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    def begin_write(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(
            # Each statement after the lock must see all that the previous writer committed.
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL lock_timeout = '{2 * LOCK_SECONDS}s';"
            # A puller that freezes or loses its network must not hold up the others for ever.
            f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_SECONDS}s';"
            # Writers look rows up by key. Given 50,000 keys, the planner would scan every fee.
            "SET LOCAL enable_seqscan = off; SET LOCAL jit = off;"
            "SELECT set_config('synchronous_commit', 'on', true)"
            " WHERE current_setting('synchronous_commit') = 'off';"
            f"SELECT pg_advisory_xact_lock({self.WRITE_LOCK})"
        )

    def append(self, connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
        columns = ", ".join(f'"{column.name}"' for column in table.c)
        driver: Any = connection.connection.driver_connection
        with (
            driver.cursor() as cursor,
            cursor.copy(f"COPY {table.name} ({columns}) FROM STDIN (FORMAT BINARY)") as copy,
        ):
            copy.set_types([column.type.compile(connection.dialect).lower() for column in table.c])
            for row in rows:
                copy.write_row(row)

    def upsert(self, connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
        arrays = map(self._array, table.c, map(list, zip(*rows, strict=True)))
        given = sa.select(*map(sa.func.unnest, arrays))
        connection.execute(
            _replacing(postgresql.insert(table).from_select(list(table.c), given), table)
        )

    def among(self, column: sa.Column[Any], values: list[Any]) -> Iterator[sa.ColumnElement[bool]]:
        yield column == sa.any_(self._array(column, values))

    @staticmethod
    def _array(column: sa.Column[Any], values: list[Any]) -> sa.ColumnElement[Any]:
        return sa.cast(_untyped(values), postgresql.ARRAY(column.type))


def no_ledger(name: str) -> LedgerError:
    return LedgerError(f"there is no ledger at {name}; `register` or `topup` starts one")
