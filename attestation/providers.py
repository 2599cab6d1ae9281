"""Where a manager's evidence comes from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tollhouse.attestation.errors import CollateralError, ProviderError

REPORT_FOLDER = "/sys/kernel/config/tsm/report"


class Provider(Protocol):
    """Both methods block, so they are called off the event loop. They raise ProviderError."""

    tee: str  # "tdx" or "sev-snp"
    simulated: bool

    def quote(self, report_data: bytes) -> bytes:
        """Evidence that carries these 64 bytes."""

    def collateral(self) -> bytes:
        """The JSON document that a verifier needs beside the evidence."""


def open_provider(
    tee: str,
    *,
    collateral: Sequence[str] = (),
    report_dir: str = REPORT_FOLDER,
    simulated_quote_seconds: float = 0,
) -> Provider:
    """The provider that the config's `tee` names. Nothing falls back to simulation."""
    # Imported here so that a manager on hardware never loads the code that forges quotes.
    if tee == "simulated":
        from tollhouse.attestation.simulator import Simulator

        return Simulator(quote_seconds=simulated_quote_seconds)
    from tollhouse.attestation.collateral import CollateralSource
    from tollhouse.attestation.tsm import TsmProvider

    try:
        source = CollateralSource(collateral) if collateral else None
    except CollateralError as error:
        raise ProviderError(f"`attestation.collateral`: {error}") from error
    provider = TsmProvider(Path(report_dir), source)
    if tee not in ("auto", provider.tee):
        raise ProviderError(f'`tee` is "{tee}", but this machine is {provider.tee}')
    return provider
