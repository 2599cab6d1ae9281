import json

import pytest

from tests.ledger.feeds import (
    ISSUER,
    MANAGER,
    OTHER_ISSUER,
    OTHER_MANAGER,
    event,
    page_of,
    settle,
)
from tollhouse.ledger import FeedError, Ledger, LedgerError, books, parking, read_page

MOST = 2**53 - 1


def reasons(ledger):
    return [each.reason for each in ledger.parked()]


def test_a_fee_is_split_85_to_15(ledger):
    ledger.topup("payer", 1_000_000)
    result = settle(ledger, event(5000))
    assert (result.settled, result.credits) == (1, 5000)
    assert ledger.balances().accounts == {"payer": 995_000, "owner": 4250}
    assert ledger.balances().platform == 750


def test_rounding_is_carried_per_owner_across_apps_pages_and_refunds(ledger):
    ledger.register("search", owner="owner", manager=MANAGER, issuer=ISSUER)
    ledger.topup("payer", 100)
    events = [event(1, app=("browser", "search")[n % 2]) for n in range(21)]
    for count, each in enumerate(events, 1):
        settle(ledger, each)
        assert ledger.balance("owner").earnings == count * 85 // 100
    for count, each in enumerate(events, 1):
        ledger.refund(each["call_id"])
        assert ledger.balance("owner").earnings == (21 - count) * 85 // 100
    assert ledger.balances().platform == 0


def test_an_owners_own_call_costs_nothing_and_is_remembered(ledger):
    own = event(payer="owner")
    assert (settle(ledger, own).settled, settle(ledger, own).duplicates) == (1, 1)
    assert (ledger.balances().accounts, ledger.balances().platform) == ({"owner": 0}, 0)
    ledger.register("browser", owner="buyer", manager=MANAGER, issuer=ISSUER, replace=True)
    assert settle(ledger, own).duplicates == 1
    with pytest.raises(LedgerError, match="owner's own"):
        ledger.refund(own["call_id"])


def test_a_call_id_settles_once_within_and_across_pages(ledger):
    fee = event()
    assert settle(ledger, fee, fee | {"seq": 10**9}).duplicates == 1
    assert ledger.settle(MANAGER, page_of(fee | {"seq": 1}, epoch="second")).duplicates == 1
    assert ledger.balance("payer").balance == -5000
    assert reasons(ledger) == []


def test_the_same_call_id_with_other_content_is_parked(ledger):
    fee = event()
    changes = {"credits": 1, "caller_sub": "other", "app": "x", "function": "x", "issuer": "x"}
    changes |= {"time": "2027-01-01T11:00:00Z", "image_digest": "sha256:00"}
    altered = [fee | {field: value} for field, value in changes.items()]
    settle(ledger, fee, *altered[:3])
    settle(ledger, *altered)
    assert reasons(ledger) == ["conflict"] * len(changes)
    assert ledger.retry().settled == 0
    assert ledger.balances().accounts == {"payer": -5000, "owner": 4250}


def test_an_account_named_platform_is_not_the_platform(ledger):
    ledger.register("search", owner="platform", manager=MANAGER, issuer=ISSUER)
    settle(ledger, event(1000, "platform"), event(100, app="search"))
    assert ledger.balances().accounts["platform"] == -1000 + 85
    assert ledger.balances().platform == 165


def test_a_manager_bills_only_for_its_own_apps_and_their_issuers(ledger):
    settle(ledger, event(), manager=OTHER_MANAGER)
    settle(ledger, event(issuer=OTHER_ISSUER), event(app="search"), event(1))
    assert reasons(ledger) == ["wrong_manager", "wrong_issuer", "unregistered_app"]
    assert ledger.balance("payer").balance == -1


def test_one_app_name_on_two_managers_is_two_apps(ledger):
    ledger.register("browser", owner="rival", manager=OTHER_MANAGER, issuer=ISSUER)
    settle(ledger, event(100))
    settle(ledger, event(1000), manager="HTTPS://Other.Example:443/")
    assert ledger.balances().accounts == {"payer": -1100, "owner": 85, "rival": 850}


