"""A sealed caller with no manners, which sends whatever a test tells it to."""

import json
import os
import time
from dataclasses import dataclass

import cbor2
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.hashes import SHA256

import tollhouse
from tests.support.manager import Response, encode_request, read_response
from tollhouse.attestation import leaf
from tollhouse.attestation.certificates import new_key
from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.attestation.sealed import channel as sealed
from tollhouse.attestation.sealed.channel import Channel, SessionKeys
from tollhouse.attestation.sealed.voucher import digest_of_fields

EDGE = {"X-Privasys-Edge": "terminate"}


def attested(manager):
    return tollhouse.Client(manager.url, ca=manager.ca, allow_simulated=True)


def pin_of(manager):
    with attested(manager) as client:
        return client.session_key()


def bootstrap(manager, key=None, host="localhost", **more):
    ask = {"sdk_pub": b64u(sealed.point_of((key or new_key()).public_key())), **more}
    return manager.request("POST", sealed.BOOTSTRAP_PATH, EDGE, json.dumps(ask).encode(), host)


def _es256(key, message):
    r, s = decode_dss_signature(key.sign(message, ec.ECDSA(SHA256())))
    return r.to_bytes(32) + s.to_bytes(32)


def voucher(manager, subject="payer", changes=(), issuer_key=None, signing_wallet=None):
    """As a wallet makes it, from the leaf and session key that it has attested."""
    with attested(manager) as client:
        pin, extensions = client.session_key(), client.attest().leaf.extensions
    said = {each.oid.dotted_string: each.value.public_bytes() for each in extensions}
    workload = {
        "workload_config_merkle_root": said[leaf.WORKLOAD_ROOT].hex(),
        "workload_code_hash": said[leaf.IMAGE_DIGEST].hex(),
        "workload_image_ref": said[leaf.IMAGE_REF].decode(),
    }
    wallet, now = new_key(), int(time.time())
    members = [1, subject, os.urandom(8).hex(), digest_of_fields(workload), bytes(32)]
    members += [from_b64u(pin), bytes(32), now, now + 600, sealed.point_of(wallet.public_key())]
    payload = cbor2.dumps(dict(enumerate(members, 1)) | dict(changes))
    by_wallet = _es256(signing_wallet or wallet, payload)
    by_issuer = _es256(issuer_key or manager.issuer.key, payload + by_wallet)
    return {"v": 1, "payload": b64u(payload), "hw_sig": b64u(by_wallet), "idp_sig": b64u(by_issuer)}


def head(headers=(), **changes):
    fields = {"id": b64u(os.urandom(16)), "exp": int(time.time()) + 300}
    return (
        fields
        | {"headers": {name.lower(): value for name, value in dict(headers).items()}}
        | changes
    )


def frames_of(body):
    """Each envelope of a stream, with b"" for its terminator."""
    frames = []
    while body:
        end = 4 + int.from_bytes(body[:4])
        frames.append(body[4:end])
        body = body[end:]
    return frames


@dataclass
class Unsealed:
    outer: Response
    status: int
    headers: dict
    body: bytes
    counters: list
    id: str | None = None

    def json(self):
        return json.loads(self.body)


@dataclass
class Sealed:
    session: "Session"
    method: str
    target: str
    envelope: bytes

    def encoded(self, outer=(), host=None):
        headers = {
            **EDGE,
            "Authorization": f"PrivasysSession {self.session.id}",
            "Content-Type": sealed.SINGLE_TYPE,
        }
        body = self.envelope
        if self.method == "GET":
            headers["X-Privasys-Sealed"], body = b64u(body), b""
        host = host or self.session.host
        return encode_request(self.method, self.target, headers | dict(outer), body, host)

    def send(self, outer=(), host=None, sock=None):
        """The answer as the gateway sees it."""
        if sock is None:
            with self.session.manager.connect(
                (host or self.session.host).partition(":")[0]
            ) as sock:
                return self.send(outer, host, sock)
        sock.sendall(self.encoded(outer, host))
        return read_response(sock, self.method)

    def answer(self, outer=(), **options):
        response = self.send(outer, **options)
        kind = response.headers["Content-Type"]
        assert kind in (sealed.SINGLE_TYPE, sealed.STREAM_TYPE), (response.status, response.body)
        envelopes = [response.body]
        if kind == sealed.STREAM_TYPE:
            *envelopes, terminator = frames_of(response.body)
            assert terminator == b""
        read = [sealed.read_envelope(each) for each in envelopes]
        context = sealed.context_of(self.method, self.target, self.session.id)
        pieces = [self.session.channel.open(*each, context) for each in read]
        counters = [counter for counter, _ in read]
        status = int(response.headers["X-Privasys-Inner-Status"])
        if not self.target.endswith(sealed.MARKER):
            return Unsealed(response, status, {}, b"".join(pieces), counters)
        if kind == sealed.SINGLE_TYPE:
            text, body = sealed.split_head(pieces[0])
        else:
            kinds = [sealed.HEAD, *[sealed.DATA] * (len(pieces) - 2), sealed.END]
            assert [sealed.FRAME.unpack_from(p)[1:] for p in pieces] == list(enumerate(kinds))
            text, body = pieces[0][21:], b"".join(piece[21:] for piece in pieces[1:])
        said = json.loads(text)
        assert said["status"] == status
        return Unsealed(response, status, said["headers"], body, counters, said["id"])


class Session:
    def __init__(self, manager, host="localhost", **more):
        self.manager, self.host = manager, host
        key = new_key()
        self.opened = bootstrap(manager, key, host, **more).json()
        self.id = self.opened["session_id"]
        theirs = sealed.key_at(from_b64u(self.opened["enc_pub"]))
        self.keys = SessionKeys.agree(key, theirs, from_b64u(self.id))
        self.channel = Channel(self.keys, range(2**64), server=False)

    def bare(self, target="/free", body=b"{}", method="POST", counter=None):
        """With no head, as a stock client seals it."""
        if counter is not None:
            self.channel.next_counter = counter
        envelope = self.channel.seal(body, sealed.context_of(method, target, self.id))
        return Sealed(self, method, target, envelope)

    def headed(self, said, target="/browse", body=b"{}", method="POST"):
        text = said if isinstance(said, bytes) else json.dumps(said).encode()
        return self.bare(sealed.marked(target), len(text).to_bytes(4) + text + body, method)

    def paid(self, target="/browse", body=b"{}", **headers):
        return self.headed(head(self.manager.approval() | headers), target, body)
