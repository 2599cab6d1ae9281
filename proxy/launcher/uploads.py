"""Keeps the components that arrive through the management API, so that their loads persist."""

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.core.tasks import finish
from tollhouse.wire.files import write_durably

_FOLDER = "components"


async def measured(load: Load) -> tuple[Load, bytes]:
    """A request's load, with its base64 replaced by the place where `Uploads` will keep it."""
    if not load.wasm:
        return load, b""
    try:
        content = await asyncio.to_thread(base64.b64decode, load.wasm, validate=True)
    except ValueError:
        raise LoadError("`wasm` must be the component's bytes in base64") from None
    digest = (await asyncio.to_thread(hashlib.sha256, content)).hexdigest()
    if load.image and not load.image.endswith(f"@sha256:{digest}"):
        raise LoadError(f"`wasm` hashes to sha256:{digest}, which `image` does not name")
    image = load.image or f"{load.name}@sha256:{digest}"
    return replace(load, wasm=f"{_FOLDER}/{digest}.wasm", image=image), content


class Uploads:
    def __init__(self, state_dir: Path, needed: Callable[[], Collection[Load] | None]) -> None:
        """`needed` gives the loads that stand, or None while that is not settled."""
        self._state_dir = state_dir
        self._needed = needed
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def keeping(self, load: Load, content: bytes) -> AsyncIterator[None]:
        """Stores the component, if there is one. Request the load inside, before any sweep."""
        if not load.wasm:
            yield
            return
        await self.sweep()
        async with self._lock:
            try:
                await finish(asyncio.to_thread(write_durably, self._state_dir / load.wasm, content))
            except OSError as error:
                raise LoadError(f"cannot store the component: {error.strerror}") from error
            yield

    async def sweep(self) -> None:
        """Deletes the components that no load names."""
        async with self._lock:
            if (loads := self._needed()) is not None:
                kept = {self._state_dir / load.wasm for load in loads if load.wasm}
                await finish(asyncio.to_thread(self._delete_all_but, kept))

    def _delete_all_but(self, kept: set[Path]) -> None:
        with suppress(OSError):  # the next sweep tries again
            for path in set((self._state_dir / _FOLDER).iterdir()) - kept:
                path.unlink()
