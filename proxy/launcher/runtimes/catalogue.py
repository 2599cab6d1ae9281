"""Chooses the runtime for a load, and imports each only when it is first needed."""

import asyncio
from collections.abc import Callable, Collection
from pathlib import Path

from tollhouse.proxy.config.file import Config
from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.launcher.load_store import LoadStore
from tollhouse.proxy.launcher.runtimes.base import Runtime
from tollhouse.proxy.launcher.runtimes.development import DevelopmentRuntime


class Runtimes:
    def __init__(
        self, config: Config, store: LoadStore, needed_images: Callable[[], Collection[str] | None]
    ) -> None:
        self._config = config
        self._store = store
        self._needed_images = needed_images
        self._opened: dict[str, Runtime] = {}
        self._opening = asyncio.Lock()

    async def for_load(self, load: Load) -> Runtime:
        return await self.open(
            "wasm" if load.wasm else "development" if load.upstream else "docker"
        )

    async def open(self, kind: str) -> Runtime:
        async with self._opening:
            if kind not in self._opened:
                if kind not in self._store.runtimes:  # a start on a full disk must write nothing
                    self._store.runtimes.add(kind)
                    await self._store.save()
                runtime = await asyncio.to_thread(self._create, kind)  # importing reads the disk
                runtime.open()
                self._opened[kind] = runtime
            return self._opened[kind]

    async def close(self) -> None:
        await asyncio.gather(*(runtime.close() for runtime in self._opened.values()))

    def _create(self, kind: str) -> Runtime:
        if kind == "development":
            return DevelopmentRuntime(self._config.limits)
        if kind == "docker":
            from tollhouse.proxy.launcher.runtimes.docker import DockerRuntime

            return DockerRuntime(self._config, self._store, self._needed_images)
        if kind == "wasm":
            from tollhouse.proxy.launcher.runtimes.wasm import WasmRuntime

            return WasmRuntime(Path(self._config.state_dir))
        raise LoadError(f'this Tollhouse has no "{kind}" runtime')
