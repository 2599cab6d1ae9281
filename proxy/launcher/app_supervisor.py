"""The life of one app name: loads in turn, swaps, restarts, freezes and the unload.

Two rules hold throughout. A deployment is stopped only after the workers have been told to route
elsewhere and its calls have drained, so its address is never freed while it is in use. And only
one task at a time replaces `serving`: a load cancels the keeper before it swaps.
"""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

from tollhouse.manifest.errors import ManifestError
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.tasks import Tasks, cancel, finish
from tollhouse.proxy.launcher.deployment import Deployment, NeverHealthy
from tollhouse.proxy.launcher.environment import admitted_variables
from tollhouse.proxy.launcher.load_store import LoadStore, Record
from tollhouse.proxy.launcher.runtimes.catalogue import Runtimes
from tollhouse.proxy.launcher.tenure import tenure_after

_LONGEST_BACKOFF = 30.0  # seconds between restarts; an app that lives this long starts afresh


@dataclass(frozen=True, slots=True)
class Surroundings:
    config: Config
    store: LoadStore
    runtimes: Runtimes
    publish: Callable[[], Awaitable[None]]
    drain: Callable[[str, float], Awaitable[None]]
    check_hostname: Callable[[Load], None]


class Attempt:
    """A load that is not serving: it is on its way, or it has failed."""

    def __init__(self, load: Load) -> None:
        self.load = load
        self.status = "pulling"
        self.error: str | None = None
        self.deployment: Deployment | None = None  # once it is prepared
        self._progress: dict[str, int] | None = None

    def progress(self, downloaded: int, total: int) -> None:
        self._progress = {"total_bytes": total, "downloaded_bytes": downloaded}

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            expected = isinstance(error, LoadError | ManifestError)
            # The text of an error that we did not foresee might hold a credential.
            self.fail(str(error) if expected else f"internal error: {type(error).__name__}")

    def fail(self, error: str) -> None:
        self.status, self.error = "failed", error
        log("app_failed", app=self.load.name, image=self.load.image, error=error)

    def describe(self) -> dict[str, object]:
        entry: dict[str, object] = {"image": self.load.image, "status": self.status}
        if self.error:
            entry["error"] = self.error
        if self._progress and self.status == "pulling":
            entry["pull_progress"] = self._progress
        if self.deployment and self.deployment.waiting and self.status == "pending":
            entry["waiting"] = self.deployment.waiting
        if self.deployment and self.deployment.ignored:
            entry["ignored"] = self.deployment.ignored
        return entry


