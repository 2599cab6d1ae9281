"""What a metered price costs a whole answer, and how many token streams one core can carry."""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import resource
import selectors
import socket
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from bench import peers
from bench.kinds import prepaid
from bench.rig import LOAD_CORE, Door, Rig, cpu_seconds, print_table, pull_all, side_by_side
from tests.support.manager import Manager, tool
from tests.support.metered import REPORT, RULE, event, price_of

RULE_OF_5000 = RULE | {"credits": 4580}  # with the counts of the rig's answer
EVENTS_A_SECOND = 50
STREAM_SECONDS = 10
_TICKS = 1000 // EVENTS_A_SECOND  # each stream has its own millisecond in these
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_TOKEN = event(
    {
        "id": "chatcmpl-0123456789abcdef",
        "object": "chat.completion.chunk",
        "created": 1798761600,
        "model": "small",
        "choices": [{"index": 0, "delta": {"content": "%017.6f"}, "finish_reason": None}],
        "usage": None,
    }
)


def approval(manager: Manager, rule: dict[str, object]) -> dict[str, str]:
    return manager.approval() | {"X-Billing-Approved": price_of(rule).text}


def whole_answers(rounds: int) -> list[float]:
    with Rig() as rig:
        rules = {"credits": 5000}, RULE_OF_5000
        both = {rig.manager([tool("chat", price=rule)]): rule for rule in rules}

        def load(manager: Manager) -> None:
            headers = approval(manager, both[manager])
            rig.wrk(Door.of(manager), "/chat", headers, seconds=1, paid=True)

        return side_by_side(list(both), load, rounds)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def generate(listener: socket.socket) -> None:
    """An app that writes each event by itself, with the time at which it was due."""
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    turns: list[dict[socket.socket, int]] = [{} for _ in range(_TICKS)]
    began, tick = time.monotonic(), 0
    while True:
        due = began + (tick := tick + 1) / 1000
        for key, _ in selector.select(max(0, due - time.monotonic())):
            if key.fileobj is listener:
                sock = listener.accept()[0]
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(sock, selectors.EVENT_READ, sock)
                continue
            with contextlib.suppress(OSError):
                if key.data.recv(65536):
                    key.data.send(_HEAD)
                    min(turns, key=len)[key.data] = EVENTS_A_SECOND * STREAM_SECONDS
                    continue
            selector.unregister(key.data)
        token, streams = chunk(_TOKEN % due), turns[tick % _TICKS]
        for sock, left in list(streams.items()):
            streams[sock] -= 1
            try:
                sock.sendall(token if left else chunk(event(REPORT)) + chunk(b""))
            except OSError:
                left = 0
            if not left:
                del streams[sock]


def delays_ms(manager: Manager, headers: dict[str, str]) -> list[float]:
    """Of each event of one stream, from when it was due at the app."""
    delays, rest = [], b""
    with manager.begin("/chat", headers) as sock:
        while not rest.endswith(b"\r\n\r\n") or not delays:
            *whole, rest = (rest + sock.recv(65536)).split(b"\n\n")
            now = time.monotonic()
            sent = re.findall(rb'"content": "([0-9.]+)"', b"".join(whole))
            delays += [(now - float(due)) * 1e3 for due in sent]
    return delays


@contextlib.contextmanager
def token_streams() -> Iterator[tuple[Rig, int]]:
    """A rig, and the port of an app that streams."""
    with Rig() as rig, socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        app = multiprocessing.get_context("fork").Process(target=generate, args=(listener,))
        app.start()
        rig.callback(app.kill)
        yield rig, listener.getsockname()[1]


def cpu_for_each_event(count: int) -> list[list[str]]:
    """The front doors run at once on one core, which they do not fill."""
    with token_streams() as (rig, port), ThreadPoolExecutor() as threads:
        loads = [(peers.caddy(rig, port), {})]
        for name, rule in (("Flat", {"credits": 5000}), ("Metered", RULE)):
            manager = prepaid(rig.manager([tool("chat", price=rule)], app_port=port))
            loads.append((Door.of(manager, name), approval(manager, rule)))
        # With no body, since Caddy writes one apart, and the app takes each write for a request.
        options = {"connections": count, "seconds": STREAM_SECONDS + 2, "body": b""}
        runs = [threads.submit(rig.wrk, door, "/chat", sent, **options) for door, sent in loads]
        time.sleep(1)
        before, began = [cpu_seconds(door.pid) for door, _ in loads], time.monotonic()
        time.sleep(STREAM_SECONDS - 2)
        used = [cpu_seconds(door.pid) - was for (door, _), was in zip(loads, before, strict=True)]
        events = (time.monotonic() - began) * count * EVENTS_A_SECOND
        for run in runs:
            run.result()
    return [
        [door.name, f"{cpu / events * 1e6:.1f}", f"{used[0] / cpu:.2f}"]
        for (door, _), cpu in zip(loads, used, strict=True)
    ]


def streams(count: int, rule: dict[str, object]) -> list[object]:
    """wrk holds all but one, which is timed while all the others run."""
    with token_streams() as (rig, port):
        manager = rig.manager([tool("chat", price=rule)], app_port=port)
        headers, seconds = approval(manager, rule), 2 * STREAM_SECONDS
        options = {"connections": count - 1, "seconds": seconds}
        crowd = threading.Thread(
            target=rig.wrk, args=(Door.of(manager), "/chat", headers), kwargs=options
        )
        crowd.start()
        time.sleep(STREAM_SECONDS / 2)
        before, began = cpu_seconds(manager.process.pid), time.monotonic()
        delays = delays_ms(manager, headers)
        busy = (cpu_seconds(manager.process.pid) - before) / (time.monotonic() - began)
        crowd.join()
        fees = list(pull_all(manager))
    events = EVENTS_A_SECOND * STREAM_SECONDS + 1
    whole = sum(fee["usage"]["events"] == events for fee in fees) if "max" in rule else len(fees)
    if whole < count or len(delays) != events - 1:
        raise SystemExit(
            f"only {whole} of {count} streams ran to their end: {json.dumps(fees[:1])}"
        )
    cuts = statistics.quantiles(delays, n=100)
    name = "Metered" if "max" in rule else "Flat"
    return [name, f"{count:,}", f"{busy:.0%}", f"{cuts[49]:.1f}", f"{cuts[98]:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**20), hard))
    os.sched_setaffinity(0, {LOAD_CORE})
    flat, metered = whole_answers(rounds)
    row = [f"{flat:.1f}", f"{metered:.1f} ({metered / flat - 1:+.1%})"]
    print_table(["CPU µs a flat 1 KiB call", "Metered"], [row])
    print_table(["Token streams", "CPU µs an event", "Against Caddy"], cpu_for_each_event(100))
    print_table(
        ["Price", "Streams", "Core in use", "Delay of an event: p50 ms", "p99 ms"],
        [streams(100, RULE), streams(1000, RULE), streams(1000, {"credits": 5000})],
    )


if __name__ == "__main__":
    main()
