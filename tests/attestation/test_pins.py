"""Pinned measurements stand in for the CA only if they cover the VM's image."""

import msgspec
import pytest

from tests.support import boots, hardware
from tests.support.receipts import new_bundle
from tests.support.stand_in import Enclave, StandIn
from tollhouse import Client, Policy, ReceiptError, SnpPin, TdxPin, VerificationError, verify_bundle
from tollhouse.attestation import certificates, simulator
from tollhouse.attestation.simulator import Simulator, simulated_measurement
from tollhouse.commands.display import echo_report

FIRMWARE = SnpPin(measurement=hardware.MEASUREMENT.hex(), host_data=hardware.HOST_DATA.hex())
changed = msgspec.structs.replace


def attest(enclave, policy, **more):
    with StandIn(enclave) as server, Client(server.url, policy=policy, **more) as client:
        return client.attest()


def refusal(enclave, policy, **more):
    with pytest.raises(VerificationError) as caught:
        attest(enclave, policy, **more)
    return caught.value.attestation


def failed(enclave, policy, **more):
    return [check.number for check in refusal(enclave, policy, **more).failures]


@pytest.fixture(params=["VCEK", "VLEK"])
def cloud(request, monkeypatch):
    """Our VM and a stranger's, of the same shape on the same cloud."""
    amd = hardware.Amd(monkeypatch=monkeypatch, signer=request.param)
    return Enclave(amd, profile="production"), Enclave(amd, profile="production")


def tdx_vm(monkeypatch, **registers):
    monkeypatch.setattr(
        simulator, "simulated_measurement", lambda n: registers.get(n) or simulated_measurement(n)
    )
    return Enclave(hardware.pin_as_intel(monkeypatch, Simulator()), profile="production")


def test_a_firmwares_measurement_needs_the_ca(cloud):
    ours, strangers = cloud
    policy = Policy(snp=(FIRMWARE,))
    assert failed(ours, policy) == failed(strangers, policy) == [1]
    assert "pin the manager's CA too" in refusal(ours, policy).failures[0].detail
    assert attest(ours, policy, ca=ours.authority.cert_pem).rests_on_ca
    assert failed(strangers, policy, ca=ours.authority.cert_pem) == [1]


def test_a_saved_policy_pins_the_ca_and_says_what_it_proves(cloud, capsys):
    ours, strangers = cloud
    saved = refusal(ours, Policy()).as_policy(Policy())
    echo_report(attest(ours, saved), as_json=False)
    shown = capsys.readouterr().out
    assert "Proved: only the firmware." in shown
    assert "Still trusted: AMD; the firmware's authors; whoever holds the CA's key" in shown
    assert failed(strangers, saved) == [1]
    assert failed(ours, saved, ca=strangers.authority.cert_pem) == [1]
    assert failed(strangers, saved, ca=strangers.authority.cert_pem) == [1]
    strangers.authority = ours.authority  # shows our CA's certificate, which is public
    assert failed(strangers, saved) == [1]


def test_a_direct_boot_needs_no_ca_but_only_for_its_own_measurement(cloud):
    ours, _ = cloud
    direct = Policy(snp=(changed(FIRMWARE, covers_image=True),))
    seen = attest(ours, direct)
    assert (seen.as_policy(direct).snp, seen.as_policy(direct).ca) == (direct.snp, None)
    elsewhere = changed(FIRMWARE, measurement="ab" * 48, covers_image=True)
    assert failed(ours, Policy(snp=(elsewhere, FIRMWARE))) == [1]
    assert seen.as_policy(Policy(snp=(elsewhere,))).snp == (FIRMWARE,)


def test_a_pinned_boot_is_never_taken_on_trust(cloud):
    ours, _ = cloud
    ours.documents["/__privasys/boot-log"] = boots.encode_log(boots.BOOT, "sha256")
    assert failed(ours, Policy(snp=(FIRMWARE,), boot=(boots.boot_pin("sha256"),))) == [1, 13]


