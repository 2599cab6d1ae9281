"""Keeps the worker processes running."""

import asyncio
import contextlib
import itertools
import socket
import sys

from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.link import CallFailed, Link, PeerGone
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.tasks import Tasks, cancel
from tollhouse.proxy.run import remotes
from tollhouse.proxy.run.hub import Hub

_MODULE = "tollhouse.proxy.run.worker_process"
_HEARTBEAT_SECONDS = 2
_SILENCE_SECONDS = 30  # then a worker is taken for hung, since every pull waits for it
_RESPAWN_SECONDS = 0.2


class WorkerError(Exception):
    pass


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
        """Returns once each has joined the hub. Raises WorkerError if one cannot start."""
        joined = [asyncio.get_running_loop().create_future() for _ in range(self._config.workers)]
        for first in joined:
            self._keepers.start(self._keep_one(first))
        await asyncio.gather(*joined)

    async def start(self) -> None:
        self._serving.set()
        await self._hub.workers.each(lambda worker: worker.start())

    async def stop(self) -> None:
        self._stopping = True
        self._serving.clear()  # a replacement that is still starting must not begin to accept
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.limits.drain_seconds + 3):
                await self._hub.workers.each(lambda worker: worker.stop())
        await cancel(list(self._keepers))

    async def _keep_one(self, first: asyncio.Future[None]) -> None:
        while not self._stopping:
            try:
                await self._run_one(first)
            except (PeerGone, CallFailed, OSError) as error:
                if not first.done():
                    first.set_exception(WorkerError(f"a worker could not start: {error!r}"))
                    return
            await asyncio.sleep(_RESPAWN_SECONDS)

    async def _run_one(self, first: asyncio.Future[None]) -> None:
        number, hub = next(self._numbers), self._hub
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), self._listener.fileno()
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", _MODULE, *map(str, descriptors)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
            )
        link = Link()
        remotes.serve_services(link, hub.services)
        worker, recorder = remotes.RemoteWorkerControl(link), remotes.RemoteBorrower(link)

        async def dismiss() -> None:
            with contextlib.suppress(PeerGone, CallFailed):
                await recorder.hand_in()
            link.close()
            await _end(process)

        try:
            await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=ours)
            await remotes.RemoteNewProcess(link).become_worker(
                number, self._config, hub.services.management
            )
            hub.store.join(number, recorder)
            await hub.workers.join(number, worker, dismiss)
            log("worker_started", pid=process.pid)
            if not first.done():
                first.set_result(None)
            elif self._serving.is_set():
                await worker.start()
            while not (await asyncio.wait([link.closed], timeout=_HEARTBEAT_SECONDS))[0]:
                await asyncio.wait_for(hub.workers.gather_tally(worker), _SILENCE_SECONDS)
        finally:
            link.close()
            hub.workers.leave(number)
            hub.store.leave(number)
            await _end(process)
            if not self._stopping:
                log("worker_died", pid=process.pid, status=process.returncode)


async def _end(process: asyncio.subprocess.Process) -> None:
    try:
        await asyncio.wait_for(process.wait(), 2)
    except TimeoutError:
        process.kill()
        await process.wait()
