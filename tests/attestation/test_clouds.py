"""Real evidence from AWS, Azure and GCP gets its published verdict, and no altered link passes."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tests.support.boots import boot_pin
from tests.support.shared import shared_data
from tollhouse import Policy, VerificationError
from tollhouse.attestation import certificates, eventlog
from tollhouse.attestation.collateral import CollateralSource
from tollhouse.attestation.hcl import AzureEvidence, HclReport
from tollhouse.attestation.verify import Trust, verify_evidence
from tollhouse.cli import main
from tollhouse.commands.evidence import read_evidence

pytestmark = pytest.mark.filterwarnings("ignore:Parsed a serial number")

MILAN = "../snp/ask_ark_milan.pem"
# The evidence, its collateral and the day on which to check it.
SAMPLES = {
    "aws-vlek": ("report.bin", ["aws-vlek/vlek.der", "amd/milan-asvk-ark.pem"], "2025-06-01"),
    "gcp-snp": ("report.bin", ["gcp-snp/vcek.pem", MILAN], "2026-06-01"),
    "azure-snp": ("evidence.json", [MILAN], "2026-06-01"),
    "azure-tdx": ("evidence.json", ["azure-tdx/collateral.json"], "2026-06-09"),
    "gcp-tdx": ("quote.bin", ["gcp-tdx/collateral.json"], "2026-07-01"),
}
LENIENT = Policy(snp_crl_required=False, tdx_statuses=("UpToDate", "OutOfDate"))


def sample(path):
    return shared_data("attestation/clouds") / path


def published(name):
    """The rows of the sample's table, with the values that are given in hex or as zeros."""
    section = sample("README.md").read_text().split(f"\n## {name}\n")[1].split("\n## ")[0]
    rows = {}
    for field, text in re.findall(r"(?m)^\| (.+?) \| (.+?) \|$", section):
        digits = "".join(re.findall(r"`(\w+)`", text))
        zeros = "".join("00" * int(n) for n in re.findall(r"(\d+) zero bytes", text))
        rows[field] = digits + zeros or text
    return rows


def run(name, *more):
    file, collateral, day = SAMPLES[name]
    arguments = [sample(name) / file, "--at", day, "--json", *more, "--collateral"]
    arguments += map(sample, collateral)
    result = CliRunner().invoke(main, ["evidence", *map(str, arguments)], catch_exceptions=False)
    seen = json.loads(result.stdout)
    assert result.exit_code == (not seen["verified"])
    return seen, {check["name"]: check for check in seen["checks"]}


class Sample:
    def __init__(self, name):
        file, collateral, day = SAMPLES[name]
        self.evidence = read_evidence(sample(name) / file)
        self.collateral = CollateralSource(list(map(sample, collateral))).for_evidence(
            self.evidence
        )
        self.at = int(datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp())
        assert self.failures() == []

    def failures(self, evidence=None, collateral=None, *, later=0, policy=LENIENT, boot_log=None):
        try:
            verify_evidence(
                evidence or self.evidence,
                collateral or self.collateral,
                Trust(policy),
                self.at + later,
                pins_required=False,
                boot_log=boot_log,
            )
        except VerificationError as error:
            return [check.number for check in error.attestation.failures]
        return []


def flipped(data, offset):
    altered = bytearray(data)
    altered[offset] ^= 1
    return bytes(altered)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_published_verdict_and_values(name):
    (seen, checks), rows = run(name), published(name)
    failed = [check for check in checks if checks[check]["outcome"] == "failed"]
    assert failed == (["TCB"] if name == "gcp-tdx" else [])
    assert not seen["simulated"]
    assert seen["report_data"] == rows.get("TPM quote nonce", rows["Report data"])
    assert seen.get("tcb_status") == rows.get("TCB status")
    if versions := rows.get("TCB: bootloader, tee, snp, microcode"):
        assert ", ".join(map(str, seen["tcb_versions"].values())) == versions
    registers = {
        field.lower().replace("pcr ", "pcr").replace(" ", "_"): v for field, v in rows.items()
    }
    compared = registers.keys() & seen["measurements"].keys()
    assert compared >= ({"mrtd", "rtmr2"} if "tdx" in name else {"measurement", "vmpl"})
    assert ("pcr4" in compared) == name.startswith("azure")
    assert all(seen["measurements"][field] == registers[field] for field in compared)


def test_a_vlek_names_its_cloud_and_no_machine():
    seen, checks = run("aws-vlek")
    assert "CN=cc-us-east-2.amazonaws.com" in checks["evidence signature"]["detail"]
    assert "machine" not in seen
    zeros = Policy(snp_crl_required=False, machines=("00" * 64,))
    assert Sample("aws-vlek").failures(policy=zeros) == [12]
    assert Sample("aws-vlek").failures(later=365 * 86400) == [2]


@pytest.mark.parametrize("name", ["aws-vlek", "gcp-snp"])
def test_an_altered_report_fails(name):
    real = Sample(name)
    # Policy, VMPL, signer, report data, measurement, host data, TCB, chip, and the signature.
    for offset in (0x08, 0x30, 0x48, 0x50, 0x90, 0xC0, 0x180, 0x1A0, 0x2A0, 0x2E8):
        assert 2 in real.failures(flipped(real.evidence, offset))


