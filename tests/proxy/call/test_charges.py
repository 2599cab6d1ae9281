"""What the manager says became of a key, held against the fees that it records."""

import json
import os
import random
import secrets
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import mcp
from tests.support.manager import children_of, encode_request, eventually, read_response, tool
from tests.support.metered import CHAT, FEE, RULE, answering, counts, price_of
from tollhouse.wire.keys import new_series, series_key

MANIFEST = {"tools": [tool("browse", 5000), CHAT]}
PATH = "/__privasys/charges"


@pytest.fixture(scope="module")
def module_manager(module_deploy):
    manager = module_deploy(start=False, manifest=MANIFEST, workers=2)
    manager.config["apps"].append(manager.entry(MANIFEST, "other", "other.test", app_id="cd" * 16))
    return manager.start()


@pytest.fixture(params=["ordinary", "in a series"])
def key(request):
    return secrets.token_hex() if request.param == "ordinary" else series_key(new_series(), 3)


def just_now(manager):
    store = manager.request("GET", "/__privasys/manifest").headers["X-Tollhouse-Store"]
    return {"store": store, "seconds_ago": 1}


def question(manager, key, sent=None, subject="payer", host="localhost"):
    body = json.dumps({"key": key, "sent": sent}).encode()
    return manager.request("POST", PATH, manager.approval(subject=subject), body, host)


def state(manager, key, sent=None, **who):
    return question(manager, key, sent, **who).json()["state"]


def pay(manager, key):
    return manager.pay(headers={"Idempotency-Key": key})


def begin(manager, key, finish):
    before = len(manager.app.requests)
    manager.app.script = lambda seen: (finish.wait(30), seen.answer())
    sock = manager.begin(headers={"Idempotency-Key": key})
    eventually(lambda: len(manager.app.requests) > before)
    return sock


def test_an_abandoned_call_is_running_and_then_charged(manager, key):
    begin(manager, key, finish := threading.Event()).close()
    assert {state(manager, key, just_now(manager)) for _ in range(6)} == {"running"}
    finish.set()
    eventually(lambda: state(manager, key) != "running")
    [fee] = manager.fees()
    said = {"state": "charged", "call_id": fee["call_id"], "credits": 5000}
    assert question(manager, key).json() == said
    assert pay(manager, key).headers["Idempotent-Replayed"] == "true"


def test_a_key_that_has_not_come_is_closed_before_it_is_said_not_to_be_charged(manager, key):
    assert [state(manager, key, just_now(manager)) for _ in range(2)] == ["not_charged"] * 2
    late = pay(manager, key)
    assert (late.status, late.code) == (409, "idempotency_closed")
    assert (manager.app.requests, manager.fees()) == ([], [])


@pytest.mark.parametrize("script", [lambda seen: seen.answer(500), lambda seen: seen.close()])
def test_a_failed_call_is_not_charged_and_cannot_then_run_again(manager, key, script):
    manager.app.script = script
    assert pay(manager, key).status >= 500
    assert state(manager, key, just_now(manager)) == "not_charged"
    manager.app.reset()
    assert (pay(manager, key).status, manager.fees()) == (409, [])


def test_without_proof_of_where_and_when_a_missing_key_is_unknown_and_stays_open(manager, key):
    sent = just_now(manager)
    for doubtful in (None, sent | {"store": "another"}, sent | {"seconds_ago": 43_200}):
        assert state(manager, key, doubtful) == "unknown"
    assert pay(manager, key).charged
    assert state(manager, key, sent | {"store": "another"}) == "charged"


def test_a_free_failure_here_says_nothing_of_an_attempt_elsewhere(manager, key):
    manager.app.script = lambda seen: seen.close()
    pay(manager, key)
    assert state(manager, key, just_now(manager) | {"store": "another"}) == "unknown"


def test_only_the_payer_learns_of_a_call_or_closes_a_key_and_only_at_its_app(manager, key):
    sent = just_now(manager)
    assert question(manager, key, sent, subject="stranger").json() == {"state": "not_charged"}
    assert pay(manager, key).charged
    assert question(manager, key, sent, host="other.test").json() == {"state": "unknown"}
    assert question(manager, key, sent, subject="stranger").json() == {"state": "not_charged"}
    nobody = manager.request("POST", PATH, body=json.dumps({"key": key}).encode())
    assert (nobody.status, nobody.code) == (403, "payer_required")


def test_a_key_is_the_same_with_space_around_it(manager, key):
    mcp.result_of(manager, meta=mcp.APPROVED | {"tollhouse/idempotency-key": f" {key} "})
    assert len(manager.fees()) == 1
    assert {state(manager, each, just_now(manager)) for each in (key, f" {key} ")} == {"charged"}


