"""Examines an SEV-SNP report: ARK signs ASK, ASK signs the chip's VCEK, VCEK signs the report.

A cloud may have a VLEK for all its chips instead. Its issuer, the ASVK, then stands for the ASK.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from tollhouse.attestation import layouts
from tollhouse.attestation.certificates import common_name, raw_extensions
from tollhouse.attestation.collateral import SnpCollateral, decode
from tollhouse.attestation.errors import CollateralError, TollhouseError
from tollhouse.attestation.findings import Check, Findings, Step
from tollhouse.attestation.layouts import SnpReport

AMD_ARC = "1.3.6.1.4.1.3704.1"
CHIP_ID = f"{AMD_ARC}.4"
CLOUD_ID = f"{AMD_ARC}.5"
TCB_OIDS = {
    "bootloader": f"{AMD_ARC}.3.1",
    "tee": f"{AMD_ARC}.3.2",
    "snp": f"{AMD_ARC}.3.3",
    "microcode": f"{AMD_ARC}.3.8",
    "fmc": f"{AMD_ARC}.3.9",
}
MIGRATION_AGENT = 1 << 18
DEBUG = 1 << 19
MOST_CERTIFICATES = 32  # bounds the search for a chain


@dataclass(frozen=True, slots=True)
class _Chain:
    product: str
    ark: x509.Certificate
    ask: x509.Certificate
    signer: x509.Certificate


def examine(evidence: bytes, collateral: bytes | None, at: int) -> Findings:
    report = SnpReport(evidence)
    now = datetime.fromtimestamp(at, UTC)
    product = report.product
    crls: list[x509.CertificateRevocationList] = []
    try:
        found = report.certificates()
        if collateral is not None:
            relayed, crls = decode(collateral, SnpCollateral).read()
            found += relayed
        chain = _signing_chain(report, found, now)
    except TollhouseError as error:
        why = "there is no chain to AMD's root"
        signature = Step.SIGNATURE.failed(str(error))
        revocation: Check | None = Step.REVOCATION.not_checked(why)
        tcb: Check | None = Step.TCB.not_checked(why)
    else:
        product = chain.product
        signature = Step.SIGNATURE.passed(f"to AMD's {product} root{_whose(report, chain)}")
        revocation = _revocation(chain, crls, now)
        tcb = _tcb_mismatch(report, chain)
    return Findings(
        "sev-snp",
        signature=signature,
        revocation=revocation or Step.REVOCATION.failed("the collateral has no CRL from AMD"),
        lacks_crl=revocation is None,
        tcb=tcb,
        debug=_debug(report),
        measurements={
            "measurement": report.measurement.hex(),
            "host_data": report.host_data.hex(),
            "vmpl": str(report.vmpl),
        },
        report_data=report.report_data,
        # Nothing certifies a chip under a VLEK.
        machine=report.chip_id(product).hex() if report.signer == "VCEK" else None,
        tcb_versions=report.tcb(product),
    )


def _signing_chain(report: SnpReport, found: Sequence[x509.Certificate], now: datetime) -> _Chain:
    if (signer := report.signer) == "none":
        raise CollateralError("the report is signed by neither a VCEK nor a VLEK")
    if len(found) > MOST_CERTIFICATES:
        raise CollateralError(f"the collateral has more than {MOST_CERTIFICATES} certificates")
    chains = list(_chains(list(dict.fromkeys(found))))
    if not chains:
        raise CollateralError(
            f"no {signer} and its issuer lead to one of AMD's roots; supply them with --collateral"
        )
    chains = [chain for chain in chains if _signed(report, chain)]
    if not chains:
        raise CollateralError(f"the report was altered, or no {signer} for this chip signed it")
    for chain in chains:
        links = (chain.ark, chain.ask, chain.signer)
        if all(c.not_valid_before_utc <= now <= c.not_valid_after_utc for c in links):
            return chain
    raise CollateralError(f"the {signer}'s chain is not valid on {now:%Y-%m-%d}")


def _chains(found: Sequence[x509.Certificate]) -> Iterator[_Chain]:
    for ark in found:
        if product := layouts.AMD_ROOTS.get(layouts.fingerprint(ark)):
            for ask in _issued_by(ark, found):
                for signer in _issued_by(ask, found):
                    yield _Chain(product, ark, ask, signer)


def _issued_by(
    issuer: x509.Certificate, found: Sequence[x509.Certificate]
) -> Iterator[x509.Certificate]:
    for certificate in found:
        try:
            certificate.verify_directly_issued_by(issuer)
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
            continue
        if certificate != issuer:
            yield certificate


def _signed(report: SnpReport, chain: _Chain) -> bool:
    key = chain.signer.public_key()
    certified = raw_extensions(chain.signer)
    if report.signer == "VLEK":
        fits = CLOUD_ID in certified
    else:
        fits = certified.get(CHIP_ID) == report.chip_id(chain.product)
    if not fits or not isinstance(key, ec.EllipticCurvePublicKey):
        return False
    signature = encode_dss_signature(*report.signature)
    try:
        key.verify(signature, report.raw[: layouts.SNP_SIGNED_BYTES], ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        return False
    return True


def _whose(report: SnpReport, chain: _Chain) -> str:
    if report.signer != "VLEK":
        return ""
    cloud = raw_extensions(chain.signer)[CLOUD_ID][2:]  # a short IA5String
    return f", by the VLEK of {cloud.decode(errors='replace')}"


def _revocation(
    chain: _Chain, crls: Sequence[x509.CertificateRevocationList], now: datetime
) -> Check | None:
    """The ARK's list names revoked ASKs. A VCEK is never listed; a newer TCB supersedes it."""
    if not crls:
        return None
    key = chain.ark.public_key()
    signed = [
        crl
        for crl in crls
        if crl.issuer == chain.ark.subject
        and isinstance(key, rsa.RSAPublicKey)
        and crl.is_signature_valid(key)
    ]
    if not signed:
        return Step.REVOCATION.failed(f"no CRL is signed by {common_name(chain.ark)}")
    serial = chain.ask.serial_number
    if any(crl.get_revoked_certificate_by_serial_number(serial) is not None for crl in signed):
        return Step.REVOCATION.failed(f"AMD has revoked {common_name(chain.ask)}")
    if not any(c.next_update_utc and c.last_update_utc <= now <= c.next_update_utc for c in signed):
        return Step.REVOCATION.failed(f"the CRL is not current on {now:%Y-%m-%d}")
    return Step.REVOCATION.passed(
        f"AMD's CRL is current and does not list {common_name(chain.ask)}"
    )


def _tcb_mismatch(report: SnpReport, chain: _Chain) -> Check | None:
    certified = raw_extensions(chain.signer)
    for name, version in report.tcb(chain.product).items():
        if certified.get(TCB_OIDS[name]) != asn1.encode_der(version):
            return Step.TCB.failed(
                f"the report claims {name} {version}, which its {report.signer} does not"
            )
    return None


def _debug(report: SnpReport) -> Check:
    for bit, what in ((DEBUG, "debugging"), (MIGRATION_AGENT, "a migration agent")):
        if report.policy & bit:
            return Step.DEBUG.failed(f"the guest policy {report.policy:#x} allows {what}")
    return Step.DEBUG.passed("the guest policy allows no debugging and no migration agent")
