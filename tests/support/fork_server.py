"""The process that forks.py asks. It imports its arguments, then takes orders on stdin."""

import gc
import importlib
import json
import os
import runpy
import socket
import sys


def take_orders():
    """Returns only in a fork, with that fork's order and its log."""
    with socket.socket(fileno=os.dup(0)) as orders:
        while (received := socket.recv_fds(orders, 1 << 20, 2))[0]:
            order, (answer, *logs) = json.loads(received[0]), received[1]
            with socket.socket(fileno=answer) as asker:
                if "reap" in order:
                    ended, status = os.waitpid(order["reap"], os.WNOHANG)
                    number = os.waitstatus_to_exitcode(status) if ended else None
                elif number := os.fork():
                    os.close(*logs)
                else:
                    return order, *logs
                asker.sendall(json.dumps(number).encode())
    sys.exit()


def run(order, log):
    with open(os.devnull) as nothing, open(log, "wb") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    sys.argv[1:] = order["arguments"]
    runpy.run_module("tollhouse", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    for module in ("tollhouse.cli", *sys.argv[1:]):
        importlib.import_module(module)
    gc.freeze()  # or each fork's collector would touch, and so copy, every page
    run(*take_orders())
