"""What the checklist gives: each result, and what was seen."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tollhouse.attestation.checks import Overrides
from tollhouse.attestation.errors import TollhouseError
from tollhouse.attestation.findings import Check, Findings
from tollhouse.attestation.pins import pinning
from tollhouse.attestation.policy import Policy
from tollhouse.attestation.release import Release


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


@dataclass(frozen=True)
class Report:
    """The result of each check, and what was seen."""

    checks: tuple[Check, ...]
    findings: Findings
    claims: Claims = field(default_factory=Claims)
    overrides: Overrides | None = None
    mode: str | None = None
    ca: str | None = None  # the fingerprint of the leaf's issuer, as a policy would pin it
    rests_on_ca: bool = False  # whether the evidence alone fell short of the policy
    release: Release | None = None  # only one that the pinned publisher signed
    proved: str | None = None  # this and the next only if no check failed
    trusted: tuple[str, ...] = ()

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
            "ca": self.ca,
            "release": self.release and self.release.summary(),
            "proved": self.proved,
            "trusted": list(self.trusted) or None,
            "checks": [dataclasses.asdict(check) for check in self.checks],
        }
        return {name: value for name, value in fields.items() if value is not None}

    def as_policy(self, base: Policy) -> Policy:
        """`base`, changed to pin what was seen. The caller decides whether that deserves trust."""
        seen = {
            # A policy for the platform accepts no app.
            "image_digests": [self.image_digest] if self.image_digest else [],
            "price_lists": self.manifest_hash and [self.manifest_hash.hex()],
            **(msgspec.to_builtins(self.overrides) or {}),
        }
        return msgspec.convert(msgspec.to_builtins(self.pinning_vm(base)) | seen, Policy)

    def pinning_vm(self, base: Policy) -> Policy:
        """The part of `as_policy` that is about the VM, whatever app it runs."""
        return pinning(self.findings, self.ca, base)


class VerificationError(TollhouseError):
    """A check failed. `attestation` holds every result and what was seen, none of it proved."""

    def __init__(self, report: Report) -> None:
        super().__init__("; ".join(map(str, report.failures)))
        self.attestation = report
        self.checks = report.checks
