"""Real managers with two workers, settled by a real ledger, as payers and owners meet them."""

import json
import os
import re
import shutil
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.ledger import crowds
from tests.ledger.feeds import OTHER_ISSUER, event, page_of
from tests.support import metered
from tests.support.issuer import RunningIssuer
from tests.support.manager import MANIFEST, encode_request, eventually, read_response, tool
from tests.support.platform import Platform
from tollhouse.ledger import Ledger, StorageError, spendable
from tollhouse.proxy.fees.schema import MIGRATIONS

PRICE = 5000
BALANCES = "/api/v1/balances"
TOP_UP = "https://shop.example/credit"


@pytest.fixture
def settled(deploy, tmp_path):
    with Ledger(tmp_path / "ledger.db") as ledger:
        yield lambda **options: Platform(ledger, deploy(**{"workers": 2} | options))


def call(manager, subject="payer", **headers):
    return manager.pay(headers=manager.approval(subject=subject) | headers)


def calls_until_refused(manager, subject="payer"):
    for count in range(50):
        if (answer := call(manager, subject)).status != 200:
            assert answer.code == "payer_refused"
            return count
    raise AssertionError("it was never refused")


def missing(manager, subject="payer"):
    return call(manager, subject).json()["missing"]


def test_a_manager_asks_for_credit_once_it_has_heard_and_counts_earlier_fees(settled):
    platform = settled()
    manager = platform.manager
    assert (call(manager, "stranger").status, manager.metric("tollhouse_prepaid")) == (200, 0)
    platform.ledger.topup("payer", 3 * PRICE)

    # A fee that the first figures lack.
    update = platform.ledger.next_update
    platform.ledger.next_update = lambda *args: (update(*args), call(manager))[0]
    platform.pull()
    assert (calls_until_refused(manager), manager.metric("tollhouse_prepaid")) == (2, 1)
    assert (missing(manager, "stranger"), missing(manager, "new")) == (2 * PRICE, PRICE)
    assert (len(manager.app.requests), manager.request("POST", "/free").status) == (4, 200)


def test_the_refusal_says_what_is_missing_and_where_to_top_up(settled):
    platform = settled(fees={"top_up_url": TOP_UP})
    platform.fund(payer=PRICE - 1200)
    refused = call(platform.manager)
    assert refused.json() == {
        "error": "payment required: the user's credit balance is exhausted, 1200 credits short"
        f" — top up at {TOP_UP}",
        "code": "payer_refused",
        "reason": "no_credit",
        "missing": 1200,
        "top_up_url": TOP_UP,
    }
    assert (refused.status, refused.headers["X-Privasys-Payer-Refused"]) == (402, "true")
    assert "X-Billing-Price" not in refused.headers
    assert not re.search(r"charges (\d+) credits", refused.json()["error"])
    asked = platform.manager.pay(method="HEAD", body=b"")
    assert asked.headers["X-Billing-Price"] == "5000 credits"

    platform.fund(payer=1200)
    assert calls_until_refused(platform.manager) == 1


def test_nobody_is_sent_to_a_shop_that_the_config_does_not_name(settled):
    platform = settled(workers=1)
    platform.pull()
    manager = platform.manager
    manager.admin("PUT", "/api/v1/blocked-payers", {"version": 9, "payers": ["listed"]})
    for payer in ("listed", "stranger"):
        refused = call(manager, payer)
        assert refused.code == "payer_refused" and b"http" not in refused.body


def test_a_prepaid_manager_waits_to_hear(settled):
    platform = settled(fees={"prepaid": True})
    manager = platform.manager
    waiting = call(manager)
    assert (waiting.status, waiting.code, manager.app.requests) == (503, "awaiting_balances", [])
    assert waiting.headers["Retry-After"] and manager.request("POST", "/free").status == 200
    platform.fund(payer=PRICE)
    assert calls_until_refused(manager) == 1

    manager.stop()
    (manager.state_dir / "fees.db").write_bytes(b"damaged" * 1000)
    assert call(manager.start()).code == "awaiting_balances"


def test_calls_in_flight_hold_their_price_and_a_failure_returns_it(settled):
    platform = settled()
    platform.fund(payer=5 * PRICE + 1)
    manager, go_on = platform.manager, threading.Event()
    manager.app.script = lambda seen: (go_on.wait(60), seen.answer(500))
    with ThreadPoolExecutor(20) as threads:
        answers = [threads.submit(call, manager) for _ in range(20)]
        eventually(lambda: sum(each.done() for each in answers) + len(manager.app.requests) == 20)
        go_on.set()
    assert sorted(each.result().status for each in answers) == [402] * 15 + [500] * 5
    manager.app.reset()
    unapproved = {"X-Billing-Approved": "1 credits"}
    assert {call(manager, **unapproved).code for _ in range(8)} == {"approval_mismatch"}
    assert calls_until_refused(manager) == 5


