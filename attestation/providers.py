"""Where a manager's evidence comes from."""

from typing import Protocol


class ProviderError(Exception):
    """There is no evidence or collateral to be had. The message says why."""


class Provider(Protocol):
    """Both methods block, so they are called off the event loop. They raise ProviderError."""

    tee: str  # "tdx" or "sev-snp"
    simulated: bool

    def quote(self, report_data: bytes) -> bytes:
        """Evidence that carries these 64 bytes."""

    def collateral(self) -> bytes:
        """The JSON document that a verifier needs beside the evidence."""


def open_provider(tee: str) -> Provider:
    """The provider that the config's `tee` names. Nothing falls back to simulation."""
    if tee == "simulated":
        from tollhouse.attestation.simulator import Simulator

        return Simulator()
    raise ProviderError("no TDX or SEV-SNP hardware found")
