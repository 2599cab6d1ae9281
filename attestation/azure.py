"""Evidence on Azure, where a paravisor stands between the guest and the hardware."""

import time
import urllib.request
from typing import TypeVar

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tollhouse.attestation import hcl
from tollhouse.attestation.certificates import UNREADABLE
from tollhouse.attestation.collateral import CollateralSource, SnpCollateral, relayed
from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.attestation.errors import ProviderError, TollhouseError
from tollhouse.attestation.fetching import fetch
from tollhouse.attestation.hcl import AzureEvidence, HclReport
from tollhouse.attestation.tpm import Tpm

REPORT_INDEX = "0x01400001"
KEY_HANDLE = "0x81000003"
REPORT_SECONDS = 600  # the host's firmware can change under a running guest

T = TypeVar("T")


class _Certificates(msgspec.Struct):
    vcek: str = msgspec.field(name="vcekCert")
    chain: str = msgspec.field(name="certificateChain")


class _TdQuote(msgspec.Struct):
    quote: str


class AzureProvider:
    """Only the TPM's quote is made for each caller. The hardware's evidence is for its key."""

    simulated = False

    def __init__(self, tpm: Tpm, metadata_url: str, source: CollateralSource | None) -> None:
        self._tpm = tpm
        self._metadata_url = metadata_url.rstrip("/")
        self._source = source
        self._endorsed: tuple[HclReport, bytes] | None = None
        self._endorsed_until = 0.0
        self._amd_chain = ""
        self._latest: bytes | None = None
        self.tee = self._read_report().tee

    def quote(self, report_data: bytes) -> bytes:
        report, endorsement = self._endorsed_report()
        quote = self._tpm.quote(KEY_HANDLE, hcl.nonce_for(report_data))
        self._latest = evidence = AzureEvidence(report, endorsement, quote).encode()
        return evidence

    def collateral(self) -> bytes:
        evidence = self._latest or self.quote(bytes(64))
        if self._source is None and self._amd_chain:
            return msgspec.json.encode(SnpCollateral(self._amd_chain))  # Azure has no CRL
        return relayed(self._source, evidence)

    def _read_report(self) -> HclReport:
        try:
            return HclReport.read(self._tpm.run("nvread", "--hierarchy=o", REPORT_INDEX))
        except TollhouseError as error:
            raise ProviderError(str(error)) from error

    def _endorsed_report(self) -> tuple[HclReport, bytes]:
        if self._endorsed is None or time.monotonic() >= self._endorsed_until:
            try:
                report = self._read_report()
                self._endorsed = report, self._endorsement(report)
            except ProviderError:
                if self._endorsed is None:  # otherwise the last one still vouches for the key
                    raise
            self._endorsed_until = time.monotonic() + REPORT_SECONDS
        return self._endorsed

    def _endorsement(self, report: HclReport) -> bytes:
        try:
            if report.tee == "azure-tdx":
                body = msgspec.json.encode({"report": b64u(report.hardware_report)})
                return from_b64u(self._ask("/acc/tdquote", body, _TdQuote).quote)
            answer = self._ask("/metadata/THIM/amd/certification", None, _Certificates)
            vcek = x509.load_pem_x509_certificate(answer.vcek.encode())
        except (TollhouseError, *UNREADABLE) as error:
            raise ProviderError(f"Azure's metadata service: {error}") from error
        self._amd_chain = answer.chain
        return vcek.public_bytes(Encoding.DER)

    def _ask(self, path: str, body: bytes | None, kind: type[T]) -> T:
        headers = {"Metadata": "true", "Content-Type": "application/json"}
        request = urllib.request.Request(self._metadata_url + path, body, headers)
        # The service refuses what has come through a proxy.
        answer, _ = fetch(request, urllib.request.ProxyHandler({}))
        return msgspec.json.decode(answer, type=kind)
