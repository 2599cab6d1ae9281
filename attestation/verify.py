"""The checklist. Verification returns what was proved, or raises. It does no I/O.

 1. The leaf chains to a trusted CA, is current, and names the host.
 2. The evidence is signed by a key that leads to a pinned Intel or AMD root.
 3. No certificate in that chain is revoked.
 4. The platform's firmware is at an accepted level.
 5. The VM cannot be debugged.
 6. Its measurements are the pinned ones.
 7. The evidence was made for this key and this TLS session.
 8. The profile is an accepted one.
 9. The image is a pinned one.
10. The price list is the one whose hash was attested.
11. The load set no command or volumes that the policy did not pin.
12. The machine is a pinned one.

Steps 8 to 11 judge claims. On a live connection they come from the leaf, which the holder of the
attested key presented in this very handshake. Offline they come from a receipt that key signed.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from cryptography import x509

from tollhouse.attestation import checks, layouts, leaf, snp, tdx
from tollhouse.attestation.certificates import raw_extensions
from tollhouse.attestation.checks import Overrides
from tollhouse.attestation.errors import EvidenceError, TollhouseError
from tollhouse.attestation.findings import Check, Findings, Step, unreadable
from tollhouse.attestation.policy import Policy


@dataclass(frozen=True, slots=True)
class Trust:
    policy: Policy = field(default_factory=Policy)
    authorities: tuple[x509.Certificate, ...] = ()
    allow_simulated: bool = False


@dataclass(frozen=True, slots=True)
class Claims:
    """What the holder of the attested key says is running."""

    profile: str | None = None
    image_digest: str | None = None  # None: the platform itself
    manifest_hash: bytes | None = None
    image_ref: str | None = None
    app_id: str | None = None

    @property
    def of_workload(self) -> bool:
        return self.image_digest is not None or self.manifest_hash is not None


@dataclass(frozen=True, slots=True)
class Presented:
    """All that the other end of a connection showed, and what we expect of it."""

    chain: Sequence[x509.Certificate]  # the leaf first
    host: str
    mode: str
    evidence: bytes
    expected_report_data: bytes  # computed on our side, by a recipe of binding.py
    collateral: bytes | None
    manifest: bytes | None  # the body of GET /__privasys/manifest


@dataclass(frozen=True)
class Report:
    """The result of each check, and what was seen."""

    checks: tuple[Check, ...]
    findings: Findings
    claims: Claims = field(default_factory=Claims)
    overrides: Overrides | None = None
    mode: str | None = None

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.outcome == "failed"]

    @property
    def tee(self) -> str:
        return self.findings.tee

    @property
    def simulated(self) -> bool:
        return self.findings.simulated

    @property
    def measurements(self) -> Mapping[str, str]:
        return self.findings.measurements

    @property
    def machine(self) -> str | None:
        return self.findings.machine

    @property
    def tcb_status(self) -> str | None:
        return self.findings.tcb_status

    @property
    def profile(self) -> str | None:
        return self.claims.profile

    @property
    def image_digest(self) -> str | None:
        return self.claims.image_digest

    @property
    def image_ref(self) -> str | None:
        return self.claims.image_ref

    @property
    def app_id(self) -> str | None:
        return self.claims.app_id

    @property
    def manifest_hash(self) -> bytes | None:
        return self.claims.manifest_hash

    def document(self) -> dict[str, Any]:
        """The same, fit for JSON. What was not seen is left out."""
        found = self.findings
        fields = {
            "verified": not self.failures,
            "tee": found.tee,
            "simulated": found.simulated,
            "mode": self.mode,
            "measurements": dict(found.measurements),
            "report_data": found.report_data and found.report_data.hex(),
            "machine": found.machine,
            "tcb_status": found.tcb_status,
            "advisories": list(found.advisories) or None,
            "tcb_versions": dict(found.tcb_versions) or None,
            **dataclasses.asdict(self.claims),
            "manifest_hash": self.manifest_hash and self.manifest_hash.hex(),
            **(msgspec.to_builtins(self.overrides) or {}),
            "checks": [dataclasses.asdict(check) for check in self.checks],
        }
        return {name: value for name, value in fields.items() if value is not None}

    def as_policy(self, base: Policy) -> Policy:
        """`base`, changed to pin what was seen. The caller decides whether that deserves trust."""
        seen: dict[str, Any] = msgspec.to_builtins(base) | {"tdx": [], "snp": []}
        if self.tee == "tdx":
            pinned = {name for pin in base.tdx for name in msgspec.to_builtins(pin)}
            names = {"mrtd", "rtmr1", "rtmr2", *pinned}
            seen["tdx"] = [{name: self.measurements[name] for name in names}]
        else:
            seen["snp"] = [{**self.measurements, "vmpl": int(self.measurements["vmpl"])}]
            seen["snp_minimum_tcb"] = dict(self.findings.tcb_versions)
        seen["image_digests"] = self.image_digest and [self.image_digest]
        seen["price_lists"] = self.manifest_hash and [self.manifest_hash.hex()]
        return msgspec.convert(seen | (msgspec.to_builtins(self.overrides) or {}), Policy)


class VerificationError(TollhouseError):
    """A check failed. `attestation` holds every result and what was seen, none of it proved."""

    def __init__(self, report: Report) -> None:
        super().__init__(
            "; ".join(f"check {c.number} ({c.name}) failed: {c.detail}" for c in report.failures)
        )
        self.attestation = report
        self.checks = report.checks


def verify(presented: Presented, trust: Trust, at: int) -> Report:
    claims = leaf_claims(presented.chain[0])
    # The platform answers under any name that is no app's.
    host = presented.host if claims.of_workload else None
    chain = checks.chain(presented.chain, trust.authorities, host, trust.policy, at)
    found = examine(presented.evidence, presented.collateral, at)
    bound = "this key only" if presented.mode == "deterministic" else "this key and TLS session"
    binding = checks.binding(found, presented.expected_report_data, f"{presented.mode}: {bound}")
    return conclude(found, claims, presented.manifest, trust, [chain, binding], presented.mode)


def verify_evidence(
    evidence: bytes, collateral: bytes | None, trust: Trust, at: int, *, pins_required: bool
) -> Report:
    """The vendor's part alone. Saved evidence belongs to no session, so it proves none."""
    found = examine(evidence, collateral, at)
    return _accepted(
        Report(tuple(_evidence_checks(found, trust, pins_required=pins_required)), found)
    )


