"""One app container: how it is confined, and what can be asked of it once it runs."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any, get_args

from docker import APIClient
from docker.errors import NotFound
from docker.types import LogConfig, Mount

from tollhouse.proxy.backends.http.pool import HttpTarget
from tollhouse.proxy.config.loads import Load, LoadError, Probe
from tollhouse.proxy.config.settings import Containers
from tollhouse.proxy.core.apps import Target
from tollhouse.proxy.launcher.health import CLOSED, complaint
from tollhouse.proxy.launcher.runtimes.base import Launch, Stream
from tollhouse.proxy.launcher.runtimes.docker_diagnosis import cause_of_exit, where_it_listens
from tollhouse.proxy.launcher.runtimes.docker_engine import Engine, if_present
from tollhouse.proxy.launcher.runtimes.docker_networks import Link
from tollhouse.wire.sizes import KIB, MIB

_CONNECT_SECONDS = 1
_KEPT_LOG_BYTES = 64 * KIB
_DECLARING_LABELS = "org.privasys."
# Docker's defaults, with which entry points chown their data and change user. Not NET_RAW, with
# which an app could forge its address, nor MKNOD and SETFCAP, whose files would outlast it.
_CAPABILITIES = (
    "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETGID SETPCAP SETUID"
    " SYS_CHROOT"
).split()


def create_container(
    client: APIClient,
    launch: Launch,
    link: Link,
    *,
    image: Mapping[str, Any],
    manager_url: str,
    labels: Mapping[str, str],
    mounts: Sequence[Mount],
    settings: Containers,
) -> None:
    load = launch.load
    memory = (load.resources.memory_mb or 0) * MIB
    endpoints: Any = {link.name: client.create_endpoint_config(ipv4_address=link.app_address)}
    client.create_container(
        image["Id"],
        name=link.name,
        command=list(load.command) or None,
        environment={
            **launch.variables.values,
            **launch.environment,
            "PRIVASYS_MANAGER_URL": manager_url,
            "FORWARDED_ALLOW_IPS": link.manager_address,  # whom uvicorn and gunicorn believe
        },
        use_config_proxy=False,  # the operator's proxy settings may hold a password
        labels=dict(labels),
        healthcheck={"test": ["NONE"]},
        networking_config=client.create_networking_config(endpoints),
        host_config=client.create_host_config(
            network_mode=link.name,
            # Engines before 26 would relay its DNS queries from the host, a way out for data.
            dns=None if load.egress else ["127.0.0.1"],
            cap_drop=["ALL"],
            cap_add=_CAPABILITIES,
            security_opt=["no-new-privileges"],
            ipc_mode="private",
            init=_needs_init(load, image),
            # What it holds counts as the app's memory, so it needs no limit of its own.
            shm_size=memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            mounts=list(mounts),
            pids_limit=settings.processes,
            mem_limit=memory or None,
            memswap_limit=memory or None,
            nano_cpus=round((load.resources.vcpus or 0) * 1e9) or None,
            log_config=LogConfig(type="json-file", config={"max-size": "2m", "max-file": "2"}),
        ),
    )
    details = client.inspect_container(link.name)
    # With the containerd image store an id can name a whole index, so check which image it chose.
    if _declarations(details) != _declarations(image):
        raise LoadError("the engine would run another image than the one whose label was read")
    if details["HostConfig"]["Memory"] != memory:
        raise LoadError("this kernel cannot enforce `resources.memory_mb`")


def _needs_init(load: Load, image: Mapping[str, Any]) -> bool:
    """To reap orphans. An image's own `/init`, such as s6-overlay's, insists on being first."""
    config = image.get("Config") or {}
    program = config.get("Entrypoint") or load.command or config.get("Cmd") or [""]
    return load.init and PurePosixPath(program[0]).name != "init"


def _declarations(details: Mapping[str, Any]) -> dict[str, str]:
    labels = image_labels(details)
    return {key: value for key, value in labels.items() if key.startswith(_DECLARING_LABELS)}


def image_labels(details: Mapping[str, Any]) -> dict[str, str]:
    return (details.get("Config") or {}).get("Labels") or {}


class Container:
    def __init__(
        self,
        engine: Engine,
        launch: Launch,
        link: Link,
        labels: Mapping[str, str],
        stop_seconds: int,
        clear_away: Callable[[], Awaitable[None]],
    ) -> None:
        self.target: Target = HttpTarget(link.app_address, launch.load.port)
        self._engine = engine
        self._load = launch.load
        self._variables = launch.variables
        self._name = link.name
        self._link = link
        self._labels = labels
        self._stop_seconds = stop_seconds
        self._clear_away = clear_away
        self._complaint: str | None = None  # of the latest check
        self._last_output: dict[Stream, bytes] | None = None

    async def responds(self, *, health: bool) -> bool:
        probe, seconds = Probe(self._load.port), float(_CONNECT_SECONDS)
        if health and (check := self._load.health_check):
            probe, seconds = self._load.probe(), check.timeout_seconds
        self._complaint = await complaint(self._link.app_address, probe, seconds)
        return self._complaint is None

    async def obstacle(self) -> str | None:
        if self._complaint != CLOSED:
            return self._complaint
        with suppress(LoadError):
            look = partial(where_it_listens, link=self._link, labels=self._labels)
            return await self._engine.call("look for the app's ports", look)
        return None

    async def ended(self) -> str | None:
        try:
            return await self._engine.call("inspect the container", self._ending)
        except LoadError:
            return None  # containers outlive their engine, so its silence proves nothing

    async def pause(self, paused: bool) -> None:
        def work(client: APIClient) -> None:
            state = client.inspect_container(self._name)["State"]
            if state["Running"] and state["Paused"] != paused:
                (client.pause if paused else client.unpause)(self._name)

        await self._engine.call(f"{'pause' if paused else 'resume'} the container", work)

    async def logs(self, stream: Stream, tail_bytes: int) -> bytes | None:
        if self._last_output is not None:
            output = self._last_output.get(stream)
        else:
            output = await self._engine.call("read the logs", lambda c: self._output(c, stream))
        return None if output is None else output[-tail_bytes:]

    async def stop(self) -> None:
        def work(client: APIClient) -> dict[Stream, bytes]:
            with if_present():
                client.stop(self._name, timeout=self._stop_seconds)
            # They go with the container, and are how an owner learns why an app failed.
            outputs = {stream: self._output(client, stream, 1000) for stream in get_args(Stream)}
            return {key: out[-_KEPT_LOG_BYTES:] for key, out in outputs.items() if out is not None}

        try:
            if self._last_output is None:
                self._last_output = await self._engine.call("stop the container", work)
        finally:
            await self._clear_away()

    def _ending(self, client: APIClient) -> str | None:
        try:
            state = client.inspect_container(self._name)["State"]
        except NotFound:
            return "was removed from the engine"
        if state["Running"]:
            return None
        if state["OOMKilled"]:
            return "ran out of memory"
        status = state["ExitCode"]
        last = b"".join(self._output(client, stream, 10) or b"" for stream in get_args(Stream))
        cause = cause_of_exit(status, last) if status else None
        return f"exited with status {status}" + (f" ({cause})" if cause else "")

    def _output(self, client: APIClient, stream: Stream, lines: int | None = None) -> bytes | None:
        with if_present():
            output = client.logs(
                self._name,
                stdout=stream == "stdout",
                stderr=stream == "stderr",
                tail=lines or "all",
            )
            return self._variables.hidden_in(output)  # before any cut, which could split a value
        return None
