"""Each check has a fixture that breaks it and no other."""

import json
import random
import struct
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import dcap_qvl
import msgspec
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tests.support import hardware
from tests.support.stand_in import DIGEST, Enclave
from tollhouse.attestation import certificates, checks, layouts, simulator
from tollhouse.attestation.authority import Authority
from tollhouse.attestation.leaf import issue_leaf
from tollhouse.attestation.policy import Policy, SnpPin, TdxPin
from tollhouse.attestation.report import VerificationError
from tollhouse.attestation.simulator import SEPT_VE_DISABLE, Simulator, simulated_measurement
from tollhouse.attestation.verify import Presented, Trust, verify

BOUND = b"r" * 64
TDX_PIN = TdxPin(**{name: simulated_measurement(name).hex() for name in ("mrtd", "rtmr1", "rtmr2")})
SNP_PIN = SnpPin(measurement=hardware.MEASUREMENT.hex(), host_data=hardware.HOST_DATA.hex())


@dataclass
class Case:
    """A connection to hardware that passes every check, until a test changes one thing."""

    enclave: Enclave
    presented: Presented
    trust: Trust
    monkeypatch: pytest.MonkeyPatch
    later: int = 0

    def show(self, **changes):
        self.presented = replace(self.presented, **changes)

    def pin(self, **changes):
        self.trust = replace(
            self.trust, policy=msgspec.structs.replace(self.trust.policy, **changes)
        )

    def reissue(self, **changes):
        self.show(chain=[self.enclave.issue(**changes)])

    def load(self, **overrides):
        self.enclave.load(**overrides)
        self.show(manifest=self.enclave.manifest, chain=[self.enclave.leaf])

    def flip(self, offset):
        evidence = bytearray(self.presented.evidence)
        evidence[offset] ^= 1
        self.show(evidence=bytes(evidence))

    def collateral(self, **changes):
        self.show(collateral=json.dumps(json.loads(self.presented.collateral) | changes).encode())

    def run(self):
        return verify(self.presented, self.trust, int(time.time()) + self.later)

    def failed(self):
        with pytest.raises(VerificationError) as caught:
            self.run()
        return [c.number for c in caught.value.attestation.failures], str(caught.value)


def new_case(monkeypatch, provider, evidence, policy, profile="production"):
    enclave = Enclave(provider, profile=profile)
    presented = Presented(
        [enclave.leaf],
        "localhost",
        "challenge",
        evidence,
        BOUND,
        provider.collateral(),
        enclave.manifest,
    )
    return Case(enclave, presented, Trust(policy, (enclave.authority.certificate,)), monkeypatch)


@pytest.fixture
def tdx(monkeypatch):
    simulator = hardware.pin_as_intel(monkeypatch, Simulator())
    return new_case(monkeypatch, simulator, simulator.quote(BOUND), Policy(tdx=(TDX_PIN,)))


@pytest.fixture(params=["Milan", "Turin"])
def snp(monkeypatch, request):
    amd = hardware.Amd(request.param, monkeypatch)
    return new_case(monkeypatch, amd, amd.report(BOUND), Policy(snp=(SNP_PIN,)))


@pytest.fixture
def simulated(monkeypatch):
    simulator = Simulator()
    case = new_case(monkeypatch, simulator, simulator.quote(BOUND), Policy(), "dev")
    case.trust = replace(case.trust, allow_simulated=True)
    return case


def another_ca(case):
    case.trust = replace(case.trust, authorities=(Authority.create().certificate,))


def v1_quote(case):
    now = datetime.now(UTC)
    valid = (now - timedelta(hours=1), now + timedelta(hours=1))
    builder = certificates.draft("localhost", case.enclave.key.public_key(), valid, ca=False)
    values = certificates.raw_extensions(case.enclave.leaf) | {checks.V1_QUOTE_OIDS[0]: b"quote"}
    for oid, value in values.items():
        builder = certificates.with_raw_extension(builder, oid, value)
    case.show(chain=[case.enclave.authority.sign(builder)])


def days_later(days):
    def move(case):
        case.reissue(hours=24 * 400)
        case.later = days * 86400

    return move


def debuggable(case):
    simulator = hardware.pin_as_intel(case.monkeypatch, Simulator(attributes=SEPT_VE_DISABLE | 1))
    case.show(evidence=simulator.quote(BOUND), collateral=simulator.collateral())


def unknown_root(case):
    other = Simulator()
    case.show(evidence=other.quote(BOUND), collateral=other.collateral())
    case.collateral(development_root=None)
    case.reissue(profile="dev")
    case.trust = replace(case.trust, allow_simulated=True)


def tcb_info_edited(case):
    case.show(collateral=case.enclave.provider.collateral(tcb_status="OutOfDate"))
    text = json.loads(case.presented.collateral)["tcb_info"]
    case.collateral(tcb_info=text.replace("OutOfDate", "UpToDate"))


