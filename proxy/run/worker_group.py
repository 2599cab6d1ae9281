"""The workers, as the hub sees them: whatever it publishes reaches all before it returns."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tollhouse.proxy.auth.signing_keys import Jwks
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.link import LinkError
from tollhouse.proxy.core.metrics import Tally
from tollhouse.proxy.evidence.identity import Identity
from tollhouse.proxy.evidence.leaves import LeafIssuer
from tollhouse.proxy.rules.gate import BlockedPayers
from tollhouse.proxy.run.worker import Snapshot, Worker

Result = TypeVar("Result")


class WorkerGroup:
    def __init__(self, config: Config, identity: Identity) -> None:
        self.blocked = BlockedPayers()
        self.tally = Tally()
        self.workers: dict[int, Worker] = {}
        self._config = config
        self._identity = identity
        listening = [host for host in config.address[:1] if host not in ("0.0.0.0", "::")]
        addresses = ["127.0.0.1", "::1", "localhost", *listening, *config.tls.names]
        self._issuer = LeafIssuer(config.tls.leaf_seconds, addresses)
        self._keys: tuple[Jwks, Jwks] = [], []
        self._snapshot = self._snapshot_of(())

    def _snapshot_of(self, apps: tuple[App, ...]) -> Snapshot:
        platform = self._identity.platform(apps)
        workloads = [app.workload for app in apps if app.hostname]
        return Snapshot(apps, self._issuer.issue(self._identity.authority, platform, workloads))

    async def join(self, number: int, worker: Worker) -> None:
        self.workers[number] = worker
        worker.set_keys(*self._keys)
        await worker.set_blocked(self.blocked)
        await worker.install(self._snapshot)

    async def each(self, ask: Callable[[Worker], Awaitable[Result]]) -> list[Result]:
        """The answers of those that live. One that dies is replaced from the current state."""

        async def unless_dead(worker: Worker) -> list[Result]:
            try:
                return [await ask(worker)]
            except LinkError:
                return []

        answers = await asyncio.gather(*map(unless_dead, self.workers.values()))
        return [answer for found in answers for answer in found]

    async def publish(self, apps: tuple[App, ...]) -> None:
        self._snapshot = self._snapshot_of(apps)
        await self.each(lambda worker: worker.install(self._snapshot))

    async def reissue_leaves(self) -> None:
        await self.publish(self._snapshot.apps)

    async def keep_leaves_fresh(self) -> None:
        while True:
            await asyncio.sleep(min(60, self._config.tls.leaf_seconds / 40))
            if self._issuer.renewal_due():
                await self.reissue_leaves()

    async def drain(self, instance: str, seconds: float) -> None:
        await self.each(lambda worker: worker.drain(instance, seconds))

    def set_keys(self, issuer: Jwks, wallet: Jwks) -> None:
        self._keys = issuer, wallet
        for worker in self.workers.values():
            worker.set_keys(issuer, wallet)

    async def set_blocked(self, blocked: BlockedPayers) -> None:
        self.blocked = blocked
        await self.each(lambda worker: worker.set_blocked(self.blocked))

    async def gather_tally(self, worker: Worker) -> int:
        """Adds the worker's counts to ours, and returns its open connections."""
        tally, connections = await worker.take_tally()
        tally.move_to(self.tally)
        return connections
