"""The pinned key: who vouches for it, and how long it lasts."""

import json

import msgspec
import pytest
from click.testing import CliRunner

import tollhouse
from tests.proxy.protocols.sealed.peer import Session, head, pin_of, voucher
from tests.support.components import ECHO, component, price
from tests.support.manager import eventually
from tests.support.stand_in import Enclave, StandIn
from tollhouse.attestation.certificates import new_key
from tollhouse.attestation.encoding import b64u
from tollhouse.attestation.sealed.channel import point_of
from tollhouse.attestation.sealed.session_key import read_session_key, sign_session_key
from tollhouse.cli import main

POINT = point_of(new_key().public_key())


def attest(url, ca):
    return CliRunner().invoke(main, ["attest", url, "--ca", str(ca), "--allow-simulated", "--json"])


def test_only_the_leafs_signature_for_its_own_image_and_prices_counts():
    enclave = Enclave()
    digest, prices = enclave.workload.digest, enclave.workload.manifest_hash

    def read(signed):
        return read_session_key(msgspec.json.encode(signed), enclave.leaf)

    genuine = sign_session_key(POINT, digest, prices, enclave.key)
    assert read(genuine) == b64u(POINT)
    for forged in [
        sign_session_key(POINT, digest, prices, new_key()),
        sign_session_key(POINT, bytes(32), prices, enclave.key),
        sign_session_key(POINT, digest, bytes(32), enclave.key),
        msgspec.structs.replace(genuine, enc_pub=b64u(point_of(new_key().public_key()))),
        {},
    ]:
        with pytest.raises(tollhouse.SealError):
            read(forged)


def test_attest_shows_no_key_that_the_leaf_did_not_sign(tmp_path):
    enclave = Enclave()
    (ca := tmp_path / "ca.pem").write_bytes(enclave.authority.cert_pem)
    forged = sign_session_key(POINT, enclave.workload.digest, bytes(32), enclave.key)
    with StandIn(enclave) as server:
        server.answer = lambda *_: (200, {}, msgspec.json.encode(forged))
        result = attest(server.url, ca)
    assert result.exit_code == 1 and "not signed by the attested key" in result.output
    assert forged.enc_pub not in result.output


def test_a_crash_changes_the_key_and_still_knows_each_paid_id(deploy):
    manager = deploy()
    pin = json.loads(attest(manager.url, manager.ca).stdout)["session_key"]
    session, said = Session(manager), head(manager.approval())
    assert session.opened["enc_pub"] == pin
    assert "session_key" not in json.loads(attest(manager.management_url, manager.ca).stdout)
    assert session.headed(said).answer().status == 200
    assert manager.fees()  # an id is stored no later than its fee
    manager.kill()
    manager.start()
    assert pin_of(manager) != pin and session.bare().send().status == 401
    assert Session(manager).headed(said).answer().status == 409
    assert len(manager.fees()) == 1


def test_a_new_price_ends_the_key_with_its_sessions_and_vouchers(deploy):
    manager = deploy(apps=[])

    def load(credits):
        wasm = component({"echo": ECHO}, {"price:echo": price(credits)})
        request = {"name": "shop", "hostname": "localhost", "wasm": msgspec.to_builtins(wasm)}
        assert manager.admin("POST", "/api/v1/containers", request).status == 202
        wanted = b'"credits":%d,' % credits
        eventually(lambda: wanted in manager.request("GET", "/__privasys/manifest").body)

    def connect():
        consent = tollhouse.Consent(max_price=5000)
        settings = {"token": manager.token(), "consent": consent, "ca": manager.ca}
        return tollhouse.SealedClient(manager.url, pin, **settings)

    load(5000)
    pin, session, vouching = pin_of(manager), Session(manager), voucher(manager)
    with connect() as client:
        assert client.call("echo", {"text": "a"}).charged == 5000
    load(4000)
    assert session.paid("/rpc/shop/echo").send().body == b"unknown or expired session\n"
    assert Session(manager, encauth=vouching).opened["encauth_reject"] == "enc-changed"
    with connect() as client, pytest.raises(tollhouse.SessionKeyChanged):
        client.call("echo", {"text": "a"})
    assert len(manager.fees()) == 1
