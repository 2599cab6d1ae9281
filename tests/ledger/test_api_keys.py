"""API keys: what the ledger issues, counts and tells the managers."""

import hashlib
import json
from pathlib import Path

import pytest

from tests.ledger.feeds import (
    ISSUER,
    MANAGER,
    NOW,
    OTHER_ISSUER,
    OTHER_MANAGER,
    event,
    settle,
    update_for,
)
from tests.support.platform import Platform
from tollhouse.ledger import (
    Ledger,
    LedgerError,
    LimitReached,
    NotFound,
    api_keys,
    key_figures,
    spendable,
)
from tollhouse.wire.balances import MAX_FIGURE, Copy, KeyFigure

DAY = 86_400


@pytest.fixture
def key(ledger):
    ledger.topup("payer", 1000)
    return ledger.create_api_key("payer", cap=100)[0].id


def left(ledger, key, manager=MANAGER):
    return update_for(ledger, manager).api_keys[key].left


def test_a_key_is_kept_as_a_hash_and_reaches_only_its_issuers_managers(ledger, location):
    ledger.register("notes", owner="owner", manager=OTHER_MANAGER, issuer=OTHER_ISSUER)
    ledger.topup("payer", 1)
    cursor = update_for(ledger).cursor
    made, secret = ledger.create_api_key("payer", cap=7, apps=["browser", "browser"])
    digest, expires = hashlib.sha256(secret.encode()).hexdigest(), NOW.timestamp() + 30 * DAY
    update = update_for(ledger, cursor=cursor)
    assert update.api_keys == {made.id: KeyFigure(digest, "payer", 7, expires, ["browser"])}
    assert update.last and update_for(ledger, cursor=update.cursor) is None
    elsewhere = Copy("v", OTHER_ISSUER, "first", 0, None, True, 0)
    assert ledger.next_update(OTHER_MANAGER, elsewhere).api_keys == {}
    if "://" not in location:
        stored = b"".join(path.read_bytes() for path in Path(location).parent.iterdir())
        assert digest.encode() in stored and secret[4:].encode() not in stored

    for _ in range(2):
        assert ledger.revoke_api_key(made.id, account="payer").state == "revoked"
    assert update_for(ledger, cursor=update.cursor).api_keys == {made.id: None}
    assert update_for(ledger).api_keys == {}


def test_only_its_own_account_sees_or_revokes_a_key(ledger, key):
    assert ledger.api_keys("owner") == []
    with pytest.raises(NotFound, match="no API key"):
        ledger.revoke_api_key(key, account="owner")
    assert ledger.api_keys("payer")[0].state == "active"


def test_the_cap_counts_parked_refunded_and_own_calls_once_each(ledger, key):
    ledger.register("own", owner="payer", manager=MANAGER, issuer=ISSUER)
    ledger.register("browser", owner="owner", manager=OTHER_MANAGER, issuer=ISSUER)
    paid, own = event(10, api_key=key), event(20, app="own", api_key=key)
    settle(ledger, paid, own, paid, event(500))
    ledger.refund(paid["call_id"])
    cursor = update_for(ledger).cursor
    settle(ledger, event(70, app="late", api_key=key))
    assert update_for(ledger, cursor=cursor).api_keys[key].left == 0
    assert left(ledger, key, OTHER_MANAGER) == 70
    ledger.register("late", owner="owner", manager=MANAGER, issuer=ISSUER)
    ledger.retry()
    assert (left(ledger, key), left(ledger, key, OTHER_MANAGER)) == (0, 0)
    assert [(each.state, each.spent) for each in ledger.api_keys("payer")] == [("exhausted", 100)]
    named = [line.api_key for line in ledger.statement("payer") if line.tool]
    assert named == [key, key, None, key]

    settle(ledger, *(event(MAX_FIGURE, app="own", api_key=key) for _ in range(1100)))
    assert left(ledger, key) == -MAX_FIGURE


def test_a_fee_naming_an_unknown_key_or_anothers_is_paid_by_its_caller(ledger, key):
    named = key, "key_" + "0" * 16
    settle(ledger, *(event(40, "guest", api_key=each) for each in named))
    settle(ledger, event(40, "guest", app="late", api_key=key))
    assert (ledger.balance("guest").balance, ledger.balance("payer").balance) == (-80, 1000)
    assert left(ledger, key) == 100


