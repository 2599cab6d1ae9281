"""Runs `python -m tollhouse` in a fork of a process that has already done the imports.

That saves most of the cost of a start. The fork is a process like any other, with its own pid,
signals, environment, working directory, output and exit status.
"""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

# What each command imports and no more, so that a manager holds only what a real one does.
_IMPORTS = {
    "serve": ("tollhouse.commands.serve", "tollhouse.proxy.run.supervisor"),
    "explore": ("tollhouse.commands.explore",),
    "ledger": ("tollhouse.commands.ledger.settle", "sqlalchemy.dialects.postgresql", "psycopg"),
}
_ENVIRONMENT = dict(os.environ)  # before any test changes it


@functools.cache
def _server_for(command):
    """It ends when we do."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    program = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), *_IMPORTS[command]]
    with theirs:
        return ours, subprocess.Popen(program, stdin=theirs, env=_ENVIRONMENT)


class Fork:
    """Used as a `subprocess.Popen` is. Both of its outputs go to the descriptor `log`.

    That many of a manager's `workers` are forks too.
    """

    def __init__(self, arguments, log=2, workers=0):
        self.args = list(map(str, arguments))
        self.returncode = None
        self._polling = threading.Lock()
        self._server, _ = _server_for(self.args[0])
        order = {"arguments": self.args, "environment": dict(os.environ), "folder": os.getcwd()}
        self.pid = self._ask(order | {"workers": workers}, log)

    def _ask(self, order, *descriptors):
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                message = json.dumps(order).encode()
                socket.send_fds(self._server, [message], [theirs.fileno(), *descriptors])
            return json.loads(ours.recv(32))

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:  # conda's Python has no pidfd_open
            if timeout is not None and time.monotonic() - began >= timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def poll(self):
        with self._polling:
            if self.returncode is None:
                self.returncode = self._ask({"reap": self.pid})
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
