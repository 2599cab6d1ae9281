"""What the client does when the other end is not the manager that it should be."""

import asyncio
import json
import socket
import threading
import time

import pytest
from OpenSSL import SSL

from tests.support import hardware
from tests.support.stand_in import Enclave, StandIn, attest_answer
from tollhouse import (
    AsyncClient,
    Budget,
    Client,
    ConnectionFailed,
    Consent,
    ConsentRefused,
    OutcomeUnknown,
    PaymentRefused,
    Policy,
    ReceiptError,
    VerificationError,
)
from tollhouse.attestation import binding
from tollhouse.attestation.encoding import sha256
from tollhouse.attestation.simulator import Simulator

PAID = {"X-Billing-Charged": "5000 credits", "X-Billing-Call-Id": "c" * 32}


@pytest.fixture
def server():
    with StandIn(Enclave()) as server:
        yield server


def connect(server, **settings):
    trust = {"ca": server.enclave.authority.cert_pem, "allow_simulated": True}
    return Client(
        server.url, token="secret", **({"consent": Consent(max_price=5000)} | trust | settings)
    )


def calls(server):
    return [request for request in server.requests if not request[1].startswith("/__privasys/")]


def assert_nothing_leaked(server):
    assert not calls(server)
    assert not any("secret" in f"{headers}{body}" for _, _, headers, body in server.requests)


def test_without_batched_mode_it_falls_back_to_a_challenge(server):
    with connect(server) as client:
        assert client.attest().mode == "challenge"
        assert_nothing_leaked(server)
        assert client.call("browse").ok
    assert calls(server)[0][2]["Authorization"] == "Bearer secret"


def test_it_never_asks_for_deterministic_evidence(server):
    server.attest = lambda ask, tls: (400, {}, {})
    with connect(server) as client, pytest.raises(ConnectionFailed, match="answered 400"):
        client.request("POST", "/browse", json="secret")
    assert [json.loads(body)["mode"] for *_, body in server.requests] == ["batched", "challenge"]


@pytest.mark.parametrize("mode", ["deterministic", "batched"])
def test_it_never_accepts_deterministic_evidence(server, mode):
    data = binding.deterministic_data(sha256(server.enclave.spki), binding.quote_time(time.time()))
    server.attest = lambda ask, tls: (
        200,
        {},
        attest_answer(mode, server.enclave.provider.quote(data)),
    )
    with connect(server) as client, pytest.raises((ConnectionFailed, VerificationError)):
        client.request("POST", "/browse", json="secret")
    assert_nothing_leaked(server)


