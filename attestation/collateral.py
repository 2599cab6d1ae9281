"""Collateral: the vendor-signed certificates and lists against which evidence is checked.

It needs no trusted path, since the verifier checks every signature and date in it.
"""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlencode

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tollhouse.attestation import certificates, hcl, layouts
from tollhouse.attestation.certificates import UNREADABLE, parsed
from tollhouse.attestation.errors import CollateralError, ProviderError, TollhouseError
from tollhouse.attestation.fetching import NotFound, get_collateral
from tollhouse.attestation.files import read_bytes

CACHE_SECONDS = 3600
# Intel's and AMD's own tools are configured with these paths, which we add ourselves.
_API_PATH = re.compile(r"(/(sgx|tdx)/certification/v4|/v[cl]ek/v1)?/*\Z")

T = TypeVar("T")


class TdxCollateral(msgspec.Struct, frozen=True, omit_defaults=True):
    """The JSON form that dcap-qvl writes: chains in PEM, lists and signatures in hex."""

    pck_crl_issuer_chain: str
    root_ca_crl: str
    pck_crl: str
    tcb_info_issuer_chain: str
    tcb_info: str
    tcb_info_signature: str
    qe_identity_issuer_chain: str
    qe_identity: str
    qe_identity_signature: str
    development_root: str | None = None  # only from the simulator


class SnpCollateral(msgspec.Struct, frozen=True):
    certificates: str  # PEM: the signing key's chain, less any part that comes with the report
    crls: tuple[str, ...] = ()  # DER, in hex

    def read(self) -> tuple[list[x509.Certificate], list[x509.CertificateRevocationList]]:
        text = self.certificates.encode()
        try:
            return (
                x509.load_pem_x509_certificates(text) if text else [],
                [parsed(x509.load_der_x509_crl(bytes.fromhex(crl))) for crl in self.crls],
            )
        except UNREADABLE as error:
            raise CollateralError("the SEV-SNP collateral is damaged") from error


class _Statement(msgspec.Struct):
    issued: datetime = msgspec.field(name="issueDate")
    fmspc: str = ""


