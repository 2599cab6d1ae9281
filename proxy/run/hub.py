"""The one owner of all that workers share: fees, keys, quotes, leaves and the loaded apps."""

import secrets
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path

from aiohttp import web

from tollhouse.attestation.errors import EvidenceError
from tollhouse.attestation.providers import Provider, read_boot_log
from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.backends.http.pool import HttpTarget
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.hub import Services
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.messages import ApiKey
from tollhouse.proxy.core.tasks import Tasks, cancel, finish
from tollhouse.proxy.evidence.identity import Identity
from tollhouse.proxy.evidence.quotes import Quotes
from tollhouse.proxy.evidence.releases import Releases
from tollhouse.proxy.evidence.self_check import SelfCheck
from tollhouse.proxy.fees.key_store import StoredKeys
from tollhouse.proxy.fees.prepayment import Prepayment
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.launcher.launcher import Launcher
from tollhouse.proxy.management.api import application
from tollhouse.proxy.management.balances import BalanceRoutes
from tollhouse.proxy.management.billing import BillingRoutes
from tollhouse.proxy.management.containers import ContainerRoutes
from tollhouse.proxy.management.platform import PlatformRoutes
from tollhouse.proxy.management.releases import ReleaseRoutes
from tollhouse.proxy.protocols.rate_limiter import TokenBuckets
from tollhouse.proxy.protocols.sealed.table import SessionTable
from tollhouse.proxy.run.worker_group import WorkerGroup
from tollhouse.tokens.key_source import KeySource


class Hub:
    def __init__(self, config: Config, identity: Identity, provider: Provider) -> None:
        limits = config.limits
        self.store = store = FeeStore(
            Path(config.state_dir, "fees.db"), config.fees.capacity, limits, config.auth.issuer
        )
        self.workers = WorkerGroup(config, identity)
        self.launcher = Launcher(config, self.workers)
        self._quotes = Quotes(provider)
        self._boot_log = _boot_log(provider, config.attestation.boot_log)
        self._releases = Releases(Path(config.state_dir))
        # The plain simulator makes its own quotes and collateral, so they cannot fail it.
        self_made = provider.simulated and not config.attestation.simulated_vtpm
        self._self_check = SelfCheck(self._quotes, self._boot_log, needed=not self_made)
        self._address = _private_address()
        self.services = Services(
            self,
            store,
            StoredKeys(store),
            self._quotes,
            TokenBuckets(),
            SessionTable(limits),
            HttpTarget(self._address),
        )
        self._tokens = Tokens(
            config.auth,
            limits.cached_tokens,
            partial(self.refresh_keys, "issuer"),
            self.find_api_keys,
        )
        self._billing = BillingRoutes(store, self.workers)
        self._prepayment = Prepayment(store, config.fees.prepaid, self.workers.forget_api_keys)
        routes = (
            *BalanceRoutes(self._prepayment, self.workers).routes(),
            *self._billing.routes(),
            *PlatformRoutes(
                identity, self.launcher, store, self.workers, self._self_check
            ).routes(),
            *ReleaseRoutes(self._releases).routes(),
            *ContainerRoutes(config.auth.audience, self.launcher).routes(),
        )
        self._api = web.AppRunner(
            application(routes, self._tokens, limits), access_log=None, shutdown_timeout=1
        )
        self._upkeep = Tasks()
        sources = (
            ("issuer", config.auth.issuer, 300),
            ("wallet", config.auth.wallet_provider, 3600),
        )
        self._key_sources = {
            name: KeySource(
                url,
                self._share_keys,
                log,
                discover=name == "issuer",
                fresh_seconds=fresh_seconds,
                development=config.development,
            )
            for name, url, fresh_seconds in sources
            if url
        }

    async def open(self) -> None:
        await self.store.open()
        await self._billing.restore()
        await self._prepayment.enforce()
        await self._api.setup()
        await web.UnixSite(self._api, self._address, backlog=socket.SOMAXCONN).start()
        self._upkeep.start(self.workers.keep_leaves_fresh())
        self._upkeep.start(self._self_check.keep_checking())
        for source in self._key_sources.values():
            self._upkeep.start(source.keep_fresh())

    async def close(self) -> int:
        """Returns how many fees could not be stored."""
        await self._api.cleanup()
        await cancel(list(self._upkeep))
        self._quotes.close()
        return await self.store.close()

    def _share_keys(self) -> None:
        issuer, wallet = self._key_sources["issuer"], self._key_sources.get("wallet")
        self._tokens.replace_keys(issuer.keys)
        self.workers.set_keys(issuer.keys, wallet.keys if wallet else [])

    async def refresh_keys(self, name: str) -> None:
        await self._key_sources[name].refresh()

    async def find_api_keys(self, hashes: list[str]) -> list[ApiKey | None]:
        return await self._prepayment.find_api_keys(hashes)

    async def configured(self, name: str, instance: str) -> None:
        await finish(self.launcher.configured(name, instance))

    async def boot_log(self) -> bytes:
        if self._boot_log is None:
            raise Refusal(404, "no_boot_log", "this VM has no log of its boot")
        return self._boot_log

    async def release(self) -> bytes:
        return self._releases.statement()


def _boot_log(provider: Provider, path: str | None) -> bytes | None:
    try:
        return read_boot_log(provider, path)
    except EvidenceError as error:  # only policies that pin a boot need it
        log("no_boot_log", reason=str(error))
        return None


def _private_address() -> str:
    """Of the management API's Unix socket. Linux needs no file for it, so none is left behind."""
    name = f"tollhouse-{secrets.token_hex(8)}"
    return f"\0{name}" if sys.platform == "linux" else f"{tempfile.gettempdir()}/{name}"