def revocation_hidden(case):
    case.show(collateral=case.enclave.provider.collateral(revoked=True))
    case.collateral(pck_crl=json.loads(case.presented.collateral)["root_ca_crl"])


def relayed(**options):
    return lambda case: case.show(collateral=case.enclave.provider.collateral(**options))


def reported(**options):
    return lambda case: case.show(evidence=case.enclave.provider.report(BOUND, **options))


def pin_other(name):
    return lambda case: case.pin(tdx=(msgspec.structs.replace(TDX_PIN, **{name: "ab" * 48}),))


BROKEN = {
    "another CA": (1, another_ca, "expected a leaf from"),
    "another host": (1, lambda c: c.show(host="other.example"), "expected a leaf for"),
    "expired leaf": (1, lambda c: setattr(c, "later", 25 * 3600), "the leaf is valid from"),
    "v1 quote": (1, v1_quote, "v1 quote"),
    "edited quote": (2, lambda c: c.flip(240), "signature is invalid"),
    "unknown root": (2, unknown_root, "not Intel's"),
    "no collateral": (2, lambda c: c.show(collateral=None), "no collateral"),
    "bad collateral": (2, lambda c: c.show(collateral=b"[]"), "cannot be read"),
    "empty evidence": (2, lambda c: c.show(evidence=b""), "neither"),
    "mock evidence": (2, lambda c: c.show(evidence=b"MOCK_QUOTE:" + BOUND * 20), "neither"),
    "revoked PCK": (3, relayed(revoked=True), "CertRevoked"),
    "PCK CRL withheld": (3, revocation_hidden, "Revocation"),
    "expired CRL": (3, days_later(31), "expired"),
    "old firmware": (4, relayed(tcb_status="OutOfDate"), "expected UpToDate, found OutOfDate"),
    "revoked firmware": (4, relayed(tcb_status="Revoked"), "Revoked"),
    "edited TCB info": (4, tcb_info_edited, "tcb_info"),
    "debug": (5, debuggable, "Debug"),
    **{
        f"another {name}": (6, pin_other(name), f"{name}: expected abab")
        for name in ("mrtd", "rtmr0", "rtmr1", "rtmr2", "rtmr3")
    },
    "no pins": (6, lambda c: c.pin(tdx=()), "pins no tdx measurement"),
    "pins of another TEE": (6, lambda c: c.pin(tdx=(), snp=(SNP_PIN,)), "pins no tdx"),
    "another session": (7, lambda c: c.show(expected_report_data=bytes(64)), "another key or"),
    "dev profile": (8, lambda c: c.reissue(profile="dev"), "expected production, found dev"),
    "another image": (9, lambda c: c.pin(image_digests=("sha256:" + "0" * 64,)), DIGEST.hex()),
    "no image allowed": (9, lambda c: c.pin(image_digests=()), "expected nothing"),
    "edited prices": (
        10,
        lambda c: c.show(manifest=c.enclave.manifest.replace(b"5000", b"1")),
        "expected the list hashed",
    ),
    "another price list": (10, lambda c: c.pin(price_lists=("0" * 64,)), "expected 0000"),
    "a command": (11, lambda c: c.load(command=["sh"]), "found ['sh']"),
    "a volume": (11, lambda c: c.load(volumes=["code:/app"]), "found ['code:/app']"),
    "no command": (11, lambda c: c.pin(command=("serve",)), "expected the command ['serve']"),
    "another machine": (12, lambda c: c.pin(machines=("00" * 16,)), "expected 0000"),
}

BROKEN_SNP = {
    "edited report": (2, lambda c: c.flip(0x10), "altered"),
    "another chip": (2, reported(chip_id=b"x" * 8), "altered"),
    "VLEK": (2, reported(signer=1), "VLEK"),
    "unsigned": (2, reported(signer=7), "neither a VCEK nor a VLEK"),
    "no VCEK": (2, relayed(with_vcek=False), "no VCEK"),
    "unknown root": (2, lambda c: c.monkeypatch.setattr(layouts, "AMD_ROOTS", {}), "AMD's roots"),
    "expired VCEK": (2, days_later(101), "not valid on"),
    "revoked ASK": (3, relayed(revoke_ask=True), "AMD has revoked"),
    "no CRL": (3, relayed(with_crl=False), "no CRL"),
    "old CRL": (3, relayed(days_old=8), "not current"),
    "forged CRL": (3, relayed(signer="ASK"), "no CRL is signed by"),
    "overstated TCB": (4, reported(snp=9), "claims snp 9"),
    "old TCB": (4, lambda c: c.pin(snp_minimum_tcb={"microcode": 201}), "201 or later, found 200"),
    "debug": (5, reported(policy=0xB0000), "debugging"),
    "migration agent": (5, reported(policy=0x70000), "migration agent"),
    "less privileged": (6, reported(vmpl=2), "vmpl: expected 0, found 2"),
    "another host_data": (
        6,
        lambda c: c.pin(snp=(msgspec.structs.replace(SNP_PIN, host_data="0" * 64),)),
        "host_data",
    ),
    "no pins": (6, lambda c: c.pin(snp=()), "pins no sev-snp measurement"),
    "another session": (7, lambda c: c.show(expected_report_data=bytes(64)), "another key or"),
}


