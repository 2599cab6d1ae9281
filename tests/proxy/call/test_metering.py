"""What a metered call costs, however it is made and however it ends."""

import contextlib
import gzip
import http.client
import json
import re
import threading
import time

import pytest

from tests.support.manager import encode_request, eventually, read_response, tool
from tests.support.metered import (
    CHAT,
    FEE,
    JSON,
    REPORT,
    RULE,
    TOKEN,
    answering,
    breaking,
    counts,
    price_of,
    stalling,
    streaming,
)
from tollhouse.wire.sockets import reset_on_close

BY_BYTES = {
    "max": 10**7,
    "meters": [{"unit": f"{way}_bytes", "credits": 1} for way in ("request", "response")],
}
RULES = {"chat": RULE, "bytes": BY_BYTES, "flat": {"credits": 70, "failed_if": "/error"}}
TOOLS = [CHAT, tool("bytes", price=BY_BYTES), tool("flat", price=RULES["flat"])]
USAGE = "input_tokens=1000, output_tokens=2000, events=%d"


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}, "workers": 2}


def approval(manager, name="chat", **more):
    return manager.approval() | {"X-Billing-Approved": price_of(RULES[name]).text} | more


def pay(manager, name="chat", body=b"{}", query="", **headers):
    return manager.request("POST", f"/{name}{query}", approval(manager, name, **headers), body)


def charges(manager):
    manager.settle_down()
    return [(fee["credits"], fee.get("usage")) for fee in manager.fees()]


def read_until(sock, end, received=b""):
    while not re.search(end, received):
        piece = sock.recv(65536)
        assert piece, received
        received += piece
    return received


def test_only_the_whole_text_approves_it(manager):
    text = price_of(RULE).text
    for approved in ("", "100 credits", "50000 credits", "up to 50000 credits", text[:-1] + "x"):
        refused = pay(manager, **{"X-Billing-Approved": approved})
        assert (refused.status, refused.headers["X-Billing-Price"]) == (402, text)
        # Clients of flat prices take the number after this word, and approve it.
        assert not re.search(r"charges \d", refused.json()["error"])
    assert (manager.app.requests, charges(manager)) == ([], [])


def test_a_whole_answer_states_its_fee_in_the_head(manager):
    manager.app.script = answering()
    answer = pay(manager)
    assert (answer.charged, answer.headers["X-Billing-Usage"]) == (f"{FEE} credits", USAGE % 1)
    assert answer.json() == REPORT and charges(manager) == [(FEE, counts(1))]


def test_an_answer_of_a_stated_length_is_waited_for(manager):
    body = json.dumps({"text": "x" * 200_000, **REPORT}).encode()

    def script(seen):
        seen.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body))
        eventually(manager.has_read_everything)
        seen.send(body)

    manager.app.script = script
    assert pay(manager).charged == f"{FEE} credits"


def test_a_long_answer_is_read_as_it_passes(manager):
    document = {"vectors": [[0.125] * 1000] * 500, **REPORT}
    manager.app.script = answering(document)
    answer = pay(manager)
    assert (answer.json(), answer.charged) == (document, None)
    assert charges(manager) == [(FEE, counts(1))]


def test_a_stream_is_not_held_back_and_ends_with_its_fee(manager):
    manager.app.script = streaming(go_on := threading.Event())
    with manager.begin("/chat", approval(manager)) as sock:
        start = read_until(sock, re.escape(TOKEN * 10))
        go_on.set()
        end = read_until(sock, rb"\r\n0\r\n(.+\r\n)*\r\n")
    assert b"Trailer: X-Billing-Charged, X-Billing-Usage" in start and b"Charged:" not in start
    trailers = f"X-Billing-Charged: {FEE} credits\r\nX-Billing-Usage: {USAGE % 11}\r\n\r\n"
    assert end.endswith(trailers.encode()) and charges(manager) == [(FEE, counts(11))]


