"""Ids for calls: random, but for the first byte, which says what worker to ask about one."""

import os
from collections.abc import Iterator

_AT_ONCE = 256  # which saves a system call for each


def worker_mark(worker: int) -> str:
    return f"{worker % 256:02x}"


def call_ids(worker: int) -> Iterator[str]:
    mark = worker_mark(worker)
    while True:
        yield from [mark + rest for rest in os.urandom(15 * _AT_ONCE).hex(" ", 15).split()]
