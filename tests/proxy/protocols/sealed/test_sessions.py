"""Sealed sessions as a real manager serves them, with two workers."""

import contextlib
import http.client
import json
import os
import signal
import threading
import time
from dataclasses import replace

import pytest

from tests.proxy.protocols.sealed.peer import EDGE, Session, bootstrap, head, pin_of, voucher
from tests.support.api_keys import issue
from tests.support.components import ECHO, component, price, wasm_entry
from tests.support.crowds import unfinished
from tests.support.manager import Manager, encode_request, eventually, read_response, tool
from tollhouse.attestation.certificates import new_key
from tollhouse.attestation.encoding import b64u
from tollhouse.attestation.sealed import channel as sealed

TOOLS = [
    tool("browse", 5000),
    tool("free"),
    tool("account", auth="authenticated"),
    tool("settings", auth="owner"),
]


@pytest.fixture(scope="module")
def module_manager(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sealed")
    with contextlib.closing(Manager(folder, forked=True, workers=2)) as manager:
        manager.config["apps"] = [
            manager.entry({"tools": TOOLS}, owners=["owner"]),
            manager.entry(
                {"tools": TOOLS}, "trusting", "compat.test", port=8001, sealed_billing="compat"
            ),
            wasm_entry(
                folder, component({"echo": ECHO}, {"price:echo": price(5000)}), hostname="wasm.test"
            ),
        ]
        yield manager.start()


@pytest.fixture
def session(manager):
    return Session(manager)


def in_clear(manager):
    return {"X-App-Auth": manager.token(), "X-Billing-Approved": "5000 credits"}


def payers(manager):
    return [fee["caller_sub"] for fee in manager.fees()]


# Bootstrap.


def test_bootstrap(manager):
    response = bootstrap(manager)
    opened = response.json()
    assert response.headers["Cache-Control"] == "no-store"
    assert opened.keys() == {"session_id", "enc_pub", "expires_at"}
    assert 800 < opened["expires_at"] - time.time() <= 900
    assert opened["enc_pub"] == pin_of(manager) != Session(manager, "compat.test").opened["enc_pub"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[" * 9000, 400),
        (b'{"sdk_pub": "\xff"}', 400),
        (json.dumps({"sdk_pub": b64u(b"\4" + bytes(64))}).encode(), 400),
        (json.dumps({"sdk_pub": b64u(b"\2" + bytes(32))}).encode(), 400),
        (b" " * 16385, 413),
    ],
    ids=range(6),
)
def test_bad_bootstraps(manager, body, status):
    assert manager.request("POST", sealed.BOOTSTRAP_PATH, EDGE, body).status == status


# Requests with no head.


def test_the_app_gets_the_plaintext_and_only_the_body_comes_back(manager, session):
    manager.app.script = lambda seen: seen.answer(201, b"made", [(b"X-Secret", b"1")])
    outer = {"X-Note": "outer", "X-Privasys-Sub": "owner", "Accept-Encoding": "gzip"}
    answer = session.bare("/free?q=a%20b", b'{"a":1}').answer(outer)
    assert (answer.outer.status, answer.status, answer.body) == (200, 201, b"made")
    assert answer.outer.headers["Cache-Control"] == "no-store"
    assert answer.outer.headers["X-Secret"] is None and answer.counters == [0]
    [seen] = manager.app.requests
    assert (seen.target, seen.body, seen.header("x-note")) == ("/free?q=a%20b", b'{"a":1}', "outer")
    assert seen.header("content-type") == "application/json"
    assert seen.header("x-privasys-transport") == "sealed"
    assert not {"authorization", "x-privasys-sub", "accept-encoding"} & set(seen.names)


def test_a_get_carries_its_envelope_in_a_header(manager, session):
    manager.app.script = lambda seen: seen.answer(404, b"none")
    answer = session.bare("/items", b"", "GET").answer()
    assert (answer.outer.status, answer.status, answer.body) == (404, 404, b"none")
    assert not {"x-privasys-sealed", "content-type"} & set(manager.app.requests[0].names)


def test_what_cannot_be_opened_is_refused_in_plain_text(manager, session):
    request = session.bare()
    flipped = request.envelope[:-1] + bytes([request.envelope[-1] ^ 1])
    for response, status, text in [
        (replace(request, envelope=request.envelope + b"\0").send(), 400, b"malformed envelope"),
        (replace(request, envelope=flipped).send(), 401, b"aead open"),
        (replace(request, method="PUT").send(), 401, b"aead open"),
        (replace(request, target="/browse").send(), 401, b"aead open"),
        (replace(request, target="/free?__sealed=2").send(), 401, b"aead open"),
        (request.send({"Authorization": "PrivasysSession other"}), 401, b"unknown or expired"),
        (request.send({"Authorization": f"Bearer {session.id}"}), 401, b"unknown or expired"),
        (request.send(host="compat.test"), 401, b"unknown or expired"),
    ]:
        assert (response.status, response.body[: len(text)]) == (status, text)
    assert not manager.app.requests
    assert request.answer().status == 200  # none of those used up its counter


def test_an_oversized_envelope_is_refused_before_it_is_read(manager, session):
    request = replace(session.bare(), envelope=b"")
    assert request.send({"Content-Length": sealed.MAX_ENVELOPE_BYTES + 1}).status == 413


def test_each_counter_is_accepted_once_whichever_worker_sees_it(manager, session):
    late, too_late = session.bare(counter=37), session.bare(counter=36)
    assert session.bare(counter=100).answer().status == late.answer().status == 200
    for request in [too_late, *[late] * 10]:
        response = request.send()
        assert (response.status, response.body) == (401, b"replay\n")
    assert len(manager.app.requests) == 2


def test_an_unsealed_request_from_the_gateway_is_refused(manager):
    assert manager.pay(headers=EDGE).status == 403


@pytest.mark.parametrize("target", ["/browse", "/x/../BROWSE.json"])
def test_nothing_outside_the_seal_authorises_a_charge(manager, target):
    session = Session(manager, encauth=voucher(manager))
    answer = session.bare(target).answer(in_clear(manager))
    assert (answer.outer.status, answer.json()["code"]) == (402, "payer_required")
    assert answer.outer.headers["X-Billing-Price"] == "5000 credits"
    token, approval = ({name: value} for name, value in manager.approval().items())
    for sealed_half, code in ((token, "approval_required"), (approval, "payer_required")):
        answer = session.headed(head(sealed_half), target).answer(in_clear(manager))
        assert (answer.status, answer.json()["code"]) == (402, code)
        assert answer.headers["x-billing-price"] == "5000 credits"
    assert not manager.app.requests and not manager.fees()


def test_compat_trusts_the_gateway_and_says_so(manager):
    session = Session(manager, "compat.test")
    answer = session.bare("/browse").answer(in_clear(manager))
    assert answer.outer.headers["X-Billing-Charged"] == "5000 credits"
    assert payers(manager) == ["payer"]
    for host, mode in (("localhost", "strict"), ("compat.test", "compat")):
        served = manager.request("GET", "/__privasys/manifest", host=host).json()
        assert served["sealed_billing"] == mode


# The sealed head.


def test_a_paid_call(manager, session):
    headers = [(b"X-Many", b"1"), (b"x-many", b"\xe9"), (b"X-Billing-Price", b"1 credits")]
    manager.app.script = lambda seen: seen.answer(headers=headers)
    said = head(manager.approval() | {"X-Note": "sealed \xe9", "X-Privasys-Sub": "owner"})
    answer = session.headed(said, "/browse?a=1").answer()
    [fee], [seen] = manager.fees(), manager.app.requests
    assert (answer.id, answer.status, answer.json()) == (said["id"], 200, {"ok": True})
    assert answer.headers == {
        "x-many": "1, \xe9",
        "content-length": "11",
        "cache-control": "private",
        "x-billing-charged": "5000 credits",
        "x-billing-call-id": fee["call_id"],
    }
    assert not [name for name in answer.outer.headers if name.startswith("X-Billing")]
    assert (seen.target, seen.header("x-note")) == ("/browse?a=1", "sealed \xe9")
    assert not {"authorization", "x-privasys-sub", "x-billing-approved"} & set(seen.names)


def test_nothing_outside_the_seal_spoils_a_charge(manager, session):
    outer = {
        "Range": "bytes=0-0",
        "Accept-Encoding": "br",
        "Idempotency-Key": "one for all",
        "X-HTTP-Method-Override": "DELETE",
        "Cookie": "account=other",
        "X-App-Auth": manager.token("other"),
        "X-Billing-Approved": "1 credits",
    }
    session.paid(host="other.example").answer()
    for _ in range(2):
        session.paid().answer(outer, host="localhost:@other.example")
    assert payers(manager) == ["payer"] * 3
    untouched, *meddled = (
        [h for h in s.lines if b"Call-Id" not in h[0]] for s in manager.app.requests
    )
    assert meddled == [untouched] * 2 and (b"Host", b"localhost") in untouched


@pytest.mark.parametrize(
    "said",
    [
        b"",
        b"[]",
        b'{"x":' + b"[" * 9000,
        head(id="c2hvcnQ"),
        head(exp="soon"),
        head({"x-note": 1}),
        head({"x-note": "a\r\nX-Privasys-Sub: owner"}),
        head({"x-note: a\r\nx": "b"}),
        head({"x-note": "\u010a"}),
        head({"": "a"}),
        head({"x-note": "a" * 16384}),
        head({f"x-{number}": "" for number in range(101)}),
    ],
    ids=range(12),
)
def test_a_malformed_head_gets_a_sealed_400(manager, session, said):
    if isinstance(said, dict) and isinstance(said["exp"], int):
        said["exp"] = int(time.time()) + 300
    answer = session.headed(said, "/free").answer()
    assert (answer.status, answer.json()["code"]) == (400, "bad_sealed_head")
    assert not manager.app.requests


def test_a_later_version_of_the_head_is_refused(manager, session):
    assert "only version known" in session.bare("/free?__sealed=3").answer().json()["error"]
    assert session.bare("/free&__sealed=3").answer().status == 200


@pytest.mark.parametrize("seconds", [-1, 700, 10**30])
def test_a_head_lives_at_most_ten_minutes(manager, session, seconds):
    said = head(manager.approval(), exp=int(time.time()) + seconds)
    answer = session.headed(said).answer()
    assert (answer.id, answer.status) == (said["id"], 400) and not manager.app.requests


def test_a_sealed_head_cannot_frame_a_second_request(manager, session):
    body = b"POST /browse HTTP/1.1\r\nHost: localhost\r\n\r\n"
    framing = {"content-length": "0", "transfer-encoding": "chunked", "upgrade": "h2c"}
    assert session.headed(head(framing), "/free", body).answer().status == 200
    assert [(seen.target, seen.body) for seen in manager.app.requests] == [("/free", body)]


def test_an_id_is_paid_once_across_sessions_and_workers(manager):
    said = head(manager.approval())
    requests = [Session(manager).headed(said) for _ in range(8)]
    answers = []
    threads = [threading.Thread(target=lambda r=r: answers.append(r.answer())) for r in requests]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert sorted(answer.status for answer in answers) == [200] + [409] * 7
    assert Session(manager).headed(said | {"exp": said["exp"] + 1}).answer().status == 409
    of_another = head(manager.approval(subject="other"), id=said["id"])
    assert Session(manager).headed(of_another).answer().status == 200
    assert payers(manager) == ["payer", "other"] and len(manager.app.requests) == 2


def test_a_plain_call_on_the_same_connection_owes_nothing_to_the_sealed_one(manager, session):
    with manager.connect() as sock:
        session.paid().answer(sock=sock)
        sock.sendall(encode_request("POST", "/browse", manager.approval()))
        assert read_response(sock).charged == "5000 credits"


# Answers.


@pytest.mark.parametrize("size", [0, 300_000, 5_000_000])
def test_bodies_of_any_size_cross_whole(manager, session, size):
    manager.app.script = lambda seen: seen.answer(body=seen.body)
    body = os.urandom(size)
    answer = session.paid(body=body).answer()
    assert answer.body == body and (len(answer.counters) == 1) == (size < 2**20)
    assert session.bare(body=body).answer().body == body
    assert len(manager.fees()) == 1


@pytest.mark.parametrize("status", [204, 302, 500])
def test_only_a_2xx_is_charged(manager, session, status):
    manager.app.script = lambda seen: seen.answer(status, b"")
    answer = session.paid().answer()
    assert (answer.status, answer.outer.status) == (status, 500 if status == 500 else 200)
    assert len(manager.fees()) == ("x-billing-charged" in answer.headers) == (status == 204)


def test_an_answer_that_breaks_off_while_it_is_held_is_a_sealed_502(manager, session):
    def script(seen):
        seen.send(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\npart")
        time.sleep(0.05)
        seen.close()

    manager.app.script = script
    answer = session.paid().answer()
    assert (answer.status, answer.body) == (502, b"upstream unavailable\n")
    assert "x-billing-charged" not in answer.headers and not manager.fees()


def test_a_stream_that_the_app_breaks_has_no_end_and_no_fee(manager, session):
    manager.app.script = lambda seen: (seen.start_stream(), seen.chunk(b"part"), seen.close())
    with contextlib.suppress(http.client.IncompleteRead, ConnectionError):
        assert session.paid().answer().status == 502  # if the break arrived with the head
    assert not manager.fees()


@pytest.mark.parametrize(
    ("start", "fees"),
    [(b"Content-Length: 100\r\n\r\npart", 0), (b"Transfer-Encoding: chunked\r\n\r\n", 1)],
    ids=["held", "streamed"],
)
def test_hanging_up_costs_a_fee_only_once_the_answer_has_begun(manager, session, start, fees):
    begun = threading.Event()

    def script(seen):
        seen.send(b"HTTP/1.1 200 OK\r\n" + start)
        begun.set()
        seen.wait_for_hang_up()

    manager.app.script = script
    with manager.connect() as sock:
        sock.sendall(session.paid().encoded())
        assert begun.wait(30) and (not fees or sock.recv(1))
    manager.settle_down()
    assert len(manager.fees()) == fees


# Vouchers.


def test_a_voucher_names_the_subject_but_gives_no_role(manager):
    session = Session(manager, encauth=voucher(manager, "owner"))
    assert session.opened["sub"] == "owner"
    assert session.bare("/account").answer().status == 200
    assert manager.app.requests[0].header("x-privasys-sub") == "owner"
    assert session.bare("/settings").answer().status == 403
    assert Session(manager).bare("/account").answer().status == 403


@pytest.mark.parametrize(("subject", "asserted"), [("payer", "payer"), ("other", None)])
def test_a_paid_call_is_never_made_in_another_name(manager, subject, asserted):
    Session(manager, encauth=voucher(manager, subject)).paid().answer()
    assert manager.app.requests[0].header("x-privasys-sub") == asserted
    assert payers(manager) == ["payer"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"issuer_key": new_key()}, "voucher-invalid"),
        ({"signing_wallet": new_key()}, "voucher-invalid"),
        ({"changes": {1: 2}}, "voucher-invalid"),
        ({"changes": {2: "a\r\nb"}}, "voucher-invalid"),
        ({"changes": {3: ""}}, "voucher-invalid"),
        ({"changes": {10: b"short"}}, "voucher-invalid"),
        ({"changes": {6: bytes(65), 4: bytes(32)}}, "enc-changed"),
        ({"changes": {4: bytes(32), 9: 0}}, "workload-changed"),
        ({"changes": {9: 0}}, "voucher-expired"),
        ({"changes": {8: 2**40}}, "voucher-expired"),
        (None, "voucher-invalid"),
    ],
)
def test_a_refused_voucher_gives_an_anonymous_session(manager, options, reason):
    response = bootstrap(manager, encauth=voucher(manager, **options) if options else [])
    assert (response.status, response.headers["X-Privasys-Reason"]) == (200, reason)
    assert response.json()["encauth_reject"] == reason and "sub" not in response.json()