class AppSupervisor:
    def __init__(self, name: str, entry: str | None, surroundings: Surroundings) -> None:
        self.name = name
        self.serving: Deployment | None = None
        self.starting: Deployment | None = None
        self.wanted: Load | None = None  # what the keeper keeps running
        self.settled = asyncio.Event()  # the first try at `restore` has ended
        self.first_error: str | None = None
        self.requested: Attempt | None = None
        self.revival: Attempt | None = None
        self._last_tried: Deployment | None = None
        self._entry = entry  # the fingerprint of the config file's load of this name
        self._around = surroundings
        self._turn = asyncio.Lock()
        self._freezing = asyncio.Lock()
        self._loads: dict[asyncio.Task[None], Attempt] = {}
        self._retiring = Tasks()
        self._keeper: asyncio.Task[None] | None = None

    @property
    def frozen(self) -> str | None:
        record = self._around.store.records.get(self.name)
        return record.frozen if record else None

    @property
    def loading(self) -> bool:
        return bool(self._loads)

    @property
    def loads(self) -> list[Load]:
        """The one that stands, those on their way, and a failed one that may be tried again."""
        attempts = filter(None, (self.requested, self.revival, *self._loads.values()))
        return [load for load in (self.wanted, *(each.load for each in attempts)) if load]

    @property
    def hostnames(self) -> set[str | None]:
        loads = (self.wanted, self.starting.load if self.starting else None)
        return {load.routed_hostname for load in loads if load}

    @property
    def log_source(self) -> Deployment | None:
        """The app that serves or, while none does, the latest to have tried."""
        if self.serving and not self.serving.down:
            return self.serving
        return self._last_tried or self.serving

    def status(self) -> dict[str, object] | None:
        serving, requested = self.serving, self.requested
        entry: dict[str, object] = {"name": self.name}
        if serving and not serving.down:
            entry["image"] = serving.package.reference
            entry["status"] = "frozen" if self.frozen else serving.health
            if serving.awaiting_config:
                entry["awaiting_config"] = True
            if surfaces := serving.package.manifest.surfaces.describe():
                entry["surfaces"] = surfaces
            if ignored := serving.ignored:
                entry["ignored"] = ignored
        elif requested and not (requested.error and self.wanted):
            return entry | requested.describe()
        elif self.revival:
            entry |= self.revival.describe()
        elif serving:
            entry |= {"image": serving.package.reference, "status": "stopped"}
        else:
            return None
        if requested:
            entry["replacement"] = requested.describe()
            if requested.error:
                entry.setdefault("error", f"the last load failed: {requested.error}")
        return entry

    def restore(self, load: Load) -> None:
        """Brings up a load from the config file or the store, and keeps trying."""
        self.wanted = load
        self.revival = Attempt(load)
        self._keeper = asyncio.create_task(self._keep())

    def request(self, load: Load) -> None:
        self.requested = Attempt(load)
        task = asyncio.create_task(self._load(self.requested))
        self._loads[task] = self.requested
        task.add_done_callback(self._loads.pop)

    async def freeze(self, reason: str | None) -> None:
        async with self._freezing:
            serving = self.serving
            if not self.wanted:
                raise LoadError(f'container "{self.name}" is not loaded')
            if serving and not reason:
                await serving.pause(False)
            record = self._record()
            before, record.frozen = record.frozen, reason
            try:
                await self._around.publish()
            except LoadError:
                record.frozen = before
                raise
            await self._around.store.save()
            if serving and reason:
                await asyncio.gather(self._drain(serving), cancel(self._retiring))
                await serving.pause(True)
        log("app_frozen" if reason else "app_resumed", app=self.name)

    async def unload(self) -> None:
        # Holding the turn makes a load that arrives during the unload wait for it.
        loads, self.requested = list(self._loads), None
        for task in loads:
            task.cancel()
        async with self._turn, self._keeper_relieved():
            try:
                await self._forget()
            finally:
                await cancel(self._retiring)
        log("app_unloaded", app=self.name)

    async def shut_down(self) -> None:
        """Stops the app, to be started again by the next manager process."""
        await cancel(self._loads)
        await cancel([self._keeper])
        await cancel(self._retiring)
        if self.serving:
            await self._stop(self.serving)

    async def changed(self) -> None:
        """The app was configured, or changed its leaf."""
        await self._around.publish()
        await self._save_if_possible()

    async def _load(self, attempt: Attempt) -> None:
        async with self._turn:
            with attempt.noting_failure():
                new = await self._prepare(attempt)
                async with self._keeper_relieved():
                    await self._swap(new, requested=attempt)

    @asynccontextmanager
    async def _keeper_relieved(self) -> AsyncIterator[None]:
        try:
            await finish(cancel([self._keeper]))
            yield
        finally:
            self.settled.set()
            self._keeper = asyncio.create_task(self._keep())

    async def _keep(self) -> None:
        backoff = 0.0
        while self.wanted:
            if (serving := self.serving) and not serving.down:
                since = time.monotonic()
                await self._outlive(serving)
                if time.monotonic() - since > _LONGEST_BACKOFF:
                    backoff = 0.0
                continue
            await asyncio.sleep(backoff)
            backoff = min(_LONGEST_BACKOFF, max(0.5, backoff * 2))
            self.revival = attempt = Attempt(self.wanted)
            with attempt.noting_failure():
                await self._swap(await self._prepare(attempt))
            self.first_error = self.first_error or attempt.error
            self.settled.set()

    async def _outlive(self, serving: Deployment) -> None:
        """Returns once the app has ended and has been cleared away."""
        self.revival = attempt = Attempt(serving.load)  # status shows it once the app is down
        with attempt.noting_failure():
            try:
                attempt.fail(f"the app {await serving.watch()}")
            except NeverHealthy as error:
                attempt.fail(str(error))
                await finish(self._forget(leaving=attempt))
        with suppress(LoadError):  # the next swap tries again
            await finish(self._take_down(serving))

    async def _prepare(self, attempt: Attempt) -> Deployment:
        load = attempt.load
        load.check()
        self._around.check_hostname(load)
        runtime = await self._around.runtimes.for_load(load)
        package = await runtime.prepare(load, attempt.progress)
        variables = await asyncio.to_thread(admitted_variables, load, package.manifest)
        new = Deployment(self._around.config, load, package, variables, runtime, self.changed)
        attempt.status, attempt.deployment = "pending", new
        return new

    async def _swap(self, new: Deployment, requested: Attempt | None = None) -> None:
        self._around.check_hostname(new.load)  # again: another app may have taken it meanwhile
        self.starting, old = new, self.serving
        try:
            if old and (old.exclusive or new.exclusive):
                await finish(self._take_down(old))
            if old or not await self._adopt(new):
                await new.start()
            await finish(self._commit(new, requested))
        finally:
            self.starting = None
            self._last_tried = new
            if self.serving is not new:
                await finish(self._stop(new))

    async def _adopt(self, new: Deployment) -> bool:
        record = self._around.store.records.get(self.name)
        if not (record and record.run):
            return False
        if await new.adopt(record.run):
            log("app_adopted", app=self.name)
            return True
        record.run = None  # its runtime now takes it for an orphan
        return False

    async def _commit(self, new: Deployment, requested: Attempt | None) -> None:
        async with self._freezing:
            new.on_trial = requested is not None and new.health != "healthy"
            await new.pause(self.frozen is not None)
            store, old = self._around.store, self.serving
            stored = copy.copy(store.records.get(self.name))
            tenure = tenure_after(store.tenures.get(self.name), new.load)
            new.caller_key = store.caller_key(self.name, tenure, self._around.config.auth.issuer)
            before = old, self.wanted, self.revival
            if requested:
                record = Record(new.load, entry=self._entry, frozen=self.frozen, run=new.run)
                await store.replace(self.name, record)
            self.serving, self.wanted, self.revival = new, new.load, None
            self._record().run = new.run
            try:
                await self._around.publish()
            except LoadError:
                self.serving, self.wanted, self.revival = before
                await store.replace(self.name, stored)
                raise
            store.tenures[self.name] = tenure
            if self.requested is requested:
                self.requested = None
        log("app_loaded", app=self.name, image=new.package.reference)
        if old:
            self._retiring.start(self._retire(old))
        await self._save_if_possible()

    async def _retire(self, old: Deployment) -> None:
        """Waits for long calls without holding up the next load. A freeze or unload hurries it."""
        try:
            if not old.paused:  # or its calls could never end: nothing will resume it
                seconds = self._around.config.limits.replace_seconds
                await self._around.drain(old.run.instance, seconds)
        finally:
            await finish(self._dismiss(old))

    async def _dismiss(self, old: Deployment) -> None:
        await self._drain(old)
        await self._stop(old)

    async def _drain(self, deployment: Deployment) -> None:
        await self._around.drain(deployment.run.instance, self._around.config.limits.drain_seconds)

    async def _take_down(self, deployment: Deployment) -> None:
        deployment.down = True
        await self._around.publish()
        await self._drain(deployment)
        await deployment.stop()

    async def _forget(self, leaving: Attempt | None = None) -> None:
        async with self._freezing:
            record = Record(unloaded=True, entry=self._entry) if self._entry else None
            await self._around.store.replace(self.name, record)
            old, self.serving = self.serving, None
            self.wanted, self.revival = None, leaving
            self._last_tried = old if leaving else None
        if old:
            await self._take_down(old)

    async def _stop(self, deployment: Deployment) -> None:
        try:
            await deployment.stop()
        except LoadError as error:  # its runtime clears it away when it can
            log("app_stop_failed", app=self.name, error=str(error))

    def _record(self) -> Record:
        return self._around.store.records.setdefault(self.name, Record(entry=self._entry))

    async def _save_if_possible(self) -> None:
        """For what a restart can do without: it replaces the app, and works out its tenure."""
        try:
            await self._around.store.save()
        except LoadError as error:
            log("apps_not_saved", error=str(error))