def decode(document: bytes | str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(document, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CollateralError(f"the collateral cannot be read: {error}") from error


def issued_at(evidence: bytes, document: bytes) -> float:
    """The first moment at which all of this collateral had been issued."""
    if layouts.tee_of(hcl.hardware_part(evidence)) == "tdx":
        tdx = decode(document, TdxCollateral)
        dates = [decode(text, _Statement).issued for text in (tdx.tcb_info, tdx.qe_identity)]
    else:
        found, crls = decode(document, SnpCollateral).read()
        dates = [each.not_valid_before_utc for each in found] + [c.last_update_utc for c in crls]
    return max((date.timestamp() for date in dates), default=0)


class CollateralSource:
    """Files, which are read afresh each time, or a service, whose answers are cached."""

    def __init__(self, places: Sequence[str | Path]) -> None:
        urls = [str(place) for place in places if is_url(place)]
        if urls and len(places) > 1:
            raise CollateralError("collateral comes from files or from one service, not both")
        self._url = _API_PATH.sub("", urls[0]) if urls else None
        self._files = [Path(place) for place in places]
        self._cache: dict[str, tuple[float, bytes]] = {}

    def for_evidence(self, evidence: bytes) -> bytes:
        """Blocks. Returns the JSON document that the verifier takes."""
        evidence = hcl.hardware_part(evidence)
        tdx = layouts.tee_of(evidence) == "tdx"
        if self._url is None:
            return _tdx_from_files(self._files, evidence) if tdx else _snp_from_files(self._files)
        service = (_IntelService if tdx else _AmdService)(self._url, evidence)
        expiry, document = self._cache.get(service.key, (0.0, b""))
        if time.monotonic() >= expiry:
            try:
                document = msgspec.json.encode(service.fetch())
            except CollateralError:
                if not document:  # otherwise the last answer serves until its own dates run out
                    raise
            else:
                self._cache[service.key] = (time.monotonic() + CACHE_SECONDS, document)
        return document


def relayed(source: CollateralSource | None, evidence: bytes) -> bytes:
    """What a manager passes on to its callers."""
    if source is None:
        raise ProviderError("`attestation.collateral` names no files and no service")
    try:
        return source.for_evidence(evidence)
    except TollhouseError as error:
        raise ProviderError(str(error)) from error


def is_url(place: str | Path) -> bool:
    return isinstance(place, str) and place.startswith(("http://", "https://"))


def _tdx_from_files(files: Sequence[Path], quote: bytes) -> bytes:
    wanted = layouts.fmspc(layouts.pck_chain(quote)[0])
    fitting: list[tuple[datetime, TdxCollateral]] = []
    for path in files:
        data = read_bytes(path, CollateralError)
        if b"tcb_info" not in data and _vendor_items(data):
            continue  # such as Intel's root, which is pinned here already
        try:
            collateral = decode(data.decode("utf-8-sig"), TdxCollateral)
            statement = decode(collateral.tcb_info, _Statement)
        except (CollateralError, UnicodeDecodeError) as error:
            raise CollateralError(f"{path}: not TDX collateral in JSON: {error}") from error
        if statement.fmspc.upper() == wanted:
            fitting.append((statement.issued, collateral))
    if not fitting:
        raise CollateralError(f"no collateral file is for this quote's platform, FMSPC {wanted}")
    return msgspec.json.encode(max(fitting, key=lambda pair: pair[0].timestamp())[1])


_Item = x509.Certificate | x509.CertificateRevocationList


def _snp_from_files(files: Sequence[Path]) -> bytes:
    items: list[_Item] = []
    for path in files:
        data = read_bytes(path, CollateralError)
        found = _vendor_items(data)
        if not found:
            try:
                saved = decode(data.decode("utf-8-sig"), SnpCollateral).read()
            except (CollateralError, UnicodeDecodeError) as error:
                raise CollateralError(
                    f"{path}: not a certificate, a CRL or SEV-SNP collateral in JSON"
                ) from error
            found = [*saved[0], *saved[1]]
        items += found
    return msgspec.json.encode(_snp_collateral(items))


def _vendor_items(data: bytes) -> list[_Item]:
    """Certificates and CRLs, in any of the forms in which the vendors serve them."""
    items: list[_Item] = []
    with suppress(ValueError, x509.InvalidVersion):
        items += x509.load_pem_x509_certificates(data)
    for load in (x509.load_der_x509_certificate, x509.load_der_x509_crl, x509.load_pem_x509_crl):
        with suppress(ValueError, x509.InvalidVersion):
            items.append(load(data))
    return items


def _snp_collateral(items: Sequence[_Item]) -> SnpCollateral:
    found = [item for item in items if isinstance(item, x509.Certificate)]
    crls = [item for item in items if not isinstance(item, x509.Certificate)]
    return SnpCollateral(
        certificates.pem(*found).decode(), tuple(c.public_bytes(Encoding.DER).hex() for c in crls)
    )


class _IntelService:
    """Version 4 of the API of Intel's PCS, which a PCCS also speaks."""

    def __init__(self, url: str, quote: bytes) -> None:
        chain = layouts.pck_chain(quote)
        self._url = url
        self._root = chain[-1]
        self._fmspc = layouts.fmspc(chain[0])
        self._ca = "processor" if "Processor" in chain[0].issuer.rfc4514_string() else "platform"
        self.key = f"{self._fmspc} {self._ca}"

    def fetch(self) -> TdxCollateral:
        crl, headers = get_collateral(
            f"{self._url}/sgx/certification/v4/pckcrl?ca={self._ca}&encoding=der"
        )
        return TdxCollateral(
            unquote(headers.get("SGX-PCK-CRL-Issuer-Chain", "")),
            self._root_crl(),
            crl.hex(),
            *self._statement(f"tcb?fmspc={self._fmspc}", "tcbInfo", "TCB-Info-Issuer-Chain"),
            *self._statement("qe/identity", "enclaveIdentity", "SGX-Enclave-Identity-Issuer-Chain"),
        )

    def _statement(self, path: str, member: str, chain_header: str) -> tuple[str, str, str]:
        body, headers = get_collateral(f"{self._url}/tdx/certification/v4/{path}")
        # The signature covers the member's exact bytes, so it is not parsed and written again.
        members = decode(body, dict[str, msgspec.Raw])
        if member not in members or "signature" not in members:
            raise CollateralError(f"{self._url} gave no signed {member}")
        return (
            unquote(headers.get(chain_header, "")),
            bytes(members[member]).decode(errors="replace"),
            decode(bytes(members["signature"]), str),
        )

    def _root_crl(self) -> str:
        try:
            return get_collateral(f"{self._url}/sgx/certification/v4/rootcacrl")[0].decode(
                "latin-1"
            )
        except NotFound:
            # Only a PCCS has that path. The address in a root is followed only if it is Intel's.
            if layouts.fingerprint(self._root) not in layouts.INTEL_ROOTS:
                raise
        points = self._root.extensions.get_extension_for_class(x509.CRLDistributionPoints).value
        return get_collateral(
            next(name.value for point in points for name in point.full_name or ())
        )[0].hex()


class _AmdService:
    """AMD's key distribution service, or a cache of it."""

    _PARAMETERS = (
        ("fmc", "fmcSPL"),
        ("bootloader", "blSPL"),
        ("tee", "teeSPL"),
        ("snp", "snpSPL"),
        ("microcode", "ucodeSPL"),
    )

    def __init__(self, url: str, evidence: bytes) -> None:
        report = layouts.SnpReport(evidence)
        issuers = " ".join(each.issuer.rfc4514_string() for each in report.certificates())
        product = next((p for p in layouts.AMD_ROOTS.values() if p in issuers), report.product)
        tcb = report.tcb(product)
        query = urlencode({key: tcb[name] for name, key in self._PARAMETERS if name in tcb})
        self._url = f"{url}/{report.signer.lower()}/v1/{product}"
        # AMD gives a VLEK only to its cloud, whose hosts put it beside each report.
        vcek = [] if report.signer == "VLEK" else [f"{report.chip_id(product).hex()}?{query}"]
        self._paths = (*vcek, "cert_chain", "crl")
        self.key = f"{self._url}/{self._paths[0]}"

    def fetch(self) -> SnpCollateral:
        items: list[_Item] = []
        for path in self._paths:
            if not (found := _vendor_items(get_collateral(f"{self._url}/{path}")[0])):
                raise CollateralError(f"{self._url}/{path} gave no certificate or CRL")
            items += found
        return _snp_collateral(items)
