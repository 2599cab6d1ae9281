"""Reads fields of raw evidence. Nothing here checks a signature."""

import struct
import uuid
import warnings
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.utils import CryptographyDeprecationWarning

from tollhouse.attestation.certificates import UNREADABLE, parsed, raw_extensions
from tollhouse.attestation.errors import EvidenceError

# SHA-256 of each vendor root's DER.
INTEL_ROOTS = {"44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3"}
AMD_ROOTS = {
    "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd": "Milan",
    "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1": "Genoa",
    "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a": "Turin",
}

SGX_EXTENSION = "1.2.840.113741.1.13.1"
TDX_TEE_TYPE = 0x81
SNP_REPORT_BYTES = 1184
SNP_SIGNED_BYTES = 0x2A0

_TDX_SIGNED_BYTES = 632  # in version 4; version 5 moves the body by 6
_FMSPC_FIELD = bytes.fromhex("060a2a864886f84d010d01040406")  # OID .4, then 6 octets
_VCEK_GUID = uuid.UUID("63da758d-e664-4564-adc5-f4b93be8accd").bytes
_SNP_CERTIFICATES = {
    _VCEK_GUID,
    uuid.UUID("a8074bc2-a25a-483e-aae6-39c045a0b8a1").bytes,  # VLEK
    uuid.UUID("4ab7b379-bbac-4fe4-a02f-05aef327c782").bytes,  # ASK
    uuid.UUID("c0b406a4-a803-4952-9743-3fb6014cd0ae").bytes,  # ARK
}
_TABLE_ENTRY = struct.Struct("<16sII")
# Which byte of the reported TCB holds each component's version.
_TCB_BYTES = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
_TURIN_TCB_BYTES = {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7}

# AMD gives every VCEK the serial number 0, which RFC 5280 forbids.
warnings.filterwarnings(
    "ignore",
    "Parsed a serial number which wasn't positive",
    CryptographyDeprecationWarning,
    r"tollhouse\.",
)


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def tee_of(evidence: bytes) -> str:
    if len(evidence) > _TDX_SIGNED_BYTES:
        version, _, tee_type = struct.unpack_from("<HHI", evidence)
        if version in (4, 5) and tee_type == TDX_TEE_TYPE and evidence[2] == 2:
            return "tdx"
    if len(evidence) >= SNP_REPORT_BYTES and 2 <= int.from_bytes(evidence[:4], "little") < 256:
        return "sev-snp"
    raise EvidenceError("the evidence is neither a TDX quote nor an SEV-SNP report")


def report_data_of(evidence: bytes) -> bytes:
    if tee_of(evidence) == "sev-snp":
        return SnpReport(evidence).report_data
    start = 568 if evidence[0] == 4 else 574
    return evidence[start : start + 64]


def pck_chain(quote: bytes) -> list[x509.Certificate]:
    """The PCK certificate, its CA and the root, as a TDX quote carries them."""
    try:
        return [parsed(each) for each in x509.load_pem_x509_certificates(quote[_TDX_SIGNED_BYTES:])]
    except UNREADABLE as error:
        raise EvidenceError("the TDX quote carries no readable PCK certificate chain") from error


def fmspc(pck: x509.Certificate) -> str:
    """The processor and platform family, by which Intel files its TCB statements."""
    _, found, rest = raw_extensions(pck).get(SGX_EXTENSION, b"").partition(_FMSPC_FIELD)
    if not found:
        raise EvidenceError("the PCK certificate names no FMSPC")
    return rest[:6].hex().upper()


def vcek_table(der: bytes) -> bytes:
    """The certificate table in which a host would give this VCEK, if there is one."""
    size = _TABLE_ENTRY.size
    return der and _TABLE_ENTRY.pack(_VCEK_GUID, 2 * size, len(der)) + bytes(size) + der


@dataclass(frozen=True, slots=True)
class SnpReport:
    raw: bytes  # the report, then the host's certificate table if it gave one

    @property
    def policy(self) -> int:
        return self._number(0x08, 8)

    @property
    def vmpl(self) -> int:
        return self._number(0x30, 4)

    @property
    def signer(self) -> str:
        """A VCEK is one chip's key, and a VLEK one cloud's."""
        return {0: "VCEK", 1: "VLEK"}.get(self.raw[0x48] >> 2 & 7, "none")

    @property
    def report_data(self) -> bytes:
        return self.raw[0x50:0x90]

    @property
    def measurement(self) -> bytes:
        return self.raw[0x90:0xC0]

    @property
    def host_data(self) -> bytes:
        return self.raw[0xC0:0xE0]

    @property
    def product(self) -> str:
        """From the CPUID that reports carry since version 3. Older ones read as Milan."""
        family, model = self.raw[0x188:0x18A]
        return "Turin" if family == 0x1A else "Genoa" if model >= 0x10 else "Milan"

    @property
    def signature(self) -> tuple[int, int]:
        return self._number(0x2A0, 72), self._number(0x2E8, 72)

    def chip_id(self, product: str) -> bytes:
        return self.raw[0x1A0 : 0x1A8 if product == "Turin" else 0x1E0]

    def tcb(self, product: str) -> dict[str, int]:
        places = _TURIN_TCB_BYTES if product == "Turin" else _TCB_BYTES
        return {name: self.raw[0x180 + place] for name, place in places.items()}

    def certificates(self) -> list[x509.Certificate]:
        table = self.raw[SNP_REPORT_BYTES:]
        found = {}
        for start in range(0, len(table) - _TABLE_ENTRY.size + 1, _TABLE_ENTRY.size):
            guid, offset, length = _TABLE_ENTRY.unpack_from(table, start)
            if not any(guid):
                break
            if guid in _SNP_CERTIFICATES:
                found[guid] = table[offset : offset + length]
        try:
            return [parsed(x509.load_der_x509_certificate(der)) for der in found.values()]
        except UNREADABLE as error:
            raise EvidenceError("the report's certificate table is damaged") from error

    def _number(self, start: int, length: int) -> int:
        return int.from_bytes(self.raw[start : start + length], "little")
