"""Stand-ins for TEE hardware: an AMD key hierarchy, and the kernel's configfs-tsm."""

import errno
import functools
import os
import struct
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import msgspec
from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding

from tollhouse.attestation import certificates, layouts, snp
from tollhouse.attestation.examine import examine

VCEK_GUID = uuid.UUID("63da758d-e664-4564-adc5-f4b93be8accd").bytes
VLEK_GUID = uuid.UUID("a8074bc2-a25a-483e-aae6-39c045a0b8a1").bytes
PSS = padding.PSS(padding.MGF1(hashes.SHA384()), 48)
MEASUREMENT, HOST_DATA = b"\x11" * 48, b"\x22" * 32
TCB = {"fmc": 1, "bootloader": 3, "tee": 2, "snp": 8, "microcode": 200}


def pin_as_intel(monkeypatch, simulator):
    """For one test, the simulator's quotes count as hardware's."""
    monkeypatch.setattr(layouts, "INTEL_ROOTS", {layouts.fingerprint(simulator.root)})
    examine.cache_clear()
    return simulator


@functools.cache
def _rsa_key(_name):
    return rsa.generate_private_key(65537, 2048)


class Amd:
    """One chip, with the ARK and ASK above it. With a VLEK, `vcek` is that and `ask` the ASVK."""

    tee = "sev-snp"
    simulated = False

    def __init__(self, product="Milan", monkeypatch=None, signer="VCEK"):
        self.product = product
        self._signer = ("VCEK", "VLEK").index(signer)
        self.chip_id = os.urandom(8 if product == "Turin" else 64)
        self._key = ec.generate_private_key(ec.SECP384R1())
        self.ark = self._issue(f"ARK-{product}", _rsa_key("ARK"), f"ARK-{product}", "ARK")
        self.ask = self._issue(f"SEV-{product}", _rsa_key("ASK"), f"ARK-{product}", "ARK")
        extensions = {snp.TCB_OIDS[name]: asn1.encode_der(value) for name, value in TCB.items()}
        if self._signer:
            self.chip_id, extensions[snp.CLOUD_ID] = bytes(64), b"\x16\x08CN=cloud"
        else:
            extensions[snp.CHIP_ID] = self.chip_id
        self.vcek = self._issue(f"SEV-{signer}", self._key, f"SEV-{product}", "ASK", extensions)
        if monkeypatch:
            monkeypatch.setitem(layouts.AMD_ROOTS, layouts.fingerprint(self.ark), product)

    def report(self, report_data, *, policy=0x30000, vmpl=0, signer=None, chip_id=None, **tcb):
        versions = TCB | tcb
        turin = self.product == "Turin"
        packed = (
            struct.pack("4B3xB", *versions.values())
            if turin
            else struct.pack("2B4x2B", *list(versions.values())[1:])
        )
        report = bytearray(1184)
        for offset, value in (
            (0, struct.pack("<I4xQ", 3, policy)),
            (0x30, struct.pack("<II", vmpl, 1)),
            (0x48, bytes([(self._signer if signer is None else signer) << 2])),
            (0x50, report_data + MEASUREMENT + HOST_DATA),
            (0x180, packed),
            (
                0x188,
                {"Milan": b"\x19\x01", "Genoa": b"\x19\x11", "Turin": b"\x1a\x02"}[self.product],
            ),
            (0x1A0, chip_id or self.chip_id),
        ):
            report[offset : offset + len(value)] = value
        signature = self._key.sign(bytes(report[:0x2A0]), ec.ECDSA(hashes.SHA384()))
        report[0x2A0:0x330] = b"".join(
            n.to_bytes(72, "little") for n in decode_dss_signature(signature)
        )
        return bytes(report)

    quote = report

    def certificate_table(self):
        der = self.vcek.public_bytes(Encoding.DER)
        return struct.pack("<16sII24x", (VCEK_GUID, VLEK_GUID)[self._signer], 48, len(der)) + der

    def crl(self, *, revoke_ask=False, days_old=1, signer="ARK"):
        issued = datetime.now(UTC) - timedelta(days=days_old)
        builder = x509.CertificateRevocationListBuilder(
            self.ark.subject, issued, issued + timedelta(days=7)
        )
        if revoke_ask:
            entry = x509.RevokedCertificateBuilder(self.ask.serial_number, issued).build()
            builder = builder.add_revoked_certificate(entry)
        crl = builder.sign(_rsa_key(signer), hashes.SHA384(), rsa_padding=PSS)
        return crl.public_bytes(Encoding.DER)

    def collateral(self, *, with_crl=True, with_vcek=True, **crl):
        chain = certificates.pem(*([self.vcek] if with_vcek else []), self.ask, self.ark)
        crls = [self.crl(**crl).hex()] if with_crl else []
        return msgspec.json.encode({"certificates": chain.decode(), "crls": crls})

    def _issue(self, name, key, issuer, issuer_key, extensions=None):
        now = datetime.now(UTC)
        valid = (now - timedelta(days=100), now + timedelta(days=100))
        builder = certificates.draft(name, key.public_key(), valid, ca=not extensions)
        for oid, value in (extensions or {}).items():
            builder = certificates.with_raw_extension(builder, oid, value)
        builder = builder.issuer_name(x509.Name.from_rfc4514_string(f"CN={issuer}"))
        return builder.sign(_rsa_key(issuer_key), hashes.SHA384(), rsa_padding=PSS)