@pytest.mark.parametrize("version", ["1.1", "1.0"])
def test_hanging_up_costs_what_was_delivered_and_only_the_payer_can_ask(manager, version):
    manager.app.script = stalling(tokens=40)
    request = encode_request("POST", "/chat", approval(manager), b"{}")
    with manager.connect() as sock:
        sock.sendall(request.replace(b"1.1", version.encode(), 1))
        received = read_until(sock, re.escape(TOKEN * 40))
    usage = {"input_tokens": 0, "output_tokens": 0, "events": 40}
    assert charges(manager) == [(100 + 20, usage)]
    target = "/__privasys/charges/" + re.search(rb"Call-Id: (\w+)", received)[1].decode()
    asked = manager.request("GET", target, manager.approval())
    assert asked.json() == {"credits": 120, "usage": usage}
    for other in ({}, manager.approval(subject="other")):
        assert manager.request("GET", target, other).code == "no_charge"


def test_a_stream_that_the_app_breaks_is_free(manager):
    manager.app.script = breaking(go_on := threading.Event())
    with manager.begin("/chat", approval(manager)) as sock:
        read_until(sock, rb"completion_tokens.*\n\n\r\n")
        go_on.set()
        assert sock.recv(1) == b""
    assert charges(manager) == []


def test_no_report_passes_the_maximum(manager):
    manager.app.script = answering({"usage": {"completion_tokens": 10**30}})
    assert pay(manager).charged == "50000 credits"
    assert [credits for credits, _ in charges(manager)] == [50_000]


def test_the_app_cannot_state_the_fee(manager):
    forged = b"X-Billing-Charged: 9 credits\r\nX-Billing-Usage: events=9\r\n"
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n%b\r\n" % forged
    manager.app.script = lambda seen: seen.send(b"%b2\r\n{}\r\n0\r\n%b\r\n" % (head, forged))
    answer = pay(manager)
    assert answer.headers.get_all("X-Billing-Charged") == ["100 credits"]
    assert answer.headers.get_all("X-Billing-Usage") == [
        "input_tokens=0, output_tokens=0, events=1"
    ]


@pytest.mark.parametrize(("name", "fee"), [("chat", 100), ("flat", 70)])
def test_failed_if(manager, name, fee):
    for error, due in ((None, fee), (False, fee), ("", 0), (0, 0), ({"code": 1}, 0)):
        manager.app.script = answering({"error": error})
        assert pay(manager, name).charged == f"{due} credits"
    go_on = threading.Event()
    manager.app.script = streaming(go_on, last={"error": "context full"})
    with manager.begin(f"/{name}", approval(manager, name)) as sock:
        read_until(sock, rb"data:")
        go_on.set()
        read_until(sock, rb"X-Billing-Charged: 0 credits")
    assert [credits for credits, _ in charges(manager)] == [fee, fee]


def test_an_error_is_passed_on_and_free(manager):
    manager.app.script = lambda seen: seen.answer(400, json.dumps(REPORT).encode(), [JSON])
    answer = pay(manager)
    assert (answer.status, answer.json(), answer.charged, charges(manager)) == (
        400,
        REPORT,
        None,
        [],
    )


def test_no_encoding_hides_the_counts(manager):
    packed = gzip.compress(json.dumps(REPORT).encode())
    manager.app.script = lambda seen: seen.answer(200, packed, [(b"Content-Encoding", b"gzip")])
    answer = pay(manager, **{"accept-ENCODING": "gzip", "Accept_Encoding": "br"})
    assert (answer.status, answer.code, charges(manager)) == (502, "answer_encoded", [])
    asked = [line for line in manager.app.requests[0].lines if b"encoding" in line[0].lower()]
    assert asked == [(b"Accept-Encoding", b"identity")]
    for name in ("Content-Encoding", "Content_Encoding"):
        assert pay(manager, "bytes", packed, **{name: "gzip"}).status == 415


