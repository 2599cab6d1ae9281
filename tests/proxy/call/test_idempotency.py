"""A keyed call is dispatched and charged at most once."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.manager import eventually, tool

MIB = 1024 * 1024


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def manager_options(request):
    return {"workers": request.param}


@pytest.fixture
def key():
    return {"Idempotency-Key": secrets.token_hex(16)}


def counts(manager):
    return len(manager.app.requests), len(manager.fees())


@pytest.mark.parametrize("size", [2, 300_000])
def test_a_repeat_gets_the_first_answer(manager, key, size):
    cookies = [(b"Set-Cookie", b"a=1"), (b"Set-Cookie", b"b=2")]
    manager.app.script = lambda seen: seen.answer(201, secrets.token_bytes(size), cookies)
    first, *repeats = [manager.pay(headers=key, body=bytes(size)) for _ in range(4)]
    for repeat in repeats:
        assert (repeat.status, repeat.body) == (201, first.body)
        assert repeat.headers.items() == [*first.headers.items(), ("Idempotent-Replayed", "true")]
    assert counts(manager) == (1, 1)
    assert manager.app.requests[0].header("Idempotency-Key") is None


def test_repeats_at_once(manager, key):
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda _: manager.pay(headers=key), range(32)))
    assert {answer.status for answer in answers} <= {200, 409}
    assert counts(manager) == (1, 1)
    assert {a.headers["X-Billing-Call-Id"] for a in answers} == {manager.fees()[0]["call_id"]}


@pytest.mark.parametrize("size", [2, 300_000])
@pytest.mark.parametrize(
    "other", [{"body": b"x" * 300_000}, {"target": "/browse?a"}, {"method": "PUT"}], ids=range(3)
)
def test_another_request_under_the_key_is_refused(manager, key, other, size):
    request = {"headers": key, "body": bytes(size)}
    manager.pay(**request)
    assert manager.pay(**request | other).code == "idempotency_mismatch"
    assert counts(manager) == (1, 1)


def test_payers_do_not_share_keys(manager, key):
    manager.pay(headers=key)
    other = manager.pay(headers=key | manager.approval(subject="other"))
    assert (other.status, other.headers["Idempotent-Replayed"]) == (200, None)
    assert counts(manager) == (2, 2)


def test_a_refusal_or_a_complete_failure_frees_the_key(manager, key):
    assert manager.pay(headers=key, credits=1).status == 402
    manager.app.script = lambda seen: seen.answer(500)
    assert [manager.pay(headers=key).status for _ in range(3)] == [500] * 3
    manager.app.script = lambda seen: seen.answer()
    assert manager.pay(headers=key).status == 200
    assert counts(manager) == (4, 1)


def test_an_unknown_outcome_holds_the_key(manager, key):
    manager.app.script = lambda seen: seen.close()
    assert manager.pay(headers=key).status == 502
    repeat = manager.pay(headers=key)
    assert repeat.status == 409
    assert repeat.json()["call_id"] == manager.app.requests[0].header("X-Tollhouse-Call-Id")
    assert counts(manager) == (1, 0)


@pytest.mark.parametrize(("size", "status"), [(MIB, 200), (MIB + 1, 409)])
def test_only_an_answer_up_to_the_limit_is_kept(manager, key, size, status):
    manager.app.script = lambda seen: seen.answer(body=bytes(size))
    assert len(manager.pay(headers=key).body) == size
    assert manager.pay(headers=key).status == status
    assert counts(manager) == (1, 1)


def abandon(manager, key, size, status=200):
    """The caller leaves before the app answers."""
    left = threading.Event()
    manager.app.script = lambda seen: (left.wait(30), seen.answer(status, bytes(size)))
    before = len(manager.app.requests)
    with manager.begin(headers=key):
        eventually(lambda: len(manager.app.requests) > before)
    assert manager.pay(headers=key).code in ("idempotency_conflict", "billing_backlog")
    left.set()
    manager.settle_down()


@pytest.mark.parametrize(
    ("size", "status", "fees"), [(9, 200, 1), (MIB, 200, 1), (2 * MIB, 409, 0)]
)
def test_an_abandoned_call_runs_on_and_is_charged_only_if_kept(manager, key, size, status, fees):
    abandon(manager, key, size)
    assert counts(manager) == (1, fees)
    retry = manager.pay(headers=key)
    assert (retry.status, retry.charged) == (status, "5000 credits" if fees else None)
    assert counts(manager) == (1, fees)


def test_an_abandoned_call_that_fails_frees_its_key(manager, key):
    abandon(manager, key, 9, status=500)
    assert manager.pay(headers=key).status == 500
    assert counts(manager) == (2, 0)


def test_hanging_up_on_a_stream_still_cancels_it(manager, key):
    manager.app.script = lambda seen: (seen.start_stream(), seen.wait_for_hang_up())
    with manager.begin(headers=key) as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
    manager.settle_down()
    assert manager.pay(headers=key).status == 409
    assert counts(manager) == (1, 1)


def test_a_free_route_leaves_the_key_to_the_app(manager, key):
    for _ in range(2):
        manager.pay("/free", key)
    assert [s.header("Idempotency-Key") for s in manager.app.requests] == [*key.values()] * 2


def test_a_failed_connect_frees_the_key(deploy, key):
    manager = deploy()
    manager.app.stop()
    assert [manager.pay(headers=key).code for _ in range(2)] == ["app_unreachable"] * 2


def test_keys_outlive_a_crash_and_the_disk_reveals_neither_key_nor_answer(deploy, key):
    manager = deploy()
    manager.app.script = lambda seen: seen.answer(body=b"a confidential answer")
    manager.pay(headers=key)
    manager.fees()
    manager.app.script = lambda seen: seen.wait_for_hang_up()
    with manager.begin(headers={"Idempotency-Key": "in flight"}):
        eventually(lambda: len(manager.app.requests) == 2)
        manager.kill()
    on_disk = b"".join(path.read_bytes() for path in manager.state_dir.glob("fees.db*"))
    assert b"confidential" not in on_disk and key["Idempotency-Key"].encode() not in on_disk
    manager.start()
    assert manager.pay(headers=key).body == b"a confidential answer"
    assert manager.pay(headers={"Idempotency-Key": "in flight"}).status == 409
    assert counts(manager) == (2, 1)


def test_a_full_store_evicts_answers_but_no_key_and_nothing_owed(deploy):
    manager = deploy(limits={"stored_bytes": 25_000, "stored_keys": 6})
    keys = [{"Idempotency-Key": f"{number}"} for number in range(7)]
    abandon(manager, keys[0], 10_000)
    for key in keys[1:4]:
        manager.pay(headers=key)
    manager.fees()  # by which all three answers have reached the store
    assert [manager.pay(headers=key).status for key in keys[:4]] == [200, 409, 409, 200]
    abandon(manager, keys[4], 10_000)
    abandon(manager, keys[5], 10_000)
    assert [manager.pay(headers=key).status for key in keys[4:]] == [200, 409, 503]
    assert counts(manager) == (6, 5)


def test_a_key_expires(deploy, key):
    manager = deploy(limits={"stored_answer_seconds": 0.5})
    manager.pay(headers=key)
    eventually(lambda: not manager.pay(headers=key).headers["Idempotent-Replayed"])
    assert counts(manager) == (2, 2)


def test_an_answer_that_was_paid_for_can_always_be_collected(deploy, key):
    manager = deploy(fees={"capacity": 1})

    def collected():
        return manager.pay(headers=key).headers["Idempotent-Replayed"] == "true"

    abandon(manager, key, 9)
    assert manager.pay().code == "billing_backlog" and collected()
    manager.acknowledge_all()
    manager.admin("PUT", "/api/v1/blocked-payers", {"version": 1, "payers": ["payer"]})
    assert manager.pay().code == "payer_refused" and collected()

    manager.admin("PUT", "/api/v1/blocked-payers", {"version": 2, "payers": []})
    manager.config["apps"] = [manager.entry({"tools": [tool("browse", 9000)]})]
    manager.restart()
    assert manager.pay().code == "approval_mismatch" and collected()
    assert manager.pay(headers=key, credits=1).code == "approval_mismatch"
    assert counts(manager) == (1, 0)


def test_a_paid_answer_outlasts_a_freeze_and_a_reprice_to_free(deploy, key):
    manager = deploy()
    abandon(manager, key, 9)
    [fee] = manager.fees()
    eventually(lambda: [line for line in manager.logged("request") if "status" not in line])
    charged = [line for line in manager.logged("request") if "credits" in line]
    assert [(line["call_id"], line["credits"]) for line in charged] == [(fee["call_id"], 5000)]

    def replayed(answer):
        return answer.headers["Idempotent-Replayed"] and answer.body == bytes(9)

    freeze = "/api/v1/containers/browser/freeze"
    manager.admin("POST", freeze, {"frozen": True})
    assert replayed(manager.pay(headers=key))
    assert manager.pay(headers=key | manager.approval(subject="other")).code == "app_paused"
    manager.admin("POST", freeze, {"frozen": False})

    manager.config["apps"] = [manager.entry({"tools": [tool("browse")]})]
    manager.restart()
    unapproved = key | {"Authorization": f"Bearer {manager.token()}"}
    assert replayed(manager.pay(headers=key))
    assert replayed(manager.request("POST", "/browse", unapproved, b"{}"))
    assert counts(manager) == (1, 1)
    assert not replayed(manager.request("POST", "/browse", unapproved, b"another body"))
    assert manager.app.requests[-1].body == b"another body"
