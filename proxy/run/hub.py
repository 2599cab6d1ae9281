"""The one owner of all that workers share: fees, keys, quotes, leaves and the loaded apps."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from tollhouse.attestation.providers import Provider
from tollhouse.proxy.auth.signing_keys import KeySource
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.exchange import Refusal
from tollhouse.proxy.core.tasks import Tasks, cancel, finish
from tollhouse.proxy.evidence.identity import Identity
from tollhouse.proxy.evidence.quotes import Quotes
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.launcher.launcher import Launcher
from tollhouse.proxy.management.api import ManagementCall, Response, Router
from tollhouse.proxy.management.billing import BillingRoutes
from tollhouse.proxy.management.platform import PlatformRoutes
from tollhouse.proxy.protocols.clear_leg import TokenBuckets
from tollhouse.proxy.protocols.sealed.table import SessionTable
from tollhouse.proxy.run.worker_group import WorkerGroup


@dataclass(frozen=True, slots=True)
class Services:
    """What a worker may ask of the hub. In another process, each is a stand-in over the link."""

    hub: "Hub"
    store: FeeStore
    quotes: Quotes
    limiter: TokenBuckets
    sessions: SessionTable


class Hub:
    def __init__(self, config: Config, identity: Identity, provider: Provider) -> None:
        store = FeeStore(Path(config.state_dir, "fees.db"), config.fees.capacity, config.limits)
        sessions = SessionTable(config.limits)
        self.services = Services(self, store, Quotes(provider), TokenBuckets(), sessions)
        self.crew = WorkerGroup(config, identity)
        self.launcher = Launcher(config, self.crew)
        self._billing = BillingRoutes(store, self.crew)
        platform = PlatformRoutes(identity, self.launcher, store, self.crew)
        self._router = Router(self._billing.routes() + platform.routes() + self.launcher.routes())
        self._upkeep = Tasks()
        sources = (
            ("issuer", config.auth.issuer, 300),
            ("wallet", config.auth.wallet_provider, 3600),
        )
        self._key_sources = {
            name: KeySource(
                url,
                self._share_keys,
                discover=name == "issuer",
                fresh_seconds=fresh_seconds,
                development=config.development,
            )
            for name, url, fresh_seconds in sources
            if url
        }

    async def open(self) -> None:
        await self.services.store.open()
        await self._billing.restore()
        self._upkeep.start(self.crew.keep_leaves_fresh())
        for source in self._key_sources.values():
            self._upkeep.start(source.keep_fresh())

    async def close(self) -> int:
        """Returns how many fees could not be stored."""
        await cancel(list(self._upkeep))
        self.services.quotes.close()
        return await self.services.store.close()

    def _share_keys(self) -> None:
        wallet = self._key_sources.get("wallet")
        self.crew.set_keys(self._key_sources["issuer"].keys, wallet.keys if wallet else [])

    async def refresh_keys(self, name: str) -> None:
        await self._key_sources[name].refresh()

    async def configured(self, name: str, instance: str) -> None:
        await finish(self.launcher.configured(name, instance))

    async def manage(self, call: ManagementCall) -> tuple[str, Response | Refusal]:
        # An operator who hangs up must not leave a change half made.
        return await asyncio.shield(self._router.answer(call))