def test_a_revocation_does_not_wait_for_a_new_set_to_be_listed(ledger, key, monkeypatch):
    monkeypatch.setattr(key_figures, "PAGE", 2)
    ids = {key, *(ledger.create_api_key("payer", cap=1)[0].id for _ in range(6))}
    updates = [update_for(ledger)]
    ledger.revoke_api_key(min(ids), account=None)
    while not updates[-1].last:
        updates.append(update_for(ledger, cursor=updates[-1].cursor))
    assert updates[0].api_keys[min(ids)] and updates[1].api_keys[min(ids)] is None
    assert {each for update in updates for each in update.api_keys} == ids


def test_a_revocation_leads_a_new_set_that_begins_after_it(ledger, key, monkeypatch):
    cursor = update_for(ledger).cursor
    monkeypatch.setattr(spendable, "PAGE", 1)
    ledger.revoke_api_key(key, account="payer")
    ledger.set_default_overdraft(5)
    update = update_for(ledger, cursor=cursor)
    assert (update.first, update.last, update.api_keys) == (True, False, {key: None})


def test_neither_revoking_nor_expiry_lets_an_account_flood(ledger, location, key, monkeypatch):
    monkeypatch.setattr(api_keys, "MAX_LIVE", 2)
    monkeypatch.setattr(api_keys, "MAX_IN_A_DAY", 3)
    ledger.create_api_key("payer", cap=1, days=1)
    with pytest.raises(LimitReached, match="2 live"):
        ledger.create_api_key("payer", cap=1)
    ledger.revoke_api_key(key, account="payer")
    ledger.create_api_key("payer", cap=1, days=1)
    with pytest.raises(LimitReached, match="24 hours"):
        ledger.create_api_key("payer", cap=1)
    ledger.create_api_key("owner", cap=1)
    with Ledger(location, clock=lambda: NOW.timestamp() + DAY) as later:
        later.create_api_key("payer", cap=1)
        states = sorted(each.state for each in later.api_keys("payer"))
    assert states == ["active", "expired", "expired", "revoked"]
    assert sum(each.subject == "payer" for each in update_for(ledger).api_keys.values()) == 2


def test_bad_terms_make_no_key(ledger):
    for terms, message in [
        ({"cap": 0}, "the cap must"),
        ({"days": 0}, "from 1 to 366"),
        ({"days": 367}, "from 1 to 366"),
        ({"apps": []}, "list of 1 to 64"),
        ({"apps": "browser"}, "list of 1 to 64"),
        ({"apps": ["\0"]}, "NUL"),
        ({"apps": [letter * 1000 for letter in "abc"]}, "2048 bytes"),
        ({"name": "n" * 101}, "100 bytes"),
    ]:
        with pytest.raises(LedgerError, match=message):
            ledger.create_api_key("owner", **{"cap": 1} | terms)
    with pytest.raises(NotFound):
        ledger.create_api_key("stranger", cap=1)
    assert list(ledger.live_api_keys()) == []


def test_a_manager_holds_a_key_to_its_cap_across_a_restart_until_it_is_revoked(deploy, tmp_path):
    def call(secret):
        answer = manager.pay(headers=manager.approval() | {"Authorization": f"Bearer {secret}"})
        return 200 if answer.status == 200 else json.loads(answer.body)["reason"]

    with Ledger(tmp_path / "ledger.db") as ledger:
        platform = Platform(ledger, manager := deploy(workers=2))
        platform.fund(payer=100_000)
        capped, secret = ledger.create_api_key("payer", cap=15_000)
        leaked, other = ledger.create_api_key("payer", cap=15_000)
        assert call(secret) == "key_unknown"
        platform.pull()
        assert call(secret) == 200
        platform.pull()
        assert [call(secret) for _ in range(3)] == [200, 200, "key_exhausted"]
        manager.stop()
        manager.start()
        assert (call(secret), call(other)) == ("key_exhausted", 200)
        ledger.revoke_api_key(leaked.id, account="payer")
        platform.pull()
        assert (call(secret), call(other)) == ("key_exhausted", "key_unknown")
        named = [line.api_key for line in ledger.statement("payer") if line.kind == "fee"]
        assert named == [capped.id] * 3 + [leaked.id]
        assert (ledger.balance("payer").balance, ledger.audit().listed) == (80_000, [])
