"""Serves traffic from the hub's latest snapshot, in the hub's process or in one of its own."""

import asyncio
import contextlib
import ipaddress
import socket
from functools import partial

from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.call.calls import Calls
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.hub import Services
from tollhouse.proxy.core.messages import BlockedPayers, Snapshot
from tollhouse.proxy.core.metrics import Tally
from tollhouse.proxy.core.observer import Observer
from tollhouse.proxy.core.shares.alerts import report_shares
from tollhouse.proxy.core.tasks import Tasks
from tollhouse.proxy.evidence.leaves import Leaves
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.front.router import Front
from tollhouse.proxy.front.site import Site
from tollhouse.proxy.http.connection import HttpServer
from tollhouse.proxy.http.listener import Listener
from tollhouse.proxy.http.shares import ConnectionShares
from tollhouse.tokens.signatures import Jwks, KeySet


class Worker:
    def __init__(
        self, number: int, config: Config, sock: socket.socket, services: Services
    ) -> None:
        self.recorder = FeeRecorder(number, services.fees, config.limits)
        hub = services.control
        self._config = config
        self._tally = Tally()
        self._observer = Observer(self._tally, config.log.requests)
        self._leaves = Leaves()
        self._tokens = Tokens(
            config.auth,
            config.limits.cached_tokens,
            partial(hub.refresh_keys, "issuer"),
            hub.find_api_keys,
        )
        self._wallet_keys = KeySet(partial(hub.refresh_keys, "wallet"))
        wallet_keys = self._wallet_keys if config.auth.wallet_provider else None
        self._calls = Calls(config, self.recorder, services, self._tokens, wallet_keys)
        self._front = Front(config, services, self._calls, self._tokens, self._tally)
        self._sites: dict[str, Site] = {}  # by instance, with those that are still draining
        self._current: set[str] = set()
        self._retiring = Tasks()
        self._installing = asyncio.Lock()
        server = HttpServer(
            self._front.handle,
            self._observer.observe,
            config.limits,
            ConnectionShares(config.limits),
        )
        app_subnet = ipaddress.IPv4Network(config.containers.subnet)
        self._listener = Listener(sock, server, self._leaves, self._tally, app_subnet)

    async def install(self, snapshot: Snapshot) -> None:
        async with self._installing:
            with contextlib.ExitStack() as undo:
                opened = {}
                for app in snapshot.apps:
                    if app.instance not in self._current:
                        backend = await app.target.open(self._config.limits)
                        undo.callback(backend.close)
                        opened[app.instance] = Site(app, backend, self._config.limits)
                # No await from here on: routes and leaves change together.
                self._leaves.replace(snapshot.leaves)
                undo.pop_all()
            self._sites |= opened
            routes = {}
            for app in snapshot.apps:
                site = self._sites[app.instance]
                site.app = app
                if app.hostname:
                    routes[app.hostname.encode()] = site
                    self._leaves.by_host[app.hostname].workload = app.workload
            self._front.sites = routes
            paths = ((app.hostname, app.manifest.mcp) for app in snapshot.apps)
            self._tokens.replace_mcp_servers({host: path for host, path in paths if host and path})
            previous, self._current = self._current, {app.instance for app in snapshot.apps}
            for instance in previous - self._current:
                self._retiring.start(self._retire(instance, self._sites[instance]))

    async def _retire(self, instance: str, site: Site) -> None:
        await site.until_idle()
        site.backend.close()
        if self._sites.get(instance) is site:
            del self._sites[instance]

    async def drain(self, instance: str, seconds: float) -> None:
        if site := self._sites.get(instance):
            try:
                await asyncio.wait_for(site.until_idle(), seconds)
            except TimeoutError:
                if instance not in self._current:
                    site.backend.close()

    def set_keys(self, issuer: Jwks, wallet: Jwks) -> None:
        self._tokens.replace_keys(issuer)
        self._wallet_keys.replace(wallet)

    async def set_blocked(self, blocked: BlockedPayers) -> None:
        self._calls.blocked = blocked

    async def forget_api_keys(self) -> None:
        self._tokens.forget_api_keys()

    async def take_tally(self) -> tuple[Tally, int]:
        self._observer.flush()
        report_shares(self._tally)
        return self._tally.move_to(Tally()), len(self._listener.connections)

    async def start(self) -> None:
        self._listener.start()

    async def stop(self) -> None:
        await self._listener.drain(self._config.limits.drain_seconds)
        self._observer.flush()
        await self.recorder.hand_in()
