"""Where a manager's evidence comes from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tollhouse.attestation import eventlog, hcl
from tollhouse.attestation.collateral import CollateralSource
from tollhouse.attestation.errors import CollateralError, EvidenceError, ProviderError
from tollhouse.attestation.files import read_bytes

REPORT_FOLDER = "/sys/kernel/config/tsm/report"
TPM = "device:/dev/tpmrm0"
METADATA_URL = "http://169.254.169.254"

_TPM_LOG = "/sys/kernel/security/tpm0/binary_bios_measurements"
_TDX_LOG = "/sys/firmware/acpi/tables/data/CCEL"


class Provider(Protocol):
    """Both methods block, so they are called off the event loop. They raise ProviderError."""

    tee: str  # "tdx", "sev-snp", "azure-tdx" or "azure-snp"
    simulated: bool

    def quote(self, report_data: bytes) -> bytes:
        """Evidence that is bound to these 64 bytes."""

    def collateral(self) -> bytes:
        """The JSON document that a verifier needs beside the evidence."""


def open_provider(
    tee: str,
    *,
    collateral: Sequence[str] = (),
    report_dir: str = REPORT_FOLDER,
    tpm: str = TPM,
    metadata_url: str = METADATA_URL,
    simulated_vtpm: bool = False,
    simulated_quote_seconds: float = 0,
) -> Provider:
    """The provider that the config's `tee` names. Nothing falls back to simulation."""
    if tee == "simulated":
        return _simulated(tpm if simulated_vtpm else None, simulated_quote_seconds)
    try:
        source = CollateralSource(collateral) if collateral else None
    except CollateralError as error:
        raise ProviderError(f"`attestation.collateral`: {error}") from error
    if tee == "azure":
        return _azure(tpm, metadata_url, source)
    provider = _hardware(report_dir, tpm, metadata_url, source)
    if tee not in ("auto", hcl.HARDWARE.get(provider.tee, provider.tee)):
        raise ProviderError(f'`tee` is "{tee}", but this machine is {provider.tee}')
    return provider


def read_boot_log(provider: Provider, path: str | None) -> bytes | None:
    """The log of what the provider's registers hold, if they have one. Raises EvidenceError."""
    if path is None:
        if provider.tee in hcl.HARDWARE:
            path = _TPM_LOG
        elif provider.tee == "tdx" and not provider.simulated:
            path = _TDX_LOG
        else:
            return None
    return eventlog.without_padding(read_bytes(Path(path), EvidenceError, eventlog.MOST_BYTES))


# Each imports its providers itself, so that a manager on hardware never loads code that forges.


def _simulated(tpm: str | None, quote_seconds: float) -> Provider:
    from tollhouse.attestation.simulator import Simulator

    if tpm is None:
        return Simulator(quote_seconds=quote_seconds)
    from tollhouse.attestation.simulated_paravisor import SimulatedParavisor
    from tollhouse.attestation.tpm import Tpm

    return SimulatedParavisor(Tpm(tpm), Simulator())


def _hardware(
    report_dir: str, tpm: str, metadata_url: str, source: CollateralSource | None
) -> Provider:
    from tollhouse.attestation.tsm import NoReports, TsmProvider

    try:
        return TsmProvider(Path(report_dir), source)
    except NoReports as error:
        no_reports = str(error)
    try:
        return _azure(tpm, metadata_url, source)
    except ProviderError as error:
        raise ProviderError(
            f'{no_reports}, and {error}. For development, set tee = "simulated"'
        ) from error


def _azure(tpm: str, metadata_url: str, source: CollateralSource | None) -> Provider:
    from tollhouse.attestation.azure import AzureProvider
    from tollhouse.attestation.tpm import Tpm

    try:
        return AzureProvider(Tpm(tpm), metadata_url, source)
    except ProviderError as error:
        raise ProviderError(f"no TPM has Azure's report ({error})") from error
