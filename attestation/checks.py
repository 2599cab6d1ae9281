"""The steps of the checklist, each a pure function that gives one Check."""

import hmac
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec
from cryptography import x509
from OpenSSL import crypto

from tollhouse.attestation import hcl
from tollhouse.attestation.certificates import common_name
from tollhouse.attestation.encoding import sha256
from tollhouse.attestation.findings import Check, Findings, Step
from tollhouse.attestation.layouts import fingerprint
from tollhouse.attestation.pins import Scope
from tollhouse.attestation.policy import Policy

# Version 1 put the quote in the leaf, where it bound no session.
V1_QUOTE_OIDS = ("1.2.840.113741.1.5.5.1.6", "1.2.840.113741.1.13.1.0")


class Overrides(msgspec.Struct, frozen=True):
    """The part of the served manifest that says how a load changed what the image runs."""

    command: tuple[str, ...]
    volumes: tuple[str, ...]


def leaf(presented: x509.Certificate, host: str | None, at: int) -> Check | None:
    """The part of the first step that asks no CA. None if it finds no fault."""
    now = datetime.fromtimestamp(at, UTC)
    if any(each.oid.dotted_string in V1_QUOTE_OIDS for each in presented.extensions):
        return Step.CHAIN.failed("the leaf carries an RA-TLS v1 quote, which can be relayed")
    start, end = presented.not_valid_before_utc, presented.not_valid_after_utc
    if not start <= now <= end:
        return Step.CHAIN.failed(
            f"the leaf is valid from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC, and it "
            f"is {now:%Y-%m-%d %H:%M}"
        )
    if host is not None and host.lower() not in (names := host_names(presented)):
        return Step.CHAIN.failed(f"expected a leaf for {host}, found one for {_listed(names)}")
    return None


def issuer(
    presented: Sequence[x509.Certificate],
    authorities: Sequence[x509.Certificate],
    policy: Policy,
    scope: Scope,
    at: int,
) -> Check:
    """Holds the leaf to the caller's CA, to the policy's, or to neither if the pins will do."""
    check = _issued_under(authorities, presented, at) if authorities else None
    if policy.ca is not None and not (check and check.outcome == "failed"):
        wanted = [each.lower() for each in policy.ca]
        if anchors := [each for each in presented[1:] if fingerprint(each) in wanted]:
            return _issued_under(anchors, presented, at)
        found = _listed([fingerprint(each) for each in presented[1:]])
        return Step.CHAIN.failed(f"expected the CA {_listed(wanted)}, found {found}")
    if check:
        return check
    if scope is Scope.NOTHING:
        return Step.CHAIN.failed(
            "nothing to trust: give the manager's CA (--ca) or pin its measurements (--policy)"
        )
    if scope is Scope.FIRMWARE:
        return Step.CHAIN.failed(
            "the pinned measurements are not known to cover more than the firmware, so anyone's "
            "VM of this shape may have them: pin the manager's CA too, with the policy's `ca`, "
            "which --save-policy writes, or for a connection with --ca"
        )
    return Step.CHAIN.not_pinned("no CA given; the pinned measurements vouch for the leaf")


def _issued_under(
    authorities: Sequence[x509.Certificate], presented: Sequence[x509.Certificate], at: int
) -> Check:
    store = crypto.X509Store()
    store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)  # an intermediate will do as an anchor
    store.set_time(datetime.fromtimestamp(at, UTC))
    for authority in authorities:
        store.add_cert(crypto.X509.from_cryptography(authority))
    sent = [crypto.X509.from_cryptography(each) for each in presented]
    try:
        path = crypto.X509StoreContext(store, sent[0], sent[1:]).get_verified_chain()
    except crypto.X509StoreContextError as error:
        expected = _listed([common_name(each) for each in authorities])
        found = presented[0].issuer.rfc4514_string()
        return Step.CHAIN.failed(f"expected a leaf from {expected}, found {found}: {error}")
    return Step.CHAIN.passed(f"issued by {common_name(path[-1].to_cryptography())}")


