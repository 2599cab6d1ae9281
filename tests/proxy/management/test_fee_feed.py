"""GET /api/v1/api-fees, the bound on the ring, and blocked payers."""

import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.manager import MANIFEST, eventually, read_response


def seqs(page):
    return [fee["seq"] for fee in page["api_fees"]]


def test_paging_and_acknowledging(deploy):
    manager = deploy()
    assert manager.feed()["api_fees"] == []
    for _ in range(5):
        manager.pay()
    page = manager.feed("limit=2")
    epoch, second = page["epoch"], page["api_fees"][1]["call_id"]
    assert (seqs(page), page["more"], len(epoch)) == ([1, 2], True, 32)
    page = manager.feed("limit=2&after=3")
    assert (seqs(page), page["more"]) == ([4, 5], False)

    for ignored in (
        "ack=2",
        f"ack=2&epoch={'0' * 32}",
        f"ack=3&epoch={epoch}&ack_id={second}",
        f"ack=9&epoch={epoch}&ack_id={manager.fees()[-1]['call_id']}",
        f"ack=2&epoch={epoch}&ack_id=",
    ):
        assert seqs(manager.feed(ignored)) == [1, 2, 3, 4, 5], ignored
    assert seqs(manager.feed(f"ack=2&epoch={epoch}&ack_id={second}")) == [3, 4, 5]
    assert seqs(manager.feed(f"ack=1&epoch={epoch}")) == [3, 4, 5]
    assert seqs(manager.feed(f"ack={2**64 - 1}&epoch={epoch}")) == []

    manager.restart()
    manager.pay()
    assert (seqs(manager.feed()), manager.feed()["epoch"]) == ([6], epoch)


@pytest.mark.parametrize(
    "query", ["ack=-1", "ack=x", f"ack={2**64}", "ack=%D9%A3", "limit=0", "after=1.5"]
)
def test_a_bad_number_is_refused(manager, query):
    name = query.partition("=")[0]
    answer = manager.admin("GET", f"/api/v1/api-fees?{query}")
    assert answer.status == 400
    assert answer.json()["error"].startswith(f"{name} must be ")


def test_roles(manager):
    manager.pay()
    ack = f"/api/v1/api-fees?ack={2**60}&epoch={manager.feed()['epoch']}"
    refused = manager.admin("GET", ack, role="monitoring")
    assert refused.status == 403
    assert refused.json()["error"] == "manager role required to acknowledge fees"
    assert len(manager.admin("GET", "/api/v1/api-fees", role="monitoring").json()["api_fees"]) == 1

    for headers, error in [
        ({}, "missing Authorization header"),
        ({"Authorization": "Basic eDp5"}, "expected Bearer token"),
        ({"Authorization": "Bearer junk"}, "the token is not a signed JWT"),
    ]:
        answer = manager.request("GET", ack, headers, host="127.0.0.1")
        assert (answer.status, answer.json()["error"]) == (401, error)

    for method, path in [("GET", "/metrics"), ("GET", "/api/v1/status"), ("PUT", "/api/v1/tls")]:
        assert manager.admin(method, path, role="billing").status == 403
    assert manager.admin("PUT", "/api/v1/blocked-payers", role="monitoring").status == 403
    assert manager.admin("GET", ack, role="billing").json()["api_fees"] == []


@pytest.mark.parametrize(
    "claims",
    [
        {"realm_access": {"roles": ["privasys-platform:monitoring"]}},
        {"groups": {"privasys-platform:monitoring": {}}},
    ],
)
def test_roles_come_from_other_claims_too(deploy, claims):
    manager = deploy(auth={"roles_claim": "groups"})
    assert manager.admin("GET", "/readyz", token=manager.token(**claims)).status == 200