def test_a_dead_workers_credit_comes_back(settled):
    platform = settled()
    platform.fund(payer=4 * PRICE)
    manager = platform.manager
    manager.app.script = lambda seen: seen.wait_for_hang_up()
    held = [manager.begin() for _ in range(4)]
    eventually(lambda: len(manager.app.requests) == 4)
    for started in manager.logged("worker_started"):
        os.kill(started["pid"], signal.SIGKILL)
    eventually(lambda: len(manager.logged("worker_started")) == 4)
    manager.app.reset()
    assert calls_until_refused(manager) == 4
    for sock in held:
        sock.close()


def test_fees_count_until_a_figure_includes_them_whoever_acknowledges(settled):
    platform = settled()
    platform.fund(payer=6 * PRICE)
    manager = platform.manager
    call(manager), call(manager)
    feed = manager.feed()
    platform.ledger.settle(manager.management_url, page_of(*feed["api_fees"], epoch=feed["epoch"]))
    manager.acknowledge_all()
    call(manager)
    manager.fees()
    manager.kill()
    assert calls_until_refused(manager.start()) == 3
    platform.fund(payer=PRICE)
    assert calls_until_refused(manager) == 1


def test_figures_wait_for_fees_that_a_lost_puller_settled_and_left(settled):
    platform = settled(workers=1)
    platform.fund(payer=4 * PRICE)
    manager, ledger = platform.manager, platform.ledger
    update = ledger.next_update

    def overtaken(*arguments):
        ledger.next_update = update
        call(manager), call(manager)
        feed = manager.feed()
        ledger.settle(manager.management_url, page_of(*feed["api_fees"], epoch=feed["epoch"]))
        return update(*arguments)

    ledger.next_update = overtaken
    assert (platform.pull().duplicates, manager.fees()) == (2, [])
    assert calls_until_refused(manager) == 2


def test_a_slow_puller_cannot_bring_back_old_figures(settled):
    platform = settled()
    ledger, update = platform.ledger, platform.ledger.next_update
    platform.pull()
    mistake = ledger.topup("payer", 100 * PRICE).transaction

    def overtaken(*arguments):
        ledger.next_update = update
        old = update(*arguments)
        ledger.reverse(mistake)
        platform.pull()
        return old

    ledger.next_update = overtaken
    platform.pull()
    assert missing(platform.manager) == PRICE


def test_a_lowered_figure_reaches_every_worker_within_the_pull(settled):
    platform = settled()
    platform.fund(payer=1000 * PRICE)
    assert {call(platform.manager).status for _ in range(10)} == {200}
    platform.ledger.bill("payer", 989 * PRICE)
    platform.pull()
    assert calls_until_refused(platform.manager) == 1


def test_a_paid_answer_is_collected_with_no_credit(settled):
    platform = settled()
    platform.fund(payer=PRICE)
    manager, go_on = platform.manager, threading.Event()
    manager.app.script = lambda seen: (go_on.wait(60), seen.answer())
    key = {"Idempotency-Key": "last of my credit"}
    with manager.begin(headers=key) as first:
        eventually(lambda: manager.app.requests)
        assert call(manager, **key).code == "idempotency_conflict"
        assert call(manager, **{"Idempotency-Key": "another"}).code == "payer_refused"
        go_on.set()
        assert read_response(first).status == 200
    platform.pull()
    assert call(manager, **key).headers["Idempotent-Replayed"] == "true"
    assert (len(manager.app.requests), missing(manager)) == (1, PRICE)


def test_an_answer_kept_for_a_caller_who_left_uses_their_credit(settled):
    platform = settled()
    platform.fund(payer=PRICE)
    manager, go_on = platform.manager, threading.Event()
    manager.app.script = lambda seen: (go_on.wait(60), seen.answer())
    with manager.begin(headers={"Idempotency-Key": "left"}):
        eventually(lambda: manager.app.requests)
    eventually(manager.has_read_everything)
    go_on.set()
    eventually(manager.fees)
    assert missing(manager) == PRICE


def test_overdrafts_by_default_and_by_account(settled):
    platform = settled()
    manager, ledger = platform.manager, platform.ledger
    ledger.topup("funded", PRICE)
    ledger.set_overdraft("distrusted", 0)
    platform.pull()
    ledger.set_default_overdraft(2 * PRICE)
    platform.pull()
    payers = ("stranger", "funded", "distrusted")
    assert [calls_until_refused(manager, payer) for payer in payers] == [2, 3, 0]
    ledger.set_overdraft("distrusted", None)
    platform.pull()
    assert [calls_until_refused(manager, payer) for payer in payers] == [0, 0, 2]

    # None of that was funded, but for one call, so the owner has little to spend elsewhere.
    assert call(manager, "late").status == 200
    ledger.set_default_overdraft(0)
    assert (platform.pull().blocked, missing(manager, "late")) == (4, 2 * PRICE)
    assert (ledger.balance("owner").earnings, ledger.audit().listed) == (4250, [])