def test_every_check_has_a_broken_fixture(tdx):
    assert {number for number, *_ in BROKEN.values()} == {c.number for c in tdx.run().checks}


@pytest.mark.parametrize("name", BROKEN)
def test_one_fault_fails_one_check(tdx, name):
    number, breaking, words = BROKEN[name]
    breaking(tdx)
    numbers, message = tdx.failed()
    assert numbers == [number]
    assert words in message


@pytest.mark.parametrize("name", BROKEN_SNP)
def test_one_fault_in_an_snp_report_fails_one_check(snp, name):
    number, breaking, words = BROKEN_SNP[name]
    breaking(snp)
    numbers, message = snp.failed()
    assert numbers == [number]
    assert words in message


def assert_saved_policy_passes_everything(case):
    case.load(command=["serve", "é\x7f"], volumes=["data:/data"])
    case.trust = replace(case.trust, policy=Policy())
    with pytest.raises(VerificationError) as caught:
        case.run()
    seen = caught.value.attestation
    case.trust = replace(case.trust, policy=seen.as_policy(Policy(machines=(seen.machine,))))
    report = case.run()
    assert [(c.number, c.outcome) for c in report.checks] == [(n, "passed") for n in range(1, 13)]
    assert not report.simulated


def test_what_was_seen_on_tdx_becomes_a_policy(tdx):
    assert_saved_policy_passes_everything(tdx)


def test_what_was_seen_on_snp_becomes_a_policy(snp):
    assert_saved_policy_passes_everything(snp)


def test_vcek_may_come_with_the_report(snp):
    amd = snp.enclave.provider
    snp.show(evidence=amd.report(BOUND) + amd.certificate_table())
    snp.show(collateral=amd.collateral(with_vcek=False))
    assert snp.run().machine == amd.chip_id.hex()


def test_a_missing_crl_can_be_waived_but_a_bad_one_cannot(snp):
    snp.pin(snp_crl_required=False)
    relayed(with_crl=False)(snp)
    assert snp.run().checks[2].outcome == "not checked"
    relayed(revoke_ask=True)(snp)
    assert snp.failed()[0] == [3]


def test_a_policy_can_widen_what_is_accepted(tdx):
    other = msgspec.structs.replace(TDX_PIN, rtmr2="ab" * 48)
    upper = msgspec.structs.replace(TDX_PIN, mrtd=TDX_PIN.mrtd.upper())
    tdx.pin(tdx=(other, upper), profiles=("dev",), tdx_statuses=("OutOfDate",))
    tdx.reissue(profile="dev")
    relayed(tcb_status="OutOfDate")(tdx)
    assert tdx.run().tcb_status == "OutOfDate"


def updated_since_launch(case, status):
    """A version 5 quote, whose TDX module was out of date at launch and has `status` now."""
    machine, one_level = case.enclave.provider, simulator._tcb_info

    def two_levels(issued, _):
        info, [newer] = one_level(issued, "OutOfDate"), one_level(issued, status)["tcbLevels"]
        newer["tcb"]["tdxtcbcomponents"][0] = {"svn": 2}
        return info | {"tcbLevels": [newer, *info["tcbLevels"]]}

    case.monkeypatch.setattr(simulator, "_tcb_info", two_levels)
    head = machine._head
    machine._head = b"\5" + head[1:48] + struct.pack("<HI", 3, 648) + head[48:]
    current_versions = b"\2" + bytes(15)
    case.show(evidence=machine.quote(BOUND + current_versions + bytes(48)))
    case.show(collateral=machine.collateral())


@pytest.mark.parametrize(
    ("now", "status"),
    [
        ("UpToDate", "TDRelaunchAdvised"),
        ("ConfigurationNeeded", "TDRelaunchAdvisedConfigurationNeeded"),
    ],
)
def test_intels_advice_to_relaunch_can_be_accepted(tdx, tmp_path, now, status):
    updated_since_launch(tdx, now)
    assert tdx.failed() == ([4], f"check 4 (TCB) failed: expected UpToDate, found {status}")
    (tmp_path / "policy").write_text(f'version = 1\ntdx_statuses = ["{status}"]')
    tdx.pin(tdx_statuses=Policy.load(tmp_path / "policy").tdx_statuses)
    assert tdx.run().tcb_status == status