@pytest.mark.parametrize("name", ["aws-vlek", "gcp-snp", "azure-snp"])
def test_an_altered_or_missing_certificate_fails(name):
    real = Sample(name)
    chain = x509.load_pem_x509_certificates(json.loads(real.collateral)["certificates"].encode())
    for link in chain:
        others = [each for each in chain if each != link]
        forged = x509.load_der_x509_certificate(flipped(link.public_bytes(Encoding.DER), -9))
        for altered in (others, [*others, forged]):
            document = {"certificates": certificates.pem(*altered).decode()}
            assert real.failures(collateral=json.dumps(document).encode()) == [2]


def test_a_vlek_and_a_vcek_do_not_stand_for_each_other():
    aws, gcp = Sample("aws-vlek"), Sample("gcp-snp")
    assert aws.failures(collateral=gcp.collateral, later=185 * 86400 + 3 * 86400) == [2]
    assert gcp.failures(collateral=aws.collateral, later=-200 * 86400) == [2]


@pytest.mark.parametrize("name", ["azure-snp", "azure-tdx"])
def test_any_altered_link_of_azures_evidence_fails(name):
    real = Sample(name)
    azure = AzureEvidence.read(real.evidence)
    other = AzureEvidence.read(Sample("azure-tdx" if name == "azure-snp" else "azure-snp").evidence)
    raw, quote = azure.report.raw, azure.quote

    def with_report(altered):
        return replace(azure, report=HclReport.read(altered))

    def with_quote(**changes):
        return replace(azure, quote=replace(quote, **changes))

    def with_pcr(number):
        pcrs = quote.pcrs
        return with_quote(pcrs=(*pcrs[:number], flipped(pcrs[number], 0), *pcrs[number + 1 :]))

    pcrs = quote.pcrs
    forgeries = [
        replace(azure, endorsement=flipped(azure.endorsement, 200)),
        replace(azure, endorsement=b""),
        with_report(flipped(raw, raw.index(b'"n":"') + 9)),
        with_report(flipped(raw, raw.index(b"user-data") + 20)),
        # Another VM's key and its true quote, under this hardware's evidence.
        replace(with_report(raw[:1232] + other.report.raw[1232:]), quote=other.quote),
        replace(azure, quote=other.quote),
        with_quote(signature=flipped(quote.signature, 9)),
        *(with_quote(message=flipped(quote.message, offset)) for offset in (0, 50, -36, -1)),
        *map(with_pcr, range(24)),
        with_quote(pcrs=pcrs[:-1]),
        with_quote(pcrs=(*pcrs[:3], pcrs[3][:-1], pcrs[3][-1:] + pcrs[4], *pcrs[5:])),
    ]
    if name == "azure-snp":
        forgeries.append(with_report(flipped(raw, 32 + 0x90)))
    for forged in forgeries:
        assert real.failures(forged.encode()) == [2]


@pytest.mark.parametrize("name", ["azure-tdx", "gcp-tdx"])
def test_altered_collateral_of_intels_fails(name):
    real = Sample(name)
    document = json.loads(real.collateral)
    for part in ("root_ca_crl", "pck_crl", "tcb_info_signature", "qe_identity_signature"):
        altered = document | {part: flipped(bytes.fromhex(document[part]), -9).hex()}
        assert real.failures(collateral=json.dumps(altered).encode())
    assert real.failures(later=60 * 86400)


def test_gcps_log_replays_to_its_quote():
    seen, checks = run("gcp-tdx", "--boot-log", sample("gcp-tdx/ccel.bin"))
    assert checks["boot"]["outcome"] == "not pinned"
    assert seen["report_data"] == sample("gcp-tdx/nonce.bin").read_bytes().hex()
    events = eventlog.read_log(sample("gcp-tdx/ccel.bin").read_bytes(), "sha384")
    counts = [sum(event.index == index for event in events) for index in (1, 2, 3, 4)]
    assert ", ".join(map(str, counts)) == published("gcp-tdx")["Events in RTMR0 to 3"]


def test_gcps_boot_passes_only_unaltered_and_under_its_own_pin():
    real = Sample("gcp-tdx")
    log = eventlog.without_padding(sample("gcp-tdx/ccel.bin").read_bytes())
    events = eventlog.read_log(log, "sha384")
    for event in events:
        assert real.failures(boot_log=flipped(log, log.index(event.digest))) == [13]
    for offset in (184, 376, 424, 472, 568, 640):  # MRTD, RTMRs, report data and the signature
        assert 2 in real.failures(flipped(real.evidence, offset), boot_log=log)

    def under(pin):
        policy = Policy(tdx_statuses=("OutOfDate",), boot=(pin,))
        return real.failures(policy=policy, boot_log=log)

    ours = boot_pin("sha384")
    shim_and_grub = type(ours)(
        programs=tuple(event.digest.hex() for event in events if event.type == 0x80000003),
        sections=tuple(event.digest.hex() for event in events if event.index == 3),
    )
    assert (under(ours), under(shim_and_grub)) == ([13], [])
