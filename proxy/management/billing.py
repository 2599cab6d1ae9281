"""The platform's side of billing: it pulls fees, and says which payers are out of credit."""

import asyncio
from typing import Annotated

import msgspec
from aiohttp import web

from tollhouse.proxy.auth.operators import may_write
from tollhouse.proxy.core.caller import Claims
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.messages import BlockedPayers
from tollhouse.proxy.core.web import json_response, read_body, read_json
from tollhouse.proxy.core.worker import Workers
from tollhouse.proxy.fees.database import read_state, write_state
from tollhouse.proxy.fees.ring import Ack
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.management.api import requiring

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
    def __init__(self, store: FeeStore, workers: Workers) -> None:
        self._store = store
        self._workers = workers
        self._blocking = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/api-fees", requiring("fees", self._pull), allow_head=False),
            web.put("/api/v1/blocked-payers", requiring("billing", self._block, "billing")),
        ]

    async def restore(self) -> None:
        if stored := await self._store.read(lambda db: read_state(db, "blocked_payers")):
            await self._workers.set_blocked(read_json(stored, _BlockedList).enforced())

    async def _pull(self, request: web.Request, claims: Claims) -> web.Response:
        ack = None
        if request.query.get("ack"):
            if not may_write(claims):
                raise Refusal(403, "forbidden", "manager role required to acknowledge fees")
            seq = _number(request, "ack", "a sequence number")
            ack = Ack(seq, request.query.get("epoch", ""), request.query.get("ack_id"))
        after = _number(request, "after", "a sequence number", default=0)
        limit = _number(request, "limit", "a number above 0", default=_DEFAULT_PAGE, least=1)
        page = await self._store.pull(ack, after, min(limit, _LARGEST_PAGE))
        return web.Response(body=page, content_type="application/json")

    async def _block(self, request: web.Request, claims: Claims) -> web.Response:
        body = await read_body(request)
        blocked = read_json(body, _BlockedList).enforced()
        async with self._blocking:
            current = self._workers.blocked
            if blocked != current:
                if blocked.version <= current.version:
                    message = f"version {current.version} of the list is already stored"
                    details = {"version": current.version}
                    raise Refusal(409, "stale_version", message, details=details)
                await self._store.write(lambda db: write_state(db, "blocked_payers", body))
                await self._workers.set_blocked(blocked)
        return json_response({"version": blocked.version, "count": len(blocked.payers)})


def _number(request: web.Request, name: str, what: str, default: int = 0, least: int = 0) -> int:
    text = request.query.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and least <= int(text) < 2**64):
        raise Refusal(400, "bad_request", f"{name} must be {what}")
    return min(int(text), _LARGEST_SEQ)
