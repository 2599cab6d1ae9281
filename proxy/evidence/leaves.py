"""Leaves: the hub issues them, and each worker makes them ready for TLS."""

import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from OpenSSL import SSL

from tollhouse.attestation.authority import Authority
from tollhouse.attestation.certificates import new_key, pem
from tollhouse.attestation.leaf import BACKDATING, Platform, Workload, issue_leaf
from tollhouse.proxy.core.leaf import IssuedLeaf, Leaf
from tollhouse.wire.tls import new_context

PLATFORM = ""  # stands for the platform leaf among host names
_RENEW_AT = 0.9  # of a key's life, so that no caller meets an expired leaf


@dataclass(slots=True)
class _Held:
    key: ec.EllipticCurvePrivateKey
    born: datetime
    signed: datetime  # when its latest leaf was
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
        now = datetime.now(UTC)
        not_yet_valid = now < held.signed - BACKDATING / 2  # the clock has been set back
        return not_yet_valid or now - held.born >= self._lifetime * _RENEW_AT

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
        leaves, now = {}, datetime.now(UTC)
        for host, workload in wanted.items():
            held = self._held.get(host) or _Held(new_key(), now, now)
            self._held[host] = held
            describes = authority.cert_pem, workload or (platform, addresses)
            if held.issued is None or held.describes != describes:
                not_after = held.born + self._lifetime
                leaf = issue_leaf(authority, held.key, not_after, platform, workload, addresses)
                secret = held.key.private_numbers().private_value
                chain = pem(leaf, authority.certificate)
                held.issued = IssuedLeaf(secret, chain, platform.profile, workload)
                held.describes, held.signed = describes, now
            leaves[host] = held.issued
        return leaves


class TlsLeaf(Leaf):
    def __init__(self, issued: IssuedLeaf, choose: Callable[[SSL.Connection], None]) -> None:
        super().__init__(issued)
        certificate, *issuers = x509.load_pem_x509_certificates(issued.chain_pem)
        self.context = new_context()
        self.context.use_certificate(certificate)
        self.context.use_privatekey(self.key)
        for issuer in issuers:
            self.context.add_extra_chain_cert(issuer)
        self.context.set_alpn_select_callback(_choose_protocol)
        self.context.set_tlsext_servername_callback(choose)
        self.context.set_app_data(self)


def _choose_protocol(_connection: SSL.Connection, offered: list[bytes]) -> bytes:
    for protocol in (b"http/1.1", b"http/1.0"):
        if protocol in offered:
            return protocol
    if b"privasys-ratls/1" in offered:  # only a hint to gateways, from a caller who speaks HTTP/1.1
        return SSL.NO_OVERLAPPING_PROTOCOLS  # type: ignore[return-value]
    # RFC 7301, section 3.2. Raising is how pyOpenSSL is made to send the alert.
    raise SSL.Error("no application protocol")


class Leaves:
    """A worker's current leaves, chosen by SNI. An unknown or absent name gets the platform's."""

    def __init__(self) -> None:
        self.by_host: dict[str, TlsLeaf] = {}
        # Asked once a hello has named its leaf, and before any costly part of the handshake.
        self.admits: Callable[[SSL.Connection, Leaf], bool] = lambda _tls, _leaf: True
        self._refusing = new_context()  # with no certificate, it fails every handshake

    def replace(self, issued: dict[str, IssuedLeaf]) -> None:
        """If it raises, nothing has changed."""
        previous, current = self.by_host, {}
        for host, each in issued.items():
            leaf = previous.get(host)
            current[host] = leaf if leaf and leaf.issued == each else TlsLeaf(each, self._choose)
        self.by_host = current
        for host, leaf in previous.items():
            leaf.superseded = current.get(host) is not leaf

    def accept(self, sock: socket.socket) -> SSL.Connection:
        connection = SSL.Connection(self.by_host[PLATFORM].context, sock)
        connection.set_accept_state()
        return connection

    def _choose(self, connection: SSL.Connection) -> None:
        name = (connection.get_servername() or b"").decode("latin-1").lower().removesuffix(".")
        leaf = self.by_host.get(name, self.by_host[PLATFORM])
        connection.set_context(leaf.context if self.admits(connection, leaf) else self._refusing)