def test_a_voucher_opens_six_sessions_a_minute_and_forgeries_do_not_count(manager):
    forged = voucher(manager, changes={3: "sid"}, issuer_key=new_key())
    genuine = voucher(manager, changes={3: "sid"})
    responses = [bootstrap(manager, encauth=each) for each in [forged] * 7 + [genuine] * 12]
    assert [response.status for response in responses[:13]] == [200] * 13
    assert "rate-limited" in [
        r.headers["X-Privasys-EncAuth-Reject"] for r in responses if r.status == 429
    ]


# Other protocols inside the seal.


def test_mcp(manager, session):
    params = {
        "name": "browse",
        "arguments": {},
        "_meta": {"tollhouse/billing-approved": "5000 credits"},
    }
    call = json.dumps(
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    ).encode()
    assert session.bare("/__privasys/mcp", call).answer(in_clear(manager)).status == 401
    said = head({"authorization": f"Bearer {manager.token()}"})
    first, again = (Session(manager).headed(said, "/__privasys/mcp", call).answer() for _ in "12")
    assert not first.json()["result"].get("isError") and again.json()["result"]["isError"]
    assert payers(manager) == ["payer"] and len(manager.app.requests) == 1


def test_wasm_takes_credentials_from_the_sealed_body_and_a_resend_is_not_charged(manager):
    credentials = {"app_auth": manager.token(), "billing_approved": "5000 credits"}
    call = "/rpc/shop/echo", json.dumps({"text": "a", **credentials}).encode()
    session = Session(manager, "wasm.test")
    for target in (call[0], "/api/v1/mcp/tools/echo"):
        assert session.bare(target, b'{"text":"a"}').answer(in_clear(manager)).status == 402
    for _ in range(2):
        answer = session.bare(*call).answer({"X-Billing-Approved": "1 credits"})
        assert answer.json()["billing_charged"] == 5000
    after_a_false_401 = Session(manager, "wasm.test")
    assert after_a_false_401.bare(*call).answer().status == 409
    assert len(manager.fees()) == 2
    assert after_a_false_401.bare(*call).answer().status == 200
    assert after_a_false_401.paid(call[0], b'{"text":"a"}').answer().status == 200