def test_a_key_that_is_sent_twice_is_refused(manager, key):
    twice = [*manager.approval().items(), *[("Idempotency-Key", key)] * 2]
    assert manager.request("POST", "/browse", twice, b"{}").code == "bad_idempotency_key"
    assert pay(manager, f"{key}, {key}").charged


def test_a_token_that_may_not_pay_closes_no_key(deploy):
    manager = deploy(auth={"pay_scope": "pay"})
    assert state(manager, "order-17", just_now(manager)) == "unknown"
    may_pay = mcp.bearer(manager, scope="pay")
    assert manager.pay(headers={"Idempotency-Key": "order-17", **may_pay}).charged


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b'{"key": ""}', 400),
        (b'{"key": "\xff"}', 400),
        (b'{"key": "a", "snet": null}', 400),
        (b'{"key": "a", "sent": {"store": "", "seconds_ago": -1}}', 400),
        (b" " * 5000, 413),
    ],
)
def test_a_bad_question_is_refused(manager, body, status):
    assert manager.request("POST", PATH, manager.approval(), body).status == status


@pytest.mark.parametrize("seed", range(2))
def test_whichever_wins_a_race_with_the_question_the_answer_holds(manager, seed):
    generator, sent = random.Random(seed), just_now(manager)
    said = {}
    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            key = generator.choice([secrets.token_hex(), series_key(new_series(), seed)])
            steps = [(pay, manager, key), (state, manager, key, sent)]
            generator.shuffle(steps)
            done = {step[0]: pool.submit(*step) for step in steps}
            said[done[state].result(), done[pay].result().status, state(manager, key, sent)] = key
    allowed = {
        ("not_charged", 409, "not_charged"),
        ("running", 200, "charged"),
        ("charged", 200, "charged"),
    }
    assert said.keys() <= allowed
    assert len(manager.fees()) == len(manager.app.requests)


def test_the_fee_outlasts_the_answer_until_the_series_moves_on(deploy):
    manager, series = deploy(manifest=MANIFEST, limits={"stored_answer_bytes": 1}), new_series()
    sent, first, second = just_now(manager), series_key(series, 0), series_key(series, 1)
    manager.app.script = answering()
    metered = {"Idempotency-Key": first, "X-Billing-Approved": price_of(RULE).text}
    assert manager.pay("/chat", metered).charged
    said = question(manager, first, sent).json()
    assert (said["state"], said["credits"], said["usage"]) == ("charged", FEE, counts(1))
    manager.app.script = lambda seen: seen.close()
    pay(manager, second)
    assert [state(manager, key, sent) for key in (first, second)] == ["unknown", "not_charged"]


def test_answers_hold_through_a_crash_but_not_the_loss_of_the_store(deploy):
    manager, finish = deploy(workers=2), threading.Event()
    sent = just_now(manager)
    assert pay(manager, "paid").charged and state(manager, "closed", sent) == "not_charged"
    assert state(manager, "paid") == "charged"
    with begin(manager, "its worker died", finish):
        for worker in children_of(manager.process.pid):
            os.kill(worker, signal.SIGKILL)
        eventually(lambda: manager.logged("worker_died"))
    assert state(manager, "its worker died", sent) == "not_charged"
    with begin(manager, "its manager died", finish):
        manager.kill()
    finish.set()
    manager.start()
    keys = "paid", "closed", "its manager died", "never came"
    assert [state(manager, key, sent) for key in keys] == ["charged", *["not_charged"] * 3]
    assert (pay(manager, "closed").code, len(manager.fees())) == ("idempotency_closed", 1)

    manager.stop()
    for file in manager.state_dir.glob("fees.db*"):
        file.unlink()
    manager.start()
    assert {state(manager, key, sent) for key in keys} == {"unknown"}


def test_an_expired_key_is_unknown_even_once_keys_last_longer(deploy):
    manager = deploy(limits={"stored_answer_seconds": 1})
    sent = just_now(manager)
    assert pay(manager, "paid").charged
    eventually(lambda: state(manager, "paid", sent) == "unknown")
    manager.config["limits"] = {}
    manager.restart()
    assert state(manager, "paid", sent) == "unknown"


def test_closing_keys_is_bounded_and_stops_neither_calls_nor_others_questions(deploy):
    manager = deploy(limits={"stored_keys": 250})
    sent, codes = just_now(manager), []
    with manager.connect() as sock:
        for subject in ("flooder", "accomplice", "third"):
            headers = manager.approval(subject=subject)
            for _ in range(2000):
                body = json.dumps({"key": secrets.token_hex(), "sent": sent}).encode()
                sock.sendall(encode_request("POST", PATH, headers, body))
                if code := read_response(sock).code:
                    codes.append(code)
                    break
    assert len(codes) == 3 and set(codes) <= {"rate_limited", "too_many_keys"}
    assert pay(manager, "a call").charged
    assert state(manager, "a question", sent) == "not_charged"