def test_a_genuine_quote_relayed_with_the_stolen_leaf_key_fails(server):
    def relay(ask, _tls):
        with socket.create_connection(("127.0.0.1", server.port)) as sock:
            onward = SSL.Connection(SSL.Context(SSL.TLS_METHOD), sock)
            onward.set_connect_state()
            body = json.dumps(ask).encode()
            onward.sendall(
                b"POST /__privasys/attest HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s"
                % (len(body), body)
            )
            head, _, answer = onward.recv(16384).partition(b"\r\n\r\n")
        return int(head.split()[1]), {}, answer

    with StandIn(server.enclave) as thief:
        thief.attest = relay
        with connect(thief) as client, pytest.raises(VerificationError) as caught:
            client.request("POST", "/browse", json="secret")
    assert [check.name for check in caught.value.attestation.failures] == ["session binding"]
    assert_nothing_leaked(thief)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"v": 1}, "version 2"),
        ({"tee": "sgx"}, "neither tdx"),
        ({"quote": "not base64"}, "unusable"),
        ({"quote": "A" * 70_000}, "larger than"),
        ({"quote_time": "2020-01-01T00:00Z"}, "check both clocks"),
        ({"quote_time": "2999-01-01T00:00Z"}, "check both clocks"),
        ({"quote_time": None}, "quote_time"),
        ({"client_evidence": "required"}, "demands evidence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_evidence_is_refused(server, change, words):
    def attest(ask, tls):
        status, headers, answer = StandIn.attest(server, ask, tls)
        return status, headers, answer | change

    server.attest = attest
    with connect(server) as client, pytest.raises(ConnectionFailed, match=words):
        client.call("browse")
    assert_nothing_leaked(server)


def test_a_busy_vm_is_asked_again_a_few_times(server):
    busy = [(503, {"Retry-After": "0"}, {})] * 6
    server.attest = lambda ask, tls: busy.pop() if busy else StandIn.attest(server, ask, tls)
    with connect(server) as client:
        with pytest.raises(ConnectionFailed, match="503"):
            client.attest()
        assert client.attest()


def test_a_cheaper_price_list_than_the_attested_one_fails(server):
    server.enclave.manifest = server.enclave.manifest.replace(b"5000", b"1")
    with connect(server) as client, pytest.raises(VerificationError, match="price list"):
        client.call("browse")
    assert_nothing_leaked(server)


def test_a_402_cannot_raise_the_price_above_the_attested_one(server):
    demand = {"X-Billing-Price": "9000 credits", "X-Tollhouse-Refusal": "approval_mismatch"}
    server.answer = lambda *_: (402, demand, {"error": "this call charges 9000 credits"})
    budget = Budget(100_000)
    with connect(server, consent=Consent(budget=budget)) as client:
        for path in ("/browse", "/free"):
            with pytest.raises(PaymentRefused):
                client.request("POST", path)
    approvals = {(path, headers["X-Billing-Approved"]) for _, path, headers, _ in calls(server)}
    assert approvals == {("/browse", "5000 credits"), ("/free", None)}
    assert budget.remaining == 100_000


def test_a_paid_call_is_never_sent_again_unasked_but_a_free_get_is(server):
    budget = Budget(5000)
    server.answer = lambda *_: None
    with connect(server, consent=Consent(budget=budget)) as client:
        for method, path, sends in (
            ("GET", "/browse", 1),
            ("POST", "/free", 1),
            ("GET", "/free", 2),
        ):
            client.attest()
            server.requests.clear()
            with pytest.raises(OutcomeUnknown):
                client.request(method, path)
            assert len(calls(server)) == sends
    assert (budget.spent, budget.reserved) == (0, 5000)


def test_a_false_receipt_is_an_error_but_the_answer_is_kept(server):
    server.answer = lambda *_: (200, PAID | {"X-Billing-Receipt": "a.b.c"}, b"paid for")
    with connect(server) as client:
        response = client.call("browse", receipt=True)
    assert response.body == b"paid for"
    with pytest.raises(ReceiptError, match="did not sign"):
        response.bundle  # noqa: B018


def test_collateral_is_cached_until_it_stops_fitting(server):
    def fetched():
        return [path for _, path, *_ in server.requests if not path.endswith("attest")]

    with connect(server, reattest_seconds=0) as client:
        first, second = client.attest(), client.attest()
        assert first.findings.report_data != second.findings.report_data
        assert fetched() == ["/__privasys/manifest", "/__privasys/collateral"]
        server.enclave.provider = Simulator()
        assert client.attest().machine != first.machine


def test_snp_hardware_with_collateral_from_files(monkeypatch, tmp_path):
    amd = hardware.Amd("Genoa", monkeypatch)
    (tmp_path / "amd.json").write_bytes(amd.collateral())
    amd.collateral = None
    settings = {"allow_simulated": False, "collateral": tmp_path / "amd.json"}
    with StandIn(Enclave(amd, profile="production")) as server:
        with connect(server, **settings) as client, pytest.raises(VerificationError) as caught:
            client.call("browse")
        assert_nothing_leaked(server)
        policy = caught.value.attestation.as_policy(Policy())
        with connect(server, **settings, ca=None, policy=policy) as client:
            assert client.call("browse").attestation.tee == "sev-snp"


def test_what_is_not_a_tls_server_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)  # keeps the port, and refuses connections
        with Client(url) as client, pytest.raises(ConnectionFailed, match="Connection refused"):
            client.attest()


