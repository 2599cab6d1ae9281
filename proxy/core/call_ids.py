"""Ids for calls. The first byte says what worker to ask about one, and the last twelve are random.

Between them is the time, so that ids which are stored together lie together in an index.
"""

import time
from collections.abc import Iterator

from tollhouse.proxy.core.randomness import random_pieces


def worker_mark(worker: int) -> str:
    return f"{worker % 256:02x}"


def call_ids(worker: int) -> Iterator[str]:
    mark, second, start = worker_mark(worker), -1, ""
    for rest in random_pieces(12):
        if (now := int(time.time())) != second:
            second, start = now, f"{mark}{now % 2**24:06x}"
        yield start + rest.hex()
