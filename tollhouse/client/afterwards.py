"""Asks the manager about a call that has ended here: for its receipt, or what became of it."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from tollhouse.attestation.errors import TollhouseError
from tollhouse.attestation.receipts import ReceiptError
from tollhouse.client.consent import Budget, Hold
from tollhouse.client.credentials import Token, authorization_line, credentials_in, payer_of
from tollhouse.client.errors import ConnectionFailed
from tollhouse.client.messages import Origin
from tollhouse.client.options import RequestOptions
from tollhouse.client.receipt_checker import ReceiptChecker
from tollhouse.client.responses import Charge, Response
from tollhouse.wire.charges import PATH, Question, Sent, Statement

ASKING_SECONDS = 5  # for what the client asks by itself; then the credits stay reserved
MOST_DOUBTS = 1000  # that a client remembers. A budget remembers all of its own.
_ASKED_AT_ONCE = 8
_REST_SECONDS = 10  # before a budget asks again about a key that the manager did not know

Fetch = Callable[[str, str, RequestOptions], Awaitable[Response]]
Credentials = Mapping[str, str] | None
Moment = tuple[float, float]
Document = TypeVar("Document")


def now() -> Moment:
    """By both clocks: one can be set back, and the other stops while a laptop sleeps."""
    return time.time(), time.monotonic()


class _Receipt(msgspec.Struct):
    receipt: str


class Doubt(msgspec.Struct, eq=False):
    """The requests under one payer's key whose fee is unconfirmed."""

    asker: "Asker"
    key: str
    payer: Hashable
    credentials: Credentials  # the call's own, if it had any
    store: str  # where they all went; "" if that is not known, or not one place
    since: Moment
    checker: ReceiptChecker | None
    holds: tuple[Hold, ...] = ()
    rests_until: float = 0

    def include(self, earlier: "Doubt") -> None:
        self.store = self.store if self.store == earlier.store else ""
        self.since = min(self.since[0], earlier.since[0]), min(self.since[1], earlier.since[1])
        self.checker = self.checker or earlier.checker
        for hold in earlier.holds:
            self.cover(hold)

    def cover(self, hold: Hold) -> None:
        self.holds = (*(other for other in self.holds if other.unconfirmed), hold)

    def sent(self) -> Sent:
        wall, monotonic = now()
        return Sent(self.store, max(wall - self.since[0], monotonic - self.since[1], 0))


class Asker:
    """One client's questions. Only its own event loop uses it."""

    def __init__(self, origin: Origin, token: Token | None, fetch: Fetch) -> None:
        self._origin = origin
        self._token = token
        self._fetch = fetch
        self._doubts: OrderedDict[tuple[str, Hashable], Doubt] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None  # from its first doubt until it closes

    def start(self, asking: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(asking)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        self._loop = None
        await asyncio.gather(*self._tasks)

    def remember(self, doubt: Doubt) -> None:
        self._loop = asyncio.get_running_loop()
        if earlier := self._doubts.pop((doubt.key, doubt.payer), None):
            doubt.include(earlier)
        self._doubts[doubt.key, doubt.payer] = doubt
        if len(self._doubts) > MOST_DOUBTS:
            self._doubts.popitem(last=False)

    def note_retry(self, key: str, payer: Hashable, store: str) -> None:
        if (doubt := self._doubts.get((key, payer))) and doubt.store != store:
            doubt.store = ""

    async def receipt(self, call_id: str | None, credentials: Credentials) -> str:
        options = RequestOptions(headers=credentials_in(credentials))
        # The manager writes it after the call has ended there, so we may be a moment early.
        for pause in (0, 0.05, 0.5):
            await asyncio.sleep(pause)
            response = await self._fetch("GET", f"/__privasys/receipts/{call_id}", options)
            if response.status != 404:
                break
        return _read(response, _Receipt, ReceiptError("the manager's answer holds none")).receipt

    async def charge_for(self, key: str, credentials: Credentials, wait: float) -> Charge:
        headers, payer = await self._sign_in(credentials)
        doubt = self._doubts.get((key, payer))
        statement = await self._ask(key, headers, doubt, wait)
        return Charge.of(statement, doubt.checker if doubt else None)

    async def resolve(self, doubt: Doubt, wait: float = 0) -> Statement:
        """Never raises: what cannot be asked is unknown."""
        with suppress(Exception):  # a token's source may raise anything
            async with asyncio.timeout(ASKING_SECONDS):
                headers, payer = await self._sign_in(doubt.credentials)
                if payer == doubt.payer:  # of another's key, the manager would rightly know nothing
                    return await self._ask(doubt.key, headers, doubt, wait)
        return Statement("unknown")

    async def make_room(self, budget: Budget, credits: int) -> bool:
        """Asks about a budget's unconfirmed calls, until it has that much left."""
        with suppress(TimeoutError):
            async with asyncio.timeout(ASKING_SECONDS):
                doubts = (d for d in budget.doubts_for(credits) if d.rests_until < time.monotonic())
                while budget.remaining < credits and (
                    some := list(itertools.islice(doubts, _ASKED_AT_ONCE))
                ):
                    await asyncio.gather(*map(self._resolve_anywhere, some))
        return budget.remaining >= credits

    async def _resolve_anywhere(self, doubt: Doubt) -> None:
        """Clients share budgets. The one that made the call asks, unless it has been closed."""
        owner = doubt.asker
        if (loop := owner._loop) and loop.is_running():
            asking = asyncio.run_coroutine_threadsafe(owner.resolve(doubt), loop)
            await asyncio.wait([asyncio.wrap_future(asking)])  # its closing is not our cancellation
        elif owner._origin == self._origin:
            await self.resolve(doubt)

    async def _sign_in(self, credentials: Credentials) -> tuple[dict[str, str], Hashable]:
        """Headers that name a payer, and that payer. A token's source may change in between."""
        headers = credentials_in(credentials)
        if "authorization" in map(str.lower, headers):
            return headers, payer_of(b"", credentials)
        if line := await authorization_line(self._token):
            headers["Authorization"] = line.decode().partition(":")[2].strip()
        return headers, payer_of(line, credentials)

    async def _ask(
        self, key: str, headers: dict[str, str], doubt: Doubt | None, wait: float
    ) -> Statement:
        deadline, pause = time.monotonic() + wait, 0.01
        unreadable = ConnectionFailed(f"{self._origin} gave an unreadable answer about the key")
        while True:
            question = Question(key, doubt.sent() if doubt else None)
            response = await self._fetch("POST", PATH, {"headers": headers, "json": question})
            statement = _read(response, Statement, unreadable)
            if statement.state != "running" or (left := deadline - time.monotonic()) <= 0:
                break
            await asyncio.sleep(min(pause, left))
            pause = min(2 * pause, 1)
        if doubt and statement.state == "unknown":
            doubt.rests_until = time.monotonic() + _REST_SECONDS
        elif doubt and statement.state in ("charged", "not_charged"):
            for hold in doubt.holds:
                hold.confirm(statement.credits, statement.call_id)
        return statement


def _read(response: Response, kind: type[Document], unreadable: TollhouseError) -> Document:
    body = response.raise_for_status().body
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, RecursionError) as error:
        raise unreadable from error