def test_one_subject_at_two_issuers_is_two_accounts(ledger):
    ledger.register("search", owner="owner", manager=MANAGER, issuer=OTHER_ISSUER)
    foreign = {"app": "search", "issuer": OTHER_ISSUER}
    lookalike = f"{OTHER_ISSUER}#payer"
    events = [event(1), event(10, **foreign), event(100, "owner", **foreign)]
    events.append(event(1000, lookalike))
    settle(ledger, *events)
    assert ledger.balances().accounts == {
        "payer": -1,
        f"{OTHER_ISSUER}#payer": -10,
        f"{OTHER_ISSUER}#owner": -100,
        f"{ISSUER}#{lookalike}": -1000,
        "owner": 1111 * 85 // 100,
    }
    assert ledger.account_of(OTHER_ISSUER, "payer") == lookalike
    assert settle(ledger, *events).duplicates == 4
    with pytest.raises(LedgerError, match="accounts of its own"):
        ledger.register("x", owner="o", manager=MANAGER, issuer=OTHER_ISSUER, same_accounts=True)


def test_an_issuer_that_moved_can_keep_its_accounts(ledger):
    settle(ledger, event(1))
    moved = {"owner": "owner", "manager": MANAGER, "issuer": OTHER_ISSUER}
    ledger.register("browser", **moved, replace=True, same_accounts=True)
    assert not ledger.register("browser", **moved).qualified
    settle(ledger, event(1, issuer=OTHER_ISSUER))
    assert ledger.balance("payer").balance == -2
    assert {ledger.account_of(each, "payer") for each in (ISSUER, OTHER_ISSUER)} == {"payer"}


def test_a_mistyped_issuer_is_mended_by_replacing_and_retrying(location):
    with Ledger(location) as ledger:
        app = {"owner": "owner", "manager": MANAGER}
        ledger.register("browser", **app, issuer=ISSUER + "/")
        settle(ledger, event())
        with pytest.raises(LedgerError, match="already registered"):
            ledger.register("browser", **app, issuer=ISSUER)
        ledger.register("browser", **app, issuer=ISSUER, replace=True)
        assert ledger.retry().settled == 1
        assert ledger.balances().accounts == {"payer": -5000, "owner": 4250}
        named = [ledger.account_of(each, "payer") for each in (ISSUER, ISSUER + "/")]
        assert named == ["payer", f"{ISSUER}/#payer"]


def test_a_refund_falls_on_whoever_owned_the_app_at_the_time(ledger):
    settle(ledger, fee := event())
    ledger.register("browser", owner="buyer", manager=MANAGER, issuer=ISSUER, replace=True)
    settle(ledger, event(100))
    ledger.refund(fee["call_id"])
    assert ledger.balances().accounts == {"payer": -100, "owner": 0, "buyer": 85}


BAD_TEXTS = ["", " ", "a\0b", "\ud800", "\udc00\ud800", "x" * 1025, "é" * 600, 7, None, ["x"]]
BAD_FIELDS = {
    "credits": [0, -1, 1.5, 5000.0, "5000", True, None, 2**53, 2**64, 10**400, float("nan")],
    "call_id": ["", "AB" * 16, "ab" * 15, "ab" * 16 + "\n", "\ud800" * 32, 7, None],
    "seq": [0, -1, 2**63, "1", None],
    "time": ["today", "2027-01-01T10:00:00", "0001-01-01T00:00:00+14:00", "\ud800", 7],
    "caller_sub": BAD_TEXTS,
    "app": BAD_TEXTS,
    "function": BAD_TEXTS,
    "issuer": BAD_TEXTS[1:],
    "image_digest": BAD_TEXTS[1:],
}
MALFORMED = [event(**{field: bad}) for field, values in BAD_FIELDS.items() for bad in values]
MALFORMED += [None, 7, "text", [], {}, {"\ud800": "\0"}, event(function="x" * 2**20)]


def test_each_malformed_event_is_found_even_alone_among_sound_ones():
    for bad in MALFORMED:
        kinds = [type(each).__name__ for each in page_of(event(), bad).events]
        assert kinds == ["Fee", "Malformed"], ascii(bad)[:300]


def test_malformed_events_are_parked_whole_and_once_and_block_nothing(ledger):
    events = [event(1), *MALFORMED, event(1)]
    first, again = settle(ledger, *events), settle(ledger, *events)
    assert (first.settled, len(first.parked)) == (2, len(MALFORMED))
    assert (again.duplicates, again.parked) == (len(events), [])
    assert ledger.retry().parked == len(MALFORMED)
    parked = list(ledger.parked())
    assert {each.reason for each in parked} == {"malformed"}
    assert [json.loads(each.event) for each in parked[-7:]] == MALFORMED[-7:]
    assert "credits" in parked[0].detail
    assert ledger.balance("payer").balance == -2


