"""Counts each time that a full share refuses or cuts, and logs that it is full."""

import threading
import time
from collections import Counter
from typing import Literal

from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.metrics import Tally

_ALERT_EVERY_SECONDS = 60

_counts = Counter[tuple[str, str]]()
_counting = threading.Lock()  # the fee store's thread counts too
_quiet_until: dict[str, float] = {}


def note_full(share: str, action: Literal["refused", "cut"], count: int = 1) -> None:
    with _counting:
        _counts[share, action] += count
    if (now := time.monotonic()) >= _quiet_until.get(share, 0):
        _quiet_until[share] = now + _ALERT_EVERY_SECONDS
        log("share_full", share=share)


def report_shares(tally: Tally) -> None:
    """Adds what this process has counted since the last call."""
    with _counting:
        for key, count in _counts.items():
            tally.shares[key] += count
        _counts.clear()
