"""The disk under the fee store: how much of it there is, and the reserve that heals a full one.

On a full disk SQLite cannot even delete, since a change goes to its log first. So a file holds some
space back. Once that is spent, the database may not grow until the file can be made again.
"""

import contextlib
import os
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path

from tollhouse.wire.sizes import KIB, MIB

# For a new store. Larger pages suit kept answers, and smaller ones the index of keys.
PAGE_BYTES = 8 * KIB
_NO_LIMIT = 2**31


class Disk:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._reserve = database.with_suffix(".reserve")
        self._spent = False

    @property
    def _reserve_bytes(self) -> int:
        return min(8 * MIB, shutil.disk_usage(self._database.parent).total // 16)

    def room(self, connection: sqlite3.Connection) -> int:
        """The bytes that the database could still take in."""
        in_use: int = connection.execute(
            """SELECT (page_count - freelist_count) * page_size
               FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        ).fetchone()[0]
        size = self._database.stat().st_size
        return size + (0 if self._spent else shutil.disk_usage(self._database.parent).free) - in_use

    def prepare(self, connection: sqlite3.Connection) -> None:
        """Keeps the log within the reserve."""
        log_bytes = self._reserve_bytes // 2
        [page_bytes] = connection.execute("PRAGMA page_size").fetchone()
        connection.execute(f"PRAGMA wal_autocheckpoint = {max(1, log_bytes // page_bytes)}")
        connection.execute(f"PRAGMA journal_size_limit = {2 * log_bytes}")
        connection.execute("PRAGMA secure_delete = FAST")  # or all that is deleted is logged
        self._limit_growth(connection)

    def release_reserve(self) -> None:
        self._spent = True
        self._reserve.unlink(missing_ok=True)

    def spend_reserve(self, connection: sqlite3.Connection) -> None:
        self.release_reserve()
        self._limit_growth(connection)
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def keep_reserve(self, connection: sqlite3.Connection) -> None:
        size = self._reserve_bytes
        if self._reserve.exists() or shutil.disk_usage(self._database.parent).free < 3 * size:
            return
        try:
            with self._reserve.open("wb") as file:
                if sys.platform == "linux":
                    os.posix_fallocate(file.fileno(), 0, size)
        except OSError:
            self._reserve.unlink(missing_ok=True)  # a short one would pass for the whole
            return
        self._spent = False
        self._limit_growth(connection)

    @contextlib.contextmanager
    def growing(self, connection: sqlite3.Connection) -> Iterator[None]:
        """For acknowledging or repacking fees, which can take more room than it leaves."""
        connection.execute(f"PRAGMA max_page_count = {_NO_LIMIT}")
        try:
            yield
        finally:
            self._limit_growth(connection)

    def _limit_growth(self, connection: sqlite3.Connection) -> None:
        """SQLite takes a limit below the present size for that size."""
        connection.execute(f"PRAGMA max_page_count = {1 if self._spent else _NO_LIMIT}")
