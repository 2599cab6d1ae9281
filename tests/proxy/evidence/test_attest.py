"""POST /__privasys/attest on a real manager, as a stock SDK would use it, and in batches."""

import asyncio
import hashlib
import json
import socket
import time

import dcap_qvl
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import SSL

from tests.support.manager import encode_request, eventually
from tollhouse import AsyncClient
from tollhouse.attestation.encoding import b64u, from_b64u, sha256, spki

CONTEXT = bytes(range(32))


class Caller:
    def __init__(self, manager, host="localhost"):
        self.sock = socket.create_connection(("127.0.0.1", manager.port))
        self.tls = SSL.Connection(SSL.Context(SSL.TLS_METHOD), self.sock)
        self.tls.set_tlsext_host_name(host.encode())
        self.tls.set_connect_state()
        self.tls.do_handshake()
        self.leaf = sha256(spki(self.tls.get_peer_certificate(as_cryptography=True).public_key()))

    def send(self, target, body, host="localhost", method="POST"):
        self.tls.sendall(encode_request(method, target, (), body, host))

    def receive(self):
        received = self.tls.recv(65536)
        head, _, body = received.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().lower().split("\r\n")[1:])
        while len(body) < int(headers["content-length"]):
            body += self.tls.recv(65536)
        return int(head.split()[1]), headers, json.loads(body)

    def ask(self, **changes):
        ask = {"v": 2, "leaf": b64u(self.leaf), "context": b64u(CONTEXT) + "="} | changes
        self.send("/__privasys/attest", json.dumps(ask).encode(), host="127.0.0.1:8443")
        return self

    def tag(self, manager):
        self.send("/free", b"{}")
        self.receive()
        return manager.app.requests[-1].header("x-privasys-attestation")


@pytest.fixture
def call():
    callers = []
    yield lambda *arguments: callers.append(Caller(*arguments)) or callers[-1]
    for caller in callers:
        caller.sock.close()


@pytest.mark.parametrize("host", ["localhost", "management.example"])
def test_a_challenge_quote_binds_the_callers_own_exporter_value(manager, call, host):
    caller = call(manager, host)
    status, _, answer = caller.ask().receive()
    quote = from_b64u(answer.pop("quote"))
    assert (status, len(answer.pop("quote_time"))) == (200, 17)
    assert answer == {
        "v": 2,
        "mode": "challenge",
        "tee": "tdx",
        "gpu_evidence": None,
        "client_evidence": "none",
        "client_context": None,
    }
    exported = caller.tls.export_keying_material(b"EXPORTER-privasys-ratls-attest-v2", 32, CONTEXT)
    assert quote[568:632] == hashlib.sha512(caller.leaf + CONTEXT + exported).digest()

    relayed = manager.request("GET", "/__privasys/collateral")
    root = x509.load_pem_x509_certificate(relayed.json()["development_root"].encode())
    collateral = dcap_qvl.QuoteCollateralV3.from_json(relayed.body.decode())
    verdict = dcap_qvl.verify_with_root_ca(
        quote, collateral, root.public_bytes(Encoding.DER), int(time.time())
    )
    assert verdict.status == "UpToDate"


def test_a_deterministic_quote_is_shared_by_a_keys_connections(manager, call):
    callers = call(manager), call(manager)
    first, second = (c.ask(mode="deterministic", context=None).receive()[2] for c in callers)
    assert first == second
    expected = hashlib.sha512(callers[0].leaf + first["quote_time"].encode()).digest()
    assert from_b64u(first["quote"])[568:632] == expected


def test_the_app_is_told_the_mode_last_served_on_that_connection(manager, call):
    caller = call(manager)
    tags = [caller.tag(manager)]
    for mode in ("deterministic", "challenge", "unknown"):
        caller.ask(mode=mode).receive()
        tags.append(caller.tag(manager))
    assert tags == ["none", "deterministic", "challenge", "challenge"]
    assert call(manager).tag(manager) == "none"


def test_bad_requests_get_errors_in_the_protocols_shape_on_one_connection(manager, call):
    caller, platform = call(manager), call(manager, "management.example")
    for change, status in (
        ({"v": 1}, 400),
        ({"v": "2"}, 400),
        ({"mode": "present"}, 400),
        ({"leaf": "short"}, 400),
        ({"leaf": "é" * 43}, 400),
        ({"context": None}, 400),
        ({"mode": "batched", "context": b64u(bytes(31))}, 400),
        ({"leaf": b64u(platform.leaf)}, 404),
    ):
        found, _, answer = caller.ask(**change).receive()
        assert (found, answer["v"], bool(answer["error"])) == (status, 2, True)
    for body in (b"", b"\xff", b'{"mode":"\xff"}', b'{"x":' + b"[" * 30_000):
        caller.send("/__privasys/attest", body)
        assert caller.receive()[0] == 400
    caller.send("/__privasys/attest", b"", method="GET")
    status, headers, _ = caller.receive()
    assert (status, headers["allow"]) == (405, "post")
    assert manager.request("POST", "/__privasys/attest", body=b" " * 65537).status == 413
    assert not manager.app.requests


async def test_five_hundred_new_connections_need_a_handful_of_quotes(deploy):
    patient = {"handshake_seconds": 60, "head_seconds": 60}
    manager = deploy(workers=2, attestation={"simulated_quote_seconds": 1}, limits=patient)
    options = {"ca": manager.ca, "allow_simulated": True, "max_connections": 500}
    async with AsyncClient(manager.url, **options) as client:
        attestations = await asyncio.gather(*(client.attest() for _ in range(500)))
    assert len({each.session.exported for each in attestations}) == 500
    # Two on an idle machine; one more for each further second that the handshakes take.
    assert len({each.presented.evidence for each in attestations}) <= 15


def test_a_flood_of_challenges_is_refused_while_paid_calls_go_on(deploy, call):
    manager = deploy(attestation={"simulated_quote_seconds": 1})
    call(manager).ask().receive()  # from which the manager learns how slow quotes are
    flood = [call(manager).ask() for _ in range(40)]
    assert manager.pay().charged == "5000 credits"
    status, headers, answer = flood[-1].receive()
    assert (status, headers["retry-after"], answer["v"]) == (503, "2", 2)
    manager.kill()


@pytest.mark.parametrize("workers", [1, 2])
def test_callers_who_abandon_attestation_leave_the_queue(deploy, call, workers):
    manager = deploy(workers=workers, attestation={"simulated_quote_seconds": 1})
    call(manager).ask().receive()  # after which the manager knows how slow a quote is
    crowd = [call(manager).ask() for _ in range(8)]
    eventually(manager.has_read_everything)
    for caller in crowd:
        caller.sock.close()
    eventually(lambda: manager.metric("tollhouse_connections") == 2)
    # The queue holds six seconds of quotes, so these fit only if the others have gone.
    assert [each.receive()[0] for each in [call(manager).ask() for _ in range(4)]] == [200] * 4
