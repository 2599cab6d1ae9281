"""The platform's side of billing: it pulls fees, and says which payers are out of credit."""

import asyncio
from typing import Annotated

import msgspec

from tollhouse.proxy.core.exchange import Refusal
from tollhouse.proxy.fees.database import read_state, write_state
from tollhouse.proxy.fees.ring import Ack
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.management.api import (
    BILLING,
    MANAGER,
    ManagementCall,
    Response,
    Route,
    json_response,
    read_json,
)
from tollhouse.proxy.rules.gate import BlockedPayers
from tollhouse.proxy.run.worker_group import WorkerGroup

_DEFAULT_PAGE = 4096
_LARGEST_PAGE = 50_000
_LARGEST_SEQ = 2**63 - 1


class _BlockedList(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    payers: frozenset[str]
    owners: dict[str, str] = {}

    def enforced(self) -> BlockedPayers:
        return BlockedPayers(self.version, self.payers, self.owners)


class BillingRoutes:
    def __init__(self, store: FeeStore, crew: WorkerGroup) -> None:
        self._store = store
        self._crew = crew
        self._blocking = asyncio.Lock()

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/api/v1/api-fees", "fees", self._pull),
            Route("PUT", "/api/v1/blocked-payers", "billing", self._block, "billing"),
        ]

    async def restore(self) -> None:
        if stored := await self._store.read(lambda db: read_state(db, "blocked_payers")):
            await self._crew.set_blocked(read_json(stored, _BlockedList).enforced())

    async def _pull(self, call: ManagementCall) -> Response:
        ack = None
        if call.query.get("ack"):
            if call.claims is None or call.claims.roles.isdisjoint((MANAGER, BILLING)):
                raise Refusal(403, "forbidden", "manager role required to acknowledge fees")
            seq = _number(call, "ack", "a sequence number")
            ack = Ack(seq, call.query.get("epoch", ""), call.query.get("ack_id"))
        after = _number(call, "after", "a sequence number", default=0)
        limit = _number(call, "limit", "a number above 0", default=_DEFAULT_PAGE, least=1)
        return Response(200, await self._store.pull(ack, after, min(limit, _LARGEST_PAGE)))

    async def _block(self, call: ManagementCall) -> Response:
        blocked = read_json(call.body, _BlockedList).enforced()
        async with self._blocking:
            current = self._crew.blocked
            if blocked != current:
                if blocked.version <= current.version:
                    message = f"version {current.version} of the list is already stored"
                    details = {"version": current.version}
                    raise Refusal(409, "stale_version", message, details=details)
                await self._store.write(lambda db: write_state(db, "blocked_payers", call.body))
                await self._crew.set_blocked(blocked)
        return json_response({"version": blocked.version, "count": len(blocked.payers)})


def _number(call: ManagementCall, name: str, what: str, default: int = 0, least: int = 0) -> int:
    text = call.query.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and least <= int(text) < 2**64):
        raise Refusal(400, "bad_request", f"{name} must be {what}")
    return min(int(text), _LARGEST_SEQ)