@pytest.mark.parametrize(
    "raw",
    [
        b'"\xff\xfe"',
        b'"a\x00\nb"',
        b"9" * 9000,
        b"1e999",
        b'[{"]\\"":' * 5000 + b"1" + b"}]" * 5000,
    ],
    ids=range(5),
)
def test_bytes_that_strict_json_refuses_spoil_only_their_event(raw):
    body = json.dumps({"api_fees": [event(credits="?"), event()], "epoch": "first"}).encode()
    bad, good = read_page(body.replace(b'"?"', raw)).events
    assert bad.fault and bad.text.isascii() and good.credits == 5000


def test_a_number_too_long_to_read_does_not_pass_for_text():
    assert "caller_sub" in page_of(event(payer=10**200)).events[0].fault


@pytest.mark.parametrize(
    "body",
    [b"", b"<html>", b"[]", b'{"api_fees":[]}', b'{"api_fees":[],"epoch":"\\u0000"}', b"[" * 10**5],
    ids=range(6),
)
def test_an_answer_that_is_no_feed_is_an_error(body):
    with pytest.raises(FeedError):
        read_page(body)


def test_odd_but_sound_names_are_kept_exactly(ledger):
    names = ["Payer", "payer", " payer", "é", "e\u0301", "😀" * 256, "a\tb\n\\N", "'; --", "%s ?"]
    names += ["NULL", "{a,b}", "007"]
    for _ in range(2):
        settle(ledger, *(event(1, name, function=name) for name in names))
    assert ledger.balances().accounts == dict.fromkeys(names, -2) | {"owner": 20}


def test_absurd_fees_are_parked_before_anything_overflows(ledger):
    ledger.register("search", owner="rival", manager=MANAGER, issuer=ISSUER)
    result = settle(ledger, *(event(MOST) for _ in range(1100)), event(100, app="search"))
    assert (result.settled, set(reasons(ledger))) == (2, {"too_large"})
    assert ledger.balances().accounts == {
        "payer": -MOST - 100,
        "owner": MOST * 85 // 100,
        "rival": 85,
    }


def test_a_full_ledger_parks_fees_and_refuses_transfers(ledger, monkeypatch):
    monkeypatch.setattr(books, "MAX_VOLUME", 10_000)
    ledger.topup("payer", 6000)
    assert settle(ledger, event(3000), event(3000), event(1000)).credits == 4000
    assert reasons(ledger) == ["too_large"]
    with pytest.raises(LedgerError, match="full"):
        ledger.topup("payer", 1)


def test_parked_events_are_retried_once_and_kept(ledger, monkeypatch):
    monkeypatch.setattr(parking, "RETRY_BATCH", 2)
    events = [event(100, app="search") for _ in range(5)]
    settle(ledger, *events, event(app="search", issuer=OTHER_ISSUER))
    settle(ledger, event(app="search"), manager=OTHER_MANAGER)
    ledger.register("search", owner="owner", manager=MANAGER, issuer=ISSUER)
    redelivered = settle(ledger, events[0])
    assert (redelivered.settled, redelivered.incidents) == (1, [])
    assert ledger.retry([2]).settled == 1
    assert (ledger.retry().settled, ledger.retry().settled) == (4, 0)
    assert reasons(ledger) == ["wrong_issuer", "wrong_manager"]
    assert ledger.balance("payer").balance == -500
    assert ledger.dismiss([1, 6]) == 1
    states = [each.state for each in ledger.parked(everything=True)]
    assert states == ["settled"] * 5 + ["dismissed", "parked"]
    assert ledger.parked_count() == 1
    with pytest.raises(LedgerError, match="no parked event"):
        ledger.retry([7, 2**70])


def test_a_page_larger_than_one_statement_holds(ledger):
    events = [event(1, f"payer {n}") for n in range(5200)]
    assert settle(ledger, *events[100:]).settled == 5100
    result = settle(ledger, *events)
    assert (result.settled, result.duplicates) == (100, 5100)
