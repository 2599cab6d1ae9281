import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.ledger.feeds import (
    ISSUER,
    MANAGER,
    OTHER_MANAGER,
    MockManager,
    event,
    page_of,
    settle,
    unreachable,
)
from tests.support.manager import eventually
from tollhouse.ledger import Ledger, Puller, StorageError, blocking, feed, settlement
from tollhouse.ledger.puller import backoff


@pytest.fixture
def manager():
    return MockManager()


def pull(ledger, manager, **options):
    return Puller(ledger, [MANAGER], lambda _: manager, **options).once()[0]


def fees(count, credits=1):
    return [event(credits) for _ in range(count)]


def kinds(ledger):
    return [(each.kind, each.missing) for each in ledger.incidents()]


@contextmanager
def running(puller):
    stop = threading.Event()
    with ThreadPoolExecutor() as threads:
        finished = threads.submit(puller.run, stop, 0.01)
        try:
            yield
        finally:
            stop.set()
        finished.result()


def test_each_page_is_committed_before_it_is_acknowledged(ledger, location, manager, caplog):
    caplog.set_level(logging.INFO, "tollhouse.ledger")
    manager.add(*(events := fees(25)))
    committed = []
    with Ledger(location) as observer:
        manager.before = lambda _, query: "ack" in query and committed.append(observer.audit().fees)
        result = pull(ledger, manager, page_size=10)
    assert (result.settled, result.error, manager.events, kinds(ledger)) == (25, None, [], [])
    assert committed == [10, 20, 25]
    assert [(query.get("ack"), query.get("ack_id")) for query in manager.queries] == [
        (None, None),
        *((str(seq), events[seq - 1]["call_id"]) for seq in committed),
    ]
    assert "10 events at" in caplog.messages[0] and "caught up" in caplog.messages[-1]


def test_a_page_that_fails_to_commit_leaves_no_trace_and_stays(ledger, manager, monkeypatch):
    manager.add(*fees(3), event(app="search"))
    with monkeypatch.context() as patch:
        # The last write of a page breaks a constraint.
        patch.setattr(
            "tollhouse.ledger.continuity.follow",
            lambda session, *_: session.append(
                settlement.accounts, [(1, "owner", 0, 0, 0, 0, 0, 0, 0)]
            ),
        )
        assert "unique" in pull(ledger, manager).error.lower()
        with pytest.raises(StorageError):
            settle(ledger, event())
    assert (len(manager.events), ledger.audit().fees, ledger.parked_count()) == (4, 0, 0)
    assert pull(ledger, manager).settled == 3


def test_malformed_events_never_block_the_feed(ledger, manager):
    bad = [event(call_id="\ud800"), event(call_id=None), event(-1)]
    manager.add(*bad, event(1), *bad)
    result = pull(ledger, manager, page_size=2)
    assert (result.settled, result.parked, result.error, manager.events) == (1, 6, None, [])
    manager.add(event(1), *bad)
    assert (pull(ledger, manager).parked, manager.events, kinds(ledger)) == (3, [], [])


def test_an_oversized_page_is_pulled_in_smaller_ones(ledger, manager, monkeypatch):
    monkeypatch.setattr(feed, "MAX_PAGE_BYTES", 5000)
    manager.add(*fees(30))
    assert pull(ledger, manager).settled == 30
    manager.add(event(function="x" * 5000))
    assert "smallest page" in pull(ledger, manager).error


def test_a_manager_that_ignores_acknowledgements_is_an_error_not_a_loop(ledger, manager):
    manager.add(*fees(3))
    honest = manager.pull
    manager.pull = lambda query: honest({"limit": query["limit"]})
    assert "does not advance" in pull(ledger, manager, page_size=2).error


def test_a_new_epoch_starts_again_from_seq_1(ledger, manager):
    manager.add(*fees(3))
    pull(ledger, manager)
    manager.new_epoch()
    pull(ledger, manager)
    manager.add(*fees(2))
    assert pull(ledger, manager).settled == 2
    assert kinds(ledger) == [("new_epoch", 0)]


