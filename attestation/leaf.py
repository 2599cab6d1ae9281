"""RA-TLS v2 leaves: what a certificate says about the platform or one workload."""

import ipaddress
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from tollhouse.attestation.authority import Authority
from tollhouse.attestation.certificates import draft, with_raw_extension
from tollhouse.attestation.encoding import sha256

# Each value is raw bytes, with no inner DER.
ARC = "1.3.6.1.4.1.65230"
RUNTIME_VERSION = f"{ARC}.1.1"
PROFILE = f"{ARC}.1.2"
INSTANCE_ID = f"{ARC}.1.3"
PLATFORM_ROOT = f"{ARC}.2.1"
ATTESTATION_SERVERS = f"{ARC}.2.3"
WORKLOADS = f"{ARC}.2.4"
APP_ID = f"{ARC}.4.1"
IMAGE_DIGEST = f"{ARC}.4.2"
IMAGE_REF = f"{ARC}.4.3"
WORKLOAD_ROOT = f"{ARC}.5.1"
MANIFEST_HASH = f"{ARC}.5.2"
APP_DEFINED = f"{ARC}.5.4."

PLATFORM_NAME = "Tollhouse platform"
BACKDATING = timedelta(minutes=1)  # for callers whose clocks are behind

# Go's X.509 parser, which the stock SDK uses, refuses a leaf with an arc above 31 bits.
_LARGEST_ARC = 2**31 - 1
_DOTTED = re.compile(r"(0|[1-9][0-9]{0,9})(\.(0|[1-9][0-9]{0,9}))*")


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    hostname: str | None
    image_ref: str  # the whole reference, with its digest
    digest: bytes
    manifest_hash: bytes
    app_id: bytes | None = None
    command: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    extensions: tuple[tuple[str, bytes], ...] = ()


@dataclass(frozen=True, slots=True)
class Platform:
    version: str
    instance_id: bytes
    profile: Literal["dev", "production"]
    attestation_servers: tuple[str, ...] = ()
    workloads: tuple[tuple[str, bytes], ...] = ()  # name and image digest


def issue_leaf(
    authority: Authority,
    key: ec.EllipticCurvePrivateKey,
    not_after: datetime,
    platform: Platform,
    workload: Workload | None,
    addresses: Sequence[str] = (),
) -> x509.Certificate:
    """The leaf of `workload`, or with None the platform's, which is valid for `addresses`."""
    values = {PROFILE: platform.profile.encode(), INSTANCE_ID: platform.instance_id}
    if workload is None:
        name = PLATFORM_NAME
        values |= _platform_extensions(platform, authority.cert_pem)
    else:
        name = workload.hostname or workload.name
        addresses = [name]
        values |= _workload_extensions(workload)
    valid = (datetime.now(UTC) - BACKDATING, not_after)
    builder = draft(name, key.public_key(), valid, ca=False).add_extension(
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False
    )
    if addresses:
        names = x509.SubjectAlternativeName(map(_general_name, dict.fromkeys(addresses)))
        builder = builder.add_extension(names, critical=False)
    for oid, value in values.items():
        builder = with_raw_extension(builder, oid, value)
    return authority.sign(builder)


def app_extension_oid(text: str) -> str:
    """The OID that an app means by `text`. It is always under the one arc that apps may set."""
    tail = text.removeprefix(APP_DEFINED)
    if not _DOTTED.fullmatch(tail) or max(map(int, tail.split("."))) > _LARGEST_ARC:
        raise ValueError(f"oid must be dotted numbers below 2^31, such as {APP_DEFINED}1")
    try:
        return x509.ObjectIdentifier(APP_DEFINED + tail).dotted_string
    except ValueError:
        raise ValueError("oid is too long") from None


def attestation_servers_hash(urls: Iterable[str]) -> bytes:
    return sha256(_server_list(urls))


def platform_root(platform: Platform, ca_pem: bytes) -> bytes:
    leaves = {f"container.{name}.image_digest": digest for name, digest in platform.workloads}
    leaves["platform.ca_cert"] = ca_pem
    if platform.attestation_servers:
        leaves["platform.attestation_servers"] = _server_list(platform.attestation_servers)
    return _root(leaves)


def workload_root(workload: Workload) -> bytes:
    leaves = {
        "container.image_digest": workload.digest,
        "container.image_ref": workload.image_ref.encode(),
        "container.name": workload.name.encode(),
    }
    if workload.command:
        leaves["container.command_hash"] = _list_hash(workload.command)
    if workload.volumes:
        leaves["container.volumes_hash"] = _list_hash(sorted(workload.volumes))
    return _root(leaves)


def _platform_extensions(platform: Platform, ca_pem: bytes) -> dict[str, bytes]:
    workloads = b"".join(name.encode() + digest for name, digest in sorted(platform.workloads))
    values = {
        RUNTIME_VERSION: sha256(platform.version.encode()),
        PLATFORM_ROOT: platform_root(platform, ca_pem),
        WORKLOADS: sha256(workloads),
    }
    if platform.attestation_servers:
        values[ATTESTATION_SERVERS] = attestation_servers_hash(platform.attestation_servers)
    return values


def _workload_extensions(workload: Workload) -> dict[str, bytes]:
    values = {
        IMAGE_DIGEST: workload.digest,
        IMAGE_REF: workload.image_ref.partition("@")[0].encode(),
        WORKLOAD_ROOT: workload_root(workload),
        MANIFEST_HASH: workload.manifest_hash,
    }
    if workload.app_id:
        values[APP_ID] = workload.app_id
    return values | {app_extension_oid(oid): value for oid, value in workload.extensions}


def _root(leaves: Mapping[str, bytes]) -> bytes:
    """A flat hash of hashes. The names give the order and are not hashed themselves."""
    return sha256(b"".join(sha256(leaves[name]) for name in sorted(leaves)))


def _list_hash(items: Iterable[str]) -> bytes:
    return sha256(b"".join(item.encode() + b"\0" for item in items))


def _server_list(urls: Iterable[str]) -> bytes:
    return "\n".join(sorted(urls)).encode()


def _general_name(address: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(address))
    except ValueError:
        return x509.DNSName(address)
