"""From an image's label to a fee, checked without our own client or verifier."""

import base64
import hashlib
import io
import json
import os
import socket

from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from OpenSSL import SSL

from tests.support.engine import BROWSE
from tests.support.manager import encode_request, read_response

IMAGE_DIGEST = "1.3.6.1.4.1.65230.4.2"
REPORT_DATA = slice(568, 632)  # of a version 4 TDX quote


class Readable(io.RawIOBase):
    """Lets http.client read an answer from pyOpenSSL, which alone has the exporter."""

    def __init__(self, tls):
        self.readinto = tls.recv_into

    def readable(self):
        return True

    def makefile(self, _mode):
        return io.BufferedReader(self)


def b64u(value):
    return base64.urlsafe_b64encode(value).rstrip(b"=").decode()


def digest_of(image):
    return bytes.fromhex(image.partition("@sha256:")[2])


def test_a_labelled_image_is_attested_priced_and_charged_once(engine, lone_app):
    image, app = engine.publish(5000), lone_app()
    manager = app.manager
    manager.config["apps"] = [app.entry(image)]
    manager.start()

    context = SSL.Context(SSL.TLS_CLIENT_METHOD)
    context.load_verify_locations(str(manager.ca))
    context.set_verify(SSL.VERIFY_PEER)
    with socket.create_connection(("127.0.0.1", manager.port)) as sock:
        tls = SSL.Connection(context, sock)
        tls.set_tlsext_host_name(app.hostname.encode())
        tls.set_connect_state()
        tls.do_handshake()

        def post(target, headers=(), body=b"{}"):
            tls.sendall(encode_request("POST", target, headers, body, app.hostname))
            return read_response(Readable(tls))

        key = tls.get_peer_certificate(as_cryptography=True).public_key()
        spki = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
        nonce = os.urandom(32)
        ask = {"v": 2, "mode": "challenge", "leaf": b64u(spki.digest()), "context": b64u(nonce)}
        quote = post("/__privasys/attest", body=json.dumps(ask).encode()).json()["quote"]
        exported = tls.export_keying_material(b"EXPORTER-privasys-ratls-attest-v2", 32, nonce)
        bound = hashlib.sha512(spki.digest() + nonce + exported).digest()
        assert base64.urlsafe_b64decode(quote + "==")[REPORT_DATA] == bound

        refused = post(BROWSE, {"Authorization": f"Bearer {manager.token()}"})
        assert (refused.status, refused.headers["X-Billing-Price"]) == (402, "5000 credits")
        assert app.run("test -e /tmp/called")[0] == 1
        paid = post(BROWSE, manager.approval(5000))
        assert (paid.status, paid.charged, paid.body) == (200, "5000 credits", b"5000")

    (fee,) = manager.fees()
    assert (fee["app"], fee["function"], fee["credits"]) == (app.name, "browse", 5000)
    assert (fee["caller_sub"], fee["image_digest"]) == ("payer", image.partition("@")[2])
    assert app.extension(IMAGE_DIGEST) == digest_of(image)

    dearer = engine.publish(9000)
    app.load(dearer)
    assert app.extension(IMAGE_DIGEST) == digest_of(dearer) != digest_of(image)
    assert app.pay(5000).headers["X-Billing-Price"] == "9000 credits"

    assert manager.stop() == 0
    assert app.leftovers() == []
