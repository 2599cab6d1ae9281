"""The Azure provider, against swtpm and a stand-in for the metadata service."""

import time
from dataclasses import replace

import msgspec
import pytest

from tests.support import boots, hardware
from tests.support.azure import NO_AZURE, azure_vm, software_tpm
from tests.support.stand_in import Enclave, StandIn
from tollhouse import Client, Consent, Policy, VerificationError, verify_bundle
from tollhouse.attestation import azure, simulator
from tollhouse.attestation import tpm as tpm_tools
from tollhouse.attestation.errors import EvidenceError, ProviderError
from tollhouse.attestation.examine import examine
from tollhouse.attestation.hcl import AzureEvidence
from tollhouse.attestation.policy import AzurePin
from tollhouse.attestation.providers import open_provider
from tollhouse.attestation.simulator import Simulator

BUILT = Policy(boot=(boots.boot_pin("sha256"),))
changed = msgspec.structs.replace


@pytest.fixture(scope="module")
def tpm():
    with software_tpm() as tpm:
        tpm.claims = tpm.provision()
        yield tpm


@pytest.fixture(params=["azure-snp", "azure-tdx"])
def vm(request, tpm, monkeypatch, tmp_path):
    if request.param == "azure-snp":
        machine = hardware.Amd(monkeypatch=monkeypatch)
        (tmp_path / "collateral").write_bytes(machine.collateral(with_vcek=False))
    else:
        machine = hardware.pin_as_intel(monkeypatch, Simulator())
        (tmp_path / "collateral").write_bytes(machine.collateral())
    with azure_vm(tpm, tpm.claims, machine) as vm:
        vm.tee = request.param
        vm.settings["collateral"] = [str(tmp_path / "collateral")]
        yield vm


def attest(server, policy):
    with Client(server.url, policy=policy) as client:
        return client.attest()


def refusal(server, policy):
    with pytest.raises(VerificationError) as caught:
        attest(server, policy)
    return caught.value.attestation


def failed(server, policy):
    return [check.number for check in refusal(server, policy).failures]


def test_a_caller_pins_the_paravisor_and_the_boot(vm, tpm):
    enclave = Enclave(open_provider("auto", **vm.settings), profile="production")
    enclave.documents["/__privasys/boot-log"] = tpm.log_path.read_bytes()
    with StandIn(enclave) as server:
        # Anyone's paravisor could give these PCRs.
        seen = refusal(server, BUILT)
        assert [check.number for check in seen.failures] == [6]
        built = attest(server, seen.as_policy(BUILT))
        assert (built.tee, built.simulated, built.rests_on_ca) == (vm.tee, False, False)
        assert "the pinned VM image" in built.proved and "Microsoft" in " ".join(built.trusted)

        assert seen.as_policy(Policy()).ca == (built.ca,)
        saved = changed(seen.as_policy(Policy()), ca=None)
        assert "command line" in attest(server, saved).proved
        assert failed(server, changed(saved, azure=(changed(saved.azure[0], pcr4="ab" * 32),))) == [
            6
        ]
        assert failed(server, changed(saved, azure=(changed(saved.azure[0], pcr12=None),))) == [1]

        genuine = enclave.provider.quote(bytes(64))
        enclave.provider.quote = lambda _: genuine
        assert failed(server, saved) == [7]
    assert len(vm.asked) == 1


def test_a_named_tee_must_match(vm):
    right, wrong = ("sev-snp", "tdx") if vm.tee == "azure-snp" else ("tdx", "sev-snp")
    assert open_provider(right, **vm.settings).tee == open_provider("azure", **vm.settings).tee
    with pytest.raises(ProviderError, match=f"this machine is {vm.tee}"):
        open_provider(wrong, **vm.settings)
    assert vm.asked == []


def test_an_outage_of_the_metadata_service_matters_only_at_first(vm, monkeypatch):
    monkeypatch.setattr(azure, "REPORT_SECONDS", 0)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    provider, vm.down = open_provider("auto", **vm.settings), True
    with pytest.raises(ProviderError, match=r"metadata service: .* answered 503"):
        provider.quote(bytes(64))
    vm.down = False
    first = AzureEvidence.read(provider.quote(bytes(64)))
    vm.down = True
    assert AzureEvidence.read(provider.quote(bytes(64))).endorsement == first.endorsement
    assert len(vm.asked) == 3