@pytest.mark.parametrize("workers", [1, 2])
def test_a_full_share_refuses_only_that_apps_priced_calls(deploy, workers):
    manager = deploy(start=False, workers=workers, fees={"capacity": 20})
    manager.config["apps"].append(manager.entry(MANIFEST, "other", "other.test"))
    manager.start()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: manager.pay(), range(16)))
    answers += [manager.pay() for _ in range(12)]
    assert [answer.status for answer in answers] == [200] * 20 + [503] * 8
    assert answers[-1].json()["error"] == "billing backlog: retry shortly"
    assert answers[-1].headers["Retry-After"] == "30"
    assert len(manager.app.requests) == len(manager.fees()) == 20
    assert manager.metric("enclave_os_api_fee_refusals_total") == 8

    assert manager.pay("/free").status == 200
    assert manager.request("POST", "/browse", manager.approval(), host="other.test").status == 200
    manager.restart()
    assert manager.pay().status == 503
    manager.feed(f"ack=1&epoch={manager.feed()['epoch']}")
    assert [manager.pay().status for _ in range(2)] == [200, 503]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_call_in_flight_holds_a_slot_and_a_failed_one_returns_it(deploy, workers):
    manager = deploy(workers=workers, fees={"capacity": 1})
    release = threading.Event()
    manager.app.script = lambda seen: (release.wait(30), seen.answer(500))
    with manager.begin() as sock:
        eventually(lambda: manager.app.requests)
        assert manager.pay().status == 503
        release.set()
        assert read_response(sock).status == 500
    manager.app.reset()
    assert manager.request("POST", "/browse").status == 402
    assert manager.pay(headers={"Idempotency-Key": "\xff"}).status == 400
    assert manager.pay().status == 200


def test_an_ack_from_before_a_restore_drops_nothing(deploy):
    manager = deploy()
    manager.stop()
    shutil.copytree(manager.state_dir, manager.folder / "snapshot")
    manager.start().pay()
    pulled = manager.feed()
    manager.stop()
    shutil.rmtree(manager.state_dir)
    shutil.copytree(manager.folder / "snapshot", manager.state_dir)
    manager.start().pay()
    ack = f"ack=1&epoch={pulled['epoch']}&ack_id={pulled['api_fees'][0]['call_id']}"
    assert seqs(manager.feed(ack)) == [1]


def test_fees_outlive_their_app(deploy):
    manager = deploy()
    manager.pay()
    assert manager.admin("DELETE", "/api/v1/containers/browser").status == 200
    assert len(manager.fees()) == 1


def test_a_store_from_a_later_release_is_left_alone(deploy):
    manager = deploy()
    manager.stop()
    with closing(sqlite3.connect(manager.state_dir / "fees.db")) as store:
        store.execute("PRAGMA user_version = 99")
    manager.spawn()
    assert manager.process.wait(60) == 1
    assert "fees.db: its format is 99, from a later release" in manager.log_path.read_text()
    assert not list(manager.state_dir.glob("*damaged*"))


@pytest.mark.parametrize("workers", [1, 2])
def test_blocked_payers(deploy, workers):
    manager = deploy(workers=workers)

    def block(version, payers, **more):
        document = {"version": version, "payers": payers, **more}
        return manager.admin("PUT", "/api/v1/blocked-payers", document, role="billing")

    def status_of(subject):
        return {manager.pay(headers=manager.approval(subject=subject)).status for _ in range(4)}

    listed = {"payers": ["payer", "owner"], "owners": {"browser": "owner"}}
    assert block(2, **listed).json() == {"version": 2, "count": 2}
    refused = manager.pay()
    assert (refused.status, refused.headers["X-Privasys-Payer-Refused"]) == (402, "true")
    assert refused.headers["X-Billing-Price"] is None
    assert refused.json()["error"].startswith("payment required: the user's credit balance is")
    assert manager.pay("/free").status == 200

    manager.restart()
    assert [status_of(name) for name in ("payer", "owner", "other")] == [{402}, {200}, {200}]
    assert block(2, **listed).status == 200
    for stale in (block(1, []), block(2, [])):
        assert (stale.status, stale.json()["version"]) == (409, 2)
    assert block(3, "payer").status == 400
    assert block(3, []).status == 200
    assert status_of("payer") == {200}