def test_a_restored_manager_reuses_seqs_and_loses_no_new_fee(ledger, manager):
    manager.add(*fees(2))
    snapshot = manager.snapshot()
    manager.add(*fees(3))
    pull(ledger, manager)
    manager.restore(snapshot)
    manager.add(*fees(2))
    result = pull(ledger, manager)
    assert (result.duplicates, result.settled) == (2, 2)
    manager.add(*fees(3))
    pull(ledger, manager)
    assert (ledger.balance("payer").balance, kinds(ledger)) == (-10, [("restored", 0)])


def test_a_restore_between_pull_and_acknowledgement_drops_nothing(ledger, manager):
    snapshot = manager.snapshot()
    manager.add(*fees(3))

    def restore(_, query):
        if "ack" in query and len(manager.queries) == 1:
            manager.restore(snapshot)
            manager.add(*fees(4))

    manager.before = restore
    assert pull(ledger, manager).settled + pull(ledger, manager).settled == 7


def test_a_gap_is_reported_once_and_the_feed_goes_on(ledger, manager, caplog):
    manager.add(*fees(2))
    pull(ledger, manager)
    manager.add(*fees(10))
    del manager.events[:3], manager.events[2]
    assert pull(ledger, manager).missing == 4
    assert "4 fees from seq 3 on never reached" in caplog.text
    manager.add(*fees(1))
    assert (pull(ledger, manager).settled, kinds(ledger)) == (1, [("gap", 4)])


def test_a_slower_pullers_old_page_is_no_incident(ledger, manager):
    manager.add(*fees(2))
    old = page_of(*manager.events, epoch=manager.epoch)
    manager.add(*fees(2))
    pull(ledger, manager)
    assert ledger.settle(MANAGER, old).duplicates == 2
    manager.add(*fees(1))
    assert (pull(ledger, manager).settled, kinds(ledger)) == (1, [])


def test_the_go_runtimes_feed_settles(ledger, caplog):
    manager = MockManager(plain=True)
    manager.add(*fees(30, 100), event(100, payer_app="agent", payer_ledger="team"))
    manager.add({key: value for key, value in event().items() if key != "caller_sub"})
    puller = Puller(ledger, [MANAGER], lambda _: manager, page_size=10)
    puller.once()
    [result] = puller.once()
    assert (result.settled, result.parked, result.error, manager.events) == (31, 1, None, [])
    assert caplog.text.count("cannot block payers") == 1
    assert [(str(row.day), row.fees) for row in ledger.earnings()] == [("2027-01-02", 3100)]


def test_a_payer_is_blocked_until_a_top_up_even_by_a_restored_manager(ledger, manager):
    ledger.topup("payer", 100)
    manager.add(event(100))
    pull(ledger, manager)
    assert manager.blocked == {"version": 1, "payers": [], "owners": {"browser": "owner"}}
    snapshot = manager.snapshot()
    manager.add(event(1))
    assert pull(ledger, manager).blocked == 1
    manager.restore(snapshot)
    pull(ledger, manager)
    assert (manager.blocked["version"], manager.blocked["payers"]) == (2, ["payer"])
    ledger.topup("payer", 1)
    pull(ledger, manager)
    assert (manager.blocked["version"], manager.blocked["payers"]) == (3, [])


def test_a_slow_puller_cannot_bring_back_an_old_list(ledger, manager):
    manager.add(event())

    def overtake(method, _):
        if method == "PUT":
            manager.before = lambda *_: None
            ledger.topup("payer", 5000)
            pull(ledger, manager)

    manager.before = overtake
    assert (pull(ledger, manager).error, manager.blocked["payers"]) == (None, [])


def test_a_restored_ledger_overtakes_the_managers_version_and_reports_its_loss(tmp_path, manager):
    with Ledger(tmp_path / "live") as ledger:
        ledger.register("browser", owner="owner", manager=MANAGER, issuer=ISSUER)
        pull(ledger, manager)
    shutil.copy(tmp_path / "live", tmp_path / "backup")
    with Ledger(tmp_path / "live") as ledger:
        for payer in "abc":
            manager.add(event(payer=payer))
            pull(ledger, manager)
    with Ledger(tmp_path / "backup") as ledger:
        manager.add(event(payer="d"))
        assert pull(ledger, manager).missing == 3
    assert (manager.blocked["version"], manager.blocked["payers"]) == (5, ["d"])


