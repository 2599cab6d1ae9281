import hashlib
import pickle
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from tollhouse.attestation import certificates, leaf
from tollhouse.attestation.authority import Authority, AuthorityError
from tollhouse.attestation.leaf import Platform, Workload, app_extension_oid, issue_leaf

AUTHORITY = Authority.create()
KEY = certificates.new_key()
TOMORROW = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
A, B = b"a" * 32, b"b" * 32
PLATFORM = Platform("1.2", b"i" * 16, "dev", ("https://z", "https://y"), (("two", B), ("one", A)))
WORKLOAD = Workload("one", "one.example", "r.example/one@sha256:61", A, b"m" * 32)


def h(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def issued(workload, platform=PLATFORM, authority=AUTHORITY, addresses=()):
    return issue_leaf(authority, KEY, TOMORROW, platform, workload, addresses)


def stamped(certificate):
    values = certificates.raw_extensions(certificate)
    return {oid.removeprefix("1.3.6.1.4.1.65230."): value for oid, value in values.items()}


def pem_key(key, encryption=None):
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        encryption or serialization.NoEncryption(),
    )


def test_platform_leaf_has_exactly_the_platform_extensions():
    servers = b"https://y\nhttps://z"
    assert stamped(issued(None)) == {
        "1.1": h(b"1.2"),
        "1.2": b"dev",
        "1.3": b"i" * 16,
        "2.1": h(h(A), h(B), h(servers), h(AUTHORITY.cert_pem)),
        "2.3": h(servers),
        "2.4": h(b"one", A, b"two", B),
    }


def test_workload_leaf_has_exactly_the_workload_extensions():
    workload = replace(
        WORKLOAD,
        app_id=b"u" * 16,
        command=("z", "a"),
        volumes=("z", "a"),
        extensions=(("7", b"t"),),
    )
    parts = (h(b"z\0a\0"), A, WORKLOAD.image_ref.encode(), b"one", h(b"a\0z\0"))
    assert stamped(issued(workload)) == {
        "1.2": b"dev",
        "1.3": b"i" * 16,
        "4.1": b"u" * 16,
        "4.2": A,
        "4.3": b"r.example/one",
        "5.1": h(*map(h, parts)),
        "5.2": b"m" * 32,
        "5.4.7": b"t",
    }


def test_what_does_not_apply_is_left_out():
    bare = stamped(issued(None, Platform("1", b"i" * 16, "production")))
    assert "2.3" not in bare
    assert bare["2.1"] == h(h(AUTHORITY.cert_pem))
    plain = stamped(issued(WORKLOAD))
    assert "4.1" not in plain
    assert plain["5.1"] == h(h(A), h(WORKLOAD.image_ref.encode()), h(b"one"))


def test_leaf_is_a_server_certificate_for_its_host():
    certificate = issued(WORKLOAD)
    certificate.verify_directly_issued_by(AUTHORITY.certificate)
    value = lambda kind: certificate.extensions.get_extension_for_class(kind).value  # noqa: E731
    assert certificates.common_name(certificate) == "one.example"
    assert list(value(x509.SubjectAlternativeName)) == [x509.DNSName("one.example")]
    assert not value(x509.BasicConstraints).ca
    assert list(value(x509.ExtendedKeyUsage)) == [x509.ExtendedKeyUsageOID.SERVER_AUTH]
    assert certificate.not_valid_after_utc == TOMORROW
    assert certificate.serial_number.bit_length() <= 128
    assert not any(e.critical for e in certificate.extensions if leaf.ARC in e.oid.dotted_string)


def test_host_name_longer_than_a_common_name_is_whole_in_the_san():
    host = ".".join(["a" * 60] * 3)
    names = issued(replace(WORKLOAD, hostname=host)).extensions.get_extension_for_class(
        x509.SubjectAlternativeName
    )
    assert names.value.get_values_for_type(x509.DNSName) == [host]


def test_platform_leaf_names_its_addresses():
    certificate = issued(None, addresses=["127.0.0.1", "::1", "admin.example", "::1"])
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [type(name) for name in names] == [x509.IPAddress, x509.IPAddress, x509.DNSName]


@pytest.mark.parametrize(
    ("text", "tail"),
    [("7", "7"), (f"{leaf.ARC}.5.4.1.2", "1.2"), (leaf.IMAGE_DIGEST, leaf.IMAGE_DIGEST)],
)
def test_an_app_can_stamp_only_under_its_own_arc(text, tail):
    assert app_extension_oid(text) == f"{leaf.ARC}.5.4.{tail}"


@pytest.mark.parametrize(
    "text",
    ["", "1.", ".1", "1..2", "01", "-1", "a", "1\n", "\u0661", "2147483648", "1." * 999 + "1"],
)
def test_malformed_oids_are_refused(text):
    with pytest.raises(ValueError, match="oid"):
        app_extension_oid(text)


@pytest.mark.parametrize(
    ("key", "digest"),
    [
        (rsa.generate_private_key(65537, 2048), hashes.SHA256()),
        (ed25519.Ed25519PrivateKey.generate(), None),
    ],
    ids=["rsa", "ed25519"],
)
def test_an_operators_own_ca_signs_leaves(key, digest):
    builder = certificates.draft("own", key.public_key(), (datetime.now(UTC), TOMORROW), ca=True)
    root = builder.issuer_name(x509.Name.from_rfc4514_string("CN=own")).sign(key, digest)
    authority = pickle.loads(pickle.dumps(Authority(certificates.pem(root), pem_key(key))))
    issued(WORKLOAD, authority=authority).verify_directly_issued_by(root)
    assert authority.common_name == "own"


def test_an_unfit_ca_is_refused_with_the_reason():
    past = (TOMORROW - timedelta(days=9), TOMORROW - timedelta(days=8))
    locked = pem_key(KEY, serialization.BestAvailableEncryption(b"secret"))
    for cert_pem, key_pem, reason in (
        (b"text", AUTHORITY.key_pem, "not a PEM certificate"),
        (AUTHORITY.cert_pem, b"text", "not a PEM private key"),
        (AUTHORITY.cert_pem, locked, "encrypted"),
        (AUTHORITY.cert_pem, pem_key(KEY), "does not belong"),
        (certificates.pem(issued(WORKLOAD)), pem_key(KEY), "not a CA"),
        (certificates.pem(certificates.new_root("old", KEY, past)), pem_key(KEY), "expired"),
    ):
        with pytest.raises(AuthorityError, match=reason):
            Authority(cert_pem, key_pem)
