"""Worker processes: how the supervisor keeps them running, and what runs inside one."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import signal
import socket
import sys
from typing import get_type_hints

import uvloop

from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.link import Link, LinkError
from tollhouse.proxy.core.logs import capture_library_logs, flush_log, log
from tollhouse.proxy.core.tasks import Tasks, cancel
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.run.hub import Hub, Services
from tollhouse.proxy.run.memory import tune_memory
from tollhouse.proxy.run.worker import Worker

_HEARTBEAT_SECONDS = 2
_SILENCE_SECONDS = 30  # then a worker is taken for hung, since every pull waits for it
_RESPAWN_SECONDS = 0.2


class WorkerProcesses:
    def __init__(self, config: Config, hub: Hub, listener: socket.socket) -> None:
        self._config = config
        self._hub = hub
        self._listener = listener
        self._numbers = itertools.count()
        self._keepers = Tasks()
        self._serving = asyncio.Event()
        self._stopping = False

    async def spawn(self) -> None:
        """Returns once each has joined the hub. Raises LinkError if one cannot start."""
        joined = [asyncio.get_running_loop().create_future() for _ in range(self._config.workers)]
        for first in joined:
            self._keepers.start(self._keep_one(first))
        await asyncio.gather(*joined)

    async def start(self) -> None:
        self._serving.set()
        await self._hub.crew.each(lambda worker: worker.start())

    async def stop(self) -> None:
        self._stopping = True
        self._serving.clear()  # a replacement that is still starting must not begin to accept
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.limits.drain_seconds + 3):
                await self._hub.crew.each(lambda worker: worker.stop())
        await cancel(list(self._keepers))

    async def _keep_one(self, first: asyncio.Future[None]) -> None:
        while not self._stopping:
            try:
                await self._run_one(first)
            except (LinkError, OSError) as error:
                if not first.done():
                    first.set_exception(LinkError(f"a worker could not start: {error}"))
                    return
            await asyncio.sleep(_RESPAWN_SECONDS)

    async def _run_one(self, first: asyncio.Future[None]) -> None:
        number, hub = next(self._numbers), self._hub
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), self._listener.fileno()
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__, *map(str, descriptors)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
            )
        services = hub.services
        link = Link(
            {field.name: getattr(services, field.name) for field in dataclasses.fields(services)}
        )
        try:
            await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=ours)
            await link.remote("process", _Process).become_worker(number, self._config)
            worker = link.remote("worker", Worker)
            services.store.join(number, link.remote("till", FeeRecorder))
            await hub.crew.join(number, worker)
            log("worker_started", pid=process.pid)
            if not first.done():
                first.set_result(None)
            elif self._serving.is_set():
                await worker.start()
            while not (await asyncio.wait([link.closed], timeout=_HEARTBEAT_SECONDS))[0]:
                await asyncio.wait_for(hub.crew.gather_tally(worker), _SILENCE_SECONDS)
        finally:
            link.close()
            hub.crew.workers.pop(number, None)
            services.store.leave(number)
            await _end(process)
            if not self._stopping:
                log("worker_died", pid=process.pid, status=process.returncode)


async def _end(process: asyncio.subprocess.Process) -> None:
    try:
        await asyncio.wait_for(process.wait(), 2)
    except TimeoutError:
        process.kill()
        await process.wait()


class _Process:
    def __init__(self, link: Link, listener: socket.socket) -> None:
        self._link = link
        self._listener = listener

    async def become_worker(self, number: int, config: Config) -> None:
        kinds = get_type_hints(Services)
        services = Services(**{name: self._link.remote(name, kind) for name, kind in kinds.items()})
        worker = Worker(number, config, self._listener, services)
        self._link.served |= {"worker": worker, "till": worker.till}


async def _serve_hub(link_descriptor: int, listener_descriptor: int) -> None:
    listener = socket.socket(fileno=listener_descriptor)
    listener.setblocking(False)
    link = Link({})
    link.served["process"] = _Process(link, listener)
    sock = socket.socket(fileno=link_descriptor)
    await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=sock)
    await link.closed
    # With no hub no fee can be stored, so not one more call may be answered.
    flush_log()
    os._exit(0)


if __name__ == "__main__":
    # These often go to the whole process group. The supervisor decides when we drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    capture_library_logs()
    tune_memory()
    uvloop.run(_serve_hub(int(sys.argv[1]), int(sys.argv[2])))
