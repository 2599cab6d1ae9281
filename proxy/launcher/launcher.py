"""Runs the apps, and tells the workers about them. It lives in the hub."""

import asyncio
from contextlib import suppress
from pathlib import Path

from tollhouse.proxy.config.file import Config
from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.worker import Workers
from tollhouse.proxy.launcher.app_supervisor import AppSupervisor, Surroundings
from tollhouse.proxy.launcher.load_store import LoadStore, fingerprint
from tollhouse.proxy.launcher.runtimes.catalogue import Runtimes
from tollhouse.proxy.launcher.uploads import Uploads

# How long the start waits for apps that were loaded through the API. After that they go on
# loading behind a manager that serves, so a slow engine or registry holds up no other app.
_RESTORE_SECONDS = 15


class Launcher:
    def __init__(self, config: Config, workers: Workers) -> None:
        self._config = config
        self._workers = workers
        self._entries = {load.name: fingerprint(load) for load in config.apps}
        self.supervisors: dict[str, AppSupervisor] = {}
        self._around: Surroundings | None = None
        self.uploads = Uploads(Path(config.state_dir), self._standing_loads)
        self._publishing = asyncio.Lock()
        self._published: tuple[App, ...] | None = None

    async def start(self) -> None:
        """Raises LoadError, with nothing left running, if an app in the config cannot be loaded."""
        store = await asyncio.to_thread(LoadStore, Path(self._config.state_dir))
        runtimes = Runtimes(self._config, store, self._needed_images)
        self._around = Surroundings(
            self._config, store, runtimes, self._publish, self._workers.drain, self._check_hostname
        )
        try:
            loads = store.reconcile(self._config.apps)
            for kind in list(store.runtimes):
                await runtimes.open(kind)
            for load in loads:
                self.supervisor_of(load.name).restore(load)
            patience = asyncio.get_running_loop().time() + _RESTORE_SECONDS
            for load in loads:
                if load in self._config.apps:
                    await self._loaded(self.supervisors[load.name])
            with suppress(TimeoutError):
                async with asyncio.timeout_at(patience):
                    for load in loads:
                        await self.supervisors[load.name].settled.wait()
            await self._publish()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        around, self._around = self._around, None
        if around:
            await asyncio.gather(
                *(supervisor.shut_down() for supervisor in self.supervisors.values())
            )
            await around.runtimes.close()

    def status(self) -> list[dict[str, object]]:
        return [
            entry
            for _, supervisor in sorted(self.supervisors.items())
            if (entry := supervisor.status())
        ]

    async def configured(self, name: str, instance: str) -> None:
        supervisor = self.supervisors.get(name)
        if supervisor and supervisor.serving and supervisor.serving.run.instance == instance:
            supervisor.serving.run.configured = True
            await supervisor.changed()

    def supervisor_of(self, name: str) -> AppSupervisor:
        if self._around is None:
            raise LoadError("the manager is starting or stopping")
        if name not in self.supervisors:
            self.supervisors[name] = AppSupervisor(name, self._entries.get(name), self._around)
        return self.supervisors[name]

    def _standing_loads(self) -> list[Load] | None:
        supervisors = self.supervisors.values()
        if self._published is None or any(supervisor.loading for supervisor in supervisors):
            return None
        return [supervisor.wanted for supervisor in supervisors if supervisor.wanted]

    def _needed_images(self) -> set[str] | None:
        if self._published is None:
            return None
        return {load.image for supervisor in self.supervisors.values() for load in supervisor.loads}

    async def _loaded(self, supervisor: AppSupervisor) -> None:
        await supervisor.settled.wait()
        if supervisor.first_error:
            raise LoadError(f'app "{supervisor.name}": {supervisor.first_error}')

    def _check_hostname(self, load: Load) -> None:
        if hostname := load.routed_hostname:
            # The app would get operators' requests, and the registry passwords in them.
            if hostname in self._config.tls.names:
                raise LoadError(f'`hostname` "{hostname}" is the management API\'s, in `tls.names`')
            for supervisor in self.supervisors.values():
                if supervisor.name != load.name and hostname in supervisor.hostnames:
                    raise LoadError(f'`hostname` "{hostname}" is in use by app "{supervisor.name}"')

    async def _publish(self) -> None:
        async with self._publishing:
            supervisors = self.supervisors.values()
            apps = tuple(
                supervisor.serving.app(supervisor.frozen)
                for supervisor in supervisors
                if supervisor.serving
            )
            if self._around and apps != self._published:
                await self._workers.publish(apps)
                self._published = apps
