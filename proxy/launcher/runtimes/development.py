"""Runs nothing: proves the label from an OCI layout, and forwards to a process already running."""

import asyncio
from pathlib import Path

from tollhouse.manifest.oci import read_layout, split_reference
from tollhouse.proxy.backends.http.pool import HttpTarget
from tollhouse.proxy.config.loads import Load
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.apps import Target
from tollhouse.proxy.launcher.health import complaint
from tollhouse.proxy.launcher.runtimes.base import Launch, Package, Progress, Stream
from tollhouse.proxy.launcher.runtimes.images import image_package


class DevelopmentRuntime:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def open(self) -> None:
        return

    async def prepare(self, load: Load, progress: Progress) -> Package:
        _, digest = split_reference(load.image)
        labels = await asyncio.to_thread(read_layout, Path(load.layout or ""), digest)
        return await image_package(load, labels, self._limits)

    async def start(self, launch: Launch) -> "Upstream":
        return Upstream(launch.load)

    async def adopt(self, launch: Launch) -> None:
        return None

    async def close(self) -> None:
        return


class Upstream:
    """Someone else's process. If it is down its callers get 502, and the load still stands."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._host, self._port = load.upstream_address()
        self.target: Target = HttpTarget(self._host, self._port)

    async def responds(self, *, health: bool) -> bool:
        check = self._load.health_check
        if not (health and check):
            return True
        probe = self._load.probe()._replace(port=self._port)
        return await complaint(self._host, probe, check.timeout_seconds) is None

    async def obstacle(self) -> None:
        return None

    async def ended(self) -> None:
        return None

    async def pause(self, paused: bool) -> None:
        return

    async def logs(self, stream: Stream, tail_bytes: int) -> None:
        return None

    async def stop(self) -> None:
        return
