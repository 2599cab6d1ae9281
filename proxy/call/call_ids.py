"""Random ids for calls."""

import os
from collections.abc import Iterator

_AT_ONCE = 256  # which saves a system call for each


def call_ids() -> Iterator[str]:
    while True:
        yield from os.urandom(16 * _AT_ONCE).hex(" ", 16).split()
