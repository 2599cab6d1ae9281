"""TDX quotes and collateral of the real structure, under a throwaway development root.

They take the verifier's whole path, but prove nothing: anyone can mint them.
"""

import hashlib
import secrets
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tollhouse.attestation import certificates
from tollhouse.attestation.encoding import sha256
from tollhouse.attestation.layouts import SGX_EXTENSION, TDX_TEE_TYPE

INTEL_QE_VENDOR = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")
SEPT_VE_DISABLE = 1 << 28  # the TD attribute that verifiers require; bit 0 would be debug

COLLATERAL_LIFETIME = timedelta(days=30)  # as Intel's
_BACKDATING = timedelta(days=1)
_FMSPC = bytes.fromhex("00de00de0000")
_SVN = 1  # of every component
_QE_SIGNER = sha256(b"tollhouse simulated quoting enclave")
_QE_ATTRIBUTES = b"\x11" + bytes(15)
_QE_PRODUCT = 2


def simulated_measurement(register: str) -> bytes:
    return hashlib.sha384(f"tollhouse simulated {register}".encode()).digest()


@dataclass(frozen=True, slots=True)
class _Signer:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


class Simulator:
    tee = "tdx"
    simulated = True

    def __init__(self, *, quote_seconds: float = 0, attributes: int = SEPT_VE_DISABLE) -> None:
        self._quote_seconds = quote_seconds
        now = datetime.now(UTC)
        self._valid = (now - _BACKDATING, now + timedelta(days=3650))
        root_key = certificates.new_key()
        root = certificates.new_root("Tollhouse development root", root_key, self._valid)
        self._root = _Signer(root, root_key)
        self._pck_ca = self._issue("Simulated PCK Platform CA", self._root, ca=True)
        self._tcb_signer = self._issue("Simulated TCB Signing", self._root)
        self._pck = self._issue("Simulated PCK Certificate", self._pck_ca, sgx=_sgx_extension())
        self._attestation_key = certificates.new_key()
        self._head = _header_and_body(attributes)
        self._certification = self._certify_attestation_key()

    @property
    def root(self) -> x509.Certificate:
        return self._root.certificate

    def quote(self, report_data: bytes) -> bytes:
        time.sleep(self._quote_seconds)
        signed = self._head + report_data
        signature_data = _raw_signature(self._attestation_key, signed) + self._certification
        return signed + struct.pack("<I", len(signature_data)) + signature_data

    def collateral(self, *, tcb_status: str = "UpToDate", revoked: bool = False) -> bytes:
        """In the JSON form of dcap-qvl, with the development root added."""
        issued = datetime.now(UTC).replace(microsecond=0) - _BACKDATING
        valid = (issued, issued + COLLATERAL_LIFETIME)
        serials = [self._pck.certificate.serial_number] if revoked else []
        signer_chain = certificates.pem(self._tcb_signer.certificate, self.root).decode()
        document = {
            "development_root": certificates.pem(self.root).decode(),
            "pck_crl_issuer_chain": certificates.pem(self._pck_ca.certificate, self.root).decode(),
            "root_ca_crl": _crl(self._root, valid, []).hex(),
            "pck_crl": _crl(self._pck_ca, valid, serials).hex(),
        }
        dates = {"issueDate": valid[0], "nextUpdate": valid[1], "tcbEvaluationDataNumber": 1}
        for name, statement in (
            ("tcb_info", _tcb_info(issued, tcb_status)),
            ("qe_identity", _qe_identity(issued)),
        ):
            text = msgspec.json.encode(statement | dates)
            document[name] = text.decode()
            document[f"{name}_signature"] = _raw_signature(self._tcb_signer.key, text).hex()
            document[f"{name}_issuer_chain"] = signer_chain
        return msgspec.json.encode(document)

    def _issue(self, name: str, issuer: _Signer, *, ca: bool = False, sgx: bytes = b"") -> _Signer:
        key = certificates.new_key()
        builder = certificates.draft(name, key.public_key(), self._valid, ca=ca)
        if sgx:
            builder = certificates.with_raw_extension(builder, SGX_EXTENSION, sgx)
        return _Signer(certificates.sign(builder, issuer.certificate, issuer.key), key)

    def _certify_attestation_key(self) -> bytes:
        """All of a quote's signature data after the signature itself."""
        public_key = self._attestation_key.public_key()
        point = public_key.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)[1:]
        authentication = secrets.token_bytes(32)
        qe_report = struct.pack(
            "<16s32x16s64x32s96xHH60x64s",
            bytes([_SVN] * 16),
            _QE_ATTRIBUTES,
            _QE_SIGNER,
            _QE_PRODUCT,
            _SVN,
            sha256(point + authentication),
        )
        chain = certificates.pem(self._pck.certificate, self._pck_ca.certificate, self.root)
        certification = b"".join(
            (
                qe_report,
                _raw_signature(self._pck.key, qe_report),
                struct.pack("<H", len(authentication)) + authentication,
                struct.pack("<HI", 5, len(chain)) + chain,  # type 5: a PEM chain
            )
        )
        return point + struct.pack("<HI", 6, len(certification)) + certification  # 6: QE report


