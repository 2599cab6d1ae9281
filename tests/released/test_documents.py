"""What authors and callers made with the release: labels, components, policies and receipts."""

import hashlib
import json
import tomllib

import pytest

from tests.released.release import SAID, SOURCES, STORED, run, served_by_release, without_additions
from tollhouse import Policy

POLICY = STORED / "policy.toml"


@pytest.mark.parametrize("host", ["localhost", "shop.test"], ids=["label", "component"])
def test_the_price_list_is_the_same_to_the_byte(upgraded, host):
    """Policies pin its hash."""
    served = upgraded.request("GET", "/__privasys/manifest", host=host)
    assert served.body == served_by_release(host, upgraded)


def test_the_label_still_matches_its_source():
    assert "carries" in run("manifest", "check", SOURCES / "manifest.json", STORED / "image")


def test_a_saved_policy_accepts_the_upgraded_manager_and_still_pins(upgraded, tmp_path):
    attest = "attest", upgraded.url, "--allow-simulated", "--json", "--policy"
    checks = json.loads(run(*attest, POLICY, code=1))["checks"]  # the issuer is another
    assert [check["name"] for check in checks if check["outcome"] == "failed"] == [
        "price list hash"
    ]

    pinned = SAID["verified"]["manifest_hash"]
    with_this_issuer = hashlib.sha256(served_by_release("localhost", upgraded)).hexdigest()
    (tmp_path / "policy.toml").write_text(POLICY.read_text().replace(pinned, with_this_issuer))
    assert json.loads(run(*attest, tmp_path / "policy.toml"))["verified"] is True


@pytest.mark.parametrize("name", ["policy.toml", "policy-with-every-key.toml"])
def test_a_policy_keeps_every_value(name):
    released = tomllib.loads((STORED / name).read_text("utf-8"))
    assert released.pop("version") == 1
    today = tomllib.loads(Policy.load(STORED / name).to_toml())
    assert without_additions(today, released) == released


def test_a_receipt_verifies_under_the_saved_policy():
    trust = "--policy", POLICY, "--allow-simulated"
    today = json.loads(run("receipt", "verify", STORED / "receipt.json", *trust, "--json"))
    released = {key: value for key, value in SAID["verified"].items() if key != "checks"}
    assert without_additions(today, released) == released
    assert today["receipt"]["call_id"] == SAID["feed"]["api_fees"][-1]["call_id"]
    outcomes = {(check["name"], check["outcome"]) for check in today["checks"]}
    assert outcomes >= {(check["name"], check["outcome"]) for check in SAID["verified"]["checks"]}
