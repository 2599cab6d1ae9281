"""Moves the fees of earlier formats, which have a row each, into batches."""

from itertools import groupby
from sqlite3 import Connection

import msgspec

from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.fees import ring
from tollhouse.proxy.fees.batches import batch_of
from tollhouse.proxy.fees.database import read_state

_AT_ONCE = 500


def move_some_fees(connection: Connection) -> bool:
    """The oldest, into the room that they leave. Returns whether more may remain."""
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'fees'").fetchone():
        return False
    query = f"SELECT seq, app, event FROM fees ORDER BY seq LIMIT {_AT_ONCE}"
    if not (rows := connection.execute(query).fetchall()):
        connection.execute("DROP TABLE fees")
        return False
    connection.execute("DELETE FROM fees WHERE seq <= ?", (rows[-1][0],))
    counted = read_state(connection, "counted") or 0  # `unsettled.py` needs a row to end there
    for _, run in groupby(rows, lambda row: (row[1], row[0] > counted)):
        ring.append(connection, batch_of([msgspec.json.decode(row[2], type=Fee) for row in run]))
    return True
