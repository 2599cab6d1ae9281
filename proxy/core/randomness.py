"""Random bytes for what every call needs, without a system call for each."""

import os
from collections.abc import Iterator

_AT_ONCE = 256


def random_pieces(size: int) -> Iterator[bytes]:
    while True:
        block = os.urandom(size * _AT_ONCE)
        for start in range(0, len(block), size):
            yield block[start : start + size]