def signature(found: Findings, allow_simulated: bool) -> Check:
    if found.simulated and not allow_simulated and found.signature.outcome != "failed":
        return Step.SIGNATURE.failed(
            "the evidence is simulated and proves nothing; for development, --allow-simulated"
        )
    return found.signature


def revocation(found: Findings, policy: Policy) -> Check:
    if found.lacks_crl and not policy.snp_crl_required:
        return Step.REVOCATION.not_checked("the collateral has no CRL from AMD")
    return found.revocation


def tcb(found: Findings, policy: Policy) -> Check:
    if found.tcb:
        return found.tcb
    if found.tcb_status:
        status = " ".join((str(found.tcb_status), *found.advisories))
        if found.tcb_status not in policy.tdx_statuses:
            return Step.TCB.failed(f"expected {_listed(policy.tdx_statuses)}, found {status}")
        return Step.TCB.passed(status)
    for name, least in policy.snp_minimum_tcb.items():
        if (version := found.tcb_versions.get(name, least)) < least:
            return Step.TCB.failed(f"expected {name} {least} or later, found {version}")
    versions = ", ".join(f"{name} {version}" for name, version in found.tcb_versions.items())
    return (Step.TCB.passed if policy.snp_minimum_tcb else Step.TCB.not_pinned)(versions)


def binding(found: Findings, expected: bytes, meaning: str) -> Check:
    if found.report_data is None:
        return Step.BINDING.not_checked("the evidence could not be read")
    if found.tee in hcl.HARDWARE:
        expected = hcl.nonce_for(expected)
    if not hmac.compare_digest(found.report_data, expected):
        return Step.BINDING.failed(
            f"the evidence was made for another key or session: expected report_data "
            f"{expected.hex()[:32]}…, found {found.report_data.hex()[:32]}…"
        )
    return Step.BINDING.passed(meaning)


def profile(claimed: str | None, found: Findings, policy: Policy) -> Check:
    accepted = ("dev",) if found.simulated else policy.profiles
    if claimed not in accepted:
        return Step.PROFILE.failed(f"expected {_listed(accepted)}, found {claimed or 'none'}")
    return Step.PROFILE.passed(str(claimed))


def pinned(step: Step, value: str | None, accepted: Sequence[str] | None) -> Check:
    if accepted is None:
        return step.not_pinned(value or "none")
    if value not in [each.lower() for each in accepted]:
        return step.failed(f"expected {_listed(accepted)}, found {value or 'none'}")
    return step.passed(str(value))


def price_list(served: bytes | None, attested: bytes | None, policy: Policy) -> Check:
    if attested is None:
        return Step.PRICE_LIST.failed("the leaf has no hash of a price list")
    if served is None or sha256(served) != attested:
        found = "none" if served is None else sha256(served).hex()
        return Step.PRICE_LIST.failed(f"expected the list hashed {attested.hex()}, found {found}")
    if policy.price_lists is None:
        return Step.PRICE_LIST.passed(attested.hex())
    return pinned(Step.PRICE_LIST, attested.hex(), policy.price_lists)


def overrides(found: Overrides | None, policy: Policy) -> Check:
    """Either can make a measured image run code that was never measured."""
    if found is None:
        return Step.OVERRIDES.failed("the manifest does not say which command and volumes run")
    if found.command != policy.command:
        return Step.OVERRIDES.failed(
            f"expected the command {list(policy.command)}, found {list(found.command)}"
        )
    if sorted(found.volumes) != sorted(policy.volumes):
        return Step.OVERRIDES.failed(
            f"expected the volumes {list(policy.volumes)}, found {list(found.volumes)}"
        )
    return Step.OVERRIDES.passed("as pinned" if found.command or found.volumes else "none")


def host_names(certificate: x509.Certificate) -> list[str]:
    return [
        str(name.value).lower()
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
    ]


def _listed(values: Sequence[str]) -> str:
    return " or ".join(values) or "nothing"
