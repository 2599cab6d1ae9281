"""The signed release that this manager serves, kept under `state_dir`.

Callers check it themselves. It is checked here only so that a mistake does not lock them out.
"""

import asyncio
import time
from pathlib import Path

from tollhouse.attestation.release import Release, ReleaseError, read_release
from tollhouse.proxy.config.file import ConfigError
from tollhouse.proxy.core.errors import Refusal
from tollhouse.wire.files import write_durably


class Releases:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "release.jws"
        self._changing = asyncio.Lock()
        self._current: tuple[bytes, Release] | None = None
        try:
            if self._path.exists():
                statement = self._path.read_bytes().strip()
                self._current = statement, read_release(statement)
        except (OSError, ReleaseError) as error:
            raise ConfigError(f"{self._path} is damaged ({error}); restore or remove it") from error

    def statement(self) -> bytes:
        if self._current is None:
            raise Refusal(404, "no_release", "this manager has been given no signed release")
        return self._current[0]

    async def replace(self, statement: bytes) -> Release:
        try:
            release = read_release(statement)
        except ReleaseError as error:
            raise Refusal(400, "bad_release", str(error)) from None
        if release.expires <= time.time():
            raise Refusal(400, "bad_release", f"the statement expired at {release.expiry}")
        async with self._changing:
            served = self._current[1] if self._current else release
            if served.publisher == release.publisher and served.serial > release.serial:
                message = f"serial {release.serial} is older than {served.serial}, which is served"
                raise Refusal(409, "older_release", message)
            try:
                await asyncio.to_thread(write_durably, self._path, statement)
            except OSError as error:
                raise Refusal(500, "not_saved", f"cannot save it: {error.strerror}") from None
            self._current = statement, release
        return release