@dataclass
class _Report:
    generation: int = 0
    inblob: bytes = b""
    privlevel: int = 0


@dataclass
class Tsm:
    """/sys/kernel/config/tsm/report, as the kernel's ABI document describes it.

    `faults` are met one for each read of outblob: an errno, "empty", "race" (another process
    writes inblob first) or "stale" (the previous quote comes back).
    """

    driver: str | None
    mint: object  # (report_data, privlevel) -> bytes
    auxblob: bytes = b""
    privlevel_floor: int = 0
    seconds: float = 0
    faults: list = field(default_factory=list)
    entries: dict = field(default_factory=dict)
    quotes: int = 0

    def __truediv__(self, name):
        return _Node(self, name)

    def __str__(self):
        return "/sys/kernel/config/tsm/report"

    def outblob(self, report):
        if len(report.inblob) != 64:
            raise _error(errno.EINVAL)
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            raise _error(fault)
        if fault == "race":
            report.generation += 1
            report.privlevel = 3
        time.sleep(self.seconds)
        self.quotes += 1
        if fault == "empty":
            return b""
        return self.mint(bytes(64) if fault == "stale" else report.inblob, report.privlevel)


@dataclass
class _Node:
    tsm: Tsm
    entry: str
    attribute: str = ""

    def __truediv__(self, attribute):
        return _Node(self.tsm, self.entry, attribute)

    def mkdir(self):
        if self.tsm.driver is None:
            raise _error(errno.ENXIO)
        if self.entry in self.tsm.entries:
            raise _error(errno.EEXIST)
        self.tsm.entries[self.entry] = _Report()

    def rmdir(self):
        del self.tsm.entries[self.entry]

    def read_bytes(self):
        report, tsm = self._report(), self.tsm
        if self.attribute == "outblob":
            return tsm.outblob(report)
        if self.attribute == "auxblob":
            return tsm.auxblob
        texts = {
            "provider": tsm.driver,
            "generation": report.generation,
            "privlevel_floor": tsm.privlevel_floor,
        }
        if self.attribute not in texts:
            raise _error(errno.EACCES)
        return f"{texts[self.attribute]}\n".encode()

    def write_bytes(self, data):
        report = self._report()
        if self.attribute == "inblob" and len(data) <= 64:
            report.inblob = data
        elif self.attribute == "privlevel" and self.tsm.privlevel_floor <= int(data) <= 3:
            report.privlevel = int(data)
        else:
            raise _error(errno.EINVAL)
        report.generation += 1

    def read_text(self):
        return self.read_bytes().decode()

    def write_text(self, text):
        self.write_bytes(text.encode())

    def _report(self):
        only_snp = self.attribute in ("auxblob", "privlevel", "privlevel_floor")
        if only_snp and self.tsm.driver != "sev_guest":
            raise _error(errno.ENOENT)
        return self.tsm.entries[self.entry]


def _error(number):
    return OSError(number, os.strerror(number))
