"""What runs inside a worker's own process."""

import asyncio
import os
import signal
import socket
import sys

import uvloop

from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.apps import Target
from tollhouse.proxy.core.link import Link
from tollhouse.proxy.core.logs import capture_library_logs, flush_log
from tollhouse.proxy.run import remotes
from tollhouse.proxy.run.memory import tune_memory
from tollhouse.proxy.run.worker import Worker


class _Process:
    def __init__(self, link: Link, listener: socket.socket) -> None:
        self._link = link
        self._listener = listener

    async def become_worker(self, number: int, config: Config, management: Target) -> None:
        services = remotes.remote_services(self._link, management)
        worker = Worker(number, config, self._listener, services)
        self._link.serve(remotes.RemoteWorkerControl, worker)
        self._link.serve(remotes.RemoteBorrower, worker.recorder)


async def _serve_hub(link_descriptor: int, listener_descriptor: int) -> None:
    listener = socket.socket(fileno=listener_descriptor)
    listener.setblocking(False)
    link = Link()
    link.serve(remotes.RemoteNewProcess, _Process(link, listener))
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
