"""The hub's table of sessions: what all workers must agree on.

A session's requests may reach any worker, so its replay window is here. Its answers all use one
key, so each worker that serves it borrows a range of counters that is never lent again. Nothing is
stored: a restart ends every session, and changes every app's session key.
"""

import hmac
import math
import os
from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice
from time import monotonic, time

from tollhouse.attestation.sealed.channel import WINDOW
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.messages import Session
from tollhouse.proxy.core.shares.alerts import note_full
from tollhouse.proxy.core.shares.usage import Owner, Usage

_COUNTERS_LENT = 2**32  # so that not even a stream has to come back for more
_MOST_COUNTERS = 2**53  # a browser may read a counter into a double
_CLOCK_SLACK_SECONDS = 30  # ids are remembered for twice this past their heads' expiry
_WINDOW_MASK = (1 << WINDOW) - 1


def unknown_session() -> Refusal:
    return Refusal(401, "unknown_session", "unknown or expired session", plain=True)


@dataclass(slots=True)
class _Entry:
    session: Session
    owner: Owner
    idle_at: float
    highest: int = -1
    seen: int = 0  # bit n: whether the counter `highest - n` has been accepted
    lent: int = 0


class SessionTable:
    """When it is full a session is evicted, and never refused: its client just opens another.

    It is one of whoever has most. Those of theirs that have carried a request go only while the
    others are less than a quarter. So even behind one gateway, a flood of bootstraps leaves them
    be, and cannot keep a newcomer out.
    """

    def __init__(self, limits: Limits) -> None:
        self._capacity = limits.sealed_sessions
        self._idle_seconds = limits.sealed_idle_seconds
        self._root_secret = os.urandom(32)
        self._usage = Usage()
        # All are in the order of expiry. An owner's are apart by whether they have been used.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._by_owner: dict[tuple[Owner, bool], OrderedDict[str, None]] = {}
        self._clock_ahead = -math.inf  # the most that the wall clock has led the monotonic one

    async def secret_for(self, terms: bytes) -> bytes:
        return hmac.digest(self._root_secret, terms, "sha512")

    async def add(self, session_id: str, session: Session, owner: Owner = ("", "")) -> None:
        now = self._now()
        # More than is added, yet no one call pays for a whole table that has expired.
        for expired, entry in list(islice(self._entries.items(), 8)):
            if entry.idle_at <= now:
                self._evict(expired)
        if len(self._entries) >= self._capacity:
            greatest = self._usage.greatest(owner)
            unused, used = (self._by_owner.get((greatest, each), ()) for each in (False, True))
            self._evict(next(iter(unused if 3 * len(unused) >= len(used) else used)))
            note_full("sealed_sessions", "cut")
        self._entries[session_id] = entry = _Entry(session, owner, now + self._idle_seconds)
        self._usage.add(owner, 1)
        self._file(session_id, entry)

    def _now(self) -> float:
        """A clock that is set back would revive heads whose ids are forgotten, so all end then."""
        now = monotonic()
        ahead = time() - now
        if ahead > self._clock_ahead:
            self._clock_ahead = ahead
        elif ahead < self._clock_ahead - _CLOCK_SLACK_SECONDS:
            self._clock_ahead = ahead
            self._usage, self._entries, self._by_owner = Usage(), OrderedDict(), {}
        return now

    def _file(self, session_id: str, entry: _Entry) -> None:
        self._by_owner.setdefault((entry.owner, entry.seen > 0), OrderedDict())[session_id] = None

    def _unfile(self, session_id: str, entry: _Entry) -> None:
        group = entry.owner, entry.seen > 0
        del self._by_owner[group][session_id]
        if not self._by_owner[group]:
            del self._by_owner[group]

    def _evict(self, session_id: str) -> None:
        entry = self._entries.pop(session_id)
        self._usage.add(entry.owner, -1)
        self._unfile(session_id, entry)

    async def borrow(self, session_id: str) -> tuple[Session, range]:
        entry = self._live(session_id, self._now())
        if entry.lent >= _MOST_COUNTERS:
            raise unknown_session()
        entry.lent += _COUNTERS_LENT
        return entry.session, range(entry.lent - _COUNTERS_LENT, entry.lent)

    async def accept(self, session_id: str, counter: int) -> None:
        now = self._now()
        entry = self._live(session_id, now)
        behind = entry.highest - counter
        if behind >= WINDOW or (behind >= 0 and entry.seen >> behind & 1):
            raise Refusal(401, "sealed_replay", "replay", plain=True)
        self._unfile(session_id, entry)
        if behind < 0:
            entry.highest = counter
            entry.seen = (entry.seen << min(-behind, WINDOW) | 1) & _WINDOW_MASK
        else:
            entry.seen |= 1 << behind
        entry.idle_at = now + self._idle_seconds
        self._entries.move_to_end(session_id)
        self._file(session_id, entry)

    def _live(self, session_id: str, now: float) -> _Entry:
        entry = self._entries.get(session_id)
        if entry is None or entry.idle_at <= now or entry.session.not_after <= time():
            raise unknown_session()
        return entry
