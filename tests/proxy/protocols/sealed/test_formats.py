"""The wire formats, against Privasys's vectors and against an independent CBOR library."""

import json
import random

import cbor2
import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from tests.proxy.protocols.sealed.peer import frames_of
from tests.support.shared import shared_data
from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.attestation.sealed import channel as sealed
from tollhouse.attestation.sealed.channel import Channel, SealError, SessionKeys
from tollhouse.attestation.sealed.voucher import VoucherError, digest_of_fields, read_voucher
from tollhouse.proxy.protocols.sealed import contents
from tollhouse.proxy.protocols.sealed.reply import SealedReply

KEYS = SessionKeys(bytes(32), b"abcd", b"efgh")
unhex = bytes.fromhex


def vectors(name):
    return json.loads(shared_data(f"sealed/{name}.json").read_bytes())


def vector_end(counter, server):
    session = vectors("upstream")["session"]
    ours, theirs = ("enc", "sdk") if server else ("sdk", "enc")
    private = ec.derive_private_key(int(session[f"{ours}_private_hex"], 16), ec.SECP256R1())
    public = sealed.key_at(unhex(session[f"{theirs}_pub_hex"]))
    keys = SessionKeys.agree(private, public, from_b64u(session["session_id"]))
    assert keys == SessionKeys(
        *(unhex(session[f"{name}_hex"]) for name in ("key", "c2s_prefix", "s2c_prefix"))
    )
    return Channel(keys, range(counter, 2**64), server=server)


class Recording:
    started = False
    body = b""

    async def send(self, _status, _headers, body, _more=False):
        self.body += body

    async def write(self, piece, _more, _trailers=()):
        self.body += piece


def test_every_message_of_the_vectors():
    upstream, derived = vectors("upstream"), vectors("derived")
    headed = [derived["sealed_head"][name] for name in ("request", "response")]
    for each in upstream["messages"] + derived["messages"] + headed:
        context = sealed.context_of(
            each["method"], each["target"], upstream["session"]["session_id"]
        )
        assert context == each["aad"].encode()
        by_server, plaintext = each["direction"] == "s2c", unhex(each["plaintext_hex"])
        envelope = vector_end(each["ctr"], by_server).seal(plaintext, context)
        assert envelope.hex() == each["envelope_hex"]
        assert b64u(envelope) == each.get("header_value", b64u(envelope))
        opener = vector_end(0, not by_server)
        assert opener.open(*sealed.read_envelope(envelope), context) == plaintext


def test_the_request_head_of_the_vectors():
    vector = vectors("derived")["sealed_head"]["request"]
    head, body = contents.read_head(unhex(vector["plaintext_hex"]))
    contents.check_expiry(head, 1700000100)
    assert (msgspec.to_builtins(head), body.decode()) == (vector["head"], vector["body"])
    assert sealed.with_head(head, body).hex() == vector["plaintext_hex"]
    assert contents.without_marker(vector["target"]) == "/browse"


async def test_the_answers_of_the_vectors():
    derived = vectors("derived")

    async def sent(vector, first, *rest):
        recording = Recording()
        channel = vector_end(vector.get("ctr") or vector["first_ctr"], server=True)
        reply = SealedReply(recording, channel, vector["aad"].encode(), lambda _size: None)
        headers = []
        if head := vector.get("head"):
            reply.request_id = head["id"]
            headers = [(name.encode(), value.encode()) for name, value in head["headers"].items()]
        await reply.send(200, headers, first, bool(rest))
        for piece in rest:
            await reply.write(piece, False)
        return recording.body.hex()

    stream = derived["stream"]
    assert await sent(stream, *map(unhex, stream["plaintexts_hex"])) == stream["body_hex"]
    single, stream = derived["sealed_head"]["response"], derived["sealed_head"]["stream"]
    assert await sent(single, single["body"].encode()) == single["envelope_hex"]
    assert await sent(stream, b"data: one\n\n", b"") == stream["body_hex"]
    assert frames_of(unhex(stream["body_hex"]))[-1] == b""


def test_the_voucher_and_digests_of_the_vectors():
    upstream = vectors("upstream")
    vector, point = upstream["voucher"], unhex(upstream["session"]["enc_pub_hex"])
    voucher = read_voucher(vector["encauth"], [sealed.key_at(unhex(vector["idp_pub_hex"]))])
    assert (voucher.subject, voucher.sid) == ("kat-user", "kat-sid")
    voucher.check(point, b"\xa1" * 32, vector["now"])
    voucher.check(point, b"\xa1" * 32, voucher.not_before - 30)
    for now in (voucher.not_before - 31, voucher.not_after):
        with pytest.raises(VoucherError, match="expired"):
            voucher.check(point, b"\xa1" * 32, now)
    for each in upstream["workload_digests"]:
        assert digest_of_fields(each["fields"]).hex() == each["digest_hex"]


@pytest.mark.parametrize(
    "counter", [0, 23, 24, 255, 256, 65535, 65536, 2**32 - 1, 2**32, 2**64 - 1]
)
@pytest.mark.parametrize("size", [0, 8, 240, 70_000])
def test_envelopes_are_shortest_cbor_and_are_read_in_any_order(counter, size):
    envelope = Channel(KEYS, range(counter, 2**64), server=False).seal(bytes(size), b"context")
    members = cbor2.loads(envelope)
    assert list(members) == ["v", "ctr", "ct"] and cbor2.dumps(members) == envelope
    reordered = cbor2.dumps(members, canonical=True)
    assert sealed.read_envelope(reordered) == (counter, members["ct"])


GOOD = cbor2.dumps({"v": 1, "ctr": 300, "ct": bytes(30)})


@pytest.mark.parametrize(
    "envelope",
    [
        b"",
        GOOD + b"\0",
        GOOD[:-1],
        b"\xbf" + GOOD[1:] + b"\xff",
        b"\xa3\x61v\x01\x61v\x01\x62ct\x40",
        b"\xa4" + GOOD[1:] + b"\x63ctr\x01",
        b"\xa3\x61v\x01\x63ctr\x00\x62ct\x5b" + b"\xff" * 8,
        *(
            cbor2.dumps({"v": 1, "ctr": 0, "ct": b""} | change)
            for change in ({"v": 2}, {"v": True}, {"ctr": -1}, {"ctr": 2**64}, {"ct": ""}, {"x": 0})
        ),
    ],
)
def test_malformed_envelopes_are_refused(envelope):
    with pytest.raises(SealError):
        sealed.read_envelope(envelope)


def test_whatever_is_read_is_what_a_cbor_library_reads():
    chance, read = random.Random(7), 0
    for _ in range(20_000):
        damaged = bytearray(GOOD)
        at = chance.randrange(20)
        damaged[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
        try:
            counter, ciphertext = sealed.read_envelope(bytes(damaged))
        except SealError:
            continue
        read += 1
        assert cbor2.loads(damaged) == {"v": 1, "ctr": counter, "ct": ciphertext}
    assert 0 < read < 20_000


def test_a_request_cannot_be_reflected_as_its_answer():
    client = Channel(KEYS, range(1), server=False)
    with pytest.raises(SealError):
        client.open(*sealed.read_envelope(client.seal(b"", b"context")), b"context")


def test_a_channel_never_seals_past_its_counters():
    channel = Channel(KEYS, range(5, 6), server=True)
    channel.seal(b"", b"")
    with pytest.raises(SealError, match="all its counters"):
        channel.seal(b"", b"")
