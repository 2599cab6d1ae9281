"""Delay per server-sent event, and memory for idle connections and for a slow reader."""

import contextlib
import resource
import socket
import ssl
import statistics
import time

from bench import peers
from bench.rig import MIB, Door, Rig, print_table, resident_bytes
from tests.support.manager import Manager, encode_request, read_response
from tests.support.scripted_app import ScriptedApp, Seen

EVENTS = 1000
IDLE_CONNECTIONS = 5000
STREAM_MIB = 1024


def event_delays_us(door: Door, app: ScriptedApp, headers: dict[str, str]) -> list[float]:
    """From the app's write to the caller's read, one event at a time."""
    tls = ssl.create_default_context()
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE  # each door has a CA of its own
    app.reset()
    app.script = Seen.start_stream
    delays = []
    raw = socket.create_connection(("127.0.0.1", door.port), 30)
    with tls.wrap_socket(raw, server_hostname="localhost") as sock:
        sock.sendall(encode_request("GET", "/browse", headers))
        while not app.requests:
            time.sleep(0.01)
        for _ in range(EVENTS):
            time.sleep(0.001)
            sent, received = time.perf_counter(), b""
            app.requests[0].chunk(b"data: event\n\n")
            while b"event\n\n" not in received:
                received += sock.recv(65536)
            delays.append((time.perf_counter() - sent) * 1e6)
    return delays


def bytes_for_each_idle_connection(manager: Manager) -> float:
    request = encode_request("POST", "/browse", manager.approval(), b"{}")
    before = resident_bytes(manager.process.pid)
    with contextlib.ExitStack() as connections:
        for _ in range(IDLE_CONNECTIONS):
            sock = connections.enter_context(manager.connect())
            sock.sendall(request)
            read_response(sock)
        return (resident_bytes(manager.process.pid) - before) / IDLE_CONNECTIONS


def growth_under_a_slow_reader(manager: Manager) -> int:
    def flood(seen: Seen) -> None:
        seen.start_stream()
        for _ in range(STREAM_MIB + 1):
            seen.chunk(bytes(MIB))

    manager.app.script = flood
    sizes = []
    with manager.begin() as sock, sock.makefile("rb") as stream:
        for _ in range(STREAM_MIB):
            stream.read(MIB)
            time.sleep(0.005)
            sizes.append(resident_bytes(manager.process.pid))
    return max(sizes) - sizes[10]


def main() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**20), hard))
    with Rig() as rig:
        manager = rig.manager(start=False)
        manager.config["apps"][0]["upstream"] = manager.app.url
        app = manager.start().app
        rows = []
        for door in (Door.of(manager), peers.caddy(rig, app.port), peers.nginx(rig, app.port)):
            cuts = statistics.quantiles(event_delays_us(door, app, manager.approval()), n=100)
            rows.append([door.name, f"{cuts[49]:.0f}", f"{cuts[98]:.0f}"])
        print_table(["Delay of an event", "p50 µs", "p99 µs"], rows)

        growth = growth_under_a_slow_reader(manager)
        each = bytes_for_each_idle_connection(rig.manager())
    print_table(
        ["Memory", "KB"],
        [
            [f"Each of {IDLE_CONNECTIONS:,} idle connections", f"{each / 1e3:.0f}"],
            ["Growth while 1 GiB streams to a slow reader", f"{growth / 1e3:.0f}"],
        ],
    )


if __name__ == "__main__":
    main()
