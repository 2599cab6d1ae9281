"""One start of one load: how it comes up, how it is faring, and what workers are told of it."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tollhouse.attestation.leaf import Workload
from tollhouse.manifest.model import Configure, Manifest
from tollhouse.manifest.served import serve_manifest
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.config.loads import HealthCheck, Load, LoadError
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.errors import AppFault
from tollhouse.proxy.core.exchange import Answer, Backend, Request
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.tasks import cancel
from tollhouse.proxy.launcher.environment import Variables
from tollhouse.proxy.launcher.load_store import Run, fingerprint
from tollhouse.proxy.launcher.runtimes.base import Instance, Launch, Package, Runtime
from tollhouse.proxy.launcher.self_routes import SelfRoutes

_UNCHECKED = HealthCheck(interval_seconds=1)  # an app with no check need only accept connections
_FIRST_LOOK_SECONDS = 1  # before a slow start is looked into
_LONGEST_BETWEEN_LOOKS = 15


class NeverHealthy(LoadError):
    """The app missed the readiness deadline that its load set."""


@dataclass(frozen=True, slots=True)
class Nowhere:
    """The target of an app that is down. It has no address, so none can go stale."""

    async def open(self, limits: Limits) -> Backend:
        return self

    async def send(self, request: Request, header_lines: bytes) -> Answer:
        raise AppFault("the app is not running", reached=False)

    def close(self) -> None:
        return


class Deployment:
    def __init__(
        self,
        config: Config,
        load: Load,
        package: Package,
        variables: Variables,
        runtime: Runtime,
        changed: Callable[[], Awaitable[None]],
    ) -> None:
        self.load = load
        self.package = package
        self.ignored = package.manifest.ignored + variables.ignored
        self._variables = variables
        self.run = self._new_run()
        self.instance: Instance | None = None
        self.down = False  # withdrawn from the workers, though it keeps its host name
        self.paused = False
        self.caller_key = b""  # given as it takes over the name
        # Only a fresh load is unloaded for never being healthy. After a restart, an app that is
        # waiting for its owner must not be lost for good.
        self.on_trial = False
        self.health = "running"
        self.waiting: str | None = None  # what a slow start has yet to do, and why
        self._config = config
        self._runtime = runtime
        self._changed = changed
        self._self_routes: SelfRoutes | None = None
        self._started = time.monotonic()
        self.configure = _configure_gate(package.manifest, load)
        self._served = serve_manifest(
            package.manifest,
            name=load.name,
            issuer=config.auth.issuer,
            audience=config.auth.audience,
            port=load.port,
            command=load.command,
            volumes=load.volumes,
            owners=load.owners,
            configure=self.configure,
            extra={**package.served, "sealed_billing": load.sealed_billing},
        )
        self._served_hash = hashlib.sha256(self._served).digest()

    @property
    def needs_config(self) -> bool:
        return self.configure is not None and not self.configure.optional

    @property
    def awaiting_config(self) -> bool:
        return self.needs_config and not self.run.configured

    @property
    def exclusive(self) -> bool:
        """Whether it holds state that two running copies could not share."""
        return bool(self.load.volumes) or self.needs_config

    def app(self, frozen: str | None) -> App:
        load, package = self.load, self.package
        instance = None if self.down else self.instance
        return App(
            name=load.name,
            instance=self.run.instance if instance else f"{self.run.instance}-down",
            hostname=load.routed_hostname,
            app_id=load.app_id_hex,
            owners=frozenset(load.owners),
            image_digest=package.digest,
            manifest=package.manifest,
            served_manifest=self._served,
            workload=Workload(
                name=load.name,
                hostname=load.routed_hostname or load.name,
                image_ref=package.reference,
                digest=bytes.fromhex(package.digest.removeprefix("sha256:")),
                manifest_hash=self._served_hash,
                app_id=bytes.fromhex(load.app_id_hex) if load.app_id_hex else None,
                command=load.command,
                volumes=load.volumes,
                extensions=tuple(sorted(self.run.extensions.items())),
            ),
            configure=self.configure,
            target=instance.target if instance else Nowhere(),
            caller_key=self.caller_key,
            awaiting_config=self.awaiting_config,
            frozen=frozen or (None if instance else "restarting"),
        )

    async def adopt(self, run: Run) -> bool:
        if run.load != self.run.load:
            return False
        self.run = run
        self.instance = await self._runtime.adopt(self._launch())
        if self.instance is None:
            self.run = self._new_run()
        return self.instance is not None

    async def start(self) -> None:
        """Returns once it is fit to serve. Whatever happens, the caller must `stop` it."""
        self.instance = instance = await self._runtime.start(self._launch())
        self._started = time.monotonic()
        check = self.load.health_check
        limit = self._readiness_limit() or self._config.containers.start_seconds
        # An app may well fail its health check until its owner has configured it.
        health = check is not None and self.configure is None
        goal = "pass its health check" if health else f"listen on 0.0.0.0:{self.load.port}"
        looking = asyncio.create_task(self._look_into(instance, goal))
        try:
            async with asyncio.timeout(limit):
                while not await instance.responds(health=health):
                    if how := await instance.ended():
                        raise LoadError(f"the app {how} before it was ready")
                    await asyncio.sleep(min(0.5, 0.01 + self._age() / 10))
        except TimeoutError:
            await cancel([looking])
            missed = f"the app did not {goal} within {limit:g} s"
            raise LoadError(await _explained(missed, instance)) from None
        finally:
            looking.cancel()
        if health:
            self.health = "healthy"

    async def watch(self) -> str:
        """Keeps `health` current, and returns how the app ended. Raises NeverHealthy."""
        instance, check = self.instance, self.load.health_check or _UNCHECKED
        failures = 0
        while instance and not self.down:
            if not self.paused and await instance.responds(health=True):
                failures, self.on_trial = 0, False
                self._note("healthy" if self.load.health_check else "running")
            elif how := await instance.ended():
                return how
            elif not self.paused:
                failures += 1
                if failures >= check.retries:
                    self._note("unhealthy")
                limit = self._readiness_limit()
                if limit and self.on_trial and self._age() > limit:
                    missed = f"the app did not pass its health check within {limit:g} s"
                    raise NeverHealthy(await _explained(missed, instance))
            await asyncio.sleep(check.interval_seconds)
        return "was stopped"

    async def pause(self, paused: bool) -> None:
        if self.instance and not self.down:
            await self.instance.pause(paused)
            self.paused = paused
            self.on_trial = self.on_trial and not paused

    async def stop(self) -> None:
        self.down = True
        try:
            if self.instance:
                await self.instance.stop()
        finally:
            self._close_self_routes()

    async def _look_into(self, instance: Instance, goal: str) -> None:
        """It only reports: an entry point may well listen on loopback first, while it sets up."""
        while True:
            await asyncio.sleep(min(max(self._age(), _FIRST_LOOK_SECONDS), _LONGEST_BETWEEN_LOOKS))
            self.waiting = await _explained(f"the app has yet to {goal}", instance)

    def _new_run(self) -> Run:
        # With the values that were read, so that a container with an outdated one is not adopted.
        started = replace(self.load, env={**self._variables.values})
        return Run(secrets.token_hex(6), secrets.token_hex(32), fingerprint(started))

    def _launch(self) -> Launch:
        auth = self._config.auth
        environment = {
            "PORT": str(self.load.port),
            "PRIVASYS_CONTAINER_NAME": self.load.name,
            "PRIVASYS_CONTAINER_TOKEN": self.run.token,
            "PRIVASYS_IMAGE_DIGEST": self.package.digest.removeprefix("sha256:"),
            "PRIVASYS_ISSUER": auth.issuer.rstrip("/"),
            "PRIVASYS_AUDIENCE": auth.audience,
            "PRIVASYS_CONFIGURE_GRANT": "1",
        }
        if self.load.app_id:
            environment["PRIVASYS_APP_ID"] = self.load.app_id
        return Launch(
            self.load,
            self.package,
            self.run.instance,
            environment,
            self._open_self_routes,
            self._variables,
        )

    async def _open_self_routes(self, ours: str, theirs: str) -> str:
        self._close_self_routes()
        gated = self.configure is not None
        self._self_routes = SelfRoutes(self.load.name, self.run, gated, theirs, self._changed)
        return await self._self_routes.listen(ours, self._config.containers.manager_port)

    def _close_self_routes(self) -> None:
        if self._self_routes:
            self._self_routes.close()
            self._self_routes = None

    def _readiness_limit(self) -> float | None:
        return self.load.health_check.readiness_timeout_seconds if self.load.health_check else None

    def _age(self) -> float:
        return time.monotonic() - self._started

    def _note(self, health: str) -> None:
        if health != self.health:
            log("app_health", app=self.load.name, status=health)
            self.health = health


async def _explained(problem: str, instance: Instance) -> str:
    obstacle = await instance.obstacle()
    return f"{problem}: {obstacle}" if obstacle else problem


def _configure_gate(manifest: Manifest, load: Load) -> Configure | None:
    """The load may add a gate, but never change or remove the one that was measured."""
    if manifest.configure:
        return manifest.configure
    added = load.configure()
    if added and any(manifest.surfaces.match(m, added.path) for m in (added.method, "POST")):
        raise LoadError("`config_api.path` is one of the image's public or static routes")
    return added
