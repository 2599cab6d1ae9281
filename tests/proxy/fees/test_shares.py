"""No payer or app can use up the stored keys or answers that another needs."""

import asyncio
import contextlib
import os
import random
import signal
import sqlite3

import pytest

import tollhouse
from tests.support.crowds import abandon, slow_when_asked, with_other_app
from tests.support.manager import encode_request, eventually, read_response
from tests.support.platform import Platform
from tollhouse.ledger import Ledger
from tollhouse.wire.keys import new_series, series_key


def keyed(manager, key, subject="payer", host="localhost", **more):
    headers = manager.approval(subject=subject) | {"Idempotency-Key": key} | more
    return manager.request("POST", "/browse", headers, b"{}", host)


def replayed(answer):
    return answer.headers["Idempotent-Replayed"] == "true"


def test_an_owners_abandoned_answers_evict_nobody_elses(deploy):
    manager = with_other_app(deploy, limits={"stored_bytes": 1_000_000})
    keyed(manager, "before", host="other.test")
    manager.app.script = lambda seen: (
        seen.start_stream(),
        seen.chunk(bytes(400_000)),
        seen.chunk(b""),
    )
    asking = manager.approval() | {"X-Billing-Receipt": "request"}
    stream = manager.request("POST", "/browse", asking, host="other.test")
    go_on = slow_when_asked(manager, size=99_000)
    for number in range(30):
        abandon(manager, manager.approval(subject="owner") | {"Idempotency-Key": number})
    go_on.set()
    manager.settle_down()
    assert sum(fee["caller_sub"] == "owner" for fee in manager.fees()) == 10

    for _ in ("before a restart", "after"):
        for host in ("other.test", "localhost"):
            keyed(manager, f"after {host}", host=host)
            assert replayed(keyed(manager, f"after {host}", host=host))
        assert replayed(keyed(manager, "before", host="other.test"))
        receipt = f"/__privasys/receipts/{stream.headers['X-Billing-Call-Id']}"
        assert manager.request("GET", receipt, manager.approval(), host="other.test").status == 200
        manager.restart()


def test_no_call_id_names_a_receipt_of_someone_whose_subject_ends_like_the_askers(manager):
    manager.app.script = lambda seen: seen.answer(body=bytes(300_000))
    owner = manager.approval(subject="alice bob")
    paid = manager.request("POST", "/browse", owner | {"X-Billing-Receipt": "request"})
    receipt = f"/__privasys/receipts/{paid.headers['X-Billing-Call-Id']}"
    assert manager.request("GET", receipt, owner).status == 200
    asked = manager.request("GET", f"{receipt}%20alice", manager.approval(subject="bob"))
    assert asked.status == 404


def test_large_abandoned_answers_are_charged_only_if_they_can_be_collected(deploy):
    manager = deploy(limits={"buffered_bytes": 3_000_000})
    go_on = slow_when_asked(manager, size=900_000)
    for number in range(24):
        abandon(manager, manager.approval() | {"Idempotency-Key": number})
    go_on.set()
    manager.settle_down()
    charged = {fee["call_id"] for fee in manager.fees()}
    retries = [
        manager.pay("/browse?slow", manager.approval() | {"Idempotency-Key": number})
        for number in range(24)
    ]
    assert {retry.status for retry in retries} <= {200, 409}
    collected = {retry.headers["X-Billing-Call-Id"] for retry in retries if retry.status == 200}
    assert charged and collected == charged and len(manager.fees()) == len(charged)


def test_a_payer_who_fills_the_table_of_keys_is_the_only_one_refused(deploy):
    manager = with_other_app(deploy, limits={"stored_keys": 30})
    assert [keyed(manager, n, "hog").status for n in range(32)] == [200] * 30 + [503] * 2
    assert manager.metric("tollhouse_share_full_total", share="stored_keys", action="refused") == 2
    assert eventually(lambda: manager.logged("share_full"))[0]["share"] == "stored_keys"
    manager.restart()
    for host in ("localhost", "other.test"):
        assert {keyed(manager, f"{host} {n}", host=host).status for n in range(10)} == {200}
    assert keyed(manager, "more", "hog").code == "too_many_keys"
    assert replayed(keyed(manager, 0, "hog"))


