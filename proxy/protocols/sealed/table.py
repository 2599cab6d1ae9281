"""The hub's table of sessions: what all workers must agree on.

A session's requests may reach any worker, so its replay window is here. Its answers all use one
key, so each worker that serves it borrows a range of counters that is never lent again. Nothing is
stored: a restart ends every session, and changes every app's session key.
"""

import hmac
import os
import time
from collections import OrderedDict
from dataclasses import dataclass

from tollhouse.attestation.sealed.channel import WINDOW
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.messages import Session

_COUNTERS_LENT = 2**32  # so that not even a stream has to come back for more
_MOST_COUNTERS = 2**53  # a browser may read a counter into a double
_WINDOW_MASK = (1 << WINDOW) - 1


def unknown_session() -> Refusal:
    return Refusal(401, "unknown_session", "unknown or expired session", plain=True)


@dataclass(slots=True)
class _Entry:
    session: Session
    idle_at: float
    highest: int = -1
    seen: int = 0  # bit n: whether the counter `highest - n` has been accepted
    lent: int = 0


class SessionTable:
    """When it is full a session is evicted, and never refused: its client just opens another.

    Sessions that have carried a request are evicted only while the others take up less than a
    quarter of the table. So a flood of bootstraps leaves them be, and cannot keep a newcomer out.
    """

    def __init__(self, limits: Limits) -> None:
        self._capacity = limits.sealed_sessions
        self._idle_seconds = limits.sealed_idle_seconds
        self._root_secret = os.urandom(32)
        # Each is in the order of expiry.
        self._unused: OrderedDict[str, _Entry] = OrderedDict()
        self._used: OrderedDict[str, _Entry] = OrderedDict()

    async def secret_for(self, terms: bytes) -> bytes:
        return hmac.digest(self._root_secret, terms, "sha512")

    async def add(self, session_id: str, session: Session) -> None:
        now = time.monotonic()
        for entries in (self._unused, self._used):
            # More than is added, yet no one call pays for a whole table that has expired.
            for _ in range(8):
                if entries and next(iter(entries.values())).idle_at <= now:
                    entries.popitem(last=False)
        if len(self._unused) + len(self._used) >= self._capacity:
            crowded = 4 * len(self._unused) >= self._capacity
            (self._unused if crowded else self._used).popitem(last=False)
        self._unused[session_id] = _Entry(session, now + self._idle_seconds)

    async def borrow(self, session_id: str) -> tuple[Session, range]:
        entry = self._live(session_id, time.monotonic())
        if entry.lent >= _MOST_COUNTERS:
            raise unknown_session()
        entry.lent += _COUNTERS_LENT
        return entry.session, range(entry.lent - _COUNTERS_LENT, entry.lent)

    async def accept(self, session_id: str, counter: int) -> None:
        now = time.monotonic()
        entry = self._live(session_id, now)
        behind = entry.highest - counter
        if behind >= WINDOW or (behind >= 0 and entry.seen >> behind & 1):
            raise Refusal(401, "sealed_replay", "replay", plain=True)
        if entry.seen:
            self._used.move_to_end(session_id)
        else:
            self._used[session_id] = self._unused.pop(session_id)
        if behind < 0:
            entry.highest = counter
            entry.seen = (entry.seen << min(-behind, WINDOW) | 1) & _WINDOW_MASK
        else:
            entry.seen |= 1 << behind
        entry.idle_at = now + self._idle_seconds

    def _live(self, session_id: str, now: float) -> _Entry:
        entry = self._used.get(session_id) or self._unused.get(session_id)
        if entry is None or entry.idle_at <= now or entry.session.not_after <= time.time():
            raise unknown_session()
        return entry
