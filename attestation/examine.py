"""What any kind of evidence says, and whether its vendor stands behind it."""

import functools
from dataclasses import replace

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.hashes import SHA256

from tollhouse.attestation import hcl, layouts, snp, tdx
from tollhouse.attestation.encoding import sha256
from tollhouse.attestation.errors import EvidenceError
from tollhouse.attestation.findings import Findings, Step, unreadable


# All the connections of one batch bring the same evidence within the same second or two.
@functools.lru_cache(maxsize=16)
def examine(evidence: bytes, collateral: bytes | None, at: int) -> Findings:
    tee = "unknown"
    try:
        if hcl.is_azure(evidence):
            azure = hcl.AzureEvidence.read(evidence)
            tee = azure.report.tee
            return _examine_azure(azure, collateral, at)
        tee = layouts.tee_of(evidence)
        return (tdx.examine if tee == "tdx" else snp.examine)(evidence, collateral, at)
    except EvidenceError as error:
        return unreadable(tee, str(error))


def _examine_azure(evidence: hcl.AzureEvidence, collateral: bytes | None, at: int) -> Findings:
    """The hardware signs the claims' hash, the claims name a key, and the key signs the PCRs."""
    report, quote, hardware = evidence.report, evidence.quote, evidence.hardware
    if layouts.tee_of(hardware) != hcl.HARDWARE[report.tee]:
        raise EvidenceError("the HCL report is for other hardware than its evidence")
    found = examine(hardware, collateral, at)
    if found.report_data is None:
        return replace(found, tee=report.tee)
    if found.report_data != sha256(report.claims) + bytes(32):
        raise EvidenceError("the hardware did not sign the HCL report's claims")
    # The guest runs at a higher level, where it could ask for a report on a key of its own.
    if found.measurements.get("vmpl", "0") != "0":
        raise EvidenceError("the HCL report was not made by the paravisor, at VMPL 0")
    try:
        report.attestation_key().verify(quote.signature, quote.message, PKCS1v15(), SHA256())
    except InvalidSignature:
        raise EvidenceError("the paravisor's TPM did not sign the quote") from None
    nonce, pcrs = quote.read()
    # The guest selects them. Without this one, the paravisor's RTMRs would stand for its boot.
    if 4 not in pcrs:
        raise EvidenceError("the TPM's quote leaves out PCR 4, which holds the boot programs")
    signature = found.signature
    if signature.outcome == "passed":
        signature = Step.SIGNATURE.passed(f"from the paravisor's TPM, {signature.detail}")
    return replace(
        found,
        tee=report.tee,
        signature=signature,
        measurements={**found.measurements, **{f"pcr{n}": v.hex() for n, v in pcrs.items()}},
        report_data=nonce,
    )
