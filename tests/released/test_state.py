"""A manager starts on the state directory that the release left."""

import json

import pytest
from cryptography import x509

from tests.released.release import SAID, STORED, upgrade, without_additions
from tests.support.manager import eventually

FEES = {fee["seq"]: fee for fee in SAID["feed"]["api_fees"]}


def repeat(manager, key, **request):
    return manager.pay(headers={"Idempotency-Key": key}, **request)


def test_unacknowledged_fees_keep_their_epoch_seqs_and_content(upgraded):
    assert list(FEES) == [6, 7, 8, 9, 10]
    assert without_additions(upgraded.feed(), SAID["feed"]) == SAID["feed"]
    assert upgraded.metric("tollhouse_fee_backlog", app="browser") == 5


def test_the_feed_goes_on_from_the_last_seq(deploy):
    manager = upgrade(deploy)
    epoch = SAID["feed"]["epoch"]
    emptied = manager.feed(f"ack=10&epoch={epoch}&ack_id={FEES[10]['call_id']}")
    assert emptied["api_fees"] == []
    call_id = manager.pay().headers["X-Billing-Call-Id"]
    feed = manager.feed()
    assert feed["epoch"] == epoch
    assert [(fee["seq"], fee["call_id"]) for fee in feed["api_fees"]] == [(11, call_id)]
    assert manager.metric("tollhouse_fee_backlog", app="browser") == 1


def test_keys_are_neither_run_nor_charged_again(upgraded):
    first, again = SAID["delivered"], repeat(upgraded, "delivered")
    assert (again.status, again.body) == (201, b"delivered")
    assert again.headers.items() == [*map(tuple, first["headers"]), ("Idempotent-Replayed", "true")]

    owed = repeat(upgraded, "undelivered")
    assert (owed.status, owed.body, owed.charged) == (200, b"undelivered", "5000 credits")
    assert owed.headers["X-Billing-Call-Id"] == FEES[8]["call_id"]

    unknown = repeat(upgraded, "unknown")
    assert unknown.code == "idempotency_conflict"
    assert unknown.headers["X-Billing-Call-Id"] == SAID["unknown_call_id"]

    assert repeat(upgraded, "delivered", body=b"[]").code == "idempotency_mismatch"
    assert (upgraded.app.requests, len(upgraded.fees())) == ([], len(FEES))


def test_of_a_key_with_no_kept_answer_the_first_format_cannot_say_the_fee(upgraded):
    def state(key):
        question = json.dumps({"key": key}).encode()
        said = upgraded.request("POST", "/__privasys/charges", upgraded.approval(), question)
        return said.json()["state"]

    assert (state("undelivered"), state("unknown")) == ("charged", "unknown")


def test_an_undelivered_answer_is_still_not_evicted(deploy):
    manager = upgrade(deploy, limits={"stored_bytes": 1})
    eventually(lambda: repeat(manager, "delivered").code == "idempotency_conflict")
    assert repeat(manager, "undelivered").body == b"undelivered"


def test_a_streams_receipt_is_served_to_its_payer_alone(upgraded):
    target = f"/__privasys/receipts/{FEES[9]['call_id']}"
    kept = upgraded.request("GET", target, upgraded.approval()).json()
    assert kept["receipt"] == SAID["stream_receipt"]["receipt"]
    assert upgraded.request("GET", target, upgraded.approval(subject="other")).status == 404


def test_blocked_payers_stay_blocked_under_the_same_version(upgraded):
    assert upgraded.pay(headers=upgraded.approval(subject="debtor")).code == "payer_refused"
    route = "PUT", "/api/v1/blocked-payers"
    stale = upgraded.admin(*route, SAID["blocked"] | {"owners": {}})
    assert (stale.code, stale.json()["version"]) == ("stale_version", SAID["blocked"]["version"])
    assert upgraded.admin(*route, SAID["blocked"]).status == 200


def test_a_load_a_freeze_and_an_unload_all_hold(upgraded):
    status = upgraded.admin("GET", "/api/v1/status").json()
    assert without_additions(status, SAID["status"]) == SAID["status"]
    states = {entry["name"]: entry["status"] for entry in status}
    assert states == {"browser": "running", "paused": "frozen", "shop": "running"}
    paused = upgraded.request("POST", "/browse", upgraded.approval(), host="paused.test")
    assert paused.json()["error"] == "app paused: credits_exhausted"


def test_the_uploaded_component_runs_at_its_price(deploy):
    manager = upgrade(deploy)
    call = "/rpc/shop/echo", manager.approval(9), b'{"text": "hello"}'
    answer = manager.request("POST", *call, host="shop.test")
    assert answer.json()["returns"] == [{"type": "string", "value": "hello"}]
    fee = manager.fees()[-1]
    assert (fee["seq"], fee["app"], fee["function"], fee["credits"]) == (11, "shop", "echo", 9)


@pytest.mark.parametrize(("oid", "value"), SAID["platform_leaf"].items(), ids=SAID["platform_leaf"])
def test_the_same_ca_attests_the_same_instance_servers_and_workloads(upgraded, oid, value):
    with upgraded.connect("127.0.0.1") as sock:
        leaf = x509.load_der_x509_certificate(sock.getpeercert(binary_form=True))
    authority = x509.load_pem_x509_certificate((STORED / "state" / "ca.crt").read_bytes())
    leaf.verify_directly_issued_by(authority)
    stated = leaf.extensions.get_extension_for_oid(x509.ObjectIdentifier(oid))
    assert stated.value.value.hex() == value
