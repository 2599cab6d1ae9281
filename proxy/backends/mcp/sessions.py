"""One worker's sessions with apps' MCP servers. Each is one caller's, and no caller sees its id."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any

from tollhouse.proxy.backends.mcp.channel import Channel
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import AppFault
from tollhouse.proxy.core.shares.alerts import note_full
from tollhouse.proxy.core.shares.usage import Owner, Usage
from tollhouse.proxy.core.tasks import Tasks

ID_HEADER = b"Mcp-Session-Id"

_SHARE = "mcp_sessions"


@dataclass(slots=True, eq=False)
class Session:
    key: Hashable  # by which its caller finds it again; None once no further call may use it
    owner: Owner
    channel: Channel
    # It gives the session's header lines. It is no call's, so a hang-up cannot lose the id.
    opening: asyncio.Task[bytes]
    calls: int = 0
    idle_until: float = 0


class Sessions:
    """When it is full, the longest idle session of the app that has most is ended."""

    def __init__(self, limits: Limits) -> None:
        self.errands = Tasks()  # what is said to a server after its caller has gone
        self._capacity = limits.mcp_sessions
        self._idle_seconds = limits.mcp_idle_seconds
        self._usage = Usage()
        self._by_key: dict[Hashable, Session] = {}
        self._idle: dict[str, OrderedDict[Session, None]] = {}  # by app, in the order of expiry
        self._timer: asyncio.TimerHandle | None = None

    def enter(
        self,
        key: Hashable,
        channel: Channel,
        shake_hands: Callable[[Channel], Coroutine[Any, Any, bytes]],
    ) -> Session | None:
        """For one call, which must `leave` it. None if there is no room."""
        if session := self._by_key.get(key):
            if not session.calls:
                del self._idle[session.owner[0]][session]
        elif self._make_room(channel.owner):
            opening = asyncio.create_task(shake_hands(channel))
            session = Session(key, channel.owner, channel, opening)
            if key is not None:
                self._by_key[key] = session
        else:
            return None
        session.calls += 1
        return session

    def leave(self, session: Session) -> None:
        session.calls -= 1
        if session.calls:
            return
        if session.key is None:
            self._end(session)
            return
        loop, app = asyncio.get_running_loop(), session.owner[0]
        session.idle_until = loop.time() + self._idle_seconds
        if app not in self._idle:
            self._idle[app] = OrderedDict()
        self._idle[app][session] = None
        self._timer = self._timer or loop.call_later(self._idle_seconds, self._expire)

    def retire(self, session: Session) -> None:
        """It ends with the calls that are in it."""
        self._by_key.pop(session.key, None)
        session.key = None

    def _make_room(self, owner: Owner) -> bool:
        usage = self._usage
        usage.add(owner, 1)
        if usage.total <= self._capacity:
            return True
        greatest = usage.greatest(owner)
        # Payers have one each, so a newcomer who only ties with them is not the one to give way.
        hoards = greatest == owner and usage.held(owner) > 1
        if not hoards and (idle := self._idle.get(greatest[0])):
            self._end(idle.popitem(last=False)[0])
            note_full(_SHARE, "cut")
        elif not usage.fits(owner, self._capacity, max(self._capacity // 4, 2)):
            usage.add(owner, -1)
            note_full(_SHARE, "refused")
            return False
        return True

    def _expire(self) -> None:
        loop = asyncio.get_running_loop()
        for idle in self._idle.values():
            while idle and next(iter(idle)).idle_until <= loop.time():
                self._end(idle.popitem(last=False)[0])
        self._idle = {app: idle for app, idle in self._idle.items() if idle}
        due = [next(iter(idle)).idle_until for idle in self._idle.values()]
        self._timer = loop.call_at(min(due), self._expire) if due else None

    def _end(self, session: Session) -> None:
        self.retire(session)
        self.errands.start(self._delete(session))
        # One that is still being opened goes on counting, or hanging up would open any number.
        if session.opening.done():
            self._usage.add(session.owner, -1)
        else:
            session.opening.add_done_callback(lambda _: self._usage.add(session.owner, -1))

    @staticmethod
    async def _delete(session: Session) -> None:
        with contextlib.suppress(AppFault):
            if ID_HEADER in (lines := await session.opening):
                await session.channel.tell(lines, None)