@pytest.mark.parametrize("size", [10, 500_000])
def test_bytes_are_counted_both_ways_and_in_the_query(manager, size):
    manager.app.script = lambda seen: seen.answer(body=seen.body * 2)
    assert len(pay(manager, "bytes", bytes(size), "?q=abc").body) == 2 * size
    usage = {"request_bytes": size + 5, "response_bytes": 2 * size}
    assert charges(manager) == [(3 * size + 5, usage)]


def test_a_fee_of_nothing_makes_no_event(manager):
    manager.app.script = lambda seen: seen.answer(body=b"")
    answer = pay(manager, "bytes", b"")
    assert answer.charged == "0 credits"
    assert charges(manager) == []


def test_a_repeat_of_a_stream_gets_its_fee_in_the_head_even_while_paused(manager):
    manager.app.script = streaming(go_on := threading.Event())
    keyed = approval(manager, **{"Idempotency-Key": "once"})
    with manager.begin("/chat", keyed) as sock:
        response = http.client.HTTPResponse(sock)
        response.begin()
        go_on.set()
        body = response.read()
    assert charges(manager) == [(FEE, counts(11))]
    for frozen in (True, False):
        assert (
            manager.admin("POST", "/api/v1/containers/browser/freeze", {"frozen": frozen}).status
            == 200
        )
        again = manager.request("POST", "/chat", keyed, b"{}")
        assert (again.body, again.charged, again.headers["Trailer"]) == (
            body,
            f"{FEE} credits",
            None,
        )
    assert len(manager.app.requests) == len(manager.fees()) == 1


def test_an_abandoned_keyed_call_pays_for_the_answer_that_is_kept(manager):
    left = threading.Event()
    manager.app.script = lambda seen: (left.wait(30), answering()(seen))
    keyed = approval(manager, **{"Idempotency-Key": "left"})
    with manager.begin("/chat", keyed):
        eventually(lambda: manager.app.requests)
    eventually(manager.has_read_everything)
    left.set()
    assert charges(manager) == [(FEE, counts(1))]
    with manager.begin("/chat", keyed) as sock:
        assert read_response(sock).charged == f"{FEE} credits"


def test_the_charge_of_an_abandoned_keyed_stream_can_be_asked_for(manager):
    left, go_on = threading.Event(), threading.Event()
    manager.app.script = lambda seen: (left.wait(30), streaming(go_on)(seen))
    keyed = approval(manager, **{"Idempotency-Key": "left a stream"})
    with manager.begin("/chat", keyed):
        eventually(lambda: manager.app.requests)
    eventually(manager.has_read_everything)
    left.set()
    call_id = manager.request("POST", "/chat", keyed, b"{}").json()["call_id"]
    time.sleep(0.3)  # for the manager to begin the stream
    go_on.set()
    assert [fee["credits"] for fee in eventually(manager.fees)] == [FEE]
    asked = manager.request("GET", f"/__privasys/charges/{call_id}", manager.approval())
    assert asked.json()["credits"] == FEE


def test_time_spent_on_reading_earlier_events_excuses_no_later_stall(manager):
    read_so_far, gave_up = threading.Event(), threading.Event()

    def script(seen):
        seen.start_stream()
        for _ in range(80):
            seen.chunk(b'data: {"pairs":[%b[]]}\n\n' % (b"[1]," * 10_000))
        seen.chunk(b"data: half\n\n")
        read_so_far.wait(60)
        time.sleep(0.7)  # which shows that it lives
        seen.sock.settimeout(2.5)
        with contextlib.suppress(TimeoutError):
            for _ in range(10_000):
                seen.chunk(b"data: %b\n\n" % (b"x" * 10_000))
        reset_on_close(seen.sock)
        seen.close()
        gave_up.set()

    manager.app.script = script
    with manager.begin("/chat", approval(manager)) as sock:
        tail = b""
        while b"half" not in tail:
            tail = tail[-8:] + sock.recv(65536)
        read_so_far.set()
        assert gave_up.wait(60)
        with contextlib.suppress(OSError):
            while sock.recv(65536):
                pass
    [(_, usage)] = charges(manager)
    assert usage["events"] > 80
