"""Ids for calls. The first byte says what worker to ask about one, and the last twelve are random.

Between them is the time, so that ids which are stored together lie together in an index.
"""

import os
import time
from collections.abc import Iterator

_AT_ONCE = 256  # which saves a system call for each


def worker_mark(worker: int) -> str:
    return f"{worker % 256:02x}"


def call_ids(worker: int) -> Iterator[str]:
    mark, second, start = worker_mark(worker), -1, ""
    while True:
        for rest in os.urandom(12 * _AT_ONCE).hex(" ", 12).split():
            if (now := int(time.time())) != second:
                second, start = now, f"{mark}{now % 2**24:06x}"
            yield start + rest