def _header_and_body(attributes: int) -> bytes:
    """A version 4 quote, up to its report_data."""
    header = struct.pack("<HHI4x16s20x", 4, 2, TDX_TEE_TYPE, INTEL_QE_VENDOR)  # 2: ECDSA P-256
    return header + struct.pack(
        "<16s104xQQ48s144x48s48s48s48x",
        bytes([_SVN]),
        attributes,
        0x602E7,  # XFAM: the usual processor features
        *map(simulated_measurement, ("mrtd", "rtmr0", "rtmr1", "rtmr2")),
    )


def _raw_signature(key: ec.EllipticCurvePrivateKey, data: bytes) -> bytes:
    r, s = decode_dss_signature(key.sign(data, ec.ECDSA(hashes.SHA256())))
    return r.to_bytes(32) + s.to_bytes(32)


def _crl(issuer: _Signer, valid: tuple[datetime, datetime], serials: Sequence[int]) -> bytes:
    builder = (
        x509.CertificateRevocationListBuilder()
        .issuer_name(issuer.certificate.subject)
        .last_update(valid[0])
        .next_update(valid[1])
        .add_extension(x509.CRLNumber(int(time.time())), critical=False)
    )
    for serial in serials:
        entry = x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(valid[0])
        builder = builder.add_revoked_certificate(entry.build())
    return builder.sign(issuer.key, hashes.SHA256()).public_bytes(Encoding.DER)


def _tcb_info(issued: datetime, status: str) -> dict[str, Any]:
    level = {
        "sgxtcbcomponents": [{"svn": _SVN}] * 16,
        "pcesvn": _SVN,
        "tdxtcbcomponents": [{"svn": _SVN}] + [{"svn": 0}] * 15,
    }
    return {
        "id": "TDX",
        "version": 3,
        "fmspc": _FMSPC.hex().upper(),
        "pceId": "0000",
        "tcbType": 0,
        "tdxModule": {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8},
        "tcbLevels": [{"tcb": level, "tcbDate": issued, "tcbStatus": status}],
    }


def _qe_identity(issued: datetime) -> dict[str, Any]:
    return {
        "id": "TD_QE",
        "version": 2,
        "miscselect": "00" * 4,
        "miscselectMask": "FF" * 4,
        "attributes": _QE_ATTRIBUTES.hex(),
        "attributesMask": "FB" + "FF" * 7 + "00" * 8,
        "mrsigner": _QE_SIGNER.hex().upper(),
        "isvprodid": _QE_PRODUCT,
        "tcbLevels": [{"tcb": {"isvsvn": _SVN}, "tcbDate": issued, "tcbStatus": "UpToDate"}],
    }


def _sgx_extension() -> bytes:
    """The PCK certificate's statement of which machine this is, and at what patch level."""
    der = asn1.encode_der
    tcb = _numbered(f"{SGX_EXTENSION}.2", [der(_SVN)] * 17 + [der(bytes([_SVN] * 16))])
    ppid, instance = secrets.token_bytes(16), secrets.token_bytes(16)
    scalable = b"\x0a\x01\x01"  # ENUMERATED 1
    return _numbered(
        SGX_EXTENSION, [der(ppid), tcb, der(bytes(2)), der(_FMSPC), scalable, der(instance)]
    )


def _numbered(arc: str, values: Sequence[bytes]) -> bytes:
    """DER values, each paired with the next OID under `arc`."""
    oids = (x509.ObjectIdentifier(f"{arc}.{n + 1}") for n in range(len(values)))
    pairs = zip(map(asn1.encode_der, oids), values, strict=True)
    return _sequence(b"".join(_sequence(oid + value) for oid, value in pairs))


def _sequence(content: bytes) -> bytes:
    # The library encodes no list of mixed types, but an OCTET STRING differs only in its tag.
    return b"\x30" + asn1.encode_der(content)[1:]