def test_an_api_key_has_one_cap_in_every_mode(manager):
    key = issue(manager, 15_000)
    approved = {"X-App-Auth": key.secret, "X-Billing-Approved": "5000 credits"}
    in_body = json.dumps({"text": "", "app_auth": key.secret, "billing_approved": "5000 credits"})
    vouched = Session(manager, encauth=voucher(manager))
    compat, wasm = Session(manager, "compat.test"), Session(manager, "wasm.test")
    try:
        assert vouched.bare("/browse").answer(approved).status == 402  # outside the seal
        for expected in (200, 402):
            assert vouched.paid(**key.bearer).answer().status == expected
            assert compat.bare("/browse").answer(approved).status == expected
            assert wasm.bare("/rpc/shop/echo", in_body.encode()).answer().status == expected
        assert [fee["api_key"] for fee in manager.fees()] == [key.id] * 3
        assert key.secret not in str(manager.app.requests)
    finally:
        manager.admin("DELETE", "/api/v1/balances")


# Last, since it kills the module's workers.


def test_no_nonce_is_used_twice_even_when_workers_die(manager, session):
    def stream(seen):
        seen.start_stream()
        seen.chunk(b"event")
        seen.chunk(b"")

    manager.app.script = stream
    counters = []
    for started in (4, 6):
        for _ in range(10):
            counters += session.headed(head(), "/free").answer().counters
        spent = session.bare()
        counters += spent.answer().counters
        for worker in manager.logged("worker_started")[-2:]:
            os.kill(worker["pid"], signal.SIGKILL)
        eventually(lambda started=started: len(manager.logged("worker_started")) == started)
        assert spent.send().body == b"replay\n"
    assert len(set(counters)) == len(counters) > 20
    assert len({counter >> 32 for counter in counters}) >= 2 and max(counters) < 2**53


def test_unfinished_envelopes_hold_bounded_memory_and_keep_nobody_out(deploy):
    manager = deploy(start=False)
    manager.config["apps"].append(manager.entry({}, "other", "other.test"))
    session = Session(manager.start())
    largest = replace(session.bare(), envelope=bytes(sealed.MAX_ENVELOPE_BYTES)).encoded()
    with unfinished(manager, largest, 8) as first:
        frozen = manager.admin("POST", "/api/v1/containers/other/freeze", {"frozen": True})
        assert frozen.status == 200
        with unfinished(manager, largest, 3) as second:
            assert len(first()) + len(second()) <= 8
            assert Session(manager).bare(body=bytes(500_000)).send().status == 200
