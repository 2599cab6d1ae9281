"""The fee store, against a list, under seeded sequences of calls, pulls, crashes and restarts."""

import json
import random
from datetime import UTC, datetime

import pytest

from tests.proxy.fees.stores import pulled
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.fees.ring import Ack
from tollhouse.proxy.fees.store import FeeStore

CAPACITY = 40
APPS = ("a", "b")
SUBJECTS = ("payer", 'quo"te\\', "é\U0001f600", "'; DROP TABLE fees; --")


async def open_store(path):
    store = FeeStore(path, CAPACITY, Limits(), "issuer")
    await store.open()
    recorders = [FeeRecorder(number, store, Limits()) for number in range(3)]
    for number, recorder in enumerate(recorders):
        store.join(number, recorder)
    return store, recorders


@pytest.mark.parametrize("seed", range(8))
async def test_the_store_agrees_with_a_simple_model(tmp_path, seed):
    chance = random.Random(seed)
    store, recorders = await open_store(tmp_path / "fees.db")
    owed, in_flight, seq_of, refusals = {}, [], {}, 0

    for step in range(900):
        roll = chance.random()
        if roll < 0.5:
            recorder, app = chance.choice(recorders), chance.choice(APPS)
            held = [fee.app for fee in owed.values()] + [name for _, name in in_flight]
            if held.count(app) < CAPACITY:
                await recorder.reserve(app)
                in_flight.append((recorder, app))
            else:
                refusals += 1
                with pytest.raises(Refusal):
                    await recorder.reserve(app)
        elif roll < 0.97 and in_flight:
            recorder, app = in_flight.pop(chance.randrange(len(in_flight)))
            if chance.random() < 0.2:
                recorder.release(app)
            else:
                payer, credits = chance.choice(SUBJECTS), chance.choice((1, 2**53 - 1))
                fee = Fee(app, "tool", f"{step}", payer, credits, datetime.now(UTC), "d", "i")
                owed[fee.call_id] = fee
                recorder.record(fee)
        elif roll >= 0.97:
            page = json.loads(await pulled(store, 1000))
            events = page["api_fees"]
            assert {e["call_id"]: (e["app"], e["caller_sub"], e["credits"]) for e in events} == {
                fee.call_id: (fee.app, fee.caller_sub, fee.credits) for fee in owed.values()
            }
            for event in events:
                assert seq_of.setdefault(event["call_id"], len(seq_of) + 1) == event["seq"]
            if events and chance.random() < 0.5:
                last = chance.randrange(min(15, len(events)))
                epoch = chance.choice((page["epoch"], page["epoch"], "stale"))
                named = chance.choice((None, events[last]["call_id"], "other"))
                await store.pull(Ack(events[last]["seq"], epoch, named), 0, 1)
                if epoch != "stale" and named != "other":
                    for event in events[: last + 1]:
                        del owed[event["call_id"]]
            if chance.random() < 0.2:
                assert await store.close() == 0
                in_flight.clear()
                store, recorders = await open_store(tmp_path / "fees.db")

    await store.collect()
    await store.close()
    assert refusals, "the ring never filled"