@pytest.mark.parametrize("workers", [1, 2])
async def test_our_client_never_fills_it(deploy, workers):
    manager = deploy(workers=workers, limits={"stored_keys": 8, "stored_bytes": 20_000})
    options = {"token": manager.token(), "ca": manager.ca, "allow_simulated": True}
    consent = tollhouse.Consent(max_price=5000)
    async with tollhouse.AsyncClient(manager.url, consent=consent, **options) as client:

        async def calls():
            return [await client.call("browse") for _ in range(60)]

        answers = [
            each for some in await asyncio.gather(*(calls() for _ in range(8))) for each in some
        ]
        assert {answer.status for answer in answers} == {200}
        repeats = [await client.call("browse", idempotency_key=a.idempotency_key) for a in answers]
    assert {(answer.status, answer.replayed) for answer in repeats} == {(200, True), (409, False)}
    assert len(manager.fees()) == len(manager.app.requests) == 480


@pytest.mark.parametrize("seed", range(3))
def test_no_key_of_a_series_is_ever_charged_twice(deploy, seed):
    chance, manager = random.Random(seed), deploy(workers=2, limits={"stored_bytes": 3000})
    series, sent, charged = [new_series(), new_series()], [], {}
    for step in range(150):
        status = chance.choice((200, 200, 200, 500))
        manager.app.script = lambda seen, status=status: seen.answer(status)
        if not sent or chance.random() < 0.5:
            sent.append(series_key(chance.choice(series), step // 4 + chance.randrange(2)))
            key = sent[-1]
        else:
            key = chance.choice(sent[-8:])
        answer = keyed(manager, key)
        assert answer.status in (200, 409, 422, 500)
        if answer.status == 200:
            call_id = answer.headers["X-Billing-Call-Id"]
            assert (
                replayed(answer) == (key in charged) and charged.setdefault(key, call_id) == call_id
            )
    assert sorted(fee["call_id"] for fee in manager.fees()) == sorted(charged.values())
    assert len(charged) > 20
    manager.stop()
    with contextlib.closing(sqlite3.connect(manager.state_dir / "fees.db")) as store:
        counted = "SELECT (SELECT count(*) FROM keys), (SELECT sum(size) FROM kept)"
        shares = dict(store.execute("SELECT name, sum(amount) FROM shares GROUP BY name"))
        assert store.execute(counted).fetchone() == (shares["keys"], shares["kept_bytes"])


def test_a_failed_call_frees_its_number_and_no_lower_one(manager):
    series = new_series()
    first, second = series_key(series, 0), series_key(series, 1)
    keyed(manager, first)
    manager.app.script = lambda seen: seen.answer(500)
    assert [keyed(manager, second).status for _ in range(2)] == [500, 500]
    manager.app.reset()
    assert replayed(keyed(manager, first)) and not replayed(keyed(manager, second))
    assert len(manager.fees()) == 2


def test_neither_a_strangers_refusal_nor_a_receipt_troubles_other_workers(deploy):
    manager = deploy(workers=2, fees={"capacity": 2}, limits={"drain_seconds": 0.1})
    one, other = (line["pid"] for line in manager.logged("worker_started"))
    slow_when_asked(manager)
    with contextlib.ExitStack() as stack:
        os.kill(one, signal.SIGSTOP)
        stack.enter_context(manager.begin("/browse?slow"))
        eventually(lambda: manager.app.requests)
        os.kill(other, signal.SIGSTOP)
        stack.callback(os.kill, other, signal.SIGCONT)
        os.kill(one, signal.SIGCONT)
        # A message to the stopped worker would never be answered.
        manager.app.script = lambda seen: (
            seen.start_stream(),
            seen.chunk(bytes(400_000)),
            seen.chunk(b""),
        )
        call_id = manager.pay(headers={"X-Billing-Receipt": "request"}).headers["X-Billing-Call-Id"]
        with manager.connect() as sock:
            sock.settimeout(15)
            for _ in range(100):
                sock.sendall(encode_request("POST", "/browse"))
                assert read_response(sock).code == "billing_backlog"
            sock.sendall(
                encode_request("GET", f"/__privasys/receipts/{call_id}", manager.approval())
            )
            assert read_response(sock).status == 200


def test_nor_does_a_repeat_by_a_payer_with_no_credit(deploy, tmp_path):
    manager = deploy(workers=2, limits={"stored_answer_bytes": 1, "drain_seconds": 0.1})
    with Ledger(tmp_path / "ledger.db") as ledger:
        Platform(ledger, manager).fund(payer=10_000)
    stopped = manager.logged("worker_started")[0]["pid"]
    series = new_series()
    keys = [series_key(series, number) for number in range(3)]
    os.kill(stopped, signal.SIGSTOP)
    try:
        assert [keyed(manager, key).status for key in keys] == [200, 200, 402]
        assert [keyed(manager, key).status for key in keys] == [409, 409, 402]
    finally:
        os.kill(stopped, signal.SIGCONT)
