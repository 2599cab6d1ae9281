"""Fetches images, and removes those that we pulled once no load needs them."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from docker import APIClient
from docker.errors import APIError

from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.launcher.load_store import LoadStore
from tollhouse.proxy.launcher.runtimes.base import Progress
from tollhouse.proxy.launcher.runtimes.docker_engine import Engine
from tollhouse.proxy.launcher.runtimes.docker_pull import fetch_image


class Images:
    def __init__(
        self,
        engine: Engine,
        store: LoadStore,
        stall_seconds: float,
        needed: Callable[[], Collection[str] | None],
    ) -> None:
        """`needed` gives the images that loads name, or None while that is not known."""
        self._engine = engine
        self._store = store
        self._stall_seconds = stall_seconds
        self._needed = needed
        self._removals: dict[str, asyncio.Event] = {}  # by digest; set once it is over

    async def fetch(self, load: Load, progress: Progress) -> dict[str, Any]:
        if removal := self._removals.get(_digest(load.image)):
            await removal.wait()
        image, pulled = await fetch_image(self._engine, load, progress, self._stall_seconds)
        if pulled:
            self._store.pulled.add(pulled)
            with suppress(LoadError):  # at worst, the image is never removed
                await self._store.save()
        return image

    async def remove_unneeded(self) -> None:
        for reference in sorted(self._store.pulled):
            needed, digest = self._needed(), _digest(reference)
            if needed is None or digest in map(_digest, needed):
                continue
            self._removals[digest] = asyncio.Event()
            try:
                if await self._engine.call("remove an image", partial(_remove, reference)):
                    self._store.pulled.remove(reference)
                    log("image_removed", image=reference)
            finally:
                self._removals.pop(digest).set()
            await self._store.save()


def _digest(reference: str) -> str:
    """Loads may spell one repository in several ways."""
    return reference.rpartition("@")[2]


def _remove(reference: str, client: APIClient) -> bool:
    """Whether it is gone. The engine refuses while any container, ours or not, was made from it."""
    try:
        client.remove_image(reference)
    except APIError as error:
        return error.status_code == HTTPStatus.NOT_FOUND
    return True
