"""Whatever a gateway does, no fee is unapproved and no result is false. Both clients are tried."""

import json
import secrets
import threading
import time
from dataclasses import replace

import pytest

from tests.proxy.protocols.sealed.gateway import Answer
from tests.proxy.protocols.sealed.peer import frames_of
from tollhouse.attestation.certificates import new_key
from tollhouse.attestation.encoding import b64u
from tollhouse.attestation.sealed import channel as sealed

EXPIRED = Answer(401, {"content-type": "text/plain"}, b"unknown or expired session\n")


@pytest.fixture(scope="module")
def manager_options():
    return {"workers": 2, "cors": {"origins": ["*"]}}


def streaming(manager, gateway):
    """Has the app echo in a stream, which it ends only once the gateway has seen it begin."""
    begun = threading.Event()

    def script(seen):
        seen.start_stream()
        begun.wait(30)
        seen.chunk(seen.body)
        seen.chunk(b"")

    def forward(call):
        begun.clear()
        answer = gateway.forward(call)
        begun.set()
        return answer.whole()

    manager.app.script = script
    return forward


def with_headers(message, **headers):
    return replace(
        message, headers=message.headers | {k.replace("_", "-"): v for k, v in headers.items()}
    )


def credits(manager):
    return [fee["credits"] for fee in manager.fees()]


def test_it_learns_no_token_approval_argument_or_result(manager, gateway, connect):
    manager.app.script = lambda seen: seen.answer(body=b"the result")
    answers = []
    gateway.tamper = lambda call: answers.append(gateway.forward(call)) or answers[-1]
    token = manager.token()
    assert connect(token=token).call("browse", {"url": "the argument"}).text == "the result"
    for secret in (token, "credits", "the argument", "the result"):
        assert secret not in repr((gateway.seen, answers))


def test_it_injects_an_approval(manager, gateway, connect):
    forged = {"x_billing_approved": "5000 credits", "x_app_auth": manager.token()}
    gateway.tamper = lambda call: gateway.forward(with_headers(call, **forged))
    caller = connect(max_price=4999)
    assert caller.call("browse").error == "ConsentRefused"
    assert caller.fetch("POST", "/BROWSE/").error == "ConsentRefused"
    assert connect(token=None).call("browse").error == "PaymentRefused"
    assert not credits(manager) and not manager.app.requests


def test_it_turns_a_free_call_to_a_priced_route(manager, gateway, connect):
    gateway.tamper = lambda call: gateway.forward(replace(call, target="/browse?__sealed=2"))
    assert connect().call("free").error == "OutcomeUnknown"
    assert not manager.app.requests


def test_it_alters_a_price(manager, gateway, connect):
    gateway.tamper = lambda call: with_headers(gateway.forward(call), x_billing_price="1 credits")
    refused = connect(max_price=10).fetch("POST", "/BROWSE/")
    assert refused.error == "ConsentRefused" and "5000 credits" in refused.message

    said = {"x-billing-price": "1 credits", "x-tollhouse-refusal": "approval_mismatch"}
    gateway.tamper = lambda _: Answer(402, said, b'{"error": "this call charges 1 credits"}')
    assert connect().call("free").error == "OutcomeUnknown"
    assert not credits(manager)


def test_it_strips_a_charge(manager, gateway, connect):
    said = {
        "content-type": sealed.SINGLE_TYPE,
        "x-privasys-inner-status": "500",
        "x-billing-charged": "0 credits",
    }
    gateway.tamper = lambda call: Answer(500, said, gateway.forward(call).body)
    caller = connect()
    result = caller.call("browse")
    assert (result.status, result.charged, caller.spent) == (200, 5000, 5000)
    assert credits(manager) == [5000]


def test_it_replays_a_request(manager, gateway, connect):
    def tamper(call):
        first, *replays = (gateway.forward(call) for _ in range(6))
        assert {replay.status for replay in replays} == {401}
        return first

    gateway.tamper = tamper
    assert connect().call("browse").charged == 5000
    assert credits(manager) == [5000] and len(manager.app.requests) == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_it_swaps_answers(manager, gateway, connect, streamed):
    forward = streaming(manager, gateway) if streamed else gateway.forward
    answers = []
    gateway.tamper = lambda call: answers.append(forward(call)) or answers[0]
    caller = connect()
    assert caller.call("browse", {"question": 1}).status == 200
    assert caller.call("browse", {"question": 2}).error == "OutcomeUnknown"
    assert caller.spent == sum(credits(manager)) == 10_000


