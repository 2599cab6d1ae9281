"""The process that forks.py asks. It imports its arguments, then takes orders on stdin."""

import asyncio
import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys

WORKER = "tollhouse.proxy.run.worker_process"


def take_orders():
    """Returns only in a fork, with that fork's order and its log."""
    living = set()
    with socket.socket(fileno=os.dup(0)) as orders:
        while (received := socket.recv_fds(orders, 1 << 20, 2))[0]:
            order, (answer, *logs) = json.loads(received[0]), received[1]
            with socket.socket(fileno=answer) as asker:
                if "reap" in order:
                    if (number := reap(order["reap"])) is not None:
                        living.remove(order["reap"])
                elif number := os.fork():
                    os.close(*logs)
                    living.add(number)
                else:
                    return order, *logs
                asker.sendall(json.dumps(number).encode())
    for pid in living:  # the tests are over, or were killed
        os.kill(pid, signal.SIGKILL)
    sys.exit()


def reap(pid):
    """Its exit status, or None while it runs."""
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def obey(order, log):
    with open(os.devnull) as nothing, open(log, "wb") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    if order["workers"]:
        fork_workers(order["workers"])
    run("tollhouse", order["arguments"])


def run(module, arguments):
    """Ends as Python does, but for freeing every object, which in a fork copies every page."""
    sys.argv[1:] = map(str, arguments)
    status = None

    @atexit.register  # first, and so it is run last
    def leave():
        if isinstance(status, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        sys.exit()
    except SystemExit as ending:
        status = ending.code or 0
        raise


def fork_workers(count):
    """A hub cannot fork once it has threads, so its first workers are forked now, and wait.

    They are its own children. Any that replaces one is started in the hub's usual way.
    """
    waiting = []
    for _ in range(count):
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            for sock in (ours, *(each.sock for each in waiting)):
                sock.close()
            with theirs:
                _, descriptors, *_ = socket.recv_fds(theirs, 1, 2)
            if not descriptors:  # the hub gave up before it needed us
                sys.exit()
            run(WORKER, descriptors)
        theirs.close()
        waiting.append(ForkedWorker(pid, ours))
    usual = asyncio.create_subprocess_exec

    async def start(*command, **options):
        if waiting and WORKER in command:
            return waiting.pop().begin(options["pass_fds"])
        return await usual(*command, **options)

    asyncio.create_subprocess_exec = start


class ForkedWorker:
    """Used as asyncio's `Process` is."""

    def __init__(self, pid, sock):
        self.pid, self.sock = pid, sock
        self.returncode = None

    def begin(self, descriptors):
        with self.sock:
            socket.send_fds(self.sock, [b"."], descriptors)
        return self

    async def wait(self):
        while self.returncode is None:
            self.returncode = reap(self.pid)
            if self.returncode is None:
                await asyncio.sleep(0.005)
        return self.returncode

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)


if __name__ == "__main__":
    gc.disable()
    for module in ("tollhouse.cli", *sys.argv[1:]):
        importlib.import_module(module)
    gc.freeze()  # or each fork's collector would touch, and so copy, every page
    gc.enable()
    obey(*take_orders())