def test_a_list_that_is_refused_holds_up_no_fee_and_no_other_manager(ledger, manager):
    manager.add(*fees(5))
    manager.blocked["version"] = 2**63 - 1
    result = pull(ledger, manager, page_size=2)
    assert (result.settled, manager.events) == (5, [])
    assert "highest possible version" in result.error
    assert ledger.blocklist(OTHER_MANAGER).version == 1


def test_a_manager_reached_by_an_unregistered_url_keeps_its_list(ledger, manager, caplog):
    manager.add(event())
    pull(ledger, manager)
    manager.add(event())
    [result] = Puller(ledger, ["https://alias.example"], lambda _: manager).once()
    assert (result.parked, manager.blocked["payers"]) == (1, ["payer"])
    assert "no app is registered under this URL" in caplog.text


def test_a_list_too_long_keeps_the_largest_debtors(ledger, manager, monkeypatch, caplog):
    monkeypatch.setattr(blocking, "MAX_PAYER_BYTES", 8)
    manager.add(event(1, "a"), event(3, "b"), event(2, "c"))
    pull(ledger, manager)
    assert manager.blocked["payers"] == ["b", "c"] and "too many payers" in caplog.text


def test_a_debt_at_one_manager_blocks_the_payer_at_all(ledger):
    ledger.register("browser", owner="rival", manager=OTHER_MANAGER, issuer=ISSUER)
    quick, slow = MockManager(), MockManager()
    slow.add(event())
    slow.before = lambda *_: eventually(lambda: quick.blocked["version"])
    Puller(ledger, [MANAGER, OTHER_MANAGER], {MANAGER: quick, OTHER_MANAGER: slow}.get).once()
    assert quick.blocked["payers"] == slow.blocked["payers"] == ["payer"]


def test_a_manager_that_hangs_or_is_down_delays_no_other(ledger, manager):
    ledger.register("browser", owner="rival", manager=OTHER_MANAGER, issuer=ISSUER)
    troubled, released = MockManager(), threading.Event()
    troubled.add(event(7))
    troubled.before = lambda *_: released.wait(60) and unreachable()
    managers = {OTHER_MANAGER: troubled, MANAGER: manager}
    puller = Puller(ledger, managers, managers.get)

    def metric(name, url, **labels):
        value = puller.metrics.registry.get_sample_value
        return value(f"tollhouse_ledger_{name}", {"manager": url} | labels)

    with running(puller):
        manager.add(*fees(2), event(app="search"))
        eventually(lambda: not manager.events and metric("blocked_payers", MANAGER))
        released.set()
        eventually(lambda: metric("failures_total", OTHER_MANAGER) >= 2)
        assert (metric("up", MANAGER), metric("up", OTHER_MANAGER)) == (1, 0)
        troubled.before = lambda *_: None
        eventually(lambda: metric("up", OTHER_MANAGER))
    assert metric("credits_total", OTHER_MANAGER) == 7
    assert [metric("events_total", MANAGER, outcome=o) for o in ("settled", "parked")] == [2, 1]
    assert puller.metrics.registry.get_sample_value("tollhouse_ledger_parked_events") == 1


def test_backoff_doubles_up_to_a_minute():
    for failures, most in [(1, 2), (2, 4), (5, 32), (6, 60), (10**6, 60)]:
        assert most / 2 <= backoff(failures, 1) <= most


def test_a_fault_of_our_own_stops_the_puller_rather_than_one_thread(ledger, manager):
    manager.before = lambda *_: 1 / 0
    managers = {MANAGER: manager, OTHER_MANAGER: MockManager()}
    with pytest.raises(ZeroDivisionError):
        Puller(ledger, managers, managers.get).run(threading.Event(), 0.01)