def two_apps(settled, manifest=MANIFEST):
    """The second, "search", is not registered."""
    platform = settled(manifest=manifest)
    manager = platform.manager
    manager.stop()
    manager.config["apps"].append(manager.entry(MANIFEST, "search", "search.localhost"))
    manager.start()

    def search(subject):
        headers = manager.approval(subject=subject)
        return manager.request("POST", "/browse", headers, b"{}", host="search.localhost")

    return platform, search


def test_an_owners_own_calls_hold_nothing_and_buy_nothing_elsewhere(settled):
    dearest = 2**53 - 1
    platform, search = two_apps(settled, {"tools": [tool("browse", dearest)]})
    platform.register("search", "rival")
    platform.fund(owner=PRICE)
    manager = platform.manager
    own = manager.approval(dearest, "owner")
    with manager.connect() as sock:  # more than 64 bits can add up
        for _ in range(1100):
            sock.sendall(encode_request("POST", "/browse", own, b"{}"))
            assert read_response(sock).status == 200
    assert [search("owner").status for _ in range(2)] == [200, 402]
    assert (platform.pull().settled, manager.fees()) == (1101, [])
    assert search("owner").json()["missing"] == PRICE

    platform.register("browser", "buyer", replace=True)
    platform.pull()
    assert manager.pay(headers=own).json()["missing"] == dearest


def test_parked_fees_count_until_they_settle_or_are_dismissed(settled):
    platform, search = two_apps(settled)
    manager, ledger = platform.manager, platform.ledger
    platform.fund(payer=3 * PRICE)
    assert [search("payer").status for _ in range(4)] == [200, 200, 200, 402]
    assert (platform.pull().parked, missing(manager)) == (3, PRICE)
    ledger.dismiss([1])
    platform.pull()
    assert calls_until_refused(manager) == 1
    platform.register("search", "rival")
    assert ledger.retry().settled == 2
    platform.fund(payer=1)
    assert (missing(manager), ledger.balance("payer").balance) == (PRICE - 1, 1)


def test_balances_are_for_subjects_of_the_managers_issuer(settled, caplog):
    platform = settled()
    manager, ledger = platform.manager, platform.ledger
    platform.register("browser", "owner", issuer=OTHER_ISSUER, replace=True)
    ledger.settle(manager.management_url, page_of(event(1, issuer=OTHER_ISSUER)))
    ours = f"{manager.issuer.url}#payer"
    platform.fund(payer=9 * PRICE, **{ours: 2 * PRICE})
    assert "no app is registered with its issuer" in caplog.text
    assert (missing(manager), missing(manager, "owner")) == (PRICE, PRICE)

    platform.register("browser", "owner", replace=True)
    platform.pull()
    assert [calls_until_refused(manager, who) for who in (ours, "owner", "payer")] == [0, 0, 2]

    # The figures that it has are no good for another issuer's subjects.
    platform.fund(**{ours: 9 * PRICE})
    manager.stop()
    manager.issuer.stop()
    manager.issuer = RunningIssuer()
    manager.config["auth"]["issuer"] = manager.issuer.url
    assert call(manager.start()).code == "awaiting_balances"
    platform.register("browser", "owner", replace=True)
    platform.pull()
    assert missing(manager) == PRICE


def test_a_restored_manager_counts_each_fee_once(settled):
    platform = settled()
    manager = platform.manager
    platform.fund(payer=10 * PRICE)
    call(manager), call(manager), call(manager)
    manager.stop()
    backup = shutil.copytree(manager.state_dir, manager.folder / "backup")
    call(manager.start()), call(manager)
    platform.pull()
    manager.stop()
    shutil.rmtree(manager.state_dir)
    backup.rename(manager.state_dir)
    call(manager.start())
    assert platform.pull(page_size=1).settled == 1
    assert calls_until_refused(manager) == 4


def test_a_restored_ledger_replaces_every_figure(deploy, tmp_path):
    manager, live, backup = deploy(), tmp_path / "live", tmp_path / "backup"
    with Ledger(live) as ledger:
        Platform(ledger, manager).fund(payer=PRICE)
    shutil.copy(live, backup)
    with Ledger(live) as ledger:
        Platform(ledger, manager).fund(payer=5 * PRICE, lost=PRICE)
    with Ledger(backup) as ledger:  # it gives out the same numbers, and more
        Platform(ledger, manager).fund(a=PRICE, b=PRICE, c=PRICE)
    assert [calls_until_refused(manager, who) for who in ("payer", "lost", "a", "c")] == [
        1,
        0,
        1,
        1,
    ]


