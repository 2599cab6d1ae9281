"""`tollhouse release` and `attest --save-policy`, against a real manager."""

import json
import time

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support.manager import MANIFEST, tool
from tollhouse import Client, Consent, ConsentRefused, Policy, PolicyError
from tollhouse.attestation.release import sign_release
from tollhouse.cli import main
from tollhouse.client.serials import Serials

SIMULATED = "--allow-simulated"


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(autouse=True)
def in_a_home_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def manager_options():
    return {"tls": {"names": ["manager.test"]}}


def test_a_price_cut_locks_out_nobody_and_cannot_be_rolled_back(deploy, tmp_path):
    manager = deploy(workers=2)
    (tmp_path / "operator").write_text(manager.operator_token())
    (tmp_path / "payer").write_text(manager.token())
    (tmp_path / "pinned").write_text(run("release", "keygen", "key").stdout)
    operator = "--ca", manager.ca, SIMULATED, "--token-file", "operator"
    call = "call", f"{manager.url}/browse", "--policy", "pinned", SIMULATED, "--token-file", "payer"

    def publish(name):
        run("attest", manager.url, SIMULATED, "--save-policy", f"{name}.toml")
        statement = run("release", "sign", "--key=key", f"--vm={name}.toml", f"--app={name}.toml")
        (tmp_path / name).write_text(statement.stdout, encoding="utf-8-sig", newline="\r\n")
        run("release", "publish", manager.management_url, name, *operator)
        return statement.stdout

    def sell_at(credits):
        manager.config["apps"] = [manager.entry({"tools": [tool("browse", credits)]})]
        manager.restart()

    assert "no signed release" in run(*call, "--max-price=5000", code=1).stderr
    dear_apps, dear = manager.config["apps"], publish("dear")
    run(*call, "--max-price=5000", "--receipt=receipt")
    run("attest", manager.url, "--policy=pinned", SIMULATED, "--save-policy=pinned", code=2)

    settings = {"policy": "pinned", "allow_simulated": True, "token": manager.token()}
    running = Client(manager.url, consent=Consent(max_price=3999), reattest_seconds=0, **settings)
    first = running.attest().release.serial

    sell_at(4000)
    assert manager.request("GET", "/__privasys/release").body.decode() == dear.strip()
    assert "check 9" in run(*call, "--max-price=5000", code=1).stderr
    publish("cheap")
    run(*call, "--max-price=5000")
    assert [fee["credits"] for fee in manager.fees()] == [5000, 4000]
    with running:
        assert running.attest().release.serial > first
        with pytest.raises(ConsentRefused):
            running.call("browse")

    refused = run("release", "publish", manager.management_url, "dear", *operator, code=1)
    assert "is older than" in refused.stderr
    # The host puts back the old disk, with the old app and the old statement.
    (manager.state_dir / "release.jws").write_text(dear)
    manager.entry(MANIFEST)
    manager.config |= {"apps": dear_apps, "workers": 1}
    manager.restart()
    assert run(*call, "--max-price=5000", code=1).stderr.startswith("Error: check 14")
    run("receipt", "verify", "receipt", "--policy", "pinned", SIMULATED)
    (tmp_path / "state").rename(tmp_path / "forgotten")
    run(*call, "--max-price=5000")


def test_the_manager_takes_only_a_current_statement_from_its_operator(manager):
    def put(statement, role="manager"):
        return manager.admin("PUT", "/api/v1/release", {"statement": statement}, role)

    key, now = Ed25519PrivateKey.generate(), int(time.time())
    good = sign_release(key, 5, now + 60, [], [])
    assert manager.request("GET", "/__privasys/release").code == "no_release"
    assert put(good, "billing").status == 403
    assert put(good[:-4] + "AAAA").code == put("é").code == "bad_release"
    assert "expired" in put(sign_release(key, 5, now - 1, [], [])).json()["error"]
    assert put(good).json()["serial"] == put(good).json()["serial"] == 5
    assert put(sign_release(key, 4, now + 60, [], [])).status == 409
    assert put(sign_release(Ed25519PrivateKey.generate(), 1, now + 60, [], [])).status == 200


def test_mistakes_in_signing_are_named(manager, tmp_path):
    run("release", "keygen", "key")
    assert (tmp_path / "key").stat().st_mode & 0o077 == 0
    assert "File exists" in run("release", "keygen", "key", code=1).stderr
    (tmp_path / "empty").write_text("version = 1")
    run("attest", manager.management_url, SIMULATED, "--save-policy=vm")
    for arguments, words in (
        (("--key=empty", "--vm=vm"), "empty: not an Ed25519"),
        (("--key=key", "--vm=empty"), "empty: --vm takes"),
        (("--key=key", "--vm=vm", "--app=vm"), "vm: --app takes"),
    ):
        assert words in run("release", "sign", *arguments, code=1).stderr
    (tmp_path / "signed").write_text(
        run("release", "sign", "--key=key", "--vm=vm", "--serial=3").stdout
    )
    shown = json.loads(run("release", "show", "signed").stdout)
    assert (shown["serial"], list(shown["vms"][0]), shown["apps"]) == (3, ["ca", "tdx"], [])
    to_an_app = run(
        "release", "publish", manager.url, "signed", "--ca", manager.ca, SIMULATED, code=1
    )
    assert ("is an app" in to_an_app.stderr, manager.app.requests) == (True, [])


def test_the_newest_serial_is_kept_whatever_the_order(tmp_path, monkeypatch):
    for serial in (9, 10, 2):
        Serials("AB" * 32).note(serial)
    assert (Serials("ab" * 32).newest(), Serials("cd" * 32).newest()) == (10, 0)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(PolicyError, match="set XDG_STATE_HOME"):
        Serials("ab" * 32).newest()


def test_no_policy_is_saved_for_a_mistyped_host_or_an_app_not_yet_loaded(manager, deploy, tmp_path):
    mistyped = "https://browsr.test", "--connect-to", f"127.0.0.1:{manager.port}"
    for target in (mistyped, [deploy(apps=[]).url]):
        refused = run("attest", *target, SIMULATED, "--save-policy=saved", code=1)
        assert "no app is loaded at" in refused.stderr
    run("attest", manager.url, SIMULATED, "--save-policy=saved", "--platform", code=1)
    assert not (tmp_path / "saved").exists()


def test_a_platform_policy_accepts_no_app(manager):
    there = "--connect-to", f"127.0.0.1:{manager.port}"
    for target in (
        [manager.management_url],
        ["https://manager.test", *there],
        ["https://other.test", *there, "--platform"],
    ):
        run("attest", *target, SIMULATED, "--save-policy=saved")
        assert Policy.load("saved").image_digests == ()
    run("attest", manager.management_url, SIMULATED, "--policy=saved")
    refused = run("call", f"{manager.url}/free", SIMULATED, "--policy=saved", code=1)
    assert ("check 9" in refused.stderr, manager.app.requests) == (True, [])


def test_a_large_statement_counts_against_its_readers_share_of_memory(deploy):
    manager = deploy(limits={"buffered_bytes": 100_000})
    app = Policy(image_digests=("sha256:" + "0" * 64,), price_lists=("0" * 64,))
    for count, status in ((10, 200), (1000, 503)):
        expires = int(time.time()) + 60
        statement = sign_release(Ed25519PrivateKey.generate(), 1, expires, [], [app] * count)
        assert manager.admin("PUT", "/api/v1/release", {"statement": statement}).status == 200
        assert manager.request("GET", "/__privasys/release").status == status
