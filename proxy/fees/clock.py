"""The clock by which stored things expire. It counts only the time for which a manager has run.

By the wall clock, a step forward would forget keys, and a retry would then be charged again.
"""

import time
from sqlite3 import Connection

from tollhouse.proxy.fees.database import read_state, write_state


class StoreClock:
    def __init__(self) -> None:
        self._offset = 0.0

    def now(self) -> float:
        return time.monotonic() + self._offset

    def of_unix_time(self, moment: float) -> float:
        return self.now() + moment - time.time()

    def restore(self, connection: Connection, key_seconds: float) -> None:
        if (stopped_at := read_state(connection, "clock")) is None:
            # Version 1 went by the wall clock, and its newest key says what that last read.
            newest = connection.execute("SELECT max(expires) FROM keys").fetchone()[0]
            stopped_at = min(time.time(), newest - key_seconds) if newest else time.time()
        self._offset = stopped_at - time.monotonic()

    def save(self, connection: Connection) -> None:
        write_state(connection, "clock", self.now())
