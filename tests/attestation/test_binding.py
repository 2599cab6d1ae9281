import hashlib
import hmac
import json
import random
import socket
import struct

import dcap_qvl
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from OpenSSL import SSL

from tests.support.shared import shared_data
from tests.support.stand_in import Enclave, StandIn
from tollhouse.attestation import binding, layouts
from tollhouse.attestation.encoding import b64u, from_b64u, sha256


def vectors(name):
    return json.loads(shared_data(f"attestation/ratls-v2/{name}.json").read_text())


def exporter(secret, label, context):
    """RFC 8446, section 7.5."""
    algorithm = hashes.SHA256() if len(secret) == 32 else hashes.SHA384()

    def expand(key, name, data, length):
        name, digest = b"tls13 " + name, hashlib.new(algorithm.name, data).digest()
        info = struct.pack(">HB", length, len(name)) + name + bytes([len(digest)]) + digest
        return HKDFExpand(algorithm, length, info).derive(key)

    return expand(expand(secret, label, b"", len(secret)), b"exporter", context, 32)


def test_report_data_vectors():
    plain = {v["mode"]: v for v in vectors("report_data") if "gpu_evidence" not in v}
    fixed, fresh = plain["deterministic"], plain["challenge"]
    key = sha256(bytes.fromhex(fixed["spki_der"]))
    assert binding.deterministic_data(key, fixed["quote_time"]).hex() == fixed["report_data"]
    context, exported = bytes.fromhex(fresh["context"]), bytes.fromhex(fresh["hctx"])
    assert binding.challenge_data(key, context, exported).hex() == fresh["report_data"]


def test_exporter_vectors():
    for vector in vectors("exporter")["vectors"]:
        secret, context = (bytes.fromhex(vector[k]) for k in ("exporter_master_secret", "context"))
        assert exporter(secret, binding.EXPORTER_LABEL, context).hex() == vector["hctx"]


def test_our_tls_library_exports_by_the_recipe_of_those_vectors():
    logged = []
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_keylog_callback(lambda _, line: logged.append(line.decode().split()))
    with StandIn(Enclave()) as server, socket.create_connection(("127.0.0.1", server.port)) as sock:
        tls = SSL.Connection(context, sock)
        tls.set_connect_state()
        tls.do_handshake()
        exported = tls.export_keying_material(binding.EXPORTER_LABEL, 32, b"c" * 32)
    secret = next(bytes.fromhex(line[2]) for line in logged if line[0] == "EXPORTER_SECRET")
    assert hmac.compare_digest(exported, exporter(secret, binding.EXPORTER_LABEL, b"c" * 32))


def test_platform_vectors():
    vector = vectors("platform")
    pem = vector["pck_leaf_pem"].encode()
    assert layouts.fmspc(x509.load_pem_x509_certificate(pem)).lower() == vector["fmspc"]
    assert (
        dcap_qvl.parse_pck_extension_from_pem(pem).platform_instance_id.hex()
        == vector["platform_id"]
    )
    chip = bytes.fromhex(vector["sev_snp"]["chip_id"])
    report = bytes(vector["sev_snp"]["chip_id_offset"]) + chip + bytes(704)
    assert layouts.SnpReport(report).chip_id("Milan") == chip


def test_quote_time_is_the_utc_minute():
    assert binding.quote_time(1751328059.9) == "2025-07-01T00:00Z"


@pytest.mark.parametrize("size", [*range(1, 18), 255, 256, 257, 500])
def test_each_member_of_a_batch_proves_itself_and_nothing_else_does(size):
    generator = random.Random(size)
    values = [generator.randbytes(64) for _ in range(size)]
    report_data, proofs = binding.batch_data(values)
    for value, proof in zip(values, proofs, strict=True):
        assert binding.proven_data(value, proof) == report_data
        assert len(proof) <= (size - 1).bit_length()
        assert binding.proven_data(generator.randbytes(64), proof) != report_data
        assert not proof or binding.proven_data(value, proof[:-1]) != report_data


def test_an_inner_node_cannot_pose_as_a_value():
    report_data, proofs = binding.batch_data([bytes([n]) * 64 for n in range(4)])
    children = sorted((proofs[0][0], proofs[1][0]))
    assert binding.proven_data(b"".join(children), proofs[0][1:]) != report_data


def test_a_batch_of_one_is_not_a_challenge_quote():
    value = bytes(64)
    root = hashlib.sha256(b"\0" + value).digest()
    expected = hashlib.sha512(b"tollhouse-batched-attest-v1\0" + root).digest()
    assert binding.batch_data([value]) == (expected, [[]])


def test_base64url_has_one_spelling_apart_from_padding():
    assert from_b64u(b64u(b"\xff\xfe")) == from_b64u("__4=") == b"\xff\xfe"
    for text in ("//4", "__5", "_ _4", "_", "é"):
        with pytest.raises(ValueError):
            from_b64u(text)
