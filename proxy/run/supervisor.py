"""`tollhouse serve`: starts the hub, the apps and the workers, and stops them in good order."""

import asyncio
import contextlib
import fcntl
import os
import resource
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec
import uvloop

from tollhouse.attestation.errors import ProviderError
from tollhouse.attestation.providers import Provider, open_provider
from tollhouse.proxy.config.file import Config, ConfigError, read_config
from tollhouse.proxy.config.loads import LoadError
from tollhouse.proxy.core.logs import capture_library_logs, flush_log, log
from tollhouse.proxy.core.tasks import cancel
from tollhouse.proxy.evidence.identity import Identity
from tollhouse.proxy.fees.database import StoreError
from tollhouse.proxy.run.hub import Hub
from tollhouse.proxy.run.memory import tune_memory
from tollhouse.proxy.run.processes import WorkerError, WorkerProcesses
from tollhouse.proxy.run.worker import Worker
from tollhouse.runtime import describe_runtime

_BACKLOG = 4096


class ServeError(Exception):
    """The manager could not start, or could not stop without loss. The message says why."""


def serve(config_path: Path) -> None:
    """Returns after SIGTERM or SIGINT."""
    try:
        config = read_config(config_path)
    except ConfigError as error:
        raise ServeError(str(error)) from error
    capture_library_logs()
    _allow_all_descriptors()
    tune_memory()
    try:
        settings = msgspec.structs.asdict(config.attestation)
        del settings["boot_log"]
        provider = open_provider(config.tee, **settings)
        with _own_state_dir(Path(config.state_dir)), _bind(config) as listener:
            uvloop.run(_run(config, Identity(config), provider, listener))
    except (ConfigError, WorkerError, LoadError, ProviderError, StoreError) as error:
        raise ServeError(f"{config_path}: {error}") from error
    finally:
        flush_log()


def _allow_all_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**20), hard))


@contextlib.contextmanager
def _own_state_dir(state_dir: Path) -> Iterator[None]:
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(state_dir, os.O_RDONLY)
    except OSError as error:
        raise ConfigError(f"`state_dir`: {error.filename}: {error.strerror}") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"`state_dir`: another manager is using {state_dir}") from None
        yield
    finally:
        os.close(lock)


def _bind(config: Config) -> socket.socket:
    """Binds without listening, so that nothing answers until the apps are loaded."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(*config.address, type=socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind(address)
    except OSError as error:
        raise _cannot_listen(config, error) from error
    listener.setblocking(False)
    return listener


def _cannot_listen(config: Config, error: OSError) -> ConfigError:
    return ConfigError(f"`listen`: cannot listen on {config.listen}: {error.strerror}")


async def _run(
    config: Config, identity: Identity, provider: Provider, listener: socket.socket
) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)

    hub = Hub(config, identity, provider)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(hub.launcher.stop)
        stack.push_async_callback(_close, hub)
        await hub.open()
        workers = await _start_workers(config, hub, listener, stack)
        stack.callback(listener.close)

        stopped = asyncio.create_task(stop.wait())
        loading = asyncio.create_task(hub.launcher.start())
        await asyncio.wait((stopped, loading), return_when=asyncio.FIRST_COMPLETED)
        await cancel([stopped, loading])
        if stop.is_set():
            return
        loading.result()
        try:
            listener.listen(_BACKLOG)
        except OSError as error:
            raise _cannot_listen(config, error) from error
        await workers.start()
        host, port, *_ = listener.getsockname()
        build = describe_runtime()
        log("listening", host=host, port=port, workers=config.workers, tee=config.tee, build=build)
        await stop.wait()
        log("draining")
    log("stopped")


async def _start_workers(
    config: Config, hub: Hub, listener: socket.socket, stack: contextlib.AsyncExitStack
) -> Worker | WorkerProcesses:
    if config.workers > 1:
        processes = WorkerProcesses(config, hub, listener)
        stack.push_async_callback(processes.stop)
        await processes.spawn()
        return processes
    worker = Worker(0, config, listener.dup(), hub.services)
    stack.push_async_callback(worker.stop)
    hub.store.join(0, worker.recorder)
    await hub.workers.join(0, worker, None)
    return worker


async def _close(hub: Hub) -> None:
    if lost := await hub.close():
        raise ServeError(f"{lost} fees were lost, because the fee store could not be written")
