"""What the launcher remembers across restarts, in `apps.json` under the state directory."""

import asyncio
import hashlib
import hmac
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.launcher.tenure import Tenure
from tollhouse.wire.files import write_durably

VERSION = 1


class Run(Struct):
    """One start of an app: what a later manager process needs in order to adopt it."""

    instance: str
    token: str
    load: str  # the fingerprint of the load that it runs
    configured: bool = False
    extensions: dict[str, bytes] = {}


class Record(Struct, omit_defaults=True):
    # The API's last word on this name, a load or an unload. It beats the config file for as long
    # as the file's entry keeps the fingerprint `entry`.
    load: Load | None = None
    unloaded: bool = False
    entry: str | None = None
    frozen: str | None = None
    run: Run | None = None


class _Version(Struct):
    version: int


class _Document(_Version):
    manager: str  # random and secret: only hashes of it leave this file
    apps: dict[str, Record]
    runtimes: set[str] = set()  # those ever used, which may have something to clear up
    tenures: dict[str, Tenure] = {}  # by name. Like volumes, they outlive an unload.
    pulled: set[str] = set()  # the images that are ours to remove


def fingerprint(load: Load) -> str:
    return hashlib.sha256(msgspec.json.encode(load, order="sorted")).hexdigest()


class LoadStore:
    """Holds passwords, `env` values and container tokens, so the file is for its owner alone."""

    def __init__(self, state_dir: Path) -> None:
        """Blocks."""
        self._path = state_dir / "apps.json"
        self._writing = asyncio.Lock()
        self._written = b""
        self._document = self._read()
        self.records = self._document.apps
        self.runtimes = self._document.runtimes
        self.tenures = self._document.tenures
        self.pulled = self._document.pulled
        # With the path mixed in, a copy of the state directory does not claim our containers.
        identity = self._document.manager.encode() + os.fsencode(state_dir.resolve())
        self.manager_id = hashlib.sha256(identity).hexdigest()[:16]

    def reconcile(self, entries: Sequence[Load]) -> list[Load]:
        """The loads to run at start: the config file's, except where the API has overruled it."""
        loads = {entry.name: entry for entry in entries}
        for name, record in list(self.records.items()):
            entry = loads.get(name)
            before, record.entry = record.entry, fingerprint(entry) if entry else None
            if entry and record.entry != before:
                record.load, record.unloaded = None, False
            elif record.load:
                loads[name] = record.load
            elif not entry:
                del self.records[name]
            elif record.unloaded:
                log("app_stays_unloaded", app=name)
                del loads[name]
        return list(loads.values())

    def caller_key(self, name: str, tenure: Tenure, issuer: str) -> bytes:
        """With the issuer, because another one may give the same subject to someone else."""
        scope = msgspec.json.encode(("callers", name, tenure.began_as, issuer))
        return hmac.digest(self._document.manager.encode(), scope, "sha256")

    def adoptable(self) -> set[str]:
        return {record.run.instance for record in self.records.values() if record.run}

    async def replace(self, name: str, record: Record | None) -> None:
        """All or nothing, because what a restart would undo must not take effect now."""
        before = self.records.get(name)
        self._put(name, record)
        try:
            await self.save()
        except LoadError:
            self._put(name, before)
            raise

    async def save(self) -> None:
        """Returns once the records, as they are now, are on disk."""
        await asyncio.shield(self._save())

    async def _save(self) -> None:
        async with self._writing:
            content = msgspec.json.encode(self._document)
            if content == self._written:
                return
            try:
                await asyncio.to_thread(write_durably, self._path, content)
            except OSError as error:
                raise LoadError(f"cannot write {self._path}: {error.strerror}") from error
            self._written = content

    def _put(self, name: str, record: Record | None) -> None:
        if record:
            self.records[name] = record
        else:
            self.records.pop(name, None)

    def _read(self) -> _Document:
        try:
            content = self._path.read_bytes()
            version = msgspec.json.decode(content, type=_Version).version
            if version != VERSION:
                raise LoadError(
                    f"{self._path} has format version {version}; this Tollhouse reads {VERSION}"
                )
            return msgspec.json.decode(content, type=_Document)
        except FileNotFoundError:
            return _Document(VERSION, secrets.token_hex(16), {})
        except OSError as error:
            raise LoadError(f"cannot read {self._path}: {error.strerror}") from error
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise LoadError(
                f"{self._path} is damaged ({error}); restore it, or move it away and load again"
            ) from error
