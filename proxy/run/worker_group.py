"""The workers, as the hub sees them: whatever it publishes reaches all before it returns."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tollhouse.proxy.config.file import Config
from tollhouse.proxy.config.loads import LoadError
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.link import PeerGone
from tollhouse.proxy.core.logs import log_bug
from tollhouse.proxy.core.messages import BlockedPayers, Snapshot
from tollhouse.proxy.core.metrics import Tally
from tollhouse.proxy.core.shares.alerts import report_shares
from tollhouse.proxy.core.tasks import finish
from tollhouse.proxy.core.worker import WorkerControl
from tollhouse.proxy.evidence.identity import Identity
from tollhouse.proxy.evidence.leaves import LeafIssuer
from tollhouse.tokens.signatures import Jwks

Result = TypeVar("Result")
Dismiss = Callable[[], Awaitable[None]]  # returns once that worker has ended


class WorkerGroup:
    def __init__(self, config: Config, identity: Identity) -> None:
        self.blocked = BlockedPayers()
        self._tally = Tally()
        self._members: dict[int, tuple[WorkerControl, Dismiss | None]] = {}
        self._changing = asyncio.Lock()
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

    async def join(self, number: int, worker: WorkerControl, dismiss: Dismiss | None) -> None:
        """A worker that runs in the hub's own process cannot be dismissed."""
        async with self._changing:
            self._members[number] = worker, dismiss
            worker.set_keys(*self._keys)
            await worker.set_blocked(self.blocked)
            await worker.install(self._snapshot)

    def leave(self, number: int) -> None:
        self._members.pop(number, None)

    async def each(self, ask: Callable[[WorkerControl], Awaitable[Result]]) -> list[Result]:
        """The answers of those that live. One that dies is replaced from the current state."""

        async def unless_dead(worker: WorkerControl) -> list[Result]:
            try:
                return [await ask(worker)]
            except PeerGone:
                return []

        answers = await asyncio.gather(*(unless_dead(each) for each, _ in self._members.values()))
        return [answer for found in answers for answer in found]

    async def _change_all(self, change: Callable[[WorkerControl], Awaitable[None]]) -> None:
        """Those that fail are replaced. If all do, their replacements would too: LoadError."""

        async def failure(worker: WorkerControl) -> WorkerControl | None:
            try:
                await change(worker)
            except PeerGone:
                raise
            except Exception as error:
                log_bug(error)
                return worker
            return None

        failed = await self.each(failure)
        if failed and None not in failed:
            raise LoadError("no worker could take the change; the log says where it failed")
        members = self._members.values()
        await asyncio.gather(
            *(dismiss() for each, dismiss in members if dismiss and each in failed)
        )

    async def publish(self, apps: tuple[App, ...]) -> None:
        await finish(self._install(apps))

    async def reissue_leaves(self) -> None:
        await finish(self._install(None))

    async def _install(self, apps: tuple[App, ...] | None) -> None:
        async with self._changing:
            snapshot = self._snapshot_of(self._snapshot.apps if apps is None else apps)
            await self._change_all(lambda worker: worker.install(snapshot))
            self._snapshot = snapshot

    async def keep_leaves_fresh(self) -> None:
        overdue = False
        while True:
            await asyncio.sleep(min(1, self._config.tls.leaf_seconds / 40))
            if overdue := overdue or self._issuer.renewal_due():
                with contextlib.suppress(LoadError):
                    await self.reissue_leaves()
                    overdue = False

    async def drain(self, instance: str, seconds: float) -> None:
        await self.each(lambda worker: worker.drain(instance, seconds))

    def set_keys(self, issuer: Jwks, wallet: Jwks) -> None:
        self._keys = issuer, wallet
        for worker, _ in self._members.values():
            worker.set_keys(issuer, wallet)

    async def set_blocked(self, blocked: BlockedPayers) -> None:
        async with self._changing:
            await self._change_all(lambda worker: worker.set_blocked(blocked))
            self.blocked = blocked

    async def forget_api_keys(self) -> None:
        await self.each(lambda worker: worker.forget_api_keys())

    async def count(self) -> tuple[Tally, list[int]]:
        report_shares(self._tally)
        return self._tally, await self.each(self.gather_tally)

    async def gather_tally(self, worker: WorkerControl) -> int:
        """Adds the worker's counts to ours, and returns its open connections."""
        tally, connections = await worker.take_tally()
        tally.move_to(self._tally)
        return connections
