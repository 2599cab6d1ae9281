"""The checklist. Verification returns what was proved, or raises. It does no I/O.

 1. The leaf is current, names the host, and chains to a trusted CA. The CA is optional only if
    the pinned measurements cover the VM's image.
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
13. If the policy pins a boot: the event log replays to the evidence, and has that boot alone.
14. If it pins a publisher: their statement, which supplies the pins, is current.

Steps 8 to 11 judge claims. On a live connection they come from the leaf, which the holder of the
attested key presented in this very handshake. Offline they come from a receipt that key signed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec
from cryptography import x509

from tollhouse.attestation import checks, leaf, pins
from tollhouse.attestation.boot import check_boot
from tollhouse.attestation.certificates import raw_extensions
from tollhouse.attestation.checks import Overrides
from tollhouse.attestation.examine import examine
from tollhouse.attestation.findings import Check, Findings, Step
from tollhouse.attestation.layouts import fingerprint
from tollhouse.attestation.policy import Policy
from tollhouse.attestation.release import app_policies, check_release, vm_policies
from tollhouse.attestation.report import Claims, Report, VerificationError


@dataclass(frozen=True, slots=True)
class Trust:
    policy: Policy = field(default_factory=Policy)
    authorities: tuple[x509.Certificate, ...] = ()
    allow_simulated: bool = False
    newest_release: int = 0  # the highest serial of the policy's publisher that was ever seen


@dataclass(frozen=True, slots=True)
class Presented:
    """All that the other end of a connection showed, or a bundle holds, and what we expect."""

    chain: Sequence[x509.Certificate]  # the leaf first; a bundle may have none
    host: str | None  # None: a bundle
    mode: str
    evidence: bytes
    expected_report_data: bytes  # computed on our side, by a recipe of binding.py
    collateral: bytes | None
    manifest: bytes | None  # the body of GET /__privasys/manifest
    boot_log: bytes | None = None
    release: bytes | None = None


@dataclass(frozen=True, slots=True)
class _Vm:
    """The results for one accepted VM."""

    checks: list[Check]
    matched: pins.Match
    rests_on_ca: bool


def verify(presented: Presented, trust: Trust, at: int) -> Report:
    bound = "this key only" if presented.mode == "deterministic" else "this key and TLS session"
    claims = leaf_claims(presented.chain[0])
    return conclude(presented, claims, f"{presented.mode}: {bound}", trust, at)


def verify_evidence(
    evidence: bytes,
    collateral: bytes | None,
    trust: Trust,
    at: int,
    *,
    pins_required: bool,
    boot_log: bytes | None = None,
) -> Report:
    """The vendor's part alone. Saved evidence belongs to no session, so it proves none."""
    found, policy = examine(evidence, collateral, at), trust.policy
    results = _vendor_checks(found, trust)
    results.append(pins.match(found, policy, required=pins_required).check)
    if policy.boot or boot_log is not None:
        results.append(check_boot(found.measurements, boot_log, policy.boot))
    return _accepted(Report(_in_order(results), found))


def conclude(presented: Presented, claims: Claims, bound_to: str, trust: Trust, at: int) -> Report:
    """The checklist that a connection and a receipt share."""
    own = trust.policy
    found = examine(presented.evidence, presented.collateral, at)
    overrides = _overrides(presented.manifest)
    results = [
        *_vendor_checks(found, trust),
        checks.binding(found, presented.expected_report_data, bound_to),
        checks.profile(claims.profile, found, own),
    ]
    vms, apps, release = [own], [own], None
    if own.publisher:
        signed, release = check_release(presented.release, own.publisher, trust.newest_release, at)
        results.append(signed)
        if release:
            vms, apps = vm_policies(release, own), app_policies(release, own)
    vm = min(
        (_vm_checks(presented, claims, found, replace(trust, policy=each), at) for each in vms),
        key=lambda each: _faults(each.checks),
    )
    pinned = vm.checks + min(
        (_app_checks(presented.manifest, claims, overrides, each, own) for each in apps),
        key=_faults,
    )
    if own.publisher and not release:
        pinned = [Check(c.number, c.name, "not checked", "it needs the release") for c in pinned]
    issuer = fingerprint(presented.chain[1]) if len(presented.chain) > 1 else None
    report = Report(
        _in_order(results + pinned),
        found,
        claims,
        overrides,
        presented.mode,
        issuer,
        vm.rests_on_ca,
        release,
    )
    if found.simulated:
        return replace(_accepted(report), proved="nothing, since the evidence is simulated")
    has_ca = vm.rests_on_ca or bool(trust.authorities)
    trusted = pins.still_trusted(found, vm.matched, own, has_ca=has_ca)
    return replace(_accepted(report), proved=vm.matched.scope.value, trusted=trusted)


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


def _vendor_checks(found: Findings, trust: Trust) -> list[Check]:
    return [
        checks.signature(found, trust.allow_simulated),
        checks.revocation(found, trust.policy),
        checks.tcb(found, trust.policy),
        found.debug,
        checks.pinned(Step.MACHINE, found.machine, trust.policy.machines),
    ]


def _vm_checks(presented: Presented, claims: Claims, found: Findings, trust: Trust, at: int) -> _Vm:
    policy, chain = trust.policy, presented.chain
    matched = pins.match(found, policy, required=not found.simulated)
    results = [matched.check]
    # A direct boot's measurement leaves a log nothing to add.
    if policy.boot and matched.scope is not pins.Scope.LAUNCH:
        results.append(check_boot(found.measurements, presented.boot_log, policy.boot))
    rests_on_ca = policy.ca is not None or matched.scope is pins.Scope.FIRMWARE
    if presented.host is not None or (rests_on_ca and chain):
        # The platform answers under any name that is no app's.
        fault = checks.leaf(chain[0], presented.host if claims.of_workload else None, at)
        results.append(fault or checks.issuer(chain, trust.authorities, policy, matched.scope, at))
    elif rests_on_ca:
        results.append(
            Step.CHAIN.failed("the policy needs a CA, and the bundle has no certificate")
        )
    return _Vm(results, matched, rests_on_ca)


def _app_checks(
    manifest: bytes | None, claims: Claims, overrides: Overrides | None, policy: Policy, own: Policy
) -> list[Check]:
    image = checks.pinned(Step.IMAGE, claims.image_digest, policy.image_digests)
    if claims.of_workload:
        prices = checks.price_list(manifest, claims.manifest_hash, policy)
        return [image, prices, checks.overrides(overrides, policy)]
    no_app = "none: this is the platform, not an app"
    return [
        # A release can leave the list empty too, but only the caller can ask for the platform.
        Step.IMAGE.passed(no_app) if own.image_digests == () else image,
        checks.pinned(Step.PRICE_LIST, None, policy.price_lists),
        Step.OVERRIDES.passed(no_app),
    ]


def _faults(results: Sequence[Check]) -> int:
    return sum(check.outcome == "failed" for check in results)


def _in_order(results: Sequence[Check]) -> tuple[Check, ...]:
    return tuple(sorted(results, key=lambda check: check.number))


def _overrides(manifest: bytes | None) -> Overrides | None:
    try:
        return msgspec.json.decode(manifest or b"", type=Overrides)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _accepted(report: Report) -> Report:
    if report.failures:
        raise VerificationError(report)
    return report
