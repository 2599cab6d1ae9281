"""Management routes about the manager itself: readiness, status, metrics, CA and servers."""

import asyncio
import contextlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tollhouse.attestation.authority import Authority, AuthorityError
from tollhouse.attestation.leaf import attestation_servers_hash
from tollhouse.proxy.config.settings import Text
from tollhouse.proxy.core.caller import Claims
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.metrics import Readings, expose
from tollhouse.proxy.core.web import json_response, read_body, read_json
from tollhouse.proxy.core.worker import Workers
from tollhouse.proxy.evidence.identity import Identity
from tollhouse.proxy.evidence.self_check import SelfCheck
from tollhouse.proxy.fees import ring
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.launcher.launcher import Launcher
from tollhouse.proxy.management.api import requiring


class _NewAuthority(msgspec.Struct):
    ca_cert: Text
    ca_key: Text


class _Server(msgspec.Struct):
    # The list is hashed with newlines between its URLs. A `token` beside the URL is ignored:
    # evidence is verified by callers, so the manager never calls these servers.
    url: Annotated[str, msgspec.Meta(pattern=r"^https?://[!-~]+\Z")]


class _Servers(msgspec.Struct):
    servers: Annotated[list[_Server], msgspec.Meta(min_length=1)]


class PlatformRoutes:
    def __init__(
        self,
        identity: Identity,
        launcher: Launcher,
        store: FeeStore,
        workers: Workers,
        self_check: SelfCheck,
    ) -> None:
        self._identity = identity
        self._launcher = launcher
        self._store = store
        self._workers = workers
        self._self_check = self_check
        self._changing = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        servers = "/api/v1/attestation-servers"
        return [
            web.get("/readyz", requiring("monitor", self._ready), allow_head=False),
            web.get("/api/v1/status", requiring("monitor", self._status), allow_head=False),
            web.get("/metrics", requiring("monitor", self._metrics), allow_head=False),
            web.put("/api/v1/tls", requiring("manager", self._rotate, "TLS")),
            web.put(servers, requiring("manager", self._set_servers, "attestation server")),
        ]

    async def _ready(self, request: web.Request, claims: Claims) -> web.Response:
        if fault := await self._self_check.fault():
            reason = f"nobody could verify this manager: {fault}"
            return json_response({"status": "not_ready", "reason": reason}, 503)
        statuses = {entry["status"] for entry in self._launcher.status()}
        if not self._store.writable or not statuses <= {"running", "healthy"}:
            return json_response({"status": "not_ready"}, 503)
        return json_response({"status": "ready"} | ({} if statuses else {"containers": 0}))

    async def _status(self, request: web.Request, claims: Claims) -> web.Response:
        return json_response(self._launcher.status())

    async def _metrics(self, request: web.Request, claims: Claims) -> web.Response:
        store = self._store
        await store.collect()
        oldest = None
        with contextlib.suppress(Refusal):
            oldest = await store.read(ring.oldest_time)
        tally, connections = await self._workers.count()
        readings = Readings(
            tally,
            self._launcher.status(),
            store.credits_charged,
            store.backlog,
            (datetime.now(UTC) - oldest).total_seconds() if oldest else 0,
            store.writable,
            store.terms.prepaid,
            sum(connections),
            len(connections),
        )
        return web.Response(
            body=expose(readings), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    async def _rotate(self, request: web.Request, claims: Claims) -> web.Response:
        sent = read_json(await read_body(request), _NewAuthority)
        try:
            authority = Authority(sent.ca_cert.encode(), sent.ca_key.encode())
        except AuthorityError as error:
            raise Refusal(400, "bad_authority", str(error)) from None
        if authority.common_name != (name := self._identity.authority.common_name):
            raise Refusal(400, "bad_authority", f'the CA\'s common name must stay "{name}"')
        await self._change(lambda: self._identity.rotate(authority))
        log("ca_rotated")
        return json_response(
            {
                "status": "updated",
                "cn": name,
                "not_before": authority.certificate.not_valid_before_utc,
                "not_after": authority.certificate.not_valid_after_utc,
            }
        )

    async def _set_servers(self, request: web.Request, claims: Claims) -> web.Response:
        urls = tuple(server.url for server in read_json(await read_body(request), _Servers).servers)
        await self._change(lambda: self._identity.set_attestation_servers(urls))
        return json_response(
            {
                "status": "attestation_servers_updated",
                "server_count": len(urls),
                "hash": attestation_servers_hash(urls).hex(),
            }
        )

    async def _change(self, change: Callable[[], None]) -> None:
        async with self._changing:
            try:
                await asyncio.to_thread(change)
            except OSError as error:
                raise Refusal(500, "not_saved", f"cannot save it: {error.strerror}") from None
            await self._workers.reissue_leaves()