def test_a_first_sync_goes_in_pages_resumes_and_refuses_nobody_early(
    settled, tmp_path, monkeypatch
):
    monkeypatch.setattr(spendable, "PAGE", 10)
    platform = settled(workers=1)
    manager, ledger, update = platform.manager, platform.ledger, platform.ledger.next_update
    crowds.open_accounts(tmp_path / "ledger.db", 95, 2 * PRICE)
    sent = []

    def watched(*arguments):
        sent.append(update(*arguments))
        if len(sent) == 4:
            raise StorageError("interrupted")
        return sent[-1]

    ledger.next_update = watched
    assert platform.puller().once()[0].error == "interrupted"
    assert call(manager, crowds.subject(0)).status == 200
    ledger.topup("late", PRICE)
    manager.restart()
    platform.pull()
    assert "late" in sent[4].spendable and max(len(each.spendable) for each in sent) <= 20
    assert [each.first for each in sent] == [True] + [False] * 10
    payers = (crowds.subject(0), crowds.subject(94), "late")
    assert [calls_until_refused(manager, payer) for payer in payers] == [1, 2, 1]


def test_an_upgraded_manager_keeps_its_fees_and_loses_its_old_blocks(settled):
    platform = settled(workers=1)
    manager = platform.manager
    call(manager)
    manager.admin("PUT", "/api/v1/blocked-payers", {"version": 7, "payers": ["payer"]})
    fees = manager.feed()
    manager.stop()
    (manager.state_dir / "fees.db").rename(later := manager.folder / "later.db")
    with closing(sqlite3.connect(manager.state_dir / "fees.db", isolation_level=None)) as store:
        store.executescript(f"{MIGRATIONS[0]} PRAGMA user_version = 1; ATTACH '{later}' AS later")
        kept = ("epoch", "blocked_payers", "clock")
        store.execute(f"REPLACE INTO state SELECT * FROM later.state WHERE name IN {kept}")
        store.execute("INSERT INTO backlog SELECT * FROM later.backlog")
        for fee in map(dict, fees["api_fees"]):
            row = fee.pop("seq"), fee["app"], json.dumps(fee)
            store.execute("INSERT INTO fees VALUES (?, ?, ?)", row)
    assert (manager.start().feed(), call(manager).code) == (fees, "payer_refused")
    platform.fund(payer=2 * PRICE)
    assert calls_until_refused(manager) == 1


def test_only_the_platform_sets_balances_and_a_manager_can_forget_them(settled):
    platform = settled()
    manager = platform.manager
    platform.pull()
    copy = manager.admin("GET", BALANCES, role="monitoring").json()
    update = {"version": copy["version"], "cursor": "mine", "settled": 0, "first": False}
    update |= {"last": True, "default_overdraft": 0, "owners": {}, "spendable": {"payer": PRICE}}
    assert manager.admin("PUT", BALANCES, update, token=manager.token("owner")).status == 401
    assert manager.admin("PUT", BALANCES, update, role="monitoring").status == 403
    assert manager.admin("DELETE", BALANCES, role="billing").status == 403
    for bad in (
        {"spendable": {"payer": 2**53}},
        {"spendable": {"payer": 0.5}},
        {"spendable": {"pay\0er": 1}},
        {"spendable": dict.fromkeys(map(str, range(10_001)), 1)},
        {"default_overdraft": -1},
        {"unknown": 1},
    ):
        assert manager.admin("PUT", BALANCES, update | bad).code == "bad_request"
    assert missing(manager) == PRICE
    assert [manager.admin("PUT", BALANCES, update).status for _ in range(2)] == [200, 409]
    assert calls_until_refused(manager) == 1

    assert manager.admin("DELETE", BALANCES).json()["cursor"] is None
    assert {call(manager).status for _ in range(4)} == {200}
    platform.pull()
    assert missing(manager) == 6 * PRICE


def test_a_metered_call_holds_its_maximum_and_frees_the_rest(settled):
    platform = settled(manifest={"tools": [metered.CHAT]})
    manager, approved = (
        platform.manager,
        {"X-Billing-Approved": metered.price_of(metered.RULE).text},
    )
    platform.fund(payer=50_000 + metered.FEE)
    manager.app.script = metered.streaming(go_on := threading.Event())
    with manager.begin("/chat", approved) as sock:
        eventually(lambda: manager.app.requests)
        assert manager.pay("/chat", approved).json()["missing"] == 50_000 - metered.FEE
        go_on.set()
        assert read_response(sock).status == 200
    manager.settle_down()
    assert manager.pay("/chat", approved).status == 200
    manager.settle_down()
    assert manager.pay("/chat", approved).json()["missing"] == metered.FEE
    platform.pull()
    assert platform.ledger.balance("payer").balance == 50_000 - metered.FEE
    assert list(platform.ledger.statement("payer"))[-1].usage == metered.counts(11)
