"""One SQLite file, and the one thread that touches it.

Whatever waits when the thread is free goes into one transaction, which is synced before anyone
hears of its outcome.
"""

import asyncio
import contextlib
import itertools
import queue
import sqlite3
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from tollhouse.proxy.core.logs import log
from tollhouse.proxy.fees.disk import PAGE_BYTES, Disk
from tollhouse.proxy.fees.schema import FORMAT_VERSION, MIGRATIONS

ROWS_AT_ONCE = 64
_WRITE, _READ = "BEGIN IMMEDIATE", "BEGIN"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

Item = TypeVar("Item")
Result = TypeVar("Result")
Work = Callable[[sqlite3.Connection], Result]
Batched = Callable[[sqlite3.Connection, list[Item]], list[Result]]


class StoreError(Exception):
    """The store cannot be opened, read or written. Nothing that was asked for has been changed."""


class _Damaged(Exception):
    pass


@dataclass(slots=True)
class _Job:
    work: Callable[..., Any]
    begin: str  # the statement that begins its transaction, if it has one
    future: asyncio.Future[Any]
    item: object = None  # if there is one, `work` takes a list of items
    outcome: object = None


def read_state(connection: sqlite3.Connection, name: str) -> Any:
    row = connection.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def write_state(connection: sqlite3.Connection, name: str, value: object) -> None:
    connection.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (name, value))


def insert_rows(
    connection: sqlite3.Connection, into: str, rows: Sequence[tuple[object, ...]], then: str = ""
) -> int:
    """Many rows to a statement, since each statement hands the GIL to and fro."""
    inserted = 0
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some = rows[start : start + ROWS_AT_ONCE]
        places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        values = [value for row in some for value in row]
        inserted += connection.execute(f"{into} VALUES {places} {then}", values).rowcount
    return inserted


class Database:
    def __init__(self, path: Path) -> None:
        self.disk = Disk(path)
        self.failures = 0  # after each, whatever mirrors a table in memory must be read again
        self._path = path
        self._jobs: queue.SimpleQueue[list[_Job] | None] = queue.SimpleQueue()
        self._gathered: list[_Job] = []
        self._due = False
        self._connection: sqlite3.Connection | None = None
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="fees", daemon=True)
        self._thread.start()

    def write(self, work: Work[Result], patience: float = 0) -> asyncio.Future[Result]:
        """Runs `work` in a transaction, after all that was asked for before.

        It waits up to `patience` seconds for other work to share that with, unless some is queued.
        """
        return self._add(work, _WRITE, patience=patience)

    def read(self, work: Work[Result]) -> asyncio.Future[Result]:
        """Sees every write asked for before, and only what is synced. Works on a full disk."""
        return self._add(work, _READ)

    def read_together(self, work: Batched[Item, Result], item: Item) -> asyncio.Future[Result]:
        """As `read`, but `work` runs once for the items that wait next to each other."""
        return self._add(work, _READ, item=item)

    def maintain(self, work: Work[None]) -> asyncio.Future[None]:
        """Runs `work` outside any transaction."""
        return self._add(work, "")

    async def close(self) -> None:
        self._hand_over()
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)

    def _add(
        self, work: Callable[..., Any], begin: str, item: object = None, patience: float = 0
    ) -> asyncio.Future[Any]:
        # The thread is woken once for a turn of the loop, and not for each job.
        if not self._due and not (patience and self._jobs.empty()):
            self._due = True
            self._loop.call_soon(self._hand_over)
        elif not self._gathered:
            self._loop.call_later(patience, self._hand_over)
        job = _Job(work, begin, self._loop.create_future(), item)
        self._gathered.append(job)
        return job.future

    def _hand_over(self) -> None:
        jobs, self._gathered, self._due = self._gathered, [], False
        if jobs:
            self._jobs.put(jobs)

    def _run(self) -> None:
        closing = False
        while not closing:
            taken = [self._jobs.get()]
            taken += [self._jobs.get() for _ in range(self._jobs.qsize())]
            closing = None in taken
            jobs = [job for turn in taken for job in turn or ()]
            if writes := [job for job in jobs if job.begin == _WRITE]:
                self._attempt(writes)
            reads = [job for job in jobs if job.begin != _WRITE]
            for _, alike in itertools.groupby(reads, lambda job: job.work):
                self._attempt(list(alike))
        self._disconnect()

    def _attempt(self, jobs: list[_Job]) -> None:
        try:
            connection = self._connection = self._connection or self._open()
            with connection:
                if begin := jobs[0].begin:  # an empty statement can raise the last one's error
                    connection.execute(begin)
                _perform(connection, jobs)
        except Exception as error:
            self.failures += 1
            if _is_damage(error):
                with contextlib.suppress(OSError):
                    self._set_aside(error)
            for job in jobs:
                job.outcome = StoreError(f"{self._path}: {error}")
        self._loop.call_soon_threadsafe(_report, jobs)

    def _open(self) -> sqlite3.Connection:
        try:
            connection = _connect(self._path)
        except (sqlite3.DatabaseError, _Damaged) as error:
            if _is_damage(error):
                self._set_aside(error)
            else:  # on a full disk, even opening takes some room
                self.disk.release_reserve()
            connection = _connect(self._path)
        self.disk.prepare(connection)
        return connection

    def _set_aside(self, damage: Exception) -> None:
        """Keeps a damaged store for whoever can mend it. The next one starts a new epoch."""
        aside = f"{self._path}.damaged-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self._path}{suffix}").rename(aside + suffix)
        self._disconnect()
        log("fee_store_set_aside", moved_to=aside, reason=str(damage))

    def _disconnect(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.close()


def _perform(connection: sqlite3.Connection, jobs: list[_Job]) -> None:
    for work, alike in itertools.groupby(jobs, lambda job: job.work):
        group = list(alike)
        if group[0].item is None:
            outcomes = [work(connection) for _ in group]
        else:
            outcomes = work(connection, [job.item for job in group])
        for job, outcome in zip(group, outcomes, strict=True):
            job.outcome = outcome


def _is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in _DAMAGE or isinstance(error, (_Damaged, zlib.error))


def _connect(path: Path) -> sqlite3.Connection:
    if path.exists():
        _check(path)
    path.touch(mode=0o600)  # it names every payer, and SQLite gives its log the same permissions
    # A statement is compiled for each number of rows.
    connection = sqlite3.connect(path, isolation_level=None, cached_statements=8 * ROWS_AT_ONCE)
    try:
        connection.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        # Or a large statement's journal would copy pages to a file outside the state directory.
        connection.execute("PRAGMA temp_store = MEMORY")
        found = connection.execute("PRAGMA user_version").fetchone()[0]
        if due := "".join(MIGRATIONS[found:]):  # all or none, so the earlier release can go on
            connection.executescript(
                f"BEGIN; {due} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
            )
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _check(path: Path) -> None:
    # Read-only, because closing a writable connection folds the log into the file and deletes it.
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise StoreError(f"its format is {version}, from a later release of Tollhouse")
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise _Damaged(verdict)


def _report(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future.done():
            continue
        if isinstance(job.outcome, StoreError):
            job.future.set_exception(job.outcome)
        else:
            job.future.set_result(job.outcome)
