"""The keys that both clients make: a series goes on only when its last key needs no retry."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.proxy.protocols.sealed.gateway import Gateway
from tests.proxy.protocols.sealed.peer import pin_of
from tests.support.manager import eventually
from tollhouse import (
    BadRequest,
    Client,
    Consent,
    ConsentRefused,
    OutcomeUnknown,
    PaymentRefused,
    SealedClient,
)
from tollhouse.wire.keys import new_series, read_series, series_key


@pytest.fixture(params=["plain", "sealed"])
def client(request, manager, settings):
    if request.param == "plain":
        with Client(manager.url, **settings(manager)) as client:
            yield client
        return
    paying = {"token": manager.token(), "consent": Consent(max_price=5000)}
    with (
        Gateway(manager) as gateway,
        SealedClient(gateway.url, pin_of(manager), ca=gateway.ca, **paying) as client,
    ):
        yield client


def place(answer_or_error):
    return read_series(answer_or_error.idempotency_key.encode())


def test_calls_in_turn_use_one_series(manager, client):
    series, number = place(client.call("browse"))
    assert client.call("free").idempotency_key is None
    with client.stream("POST", "/browse") as streamed:
        assert b"".join(streamed) == b'{"ok":true}'
        assert streamed.read().body == b""
    last = client.call("browse")
    assert [number, place(streamed), place(last)] == [0, (series, 1), (series, 2)]
    assert len(manager.fees()) == 3


def test_a_series_whose_key_was_not_sent_goes_on_unchanged(client):
    series, _ = place(client.call("browse"))
    with pytest.raises(ConsentRefused):
        client.call("browse", consent=Consent(ask=lambda offer: False))
    with pytest.raises(BadRequest):
        client.call("browse", idempotency_key="a\nb")
    assert place(client.call("browse")) == (series, 1)


def failed(manager, client):
    manager.app.script = lambda seen: seen.answer(500)
    return client.call("browse")


def refused(manager, client):
    with pytest.raises(PaymentRefused) as caught:
        client.call("browse", headers={"Authorization": ""})
    return caught.value.response


def unread(manager, client):
    with client.stream("POST", "/browse") as answer:
        return answer


def too_long(manager, client):
    with pytest.raises(OutcomeUnknown) as caught:
        client.call("browse", max_bytes=1)
    return caught.value


def broken(manager, client):
    manager.app.script = lambda seen: (seen.start_stream(), seen.chunk(b"1"))
    with client.stream("POST", "/browse") as answer:
        manager.app.requests[-1].close()  # while the caller waits, so the socket is still open
        with pytest.raises(OutcomeUnknown) as caught:
            answer.read()
    return caught.value


def long_failure(manager, client):
    manager.app.script = lambda seen: seen.answer(500)
    return too_long(manager, client)


@pytest.mark.parametrize("ending", [failed, refused])
def test_a_whole_failure_goes_on_and_its_retry_runs_after_later_calls(manager, client, ending):
    series, _ = place(client.call("browse"))
    failure = ending(manager, client)
    manager.app.reset()
    assert place(client.call("browse")) == (series, 2)
    retry = client.call("browse", idempotency_key=failure.idempotency_key)
    assert (retry.status, place(retry), len(manager.fees())) == (200, (series, 3), 3)


def test_a_call_that_the_app_dropped_goes_on_and_is_never_run_again(manager, client):
    manager.app.script = lambda seen: seen.close()
    dropped = client.call("browse")
    assert dropped.refusal == "app_failed"
    manager.app.reset()
    assert place(client.call("browse")) == (place(dropped)[0], 1)
    assert client.call("browse", idempotency_key=dropped.idempotency_key).status == 409
    assert len(manager.app.requests) == len(manager.fees()) == 1


def test_a_series_that_another_has_overtaken_is_abandoned(manager, client):
    series, _ = place(client.call("browse"))
    client.call("browse", idempotency_key=series_key(series.decode(), 5))
    assert client.call("browse").refusal == "idempotency_conflict"
    other, number = place(client.call("browse"))
    assert (other != series, number) == (True, 0)


def test_failures_do_not_fill_the_table_of_keys(deploy, settings):
    manager = deploy(limits={"stored_keys": 2})
    manager.app.script = lambda seen: seen.answer(int(seen.body))
    statuses = [200, 404] * 10
    with Client(manager.url, **settings(manager)) as client:
        assert [client.request("POST", "/browse", json=n).status for n in statuses] == statuses
    assert len(manager.fees()) == 10


@pytest.mark.parametrize("ending", [unread, too_long, long_failure, broken])
def test_any_other_ending_abandons_the_series(manager, client, ending):
    series, _ = place(client.call("browse"))
    assert place(ending(manager, client)) == (series, 1)
    manager.app.reset()
    other, number = place(client.call("browse"))
    assert (other != series, number) == (True, 0)


def test_an_unknown_outcome_can_be_retried_after_later_calls(manager, client):
    finish = threading.Event()
    manager.app.script = lambda seen: (finish.wait(60), seen.answer(body=b"late"))
    with pytest.raises(OutcomeUnknown) as caught:
        client.call("browse", timeout=0.3)
    finish.set()
    eventually(manager.fees)
    later = [place(client.call("browse")) for _ in range(2)]
    retry = client.call("browse", idempotency_key=caught.value.idempotency_key)
    assert (retry.body, retry.replayed, len(manager.fees())) == (b"late", True, 3)
    assert later[0][0] != place(caught.value)[0]
    assert place(client.call("browse")) == (later[0][0], 2)


def test_a_users_key_is_never_continued(manager, client):
    key = series_key(theirs := new_series(), 0)
    assert client.call("browse", idempotency_key=key).idempotency_key == key
    manager.app.script = lambda seen: seen.answer(500)
    assert client.call("browse", idempotency_key="mine").idempotency_key == "mine"
    manager.app.reset()
    series, number = place(client.call("browse"))
    assert (series != theirs.encode(), number) == (True, 0)


def test_threads_never_share_a_number(manager, client):
    generator = random.Random(0)
    statuses = [generator.choice([200] * 9 + [500]) for _ in range(120)]
    manager.app.script = lambda seen: seen.answer(int(seen.body))
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda n: client.request("POST", "/browse", json=n), statuses))
    assert [answer.status for answer in answers] == statuses
    places = [place(answer) for answer in answers if answer.ok]
    assert len(set(places)) == len(places)
    assert len(dict(places)) <= 6
    assert len(manager.fees()) == statuses.count(200)
