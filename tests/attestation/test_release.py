"""What a signed release lets pass, and what it cannot loosen."""

import time
from datetime import UTC, datetime, timedelta

import jwt
import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support import boots, hardware
from tests.support.stand_in import DIGEST, Enclave
from tollhouse import Policy, SnpPin, VerificationError
from tollhouse.attestation import release
from tollhouse.attestation.encoding import b64u, from_b64u, sha256
from tollhouse.attestation.layouts import fingerprint
from tollhouse.attestation.leaf import issue_leaf
from tollhouse.attestation.release import ReleaseError, publisher_of, read_release, sign_release
from tollhouse.attestation.verify import Presented, Trust, verify

KEY = Ed25519PrivateKey.generate()
PINNED = Policy(publisher=publisher_of(KEY))
FIRMWARE = SnpPin(measurement=hardware.MEASUREMENT.hex(), host_data=hardware.HOST_DATA.hex())
VM = Policy(snp=(msgspec.structs.replace(FIRMWARE, covers_image=True),))
OTHER_IMAGE = ("sha256:" + "0" * 64,)
changed = msgspec.structs.replace


@pytest.fixture
def enclave(monkeypatch):
    return Enclave(hardware.Amd(monkeypatch=monkeypatch), profile="production")


def app_of(enclave, **changes):
    prices = (sha256(enclave.manifest).hex(),)
    return changed(Policy(image_digests=(f"sha256:{DIGEST.hex()}",), price_lists=prices), **changes)


def signed(enclave, vms=(VM,), apps=None, key=KEY, serial=7, seconds=60):
    apps = [app_of(enclave)] if apps is None else apps
    return sign_release(key, serial, int(time.time()) + seconds, vms, apps).encode()


def forged(payload, typ=release.RELEASE_TYPE):
    return jwt.api_jws.encode(msgspec.json.encode(payload), KEY, "EdDSA", {"typ": typ}).encode()


def failed(enclave, statement, policy=PINNED, newest=0):
    presented = Presented(
        [enclave.leaf, enclave.authority.certificate],
        "localhost",
        "challenge",
        enclave.provider.quote(bytes(64)),
        bytes(64),
        enclave.provider.collateral(),
        enclave.manifest,
        release=statement,
    )
    try:
        report = verify(presented, Trust(policy, newest_release=newest), int(time.time()))
    except VerificationError as error:
        return [check.number for check in error.attestation.failures]
    assert "the publisher" in report.trusted
    return []


def test_only_the_publishers_current_statement_counts(enclave):
    assert failed(enclave, signed(enclave), newest=7) == []
    assert failed(enclave, signed(enclave), newest=8) == [14]
    assert failed(enclave, signed(enclave, seconds=-1)) == [14]
    assert failed(enclave, signed(enclave, key=Ed25519PrivateKey.generate())) == [14]
    assert failed(enclave, None) == [14]
    header, payload, signature = signed(enclave, serial=1).split(b".")
    edited = b64u(from_b64u(payload.decode()).replace(b'"serial":1', b'"serial":9')).encode()
    assert failed(enclave, b".".join((header, edited, signature))) == [14]
    unsigned = b64u(b'{"alg":"none","typ":"tollhouse-release-v1"}').encode()
    assert failed(enclave, b".".join((unsigned, payload, b""))) == [14]


def test_it_accepts_only_what_it_lists(enclave):
    other_vm = Policy(snp=(changed(VM.snp[0], measurement="ab" * 48),))
    other_app = app_of(enclave, image_digests=OTHER_IMAGE, price_lists=("0" * 64,))
    assert failed(enclave, signed(enclave, [other_vm, VM], [other_app, app_of(enclave)])) == []
    assert failed(enclave, signed(enclave, [other_vm])) == [6]
    assert failed(enclave, signed(enclave, [])) == [1, 6]
    assert failed(enclave, signed(enclave, apps=[])) == [9]
    assert failed(enclave, signed(enclave, apps=[Policy()])) == [9, 10]
    crossed = [app_of(enclave, image_digests=OTHER_IMAGE), app_of(enclave, price_lists=("0" * 64,))]
    assert failed(enclave, signed(enclave, apps=crossed)) == [9]
    enclave.load(command=["sh"])
    assert failed(enclave, signed(enclave)) == [11]
    assert failed(enclave, signed(enclave, apps=[app_of(enclave, command=("sh",))])) == []


