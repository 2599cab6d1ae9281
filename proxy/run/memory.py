"""Tunes the allocator, the garbage collector and the GIL for a process that serves traffic."""

import ctypes
import gc
import sys

from tollhouse.wire.sizes import MIB

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_memory() -> None:
    # Left alone, glibc maps and faults in each piece of a large body, which doubles its cost; and
    # after one very large buffer it swings the other way, and keeps tens of megabytes for good.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 2 * MIB)  # above the largest answer that is kept by default
        mallopt(_TRIM_THRESHOLD, 16 * MIB)
    # What exists by now lives for good, and a call leaves almost no cycles.
    gc.freeze()
    gc.set_threshold(10_000)
    # On a busy core the fee store's thread waits this long for the GIL after each SQL statement.
    sys.setswitchinterval(0.001)
