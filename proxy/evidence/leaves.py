"""Leaves: the hub issues them, and each worker makes them ready for TLS."""

import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from OpenSSL import SSL

from tollhouse.attestation.authority import Authority
from tollhouse.attestation.certificates import new_key, pem
from tollhouse.attestation.encoding import sha256, spki
from tollhouse.attestation.leaf import Platform, Workload, issue_leaf
from tollhouse.wire.tls import new_context

PLATFORM = ""  # stands for the platform leaf among host names
_RENEW_AT = 0.9  # of a key's life, so that no caller meets an expired leaf


@dataclass(frozen=True, slots=True)
class IssuedLeaf:
    secret: int
    chain_pem: bytes
    profile: str
    workload: Workload | None


@dataclass(slots=True)
class _Held:
    key: ec.EllipticCurvePrivateKey
    born: datetime
    describes: object = None
    issued: IssuedLeaf | None = None


class LeafIssuer:
    """Keeps one key for each host name, in memory only, and reissues a leaf when it is outdated."""

    def __init__(self, lifetime_seconds: float, addresses: Sequence[str]) -> None:
        self._lifetime = timedelta(seconds=lifetime_seconds)
        self._addresses = addresses
        self._held: dict[str, _Held] = {}

    def renewal_due(self) -> bool:
        return any(map(self._is_old, self._held.values()))

    def _is_old(self, held: _Held) -> bool:
        return datetime.now(UTC) - held.born >= self._lifetime * _RENEW_AT

    def issue(
        self, authority: Authority, platform: Platform, workloads: Iterable[Workload]
    ) -> dict[str, IssuedLeaf]:
        wanted: dict[str, Workload | None] = {PLATFORM: None}
        wanted |= {workload.hostname: workload for workload in workloads if workload.hostname}
        self._held = {
            host: held
            for host, held in self._held.items()
            if host in wanted and not self._is_old(held)
        }
        addresses = [address for address in self._addresses if address not in wanted]
        leaves = {}
        for host, workload in wanted.items():
            held = self._held.get(host) or _Held(new_key(), datetime.now(UTC))
            self._held[host] = held
            describes = authority.cert_pem, workload or (platform, addresses)
            if held.issued is None or held.describes != describes:
                not_after = held.born + self._lifetime
                leaf = issue_leaf(authority, held.key, not_after, platform, workload, addresses)
                secret = held.key.private_numbers().private_value
                chain = pem(leaf, authority.certificate)
                held.issued = IssuedLeaf(secret, chain, platform.profile, workload)
                held.describes = describes
            leaves[host] = held.issued
        return leaves


class Leaf:
    def __init__(self, issued: IssuedLeaf, choose: Callable[[SSL.Connection], None]) -> None:
        self.issued = issued
        self.key = ec.derive_private_key(issued.secret, ec.SECP256R1())
        self.spki_hash = sha256(spki(self.key.public_key()))
        self.profile = issued.profile
        self.workload = issued.workload
        self.superseded = False  # whether new connections get another leaf

        certificate, *issuers = x509.load_pem_x509_certificates(issued.chain_pem)
        self.context = new_context()
        self.context.use_certificate(certificate)
        self.context.use_privatekey(self.key)
        for issuer in issuers:
            self.context.add_extra_chain_cert(issuer)
        self.context.set_alpn_select_callback(_choose_protocol)
        self.context.set_tlsext_servername_callback(choose)
        self.context.set_app_data(self)

    def describes(self, workload: Workload) -> bool:
        """Whether a caller who verified this leaf knows the code and prices that it will meet."""
        mine = self.workload
        if mine is None or mine is workload:
            return mine is workload
        return replace(mine, extensions=()) == replace(workload, extensions=())


def _choose_protocol(_connection: SSL.Connection, offered: list[bytes]) -> bytes:
    return b"http/1.1" if b"http/1.1" in offered else SSL.NO_OVERLAPPING_PROTOCOLS  # type: ignore[return-value]


class Leaves:
    """A worker's current leaves, chosen by SNI. An unknown or absent name gets the platform's."""

    def __init__(self) -> None:
        self.by_host: dict[str, Leaf] = {}

    def replace(self, issued: dict[str, IssuedLeaf]) -> None:
        previous, self.by_host = self.by_host, {}
        for host, each in issued.items():
            if (leaf := previous.get(host)) and leaf.issued == each:
                del previous[host]
            else:
                leaf = Leaf(each, self._choose)
            self.by_host[host] = leaf
        for leaf in previous.values():
            leaf.superseded = True

    def accept(self, sock: socket.socket) -> SSL.Connection:
        connection = SSL.Connection(self.by_host[PLATFORM].context, sock)
        connection.set_accept_state()
        return connection

    def _choose(self, connection: SSL.Connection) -> None:
        name = (connection.get_servername() or b"").decode("latin-1").lower().removesuffix(".")
        connection.set_context(self.by_host.get(name, self.by_host[PLATFORM]).context)
