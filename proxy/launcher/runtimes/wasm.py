"""Runs a WebAssembly component. Its prices come from its own bytes, which the leaf measures."""

import asyncio
import hashlib
import shutil
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE

import msgspec

from tollhouse.manifest.model import Manifest
from tollhouse.manifest.wit.rules import Annotations
from tollhouse.manifest.wit.section import read_component, read_docs
from tollhouse.proxy.backends.wasm.backend import WasmTarget
from tollhouse.proxy.backends.wasm.pool import Pool
from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.core.apps import Target
from tollhouse.proxy.core.errors import AppFault
from tollhouse.proxy.core.tasks import finish
from tollhouse.proxy.launcher.runtimes.base import Launch, Package, Progress, Stream
from tollhouse.sandbox.messages import MISSING_EXTRA, TRIAL, Compiled, Guest, child_command
from tollhouse.wire.sizes import MIB

DEFAULT_FUEL = 1_000_000_000  # JavaScript and Python bring an interpreter, which uses most of it
DEFAULT_MEMORY_MB = 256
DEFAULT_SECONDS = 30
COMPILE_SECONDS = 15 * 60


@dataclass(frozen=True, slots=True)
class _Build:
    native: bytearray  # emptied once it is on disk
    compiled: Compiled
    schema: bytes


class WasmRuntime:
    def __init__(self, state_dir: Path) -> None:
        """Blocks."""
        self._state_dir = state_dir
        # Native code is never reused after a restart: only this process knows that it is genuine.
        self._native = state_dir / "compiled"
        shutil.rmtree(self._native, ignore_errors=True)

    def open(self) -> None:
        return

    async def prepare(self, load: Load, progress: Progress) -> Package:
        if await asyncio.to_thread(find_spec, "wasmtime") is None:
            raise LoadError(MISSING_EXTRA)
        content = await asyncio.to_thread(read_component, self._state_dir / (load.wasm or ""))
        digest = "sha256:" + (await asyncio.to_thread(hashlib.sha256, content)).hexdigest()
        if load.image and not load.image.endswith(f"@{digest}"):
            raise LoadError(f"the component hashes to {digest}, which `image` does not name")
        docs = await asyncio.to_thread(read_docs, content)
        compiled, native = await _compile(content)
        manifest, schema = await asyncio.to_thread(_declared, load, docs, compiled)
        return Package(
            load.image or f"{load.name}@{digest}",
            digest,
            manifest,
            _Build(bytearray(native), compiled, schema),
            {"runtime": "wasm", "port": None},
        )

    async def start(self, launch: Launch) -> "Component":
        load, build = launch.load, launch.package.content
        if not isinstance(build, _Build):
            raise TypeError("the package is another runtime's")
        guest = Guest(
            path=str(self._native / launch.instance),
            compiled=build.compiled,
            fuel=load.max_fuel or DEFAULT_FUEL,
            memory_bytes=(load.resources.memory_mb or DEFAULT_MEMORY_MB) * MIB,
            seconds=load.max_seconds or DEFAULT_SECONDS,
        )
        concurrency = load.max_concurrency
        component = Component(WasmTarget(load.name, guest, concurrency, build.schema))
        try:
            await finish(asyncio.to_thread(_write, Path(guest.path), build.native))
            build.native.clear()
            await _try_out(load.name, guest)
        except BaseException:
            await finish(component.stop())
            raise
        return component

    async def adopt(self, launch: Launch) -> None:
        return None

    async def close(self) -> None:
        return


class Component:
    """Nothing of it runs between calls, so there is nothing to pause."""

    def __init__(self, target: WasmTarget) -> None:
        self.target: Target = target
        self._path = Path(target.guest.path)

    async def responds(self, *, health: bool) -> bool:
        return await self.ended() is None

    async def obstacle(self) -> None:
        return None

    async def ended(self) -> str | None:
        return None if await asyncio.to_thread(self._path.exists) else "lost its compiled code"

    async def pause(self, paused: bool) -> None:
        return

    async def logs(self, stream: Stream, tail_bytes: int) -> None:
        return None

    async def stop(self) -> None:
        with suppress(OSError):  # the next start clears the folder
            await asyncio.to_thread(self._path.unlink)


def _declared(load: Load, docs: dict[str, str], compiled: Compiled) -> tuple[Manifest, bytes]:
    annotations = Annotations(docs, compiled.exports.functions)
    manifest = annotations.manifest(load.name)
    schema = annotations.schema(manifest, load.name, load.routed_hostname)
    return manifest, msgspec.json.encode({"status": "schema", "schema": schema}) + b"\n"


async def _compile(content: bytes) -> tuple[Compiled, bytes]:
    compiler = await asyncio.create_subprocess_exec(
        *child_command("compiler"), stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        async with asyncio.timeout(COMPILE_SECONDS):
            output, complaint = await compiler.communicate(content)
    except TimeoutError:
        raise LoadError(f"the component did not compile within {COMPILE_SECONDS} s") from None
    finally:
        if compiler.returncode is None:
            compiler.kill()
            await finish(compiler.wait())
    if compiler.returncode:
        last_line = complaint.decode(errors="replace").strip().rpartition("\n")[2]
        raise LoadError(last_line or f"the compiler ended with status {compiler.returncode}")
    description, _, native = output.partition(b"\n")
    return msgspec.json.decode(description, type=Compiled), native


def _write(path: Path, native: bytearray) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(native)
    except OSError as error:
        raise LoadError(f"cannot write {path}: {error.strerror}") from error


async def _try_out(name: str, guest: Guest) -> None:
    """A mistyped import, or too little memory, should fail the load and not every call."""
    pool = Pool(name, guest, 1)
    try:
        status, body = await pool.call(TRIAL, b"")
    except AppFault as fault:
        raise LoadError(f"the component cannot start: {fault}") from None
    finally:
        pool.close()
    if status != 200:
        raise LoadError(msgspec.json.decode(body)["message"])
