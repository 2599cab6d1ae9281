"""The matching of retries to calls, without sockets."""

import random

import pytest

from tollhouse.client.sdks.requests import BodyHash, SdkRequest
from tollhouse.client.sdks.retries import REMEMBER_SECONDS, Fate, History


def request(body, retries):
    return SdkRequest("POST", "/", [(b"X-Stainless-Retry-Count", b"%d" % retries)], body)


@pytest.mark.parametrize("seed", range(50))
def test_however_attempts_interleave_each_request_pays_for_one_call_of_its_own(seed):
    chance, history = random.Random(seed), History(lambda: 0)
    waiting = [(chance.choice([b"a", b"b"]), 0) for _ in range(12)]
    paid, delivered = [], []
    while waiting:
        body, retries = waiting.pop(chance.randrange(len(waiting)))
        attempt = request(body, retries)
        call = history.repeated_by(attempt)
        fate = chance.choice([Fate.LOST, Fate.SERVED] if call else list(Fate))
        if call is None:
            call = object()
            paid += [] if fate is Fate.FAILED else [call]
        history.end(call, attempt, fate)
        if fate is Fate.SERVED:
            delivered.append(call)
        else:
            waiting.append((body, retries + 1))
    assert len(paid) == 12 and set(delivered) == set(paid)


def test_calls_are_forgotten_in_time_but_never_while_they_run():
    now = 0
    history = History(lambda: now)
    history.begin("running", request(b"a", 0))
    history.end("lost", request(b"b", 0), Fate.LOST)
    now = REMEMBER_SECONDS + 1
    assert history.repeated_by(request(b"b", 1)) is None
    assert (len(history), history.repeated_by(request(b"a", 1))) == (1, "running")


def form_hash(boundary, parts, cut):
    body, hashed = (b"--" + boundary).join(parts), BodyHash(boundary)
    hashed.update(body[:cut])
    hashed.update(body[cut:])
    return hashed.finish()


def test_a_forms_hash_depends_on_its_parts_alone_wherever_it_is_split():
    parts = [b"", b"\r\none--\r\n", b"\r\n-two\r\n", b"--"]
    assert len({form_hash(b, parts, cut) for b in (b"x", b"longer") for cut in range(60)}) == 1
    assert form_hash(b"x", [b"ab", b"c"], 0) != form_hash(b"x", [b"a", b"bc"], 0)
