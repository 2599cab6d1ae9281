import itertools

import pytest

from tollhouse.manifest.price import Price
from tollhouse.proxy.rules.charge import KeyFate, Outcome, Stop, charge_for, cost_of_answer

NOBODY, CALLER, APP, MANAGER = Stop
FREED, HELD, REPLAYS, OWED = KeyFate
PRICE = Price(5000)

# fmt: off
TABLE = [
    # stop    reached status complete head  copied upload unread   credits key
    (NOBODY,  True,  200,  True,  True,  False, 0,    0,    5000, HELD),
    (NOBODY,  True,  299,  True,  True,  True,  0,    0,    5000, REPLAYS),
    (NOBODY,  True,  200,  True,  False, True,  0,    0,    5000, OWED),
    (NOBODY,  True,  200,  True,  False, False, 0,    0,    0,    HELD),
    (NOBODY,  True,  302,  True,  True,  True,  0,    0,    0,    FREED),
    (NOBODY,  True,  500,  True,  False, True,  0,    0,    0,    FREED),
    (CALLER,  True,  200,  False, True,  False, 0,    0,    5000, HELD),
    (CALLER,  True,  200,  True,  True,  True,  0,    0,    5000, REPLAYS),
    (CALLER,  True,  200,  True,  False, False, 0,    0,    0,    HELD),
    (CALLER,  True,  500,  False, True,  False, 0,    0,    0,    HELD),
    (APP,     False, 0,    False, False, False, 0,    0,    0,    FREED),
    (APP,     True,  0,    False, False, False, 9,    0,    0,    HELD),
    (APP,     True,  200,  False, True,  False, 0,    0,    0,    HELD),
    (APP,     True,  200,  False, True,  False, 0.01, 1.9,  0,    HELD),
    (APP,     True,  200,  False, True,  False, 0.1,  0,    5000, HELD),
    (APP,     True,  200,  False, True,  False, 0,    2,    5000, HELD),
    (APP,     True,  200,  False, False, False, 9,    9,    0,    HELD),
    (APP,     True,  500,  False, True,  False, 9,    9,    0,    HELD),
    (MANAGER, True,  200,  False, True,  False, 9,    9,    0,    HELD),
    (MANAGER, True,  200,  True,  True,  True,  0,    0,    0,    HELD),
    (MANAGER, False, 0,    False, False, False, 0,    0,    0,    FREED),
]
# fmt: on


def outcome_of(facts):
    made = Outcome()
    made.stop, made.reached, made.status, made.answer_complete, made.head_sent = facts[:5]
    made.copied, made.upload_wait_seconds, made.unread_seconds = facts[5:]
    return made


@pytest.mark.parametrize("row", TABLE)
def test_the_table(row):
    assert charge_for(PRICE, outcome_of(row[:-2])) == row[-2:]


def test_what_holds_for_every_outcome():
    either = (False, True)
    statuses = (0, 101, 200, 299, 300, 503)
    for facts in itertools.product(Stop, either, statuses, either, either, either, (0, 9), (0, 9)):
        outcome = outcome_of(facts)
        credits, fate = charge_for(PRICE, outcome)
        assert credits in (0, cost_of_answer(PRICE, outcome.status))
        if credits:
            assert 200 <= outcome.status < 300 and outcome.stop is not MANAGER
            assert outcome.head_sent or fate is OWED, "paid for, and never to be had"
            assert fate is not FREED, "a repeat would be charged again"
        if fate in (REPLAYS, OWED):
            assert credits and outcome.copied, "a repeat would get it for nothing"
