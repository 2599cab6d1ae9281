"""What one connection proved."""

from dataclasses import dataclass, field

from cryptography import x509

from tollhouse.attestation.bundle import Session
from tollhouse.attestation.report import Report
from tollhouse.attestation.verify import Presented
from tollhouse.manifest.model import Tool
from tollhouse.manifest.served import Served


@dataclass(frozen=True, kw_only=True)
class Attestation(Report):
    """The checklist's report, with what it was run on."""

    served: Served | None = field(repr=False)  # None: the platform, which has no price list
    presented: Presented = field(repr=False)
    session: Session = field(repr=False)

    @property
    def leaf(self) -> x509.Certificate:
        return self.presented.chain[0]

    @property
    def tools(self) -> tuple[Tool, ...]:
        return self.served.manifest.tools if self.served else ()