def test_a_receipt_says_whose_vm_it_was(cloud):
    ours, strangers = cloud
    saved = refusal(ours, Policy()).as_policy(Policy())

    def chain(enclave):
        return certificates.pem(enclave.leaf, enclave.authority.certificate)

    genuine, forged = (new_bundle(each, profile="production") for each in cloud)
    assert verify_bundle(changed(genuine, chain=chain(ours)), policy=saved).credits == 5000
    for policy in (saved, changed(saved, ca=None)):
        for bundle in (forged, changed(forged, chain=chain(strangers))):
            with pytest.raises(VerificationError, match=r"^check 1 [^;]*$"):
                verify_bundle(bundle, policy=policy)
    with pytest.raises(ReceiptError, match="not for the key that signed"):
        verify_bundle(changed(forged, chain=chain(ours)), policy=saved)
    assert verify_bundle(genuine, policy=Policy(snp=(changed(FIRMWARE, covers_image=True),)))


def test_a_saved_policy_pins_the_hosts_acpi_tables(monkeypatch):
    ours = tdx_vm(monkeypatch)
    saved = changed(refusal(ours, Policy()).as_policy(Policy()), ca=None)
    assert saved.tdx[0].rtmr0 == simulated_measurement("rtmr0").hex()
    assert "ACPI" not in " ".join(attest(ours, saved).trusted)
    other_tables = tdx_vm(monkeypatch, rtmr0=b"x" * 48)
    assert failed(other_tables, saved) == [6]
    released = changed(saved, tdx=(changed(saved.tdx[0], rtmr0=None),))
    assert "ACPI" in " ".join(attest(other_tables, released).trusted)


@pytest.mark.parametrize("unused", ["rtmr1", "rtmr2"])
def test_a_register_that_the_boot_never_extended_covers_nothing(monkeypatch, unused):
    ours = tdx_vm(monkeypatch, **{unused: bytes(48)})
    saved = refusal(ours, Policy()).as_policy(Policy())
    assert "only the firmware" in attest(ours, saved).proved
    assert failed(ours, changed(saved, ca=None)) == [1]


def test_on_tdx_a_builds_policy_needs_only_the_firmware_added(monkeypatch):
    def booted(events):
        events = boots.as_ccel(events)
        registers = {f"rtmr{n}": boots.register(events, n + 1, "sha384") for n in range(3)}
        vm = tdx_vm(monkeypatch, **registers)
        vm.documents["/__privasys/boot-log"] = boots.encode_log(events, "sha384")
        return vm

    built, ours = Policy(boot=(boots.boot_pin("sha384"),)), booted(boots.BOOT)
    assert failed(ours, built) == [6]
    saved = refusal(ours, built).as_policy(built)
    assert saved.tdx == (TdxPin(mrtd=saved.tdx[0].mrtd, rtmr0=saved.tdx[0].rtmr0),)
    assert "booted the pinned VM image" in attest(ours, saved).proved
    assert failed(booted([*boots.BOOT, (12, boots.IPL, b"init=/bin/sh")]), saved) == [13]


def test_a_plain_policy_fetches_no_log_and_no_release():
    enclave = Enclave()
    trusting = {"ca": enclave.authority.cert_pem, "allow_simulated": True}
    with StandIn(enclave) as server, Client(server.url, **trusting) as client:
        client.attest()
    paths = {path.removeprefix("/__privasys/") for _, path, *_ in server.requests}
    assert paths == {"attest", "manifest", "collateral"}


def test_registers_alone_do_not_say_whose_disk_was_booted(monkeypatch):
    ours = tdx_vm(monkeypatch)
    strangers = Enclave(ours.provider, profile="production")
    with_ca = refusal(ours, Policy()).as_policy(Policy())
    assert [check.number for check in refusal(strangers, with_ca).failures] == [1]
    saved = changed(with_ca, ca=None)
    assert "anyone who boots those programs" in attest(strangers, saved).trusted[-1]
    for seen in (attest(ours, with_ca), attest(ours, saved, ca=ours.authority.cert_pem)):
        assert "the host and whoever holds the CA's key" in seen.trusted[-1]
