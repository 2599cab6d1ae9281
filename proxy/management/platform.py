"""Management routes about the manager itself: readiness, status, metrics, CA and servers."""

import asyncio
import contextlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tollhouse.attestation.authority import Authority, AuthorityError
from tollhouse.attestation.leaf import attestation_servers_hash
from tollhouse.proxy.config.settings import Text
from tollhouse.proxy.core.exchange import Refusal
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.metrics import Readings, expose
from tollhouse.proxy.evidence.identity import Identity
from tollhouse.proxy.fees import ring
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.launcher.launcher import Launcher
from tollhouse.proxy.management.api import ManagementCall, Response, Route, json_response, read_json
from tollhouse.proxy.run.worker_group import WorkerGroup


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
        self, identity: Identity, launcher: Launcher, store: FeeStore, crew: WorkerGroup
    ) -> None:
        self._identity = identity
        self._launcher = launcher
        self._store = store
        self._crew = crew
        self._changing = asyncio.Lock()

    def routes(self) -> list[Route]:
        servers = "/api/v1/attestation-servers"
        return [
            Route("GET", "/readyz", "monitor", self._ready),
            Route("GET", "/api/v1/status", "monitor", self._status),
            Route("GET", "/metrics", "monitor", self._metrics),
            Route("PUT", "/api/v1/tls", "manager", self._rotate, "TLS"),
            Route("PUT", servers, "manager", self._set_servers, "attestation server"),
        ]

    async def _ready(self, _call: ManagementCall) -> Response:
        statuses = {entry["status"] for entry in self._launcher.status()}
        if not self._store.writable or not statuses <= {"running", "healthy"}:
            return json_response({"status": "not_ready"}, 503)
        return json_response({"status": "ready"} | ({} if statuses else {"containers": 0}))

    async def _status(self, _call: ManagementCall) -> Response:
        return json_response(self._launcher.status())

    async def _metrics(self, _call: ManagementCall) -> Response:
        store, crew = self._store, self._crew
        await store.collect()
        oldest = None
        with contextlib.suppress(Refusal):
            oldest = await store.read(ring.oldest_time)
        connections = await crew.each(crew.gather_tally)
        readings = Readings(
            crew.tally,
            self._launcher.status(),
            store.credits_charged,
            store.backlog,
            (datetime.now(UTC) - oldest).total_seconds() if oldest else 0,
            store.writable,
            sum(connections),
            len(connections),
        )
        return Response(200, expose(readings), CONTENT_TYPE_PLAIN_0_0_4)

    async def _rotate(self, call: ManagementCall) -> Response:
        sent = read_json(call.body, _NewAuthority)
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

    async def _set_servers(self, call: ManagementCall) -> Response:
        urls = tuple(server.url for server in read_json(call.body, _Servers).servers)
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
            await self._crew.reissue_leaves()
