"""Reads fields of Azure's evidence. Nothing here checks a signature.

The hardware measures Microsoft's paravisor, the HCL, which gives the guest a TPM. The HCL report
ties that TPM's attestation key to the hardware, and the key signs quotes of the guest's PCRs.
"""

import struct
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec
from cryptography.hazmat.primitives.asymmetric import rsa

from tollhouse.attestation import layouts
from tollhouse.attestation.encoding import b64u, from_b64u, sha256
from tollhouse.attestation.errors import EvidenceError

HARDWARE = {"azure-snp": "sev-snp", "azure-tdx": "tdx"}
MAGIC = b"HCLA"
HARDWARE_START = 32
# Size, version, kind of hardware, hash algorithm, and the length of the claims that follow.
RUNTIME_START, RUNTIME_HEAD = 1216, struct.Struct("<5I")
SNP, TDX, SHA256 = 2, 4, 1
KEY_ID = "HCLAkPub"

_TEES = {SNP: "azure-snp", TDX: "azure-tdx"}
_TD_REPORT_BYTES = 1024
_QUOTE_MAGIC = bytes.fromhex("ff5443478018")  # made by a TPM, and a quote
_CLOCK_AND_FIRMWARE_BYTES = 25
_SHA256_BANK = 0x0B

_Hex = Annotated[str, msgspec.Meta(pattern=r"^([0-9a-fA-F]{2})+\Z")]


class _Key(msgspec.Struct):
    kid: str
    n: str = ""
    e: str = ""


class _Claims(msgspec.Struct):
    keys: list[_Key]


class _Quote(msgspec.Struct):
    message: _Hex
    signature: _Hex
    pcrs: list[_Hex]


class _Document(msgspec.Struct, omit_defaults=True):
    """The JSON that Confidential Containers also use. The bare strings are base64url."""

    tpm_quote: _Quote
    hcl_report: str
    vcek: str | None = None
    td_quote: str | None = None


@dataclass(frozen=True, slots=True)
class HclReport:
    tee: str
    hardware_report: bytes
    claims: bytes
    raw: bytes

    @classmethod
    def read(cls, raw: bytes) -> Self:
        start = RUNTIME_START + RUNTIME_HEAD.size
        if not raw.startswith(MAGIC) or len(raw) < start:
            raise EvidenceError("the HCL report is cut short, or is none")
        _, _, kind, algorithm, length = RUNTIME_HEAD.unpack_from(raw, RUNTIME_START)
        if kind not in _TEES or algorithm != SHA256:
            raise EvidenceError("the HCL report is not of SEV-SNP or TDX, with SHA-256")
        size = layouts.SNP_REPORT_BYTES if kind == SNP else _TD_REPORT_BYTES
        report = raw[HARDWARE_START : HARDWARE_START + size]
        return cls(_TEES[kind], report, raw[start : start + length], raw)

    def attestation_key(self) -> rsa.RSAPublicKey:
        try:
            keys = msgspec.json.decode(self.claims, type=_Claims).keys
            [key] = [key for key in keys if key.kid == KEY_ID]
            exponent, modulus = (int.from_bytes(from_b64u(part)) for part in (key.e, key.n))
            return rsa.RSAPublicNumbers(exponent, modulus).public_key()
        except (ValueError, RecursionError) as error:
            raise EvidenceError("the HCL report's claims name no attestation key") from error


@dataclass(frozen=True, slots=True)
class TpmQuote:
    message: bytes  # a TPMS_ATTEST
    signature: bytes
    pcrs: tuple[bytes, ...]  # those that the message selects, in order

    def read(self) -> tuple[bytes, dict[int, bytes]]:
        """The nonce and the PCRs, if these are the PCRs whose digest the message holds."""
        if not self.message.startswith(_QUOTE_MAGIC):
            raise EvidenceError("the TPM's message is not a quote")
        try:
            _signer, rest = _sized(self.message[len(_QUOTE_MAGIC) :], ">H")
            nonce, rest = _sized(rest, ">H")
            banks = struct.unpack_from(">IH", rest, _CLOCK_AND_FIRMWARE_BYTES)
            bitmap, rest = _sized(rest[_CLOCK_AND_FIRMWARE_BYTES + 6 :], "B")
            digest, _ = _sized(rest, ">H")
        except struct.error as error:
            raise EvidenceError("the TPM's quote is cut short") from error
        if banks != (1, _SHA256_BANK):
            raise EvidenceError("the TPM's quote is not of the SHA-256 bank alone")
        selected = [n for n in range(8 * len(bitmap)) if bitmap[n // 8] >> n % 8 & 1]
        sizes = [len(value) for value in self.pcrs]
        if sizes != [32] * len(selected) or sha256(b"".join(self.pcrs)) != digest:
            raise EvidenceError("the PCRs are not those that the TPM quoted")
        return nonce, dict(zip(selected, self.pcrs, strict=True))


@dataclass(frozen=True, slots=True)
class AzureEvidence:
    report: HclReport
    endorsement: bytes  # SEV-SNP: the VCEK in DER, or nothing. TDX: the TD quote.
    quote: TpmQuote

    @classmethod
    def read(cls, evidence: bytes) -> Self:
        try:
            document = msgspec.json.decode(evidence, type=_Document)
            report = HclReport.read(from_b64u(document.hcl_report))
            endorsement = document.vcek if report.tee == "azure-snp" else document.td_quote
            quote = document.tpm_quote
            message, signature, *pcrs = map(
                bytes.fromhex, (quote.message, quote.signature, *quote.pcrs)
            )
            return cls(
                report, from_b64u(endorsement or ""), TpmQuote(message, signature, tuple(pcrs))
            )
        except (ValueError, RecursionError) as error:
            raise EvidenceError(f"the evidence cannot be read: {error}") from error

    def encode(self) -> bytes:
        quote = self.quote
        in_hex = _Quote(quote.message.hex(), quote.signature.hex(), [p.hex() for p in quote.pcrs])
        name = "vcek" if self.report.tee == "azure-snp" else "td_quote"
        endorsement = {name: b64u(self.endorsement)}
        return msgspec.json.encode(_Document(in_hex, b64u(self.report.raw), **endorsement))

    @property
    def hardware(self) -> bytes:
        """The paravisor's own evidence, as a guest without one would give it."""
        if self.report.tee == "azure-tdx":
            return self.endorsement
        return self.report.hardware_report + layouts.vcek_table(self.endorsement)


def is_azure(evidence: bytes) -> bool:
    return evidence.startswith(b'{"')


def hardware_part(evidence: bytes) -> bytes:
    """The TDX quote or SEV-SNP report that any evidence rests on."""
    return AzureEvidence.read(evidence).hardware if is_azure(evidence) else evidence


def nonce_for(report_data: bytes) -> bytes:
    """A TPM takes no nonce of 64 bytes."""
    return sha256(report_data)


def _sized(data: bytes, prefix: str) -> tuple[bytes, bytes]:
    """A field that follows its length, and what follows it."""
    start = struct.calcsize(prefix)
    end = start + struct.unpack_from(prefix, data)[0]
    return data[start:end], data[end:]
