"""Examines a TDX quote with dcap-qvl."""

import re
from dataclasses import replace

import dcap_qvl  # type: ignore[import-untyped]
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tollhouse.attestation import layouts
from tollhouse.attestation.collateral import TdxCollateral, decode
from tollhouse.attestation.errors import CollateralError, EvidenceError
from tollhouse.attestation.findings import Findings, Step

# dcap-qvl makes four of our checks in one call and stops at the first fault. Its words only
# choose which check is shown as failed; any error at all fails the evidence.
_FAULTS = (
    (re.compile("(?i)debug|SEPT_VE|attributes are|profiling"), "debug"),
    (re.compile("(?i)crl|CertRevoked|revocation"), "revocation"),
    (re.compile("(?i)tcb|QE.?Identity|fmspc"), "tcb"),
)
_STEPS = {
    "signature": Step.SIGNATURE,
    "revocation": Step.REVOCATION,
    "tcb": Step.TCB,
    "debug": Step.DEBUG,
}


def examine(quote: bytes, collateral: bytes | None, at: int) -> Findings:
    try:
        parsed = dcap_qvl.parse_quote(quote)
    except ValueError as error:
        raise EvidenceError(f"the TDX quote cannot be parsed: {_one_line(error)}") from error
    report, pck = parsed.report, parsed.pck_extension()
    if isinstance(report, dcap_qvl.SgxEnclaveReport) or pck is None:
        raise EvidenceError("the quote is not a TDX quote with a PCK certificate")
    root = layouts.pck_chain(quote)[-1]
    simulated = layouts.fingerprint(root) not in layouts.INTEL_ROOTS
    registers = (report.rt_mr0, report.rt_mr1, report.rt_mr2, report.rt_mr3)
    found = Findings(
        "tdx",
        signature=Step.SIGNATURE.passed(
            "SIMULATED, under a development root" if simulated else "to Intel's root"
        ),
        revocation=Step.REVOCATION.passed("the CRLs are current and list none of its certificates"),
        debug=Step.DEBUG.passed("the TD cannot be debugged"),
        simulated=simulated,
        measurements={"mrtd": report.mr_td.hex()}
        | {f"rtmr{number}": value.hex() for number, value in enumerate(registers)},
        report_data=report.report_data,
        machine=(pck.platform_instance_id or pck.ppid).hex(),
    )
    try:
        if collateral is None:
            raise CollateralError("there is no collateral to check it against; see --collateral")
        signed = decode(collateral, TdxCollateral)
        if simulated and not _is_development_root(root, signed):
            raise CollateralError("its root is not Intel's")
    except CollateralError as error:
        return _stopped(found, "signature", str(error))
    try:
        verdict = dcap_qvl.verify_with_root_ca(
            quote, _for_library(signed), root.public_bytes(Encoding.DER), at
        )
    except ValueError as error:
        reason = _one_line(error)
        step = next((name for words, name in _FAULTS if words.search(reason)), "signature")
        if "CrlExpired" in reason:
            reason = "the CRL has expired, so the collateral is too old for this date"
        return _stopped(found, step, reason)
    return replace(found, tcb_status=verdict.status, advisories=tuple(verdict.advisory_ids))


def _is_development_root(root: x509.Certificate, collateral: TdxCollateral) -> bool:
    return collateral.development_root == root.public_bytes(Encoding.PEM).decode()


def _for_library(collateral: TdxCollateral) -> dcap_qvl.QuoteCollateralV3:
    # Not `from_json`: that also takes a PCK chain, which would be verified in place of the
    # quote's own, from which we read the machine's identity.
    return dcap_qvl.QuoteCollateralV3(
        collateral.pck_crl_issuer_chain,
        bytes.fromhex(collateral.root_ca_crl),
        bytes.fromhex(collateral.pck_crl),
        collateral.tcb_info_issuer_chain,
        collateral.tcb_info,
        bytes.fromhex(collateral.tcb_info_signature),
        collateral.qe_identity_issuer_chain,
        collateral.qe_identity,
        bytes.fromhex(collateral.qe_identity_signature),
    )


def _stopped(found: Findings, failed: str, reason: str) -> Findings:
    why = f"check {_STEPS[failed].value[0]} stopped the verifier"
    checks = {name: step.not_checked(why) for name, step in _STEPS.items()}
    checks[failed] = _STEPS[failed].failed(reason)
    return replace(
        found,
        signature=checks["signature"],
        revocation=checks["revocation"],
        tcb=checks["tcb"],
        debug=checks["debug"],
    )


def _one_line(error: ValueError) -> str:
    text = str(error).removeprefix("Verification failed: ").replace("\n\nCaused by:", ":")
    return " ".join(text.split())
