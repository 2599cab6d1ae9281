"""A full handshake for each call. wrk is too slow at its own side of one to drive this."""

import os
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from cryptography.hazmat.bindings.openssl.binding import Binding
from OpenSSL import SSL

from bench.rig import LOAD_CORE, REQUEST_BODY, Door, Run, checking_fees, cpu_seconds, resident_bytes
from tests.support.manager import encode_request

CALLERS = 16


def new_connections(door: Door, headers: dict[str, str], seconds: int) -> Run:
    request = encode_request("POST", "/browse", headers | {"Connection": "close"}, REQUEST_BODY)
    context = SSL.Context(SSL.TLS_METHOD)
    Binding.lib.SSL_CTX_set1_curves_list(context._context, b"X25519")

    def call() -> float:
        began = time.perf_counter()
        with socket.socket() as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.connect(("127.0.0.1", door.port))
            tls = SSL.Connection(context, sock)
            tls.set_tlsext_host_name(b"localhost")
            tls.set_connect_state()
            tls.sendall(request)
            answer = tls.recv(16384)
            while not answer.endswith(b'"}'):
                answer += tls.recv(16384)
        if not answer.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"{door.name} answered {answer[:12]!r}")
        return (time.perf_counter() - began) * 1e3

    def caller(until: float) -> list[float]:
        os.sched_setaffinity(0, [LOAD_CORE])  # of this thread alone
        took = []
        while time.monotonic() < until:
            took.append(call())
        return took

    with checking_fees(door, 0) as answered, ThreadPoolExecutor(CALLERS) as pool:
        cpu, began = cpu_seconds(door.pid), time.monotonic()
        took = [ms for each in pool.map(caller, [began + seconds] * CALLERS) for ms in each]
        cpu, elapsed = cpu_seconds(door.pid) - cpu, time.monotonic() - began
        answered.append(len(took))
    cuts = statistics.quantiles(took, n=100)
    resident = resident_bytes(door.pid) / 1e6
    return Run(len(took) / elapsed, cpu / len(took) * 1e6, cuts[49], cuts[98], resident)