def test_a_firmwares_measurement_needs_the_ca_here_too(enclave):
    firmware = Policy(snp=(FIRMWARE,))
    assert failed(enclave, signed(enclave, [firmware])) == [1]
    with_ca = changed(firmware, ca=(fingerprint(enclave.authority.certificate),))
    assert failed(enclave, signed(enclave, [with_ca])) == []


@pytest.mark.parametrize(
    ("own", "numbers"),
    [
        ({"image_digests": OTHER_IMAGE}, [9]),
        ({"image_digests": ()}, [9]),
        ({"price_lists": ("0" * 64,)}, [10]),
        ({"ca": ("0" * 64,)}, [1]),
        ({"snp": (changed(VM.snp[0], vmpl=1),)}, [6]),
        ({"boot": (boots.boot_pin("sha256"),)}, [6, 13]),
        ({"machines": ("00" * 16,)}, [12]),
    ],
)
def test_the_callers_own_pins_still_hold(enclave, own, numbers):
    assert failed(enclave, signed(enclave), changed(PINNED, **own)) == numbers


def test_a_publisher_cannot_loosen_the_rest_of_a_policy(enclave):
    loose = read_release(signed(enclave))
    loose = changed(loose, vms=(changed(VM, profiles=("dev",)),))
    enclave.leaf = enclave.issue(profile="dev")
    assert failed(enclave, forged(loose)) == [8]


def test_a_malformed_statement_is_named(enclave):
    good = msgspec.to_builtins(read_release(signed(enclave)))
    for statement, words in (
        (b"", "malformed"),
        (b"\xff.\xff.\xff", "malformed"),
        (forged(good, "tollhouse-receipt-v1"), "not of the type"),
        (forged(good | {"expires": 2**63}), "expires"),
        (forged(good | {"not_before": 1}), "unknown field"),
        (b"a" * (release.MOST_BYTES + 1), "larger than"),
    ):
        with pytest.raises(ReleaseError, match=words):
            read_release(statement)


@pytest.mark.parametrize("override", [{"command": ("sh",)}, {"volumes": ("code:/app",)}])
def test_a_publisher_cannot_run_other_code_in_an_image_that_the_caller_pinned(enclave, override):
    own = changed(PINNED, image_digests=app_of(enclave).image_digests)
    enclave.load(**override)
    statement = signed(enclave, apps=[app_of(enclave, **override)])
    assert failed(enclave, statement, own) == [11]
    assert failed(enclave, statement, changed(own, **override)) == []


def test_no_statement_makes_an_apps_policy_accept_the_platform(enclave):
    until = datetime.now(UTC) + timedelta(hours=1)
    enclave.leaf = issue_leaf(enclave.authority, enclave.key, until, enclave.platform, None)
    for apps in ([], None):
        statement = signed(enclave, apps=apps)
        for own in (PINNED, changed(PINNED, image_digests=OTHER_IMAGE)):
            assert 9 in failed(enclave, statement, own)
        assert failed(enclave, statement, changed(PINNED, image_digests=())) == []


@pytest.mark.parametrize(
    "key",
    [
        "00" * 32,
        "01" + "00" * 31,
        "ec" + "ff" * 30 + "7f",
        "ee" + "ff" * 31,
        "c7176a703d4dd84fba3c0b760d10670f2a2053fa2c39ccc64ec7fd7792ac037a",
        "26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc85",
    ],
)
def test_a_key_for_which_anyone_can_sign_is_no_publisher(enclave, key):
    good = read_release(signed(enclave))
    neutral = b64u(b"\1" + bytes(63)).encode()  # which fits one message in eight, or more
    for serial in range(1, 65):
        unsigned = forged(changed(good, publisher=key, serial=serial)).rpartition(b".")[0]
        with pytest.raises(ReleaseError):
            read_release(unsigned + b"." + neutral)