@pytest.mark.parametrize(
    "kept",
    [
        pytest.param(lambda own, _: own[:2], id="cut"),
        pytest.param(lambda own, _: [*own[:2], b""], id="cut, with a terminator"),
        pytest.param(lambda own, _: [own[0], *own[2:]], id="a frame dropped"),
        pytest.param(lambda own, _: [*own[:2], *own[1:]], id="a frame repeated"),
        pytest.param(lambda own, other: [own[0], other[1], *own[2:]], id="another's frame"),
        pytest.param(lambda own, _: [own[0], own[1][:-4] + b"edit", *own[2:]], id="altered"),
    ],
)
def test_it_cuts_or_edits_a_stream(manager, gateway, connect, kept):
    forward, streams = streaming(manager, gateway), []

    def tamper(call):
        answer = forward(call)
        streams.append(frames_of(answer.body))
        frames = kept(streams[1], streams[0]) if len(streams) == 2 else streams[-1]
        return replace(answer, body=b"".join(len(each).to_bytes(4) + each for each in frames))

    gateway.tamper = tamper
    caller = connect()
    assert caller.call("browse", {"question": 1}).text == '{"question":1}'
    edited = caller.call("browse", {"question": 2})
    assert edited.error == "OutcomeUnknown"
    gateway.tamper = gateway.forward
    retried = caller.call("browse", {"question": 2}, edited.key)
    assert (retried.text, retried.replayed) == ('{"question":2}', True)
    assert caller.spent == sum(credits(manager)) == 10_000


def test_it_fakes_a_401_after_delivery(manager, gateway, connect):
    def once(call):
        gateway.tamper = gateway.forward
        gateway.forward(call)
        return EXPIRED

    gateway.tamper = once
    caller = connect()
    doubted = caller.call("browse")
    assert doubted.error == "OutcomeUnknown" and "sealed_duplicate" in doubted.message
    assert caller.call("browse", key=doubted.key).replayed
    assert caller.spent == 5000 and credits(manager) == [5000]

    gateway.tamper = once
    assert caller.call("free").error == "OutcomeUnknown"  # it has no guard, so it is not resent
    assert [seen.target for seen in manager.app.requests] == ["/browse", "/free"]


def test_it_fakes_a_401_and_the_repeat_is_given_the_stored_answer(manager, gateway, connect):
    def tamper(call):
        gateway.tamper = gateway.forward
        gateway.forward(call)
        blocked = {"version": time.time_ns() // 1000, "payers": [payer]}
        assert manager.admin("PUT", "/api/v1/blocked-payers", blocked).status == 200
        return EXPIRED

    gateway.tamper, payer = tamper, f"payer-{secrets.token_hex(4)}"
    caller = connect(token=manager.token(payer))
    assert caller.call("browse").replayed
    assert caller.spent == sum(credits(manager)) == 5000


@pytest.mark.parametrize("status", [200, 500])
def test_it_fakes_a_401_and_delivers_the_first_copy_later(manager, gateway, connect, status):
    withheld = []
    gateway.tamper = lambda call: (
        gateway.forward(call) if withheld else withheld.append(call) or EXPIRED
    )
    manager.app.script = lambda seen: seen.answer(200 if manager.app.requests[1:] else status)
    result = connect().call("browse")
    assert gateway.forward(withheld[0]).status == 409
    assert (result.status, result.charged) == (status, sum(credits(manager)))
    assert len(manager.app.requests) == 1


def test_it_answers_everything_with_a_401(manager, gateway, connect):
    gateway.tamper = lambda call: gateway.forward(call) and EXPIRED
    caller = connect()
    assert caller.call("browse").error == "OutcomeUnknown"
    assert caller.spent == 5000 and credits(manager) == [5000]


def test_it_reflects_a_request_as_its_answer(manager, gateway, connect):
    gateway.tamper = lambda call: Answer(200, {"content-type": sealed.SINGLE_TYPE}, call.body)
    assert connect().call("free").error == "OutcomeUnknown"


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"enc_pub": b64u(sealed.point_of(new_key().public_key()))}, "SessionKeyChanged"),
        ({"session_id": b64u(bytes(16))}, "ConnectionFailed"),
        ({"session_id": "\r\n"}, "ConnectionFailed"),
        ({"session_id": None}, "ConnectionFailed"),
    ],
)
def test_it_edits_the_bootstrap(manager, gateway, connect, change, error):
    forward = gateway.forward

    def edited(call):
        answer = forward(call)
        if (call.method, call.target) == ("POST", sealed.BOOTSTRAP_PATH):
            answer.body = json.dumps(json.loads(answer.body) | change).encode()
        return answer

    gateway.forward = edited
    caller = connect()
    assert (caller.call("browse").error, caller.spent) == (error, 0)
    assert not manager.app.requests
