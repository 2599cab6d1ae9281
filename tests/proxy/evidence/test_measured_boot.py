"""A manager whose simulated evidence carries the quotes of a real TPM, and the log of its boot."""

import json

import pytest
from click.testing import CliRunner

from tests.support import boots
from tests.support.azure import software_tpm
from tests.support.manager import eventually
from tollhouse import Client, Consent, Policy, VerificationError, verify_bundle
from tollhouse.cli import main

BUILT = Policy(boot=(boots.boot_pin("sha256"), boots.boot_pin("sha384")))


@pytest.fixture(scope="module")
def tpm():
    with software_tpm() as tpm:
        yield tpm


@pytest.fixture(scope="module")
def manager_options(tpm):
    settings = {"simulated_vtpm": True, "tpm": tpm.tcti, "boot_log": str(tpm.log_path)}
    return {"attestation": settings, "workers": 2}


def test_the_policy_of_a_build_accepts_its_boot_and_its_receipts(manager):
    settings = {"policy": BUILT, "allow_simulated": True}
    with Client(
        manager.url, token=manager.token(), consent=Consent(max_price=5000), **settings
    ) as client:
        paid = client.call("browse", receipt=True)
    assert (paid.attestation.tee, paid.attestation.simulated) == ("azure-tdx", True)
    assert (paid.attestation.checks[-1].name, paid.attestation.checks[-1].outcome) == (
        "boot",
        "passed",
    )
    assert verify_bundle(paid.bundle, **settings).credits == 5000
    other = Policy(boot=(boots.boot_pin("sha256", programs=[b"MZ another image"]),))
    with pytest.raises(VerificationError, match="boot program: expected"):
        verify_bundle(paid.bundle, policy=other, allow_simulated=True)


def test_it_is_still_only_a_simulation(manager):
    with (
        Client(manager.url, policy=BUILT) as client,
        pytest.raises(VerificationError, match="simulated"),
    ):
        client.attest()


def test_the_log_is_served_on_every_name_and_passes_the_self_check(manager, tpm):
    for host in ("localhost", "127.0.0.1"):
        served = manager.request("GET", "/__privasys/boot-log", host=host)
        assert served.body == tpm.log_path.read_bytes()
    assert manager.admin("GET", "/readyz").status == 200
    assert eventually(lambda: manager.logged("self_check_passed"))[0]["warnings"] == []


def test_saving_adds_the_firmware_to_a_builds_policy_but_only_for_its_boot(manager, tmp_path):
    def save(policy):
        (tmp_path / "built").write_text(policy.to_toml())
        files = ["--policy", tmp_path / "built", "--save-policy", tmp_path / "saved"]
        arguments = ["attest", manager.url, "--allow-simulated", "--json", *files]
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    assert save(Policy(boot=(boots.boot_pin("sha256", sections=[b"other"]),))).exit_code == 1
    assert not (tmp_path / "saved").exists()
    seen = json.loads(save(BUILT).stdout)["measurements"]
    saved = Policy.load(tmp_path / "saved")
    assert (saved.boot, saved.azure[0].mrtd, saved.azure[0].pcr4) == (
        BUILT.boot,
        seen["mrtd"],
        None,
    )
    assert seen["pcr11"] == boots.register(boots.BOOT, 11, "sha256").hex()


def test_a_boot_that_its_log_hides_is_refused(manager, tpm):
    """Last, since a PCR cannot be set back."""
    tpm.run("pcrextend", f"12:sha256={'ab' * 32}")
    refused = pytest.raises(VerificationError, match="does not replay to the quote's pcr12")
    with Client(manager.url, policy=BUILT, allow_simulated=True) as client, refused:
        client.attest()