def test_a_report_that_the_guest_asked_for_vouches_for_no_key(tpm, monkeypatch):
    with azure_vm(tpm, tpm.claims, hardware.Amd(monkeypatch=monkeypatch), vmpl=2) as vm:
        provider = open_provider("auto", **vm.settings)
        found = examine(provider.quote(bytes(64)), provider.collateral(), int(time.time()))
    assert (found.signature.outcome, "VMPL 0" in found.signature.detail) == ("failed", True)


def test_on_sev_snp_azure_has_all_the_collateral_but_the_crl(tpm, monkeypatch):
    with azure_vm(tpm, tpm.claims, hardware.Amd(monkeypatch=monkeypatch)) as vm:
        provider = open_provider("auto", **vm.settings)
        evidence, collateral, now = (
            provider.quote(bytes(64)),
            provider.collateral(),
            int(time.time()),
        )
    found = examine(evidence, collateral, now)
    assert (found.signature.outcome, found.lacks_crl) == ("passed", True)
    read = AzureEvidence.read(evidence)
    for length in range(len(read.quote.message)):
        cut = replace(read.quote, message=read.quote.message[:length])
        with pytest.raises(EvidenceError):
            cut.read()


def test_a_tpm_with_no_report_is_not_azure(tmp_path):
    with software_tpm() as plain:
        settings = NO_AZURE | {"tpm": plain.tcti}
        for tee in ("auto", "azure"):
            with pytest.raises(ProviderError, match="no TPM has Azure's report"):
                open_provider(tee, report_dir=str(tmp_path / "absent"), **settings)


def test_a_manager_on_azure_sells_with_receipts(vm, tpm, deploy):
    """Only this process takes the stand-in's root for the vendor's, so the self-check fails."""
    manager = deploy(tee="auto", attestation=vm.settings | {"boot_log": str(tpm.log_path)})
    base = changed(BUILT, profiles=("dev",))
    built = refusal(manager, base).as_policy(base)
    by_ca = changed(built, boot=(), ca=(refusal(manager, base).ca,))
    for policy in (built, by_ca):
        paying = {"token": manager.token(), "consent": Consent(max_price=5000)}
        with Client(manager.url, policy=policy, **paying) as client:
            bundle = client.call("browse", receipt=True).bundle
        assert (bundle.chain is None) == (policy is built)
        assert verify_bundle(bundle, policy=policy).credits == 5000
    with pytest.raises(VerificationError, match="no boot log"):
        verify_bundle(bundle, policy=built)


def test_a_quote_that_leaves_out_the_boot_is_not_judged_by_the_paravisors_registers(
    tpm, monkeypatch
):
    events = boots.as_ccel(boots.BOOT)
    rtmrs = {f"rtmr{n}": boots.register(events, n + 1, "sha384") for n in range(3)}
    monkeypatch.setattr(simulator, "simulated_measurement", lambda n: rtmrs.get(n, bytes(48)))
    monkeypatch.setattr(tpm_tools, "_PCRS", "sha256:0,1")
    machine = hardware.pin_as_intel(monkeypatch, Simulator())
    policy = Policy(azure=(AzurePin(mrtd="00" * 48),), boot=(boots.boot_pin("sha384"),))
    with azure_vm(tpm, tpm.claims, machine) as vm:
        enclave = Enclave(open_provider("auto", **vm.settings), profile="production")
        enclave.provider.collateral = machine.collateral
        enclave.documents["/__privasys/boot-log"] = boots.encode_log(events, "sha384")
        with StandIn(enclave) as server:
            assert "leaves out PCR 4" in refusal(server, policy).failures[0].detail


def test_pcrs_that_hold_no_command_line_cover_only_the_firmware(monkeypatch):
    events = [event for event in boots.BOOT if event[0] < 8]
    amd = hardware.Amd(monkeypatch=monkeypatch)
    with software_tpm(events) as tpm, azure_vm(tpm, tpm.provision(), amd) as vm:
        enclave = Enclave(open_provider("auto", **vm.settings), profile="production")
        base = Policy(snp_crl_required=False)
        with StandIn(enclave) as server:
            saved = refusal(server, base).as_policy(base)
            assert "only the firmware" in attest(server, saved).proved
            assert failed(server, changed(saved, ca=None)) == [1]