def conclude(
    found: Findings,
    claims: Claims,
    manifest: bytes | None,
    trust: Trust,
    made: Sequence[Check],
    mode: str,
) -> Report:
    """Adds to the checks already `made` all those that a connection and a receipt share."""
    policy = trust.policy
    overrides = _overrides(manifest)
    results = [
        *made,
        *_evidence_checks(found, trust, pins_required=not found.simulated),
        checks.profile(claims.profile, found, policy),
        checks.pinned(Step.IMAGE, claims.image_digest, policy.image_digests),
    ]
    if claims.of_workload:
        results.append(checks.price_list(manifest, claims.manifest_hash, policy))
        results.append(checks.overrides(overrides, policy))
    else:
        results.append(checks.pinned(Step.PRICE_LIST, None, policy.price_lists))
        results.append(Step.OVERRIDES.passed("none: this is the platform, not an app"))
    results.sort(key=lambda check: check.number)
    return _accepted(Report(tuple(results), found, claims, overrides, mode))


def leaf_claims(certificate: x509.Certificate) -> Claims:
    values = raw_extensions(certificate)
    texts = {oid: value.decode(errors="replace") for oid, value in values.items()}
    digest, app_id = values.get(leaf.IMAGE_DIGEST), values.get(leaf.APP_ID)
    return Claims(
        profile=texts.get(leaf.PROFILE),
        image_digest=None if digest is None else f"sha256:{digest.hex()}",
        manifest_hash=values.get(leaf.MANIFEST_HASH),
        image_ref=texts.get(leaf.IMAGE_REF),
        app_id=None if app_id is None else app_id.hex(),
    )


# All the connections of one batch bring the same evidence within the same second or two.
@functools.lru_cache(maxsize=16)
def examine(evidence: bytes, collateral: bytes | None, at: int) -> Findings:
    tee = "unknown"
    try:
        tee = layouts.tee_of(evidence)
        return (tdx.examine if tee == "tdx" else snp.examine)(evidence, collateral, at)
    except EvidenceError as error:
        return unreadable(tee, str(error))


def _evidence_checks(found: Findings, trust: Trust, *, pins_required: bool) -> list[Check]:
    return [
        checks.signature(found, trust.allow_simulated),
        checks.revocation(found, trust.policy),
        checks.tcb(found, trust.policy),
        found.debug,
        checks.measurements(found, trust.policy, required=pins_required),
        checks.pinned(Step.MACHINE, found.machine, trust.policy.machines),
    ]


def _overrides(manifest: bytes | None) -> Overrides | None:
    try:
        return msgspec.json.decode(manifest or b"", type=Overrides)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _accepted(report: Report) -> Report:
    if report.failures:
        raise VerificationError(report)
    return report