def test_allowing_simulation_does_not_excuse_hardware_from_pins(tdx):
    tdx.trust = replace(tdx.trust, policy=Policy(), allow_simulated=True)
    assert tdx.failed()[0] == [6]


def test_pinned_measurements_stand_in_for_a_ca(tdx):
    tdx.trust = replace(tdx.trust, authorities=())
    assert tdx.run().checks[0].outcome == "not pinned"


def test_an_intermediate_will_do_as_the_ca(tdx):
    root, key = Authority.create(), certificates.new_key()
    valid = (root.certificate.not_valid_before_utc, root.certificate.not_valid_after_utc)
    middle = root.sign(certificates.draft("middle", key.public_key(), valid, ca=True))
    builder = certificates.draft("platform", tdx.enclave.key.public_key(), valid, ca=False)
    builder = certificates.with_raw_extension(builder, "1.3.6.1.4.1.65230.1.2", b"production")
    tdx.show(chain=[certificates.sign(builder, middle, key), middle], manifest=None)
    for anchor in (root.certificate, middle):
        tdx.trust = replace(tdx.trust, authorities=(anchor,))
        assert tdx.run().checks[0].outcome == "passed"


def test_the_platform_leaf_does_not_meet_a_policy_for_an_app(tdx):
    enclave = tdx.enclave
    expiry = enclave.leaf.not_valid_after_utc
    platform = issue_leaf(enclave.authority, enclave.key, expiry, enclave.platform, None)
    policy = tdx.run().as_policy(Policy())
    tdx.show(chain=[platform], manifest=None)
    assert tdx.run().image_digest is None
    tdx.trust = replace(tdx.trust, policy=policy)
    assert tdx.failed()[0] == [9, 10]


def test_an_app_that_withholds_its_price_list_fails(tdx):
    tdx.show(manifest=None)
    assert tdx.failed()[0] == [10, 11]


def test_collateral_cannot_swap_the_machine_that_signed(tdx):
    """dcap-qvl would prefer a chain in the collateral to the one whose identity we read."""
    simulator, quote = tdx.enclave.provider, tdx.presented.evidence
    pck, *above = layouts.pck_chain(quote)
    genuine = certificates.pem(pck, *above)
    der = pck.public_bytes(Encoding.DER)
    wanted = b"w" * 16
    forged = x509.load_der_x509_certificate(der.replace(bytes.fromhex(tdx.run().machine), wanted))
    tdx.show(evidence=quote.replace(genuine, certificates.pem(forged, *above)))
    tdx.show(collateral=simulator.collateral())
    tdx.collateral(pck_certificate_chain=genuine.decode())
    tdx.pin(machines=(wanted.hex(),))
    assert tdx.failed()[0] == [2]


def test_simulated_evidence_needs_the_opt_in_and_the_dev_profile(simulated):
    assert simulated.run().simulated
    simulated.reissue(profile="production")
    assert simulated.failed()[0] == [8]
    simulated.reissue()
    simulated.trust = replace(simulated.trust, allow_simulated=False)
    simulated.pin(tdx=(TDX_PIN,), profiles=("dev",))
    numbers, message = simulated.failed()
    assert numbers == [2]
    assert "--allow-simulated" in message


def test_with_no_ca_and_no_pins_there_is_nothing_to_trust(simulated):
    simulated.trust = replace(simulated.trust, authorities=())
    assert simulated.failed()[0] == [1]


def test_simulated_quotes_pass_dcap_only_under_their_own_root():
    simulator, now = Simulator(), int(time.time())
    quote = simulator.quote(BOUND)
    collateral = dcap_qvl.QuoteCollateralV3.from_json(simulator.collateral().decode())
    root = simulator.root.public_bytes(Encoding.DER)
    assert dcap_qvl.verify_with_root_ca(quote, collateral, root, now).status == "UpToDate"
    assert quote[568:632] == BOUND
    with pytest.raises(ValueError, match="Verification failed"):
        dcap_qvl.verify(quote, collateral, now)


def assert_damage_never_crashes_or_changes_what_passes(case):
    generator, good = random.Random(4), case.presented
    proved = case.run().document()
    for _ in range(150):
        name = generator.choice(("evidence", "collateral"))
        data = bytearray(getattr(good, name))
        start = generator.randrange(len(data))
        data[start : start + generator.choice((1, 1, 1, 9999))] = generator.randbytes(1)
        case.presented = replace(good, **{name: bytes(data)})
        try:
            assert case.run().document() == proved
        except VerificationError as error:
            assert error.attestation.failures


def test_damaged_tdx_evidence(tdx):
    assert_damage_never_crashes_or_changes_what_passes(tdx)


def test_damaged_snp_evidence(snp):
    amd = snp.enclave.provider
    snp.show(evidence=amd.report(BOUND) + amd.certificate_table())
    assert_damage_never_crashes_or_changes_what_passes(snp)