def test_a_price_that_changes_under_a_call_is_attested_and_asked_about_again(server):
    asked, budget = [], Budget(20_000)
    server.answer = lambda *_: (200, {"X-Billing-Charged": "9000 credits"}, b"")

    def ask(offer):
        asked.append(offer.credits)
        if len(asked) == 1:
            server.enclave.load(credits=9000)
        return True

    with connect(server, consent=Consent(ask=ask, budget=budget)) as client:
        assert client.call("browse").charged == 9000
    assert asked == [5000, 9000]
    assert [headers["X-Billing-Approved"] for _, _, headers, _ in calls(server)] == ["9000 credits"]
    assert (budget.spent, budget.reserved) == (9000, 0)


def test_a_raised_price_is_not_paid_on_the_old_consent(server):
    with connect(server) as client:
        client.attest()
        server.enclave.load(credits=9000)
        with pytest.raises(ConsentRefused, match="9000"):
            client.call("browse")
    assert not calls(server)


def test_a_refused_streamed_body_is_sent_whole_on_the_next_connection(server, monkeypatch):
    monkeypatch.setattr("tollhouse.client.connection.CONTINUE_SECONDS", 60)
    with connect(server) as client:
        client.attest()
        server.enclave.load(credits=4000)
        assert client.request("POST", "/browse", body=iter([b"a", b"", b"b"])).ok
    assert [(h["X-Billing-Approved"], body) for *_, h, body in calls(server)] == [
        ("4000 credits", b"ab")
    ]


def test_a_streamed_body_that_was_consumed_is_an_error_before_paying(server):
    server.says_continue_first, budget = True, Budget(5000)
    with connect(server, consent=Consent(budget=budget)) as client:
        client.attest()
        server.enclave.load(credits=4000)
        with pytest.raises(ConnectionFailed, match="cannot be sent again"):
            client.request("POST", "/browse", body=iter([b"a", b"b"]))
    assert not calls(server)
    assert budget.remaining == 5000


def test_endless_421s_end_and_leave_nothing_reserved(server):
    server.answer = lambda *_: (421, {"X-Tollhouse-Refusal": "misdirected"}, b"")
    budget = Budget(5000)
    with connect(server, consent=Consent(budget=budget)) as client:
        assert client.call("browse").status == 421
    assert (len(calls(server)), budget.remaining) == (4, 5000)


def test_answers_that_nobody_asked_for_are_not_stored(server):
    busy = b"HTTP/1.1 503 X\r\nRetry-After: 2\r\nContent-Length: 50000\r\n\r\n" + bytes(50_000)
    sent = []

    def flood(ask, tls):
        for _ in range(2000):
            tls.sendall(busy)
            sent.append(len(busy))

    server.attest = flood
    with connect(server) as client, pytest.raises(ConnectionFailed):
        client.attest()
    assert sum(sent) < 50_000_000  # the kernel's buffers take some


async def test_machines_behind_one_name_are_each_checked_against_their_own_collateral(server):
    unused, machines, both_asking = [Simulator(), Simulator()], {}, threading.Barrier(2)
    route, turn = server._route, threading.Lock()

    def by_connection(tls, *request):
        if tls not in machines:
            machines[tls] = unused.pop()
            both_asking.wait(60)
        with turn:
            server.enclave.provider = machines[tls]
            return route(tls, *request)

    server._route = by_connection
    trust = {"ca": server.enclave.authority.cert_pem, "allow_simulated": True}
    async with AsyncClient(server.url, **trust) as client:
        first, second = await asyncio.gather(client.attest(), client.attest())
    assert first.presented.collateral != second.presented.collateral
