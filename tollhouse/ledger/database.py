"""Opens and migrates the database, and hands out transactions."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tollhouse.ledger.dialects import Dialect, Rows, no_ledger, open_dialect
from tollhouse.ledger.errors import LedgerError, StorageError
from tollhouse.ledger.schema import REVISION, VERSION_TABLE

# Alembic keeps the running migration in globals.
_MIGRATING = threading.Lock()


class Session:
    """One database transaction."""

    def __init__(self, connection: sa.Connection, dialect: Dialect, now: int) -> None:
        self.connection = connection
        self.execute = connection.execute
        self.now = now
        self._dialect = dialect

    def append(self, table: sa.Table, rows: Rows) -> None:
        if rows:
            self._dialect.append(self.connection, table, rows)

    def upsert(self, table: sa.Table, rows: Rows) -> None:
        if rows:
            self._dialect.upsert(self.connection, table, rows)

    def among(self, query: Any, column: sa.Column[Any], values: Iterable[Any]) -> list[Any]:
        """Runs a statement on the rows whose `column` is one of `values`, however many."""
        rows: list[Any] = []
        if ordered := sorted(values):
            for condition in self._dialect.among(column, ordered):
                result = self.execute(query.where(condition))
                if result.returns_rows:
                    rows += result.all()
        return rows

    def stream(self, query: sa.Executable) -> Iterator[Any]:
        """Rows in bounded memory."""
        with self.execute(query, execution_options={"yield_per": 5000}) as result:
            yield from result

    def next_id(self, table: sa.Table) -> int:
        return (self.execute(sa.select(sa.func.max(table.c.id))).scalar() or 0) + 1


class Database:
    def __init__(
        self, location: str | os.PathLike[str], *, create: bool, clock: Callable[[], float]
    ) -> None:
        self._dialect = open_dialect(location, create=create)
        self._clock = clock
        # SQLite's waiting writers poll, so a busy thread would starve the others without this.
        self._turn = threading.Lock()
        try:
            self._bring_up_to_date(create)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._dialect.engine.dispose()

    @contextmanager
    def read(self) -> Iterator[Session]:
        with self._connect() as connection:
            self._dialect.begin_read(connection)
            yield Session(connection, self._dialect, int(self._clock()))

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Writers take turns, across processes too, so what one has read stays true."""
        with self._turn, self._connect() as connection:
            self._dialect.begin_write(connection)
            yield Session(connection, self._dialect, int(self._clock()))
            connection.commit()

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        try:
            with self._dialect.engine.connect() as connection:
                yield connection
        except (sa.exc.DBAPIError, self._dialect.driver_error) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StorageError(f"{self._dialect.name}: {cause}") from error
        except sa.exc.NoResultFound as error:
            raise StorageError(f"{self._dialect.name} is damaged: its totals are gone") from error

    def _bring_up_to_date(self, create: bool) -> None:
        with self.read() as session:
            tables = sa.inspect(session.connection).get_table_names()
            found = None
            if VERSION_TABLE in tables:
                found = session.execute(sa.text(f"SELECT * FROM {VERSION_TABLE}")).scalar()
        name = self._dialect.name
        if found == REVISION:
            return
        if found is not None and found > REVISION:
            raise LedgerError(
                f"{name} has schema version {found}, and this Tollhouse knows only up to "
                f"{REVISION}: upgrade Tollhouse"
            )
        if found is None:
            if tables:
                raise LedgerError(f"{name} is not a ledger: it holds other tables")
            if not create:
                raise no_ledger(name)
            with self._connect() as connection:
                self._dialect.prepare(connection)
        self._migrate()

    def _migrate(self) -> None:
        # Importing Alembic takes as long as a whole command otherwise does.
        from alembic import command, config

        settings = config.Config()
        folder = str(Path(__file__).with_name("migrations"))
        settings.set_main_option("script_location", folder.replace("%", "%%"))
        with _MIGRATING, self.write() as session:
            settings.attributes["connection"] = session.connection
            command.upgrade(settings, "head")
