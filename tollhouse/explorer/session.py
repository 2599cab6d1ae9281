"""All that the tabs share: the app, the calls and the totals. The token never leaves it."""

import asyncio
import itertools

from tollhouse.client.asynchronous import AsyncClient
from tollhouse.client.consent import Budget
from tollhouse.client.errors import BadRequest
from tollhouse.explorer.call import Call, Surroundings
from tollhouse.explorer.changes import Changes
from tollhouse.explorer.checker import Checker
from tollhouse.explorer.listing import Document, Listing, Order, schema_text
from tollhouse.explorer.watch import Watch
from tollhouse.manifest.money import MAX_CREDITS
from tollhouse.wire.sizes import MIB

MAX_CALLS = 100
MAX_RUNNING = 16
MAX_BYTES = 256 * MIB  # of the calls' arguments, answers and receipts


class Session:
    """Use it in `async with`."""

    def __init__(self, client: AsyncClient, budget: int | None) -> None:
        self.has_token = client.has_token
        self.changes = Changes()
        self.watch = Watch(client, self.changes)
        self.calls: dict[int, Call] = {}  # the oldest first
        self._numbers = itertools.count(1)
        self._checker = Checker()
        self._limited = budget is not None
        self._budget = Budget(MAX_CREDITS if budget is None else budget)
        self._surroundings = Surroundings(
            client, self._budget, self.changes.announce, self.watch.look_soon, self._make_room
        )

    async def __aenter__(self) -> "Session":
        await self.watch.look()
        self._watching = asyncio.create_task(self.watch.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._watching, *(call.task for call in self.calls.values())]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self._checker.close()

    def totals(self) -> Document:
        budget = self._budget
        sent = [c for c in self.calls.values() if c.is_running and c.stage != "connecting"]
        held = min(budget.reserved, sum(call.order.approved for call in sent))
        return {
            "spent": budget.spent,
            "held": held,
            "unconfirmed": budget.reserved - held,
            "remaining": budget.remaining if self._limited else None,
        }

    async def check(self, order: Order) -> Document:
        """What the schema has against it. Raises BadRequest if it could not be sent at all."""
        listing = self._listing()
        verdict = await self._checker.check(schema_text(listing.tool_for(order)), order.arguments)
        # A missing part of the path is better explained beside its field.
        if not verdict["problems"]:
            listing.request_for(order)
        return verdict

    def place(self, order: Order) -> Call:
        name = self._listing().tool_for(order).name
        if sum(call.is_running for call in self.calls.values()) >= MAX_RUNNING:
            raise BadRequest(f"{MAX_RUNNING} calls are running; stop one, or wait for it")
        self._make_room(len(order.arguments), calls=1)
        call = Call(next(self._numbers), name, order, self._surroundings)
        self.calls[call.id] = call
        self.changes.announce()
        return call

    def _listing(self) -> Listing:
        if self.watch.listing is None:
            raise BadRequest("the app has not been verified")
        return self.watch.listing

    def _make_room(self, size: int, calls: int = 0) -> None:
        """Forgets the oldest calls that have ended, and those with an unconfirmed fee last."""
        excess = sum(call.held_bytes for call in self.calls.values()) + size - MAX_BYTES
        while excess > 0 or len(self.calls) + calls > MAX_CALLS:
            ended = [call for call in self.calls.values() if not call.is_running]
            if not ended:
                raise BadRequest(
                    f"the Explorer holds at most {MAX_BYTES // MIB} MiB; use `tollhouse call`"
                )
            oldest = min(ended, key=lambda call: call.fee.unconfirmed)
            oldest.task.cancel()
            excess -= self.calls.pop(oldest.id).held_bytes
