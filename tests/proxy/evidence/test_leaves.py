"""Leaves, SNI and evidence, as a caller with its own TLS stack sees them."""

import base64
import hashlib
import json
import os
import socket
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from OpenSSL import SSL

from tests.support.manager import APP_ID, MANIFEST, encode_request, eventually, read_response
from tollhouse.attestation.authority import Authority
from tollhouse.attestation.certificates import new_key

ARC = "1.3.6.1.4.1.65230."


def leaf_of(sock):
    return x509.load_der_x509_certificate(sock.getpeercert(binary_form=True))


def current_leaf(manager, host="localhost"):
    with manager.connect(host) as sock:
        return leaf_of(sock)


def extensions(leaf):
    found = {each.oid.dotted_string: each.value for each in leaf.extensions}
    return {oid[len(ARC) :]: value.value for oid, value in found.items() if oid.startswith(ARC)}


def b64u(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def test_the_apps_leaf_names_its_image_and_its_price_list(manager):
    said = extensions(current_leaf(manager, "LocalHost"))
    served = manager.request("GET", "/__privasys/manifest").body
    assert said["5.2"] == hashlib.sha256(served).digest()
    assert (
        manager.config["apps"][0]["image"] == f"{said['4.3'].decode()}@sha256:{said['4.2'].hex()}"
    )
    assert (said["1.2"], said["4.1"].hex()) == (b"dev", APP_ID)


def test_an_unknown_name_gets_the_platforms_leaf(manager):
    lax = ssl.create_default_context(cafile=manager.ca)
    lax.check_hostname = False
    with socket.create_connection(("127.0.0.1", manager.port)) as sock:
        leaf = leaf_of(lax.wrap_socket(sock, server_hostname="unknown.test"))
    assert leaf == current_leaf(manager, "127.0.0.1")
    assert {"1.1", "2.1", "2.4"} <= extensions(leaf).keys() and "4.2" not in extensions(leaf)


def test_only_tls_1_3_with_http_1_1_and_no_resumption(manager):
    context = ssl.create_default_context(cafile=manager.ca)
    context.set_alpn_protocols(["privasys-ratls/1", "h2", "http/1.1"])
    session = None
    for _ in range(2):
        raw = socket.create_connection(("127.0.0.1", manager.port))
        with context.wrap_socket(raw, server_hostname="localhost", session=session) as sock:
            sock.sendall(encode_request("GET", "/free"))
            read_response(sock)
            assert (sock.selected_alpn_protocol(), sock.session_reused) == ("http/1.1", False)
            session = sock.session
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with socket.create_connection(("127.0.0.1", manager.port)) as raw, pytest.raises(OSError):
        context.wrap_socket(raw, server_hostname="localhost")


def test_a_caller_who_speaks_no_http_1_gets_the_alert(manager):
    def handshake(*offered):
        context = ssl.create_default_context(cafile=manager.ca)
        context.set_alpn_protocols(offered)
        raw = socket.create_connection(("127.0.0.1", manager.port))
        with context.wrap_socket(raw, server_hostname="localhost") as sock:
            return sock.selected_alpn_protocol()

    with pytest.raises(ssl.SSLError, match="no application protocol"):
        handshake("h2")
    assert (handshake("privasys-ratls/1"), handshake("http/1.0")) == (None, "http/1.0")


def test_a_host_that_the_leaf_does_not_describe_is_misdirected(deploy):
    manager = deploy(start=False)
    manager.config["apps"].append(manager.entry(MANIFEST, "other", "other.test"))
    manager.start()
    for name, host, status in [
        ("localhost", "LOCALHOST:443", 200),
        ("localhost", "other.test", 421),
        ("localhost", "127.0.0.1", 421),
        ("127.0.0.1", "localhost", 421),
        ("127.0.0.1", "[::1]:443", 200),
    ]:
        with manager.connect(name) as sock:
            sock.sendall(encode_request("GET", "/healthz", host=host))
            assert read_response(sock).status == status, (name, host)
            assert status == 200 or sock.recv(1) == b""
    assert len(manager.app.requests) == 1


@pytest.mark.parametrize("mode", ["challenge", "deterministic"])
def test_the_quote_binds_the_leaf_and_tags_the_connection(manager, mode):
    def exchange(request):
        tls.sendall(request)
        received = tls.recv(1 << 16)
        while not received.endswith((b"}", b"}\n")):
            received += tls.recv(1 << 16)
        return json.loads(received.partition(b"\r\n\r\n")[2])

    with socket.create_connection(("127.0.0.1", manager.port)) as sock:
        tls = SSL.Connection(SSL.Context(SSL.TLS_METHOD), sock)
        tls.set_tlsext_host_name(b"localhost")
        tls.set_connect_state()
        tls.do_handshake()
        key = tls.get_peer_certificate(as_cryptography=True).public_key()
        leaf = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
        context = os.urandom(32)
        ask = {"v": 2, "mode": mode, "leaf": b64u(leaf.digest()), "context": b64u(context)}
        body = json.dumps(ask).encode()
        answer = exchange(encode_request("POST", "/__privasys/attest", (), body, "127.0.0.1:1"))
        exported = tls.export_keying_material(b"EXPORTER-privasys-ratls-attest-v2", 32, context)
        exchange(encode_request("GET", "/free"))

    bound = context + exported if mode == "challenge" else answer["quote_time"].encode()
    quote = base64.urlsafe_b64decode(answer["quote"] + "==")
    assert quote[568:632] == hashlib.sha512(leaf.digest() + bound).digest()
    manager.request("GET", "/free")
    assert [s.header("X-Privasys-Attestation") for s in manager.app.requests] == [mode, "none"]


def test_leaves_are_renewed_while_serving_and_all_workers_share_them(deploy):
    manager = deploy(workers=2, tls={"leaf_seconds": 12})
    with manager.connect() as sock:
        first = leaf_of(sock)
        assert len({current_leaf(manager) for _ in range(8)}) == 1

        def told_to_reconnect():
            sock.sendall(encode_request("POST", "/browse", manager.approval()))
            answer = read_response(sock)
            assert answer.status == 200
            return answer.headers["Connection"] == "close"

        eventually(told_to_reconnect)
    renewed = eventually(lambda: (leaf := current_leaf(manager)) != first and leaf)
    assert renewed.public_key() != first.public_key()
    assert extensions(renewed) == extensions(first)


def successor(authority):
    """Another CA with the same name."""
    key, old = new_key(), authority.certificate
    builder = x509.CertificateBuilder(
        old.subject,
        old.subject,
        key.public_key(),
        1,
        old.not_valid_before_utc,
        old.not_valid_after_utc,
    )
    for extension in old.extensions:
        if isinstance(extension.value, x509.BasicConstraints | x509.KeyUsage):
            builder = builder.add_extension(extension.value, extension.critical)
    builder = builder.add_extension(
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False
    )
    key_pem = key.private_bytes(
        Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Authority(builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM), key_pem)


@pytest.mark.parametrize("named_in_config", [False, True])
def test_the_ca_can_be_rotated_and_stays_rotated(deploy, named_in_config):
    manager = deploy(start=False, workers=2)
    old = Authority.create()
    folder = manager.folder if named_in_config else manager.state_dir
    folder.mkdir(exist_ok=True)
    (folder / "ca.crt").write_bytes(old.cert_pem)
    (folder / "ca.key").write_bytes(old.key_pem)
    if named_in_config:
        manager.config["tls"] = {"ca_cert": str(folder / "ca.crt"), "ca_key": "ca.key"}
    manager.start()
    new, stranger = successor(old), Authority.create()

    def rotate(cert, key):
        document = {"ca_cert": cert.decode(), "ca_key": key.decode()}
        return manager.admin("PUT", "/api/v1/tls", document)

    leaf = current_leaf(manager).public_bytes(Encoding.PEM)
    for cert, key in [
        (new.cert_pem, old.key_pem),
        (stranger.cert_pem, stranger.key_pem),
        (leaf, new.key_pem),
        (b"junk", new.key_pem),
        (new.cert_pem, b""),
    ]:
        assert rotate(cert, key).status == 400
    answer = rotate(new.cert_pem, new.key_pem).json()
    assert (answer["status"], answer["cn"]) == ("updated", old.common_name)
    assert (folder / "ca.crt").read_bytes() == (old if named_in_config else new).cert_pem
    for _ in range(2):
        manager.tls = ssl.create_default_context(cadata=new.cert_pem.decode())
        assert {manager.pay().status for _ in range(4)} == {200}
        manager.restart()


def test_attestation_servers_are_attested_and_kept(deploy):
    manager = deploy()
    path = "/api/v1/attestation-servers"
    for bad in ([], [{"url": "https://a\nhttps://b"}], [{}]):
        assert manager.admin("PUT", path, {"servers": bad}).status == 400
    servers = [{"url": "https://b.example", "token": "secret"}, {"url": "https://a.example"}]
    expected = hashlib.sha256(b"https://a.example\nhttps://b.example")
    assert manager.admin("PUT", path, {"servers": servers}).json() == {
        "status": "attestation_servers_updated",
        "server_count": 2,
        "hash": expected.hexdigest(),
    }
    refused = manager.admin("PUT", path, {"servers": servers}, role="monitoring")
    assert refused.json()["error"] == "manager role required for attestation server operations"
    for _ in range(2):
        assert extensions(current_leaf(manager, "127.0.0.1"))["2.3"] == expected.digest()
        manager.restart()
