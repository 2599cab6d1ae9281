"""The checklist's steps, and what a vendor's part of it found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

Outcome = Literal["passed", "failed", "not pinned", "not checked"]


class Step(Enum):
    CHAIN = 1, "certificate chain"
    SIGNATURE = 2, "evidence signature"
    REVOCATION = 3, "revocation"
    TCB = 4, "TCB"
    DEBUG = 5, "debug off"
    MEASUREMENTS = 6, "measurements"
    BINDING = 7, "session binding"
    PROFILE = 8, "profile"
    IMAGE = 9, "image digest"
    PRICE_LIST = 10, "price list hash"
    OVERRIDES = 11, "command and volumes"
    MACHINE = 12, "machine"
    BOOT = 13, "boot"
    RELEASE = 14, "signed release"

    def passed(self, detail: str) -> "Check":
        return Check(*self.value, "passed", detail)

    def failed(self, detail: str) -> "Check":
        return Check(*self.value, "failed", detail)

    def not_pinned(self, detail: str) -> "Check":
        """The policy leaves this open."""
        return Check(*self.value, "not pinned", detail)

    def not_checked(self, detail: str) -> "Check":
        """Only ever given beside a failure, or where the caller waived the step."""
        return Check(*self.value, "not checked", detail)


@dataclass(frozen=True, slots=True)
class Check:
    number: int
    name: str
    outcome: Outcome
    detail: str

    def __str__(self) -> str:
        return f"check {self.number} ({self.name}) {self.outcome}: {self.detail}"


@dataclass(frozen=True, slots=True)
class Findings:
    """What one piece of evidence says. It is true only if `signature` passed."""

    tee: str
    signature: Check
    revocation: Check
    debug: Check
    tcb: Check | None = None  # None: the signed facts below are for the policy to judge
    simulated: bool = False
    measurements: Mapping[str, str] = field(default_factory=dict)
    report_data: bytes | None = None  # on Azure, the nonce of the TPM's quote
    machine: str | None = None
    tcb_status: str | None = None  # TDX: Intel's verdict
    advisories: tuple[str, ...] = ()
    tcb_versions: Mapping[str, int] = field(default_factory=dict)  # SEV-SNP
    lacks_crl: bool = False


def unreadable(tee: str, reason: str) -> Findings:
    why = "the evidence could not be read"
    return Findings(
        tee,
        signature=Step.SIGNATURE.failed(reason),
        revocation=Step.REVOCATION.not_checked(why),
        tcb=Step.TCB.not_checked(why),
        debug=Step.DEBUG.not_checked(why),
    )
