import base64
import json
import time
from dataclasses import fields

import jwt
import msgspec
import pytest
from click.testing import CliRunner

from tests.support import hardware
from tests.support.receipts import ENCLAVE, new_bundle, new_receipt
from tests.support.stand_in import Enclave
from tollhouse import Bundle, Policy, Receipt, ReceiptError, TollhouseError, verify_bundle
from tollhouse.attestation import certificates
from tollhouse.attestation.encoding import b64u, spki
from tollhouse.attestation.examine import examine
from tollhouse.attestation.receipts import read_receipt, sign_receipt
from tollhouse.attestation.report import VerificationError
from tollhouse.cli import main

changed = msgspec.structs.replace


def check(bundle, **options):
    return verify_bundle(bundle, allow_simulated=True, **options)


def failures(bundle, **options):
    with pytest.raises(VerificationError) as caught:
        check(bundle, **options)
    return [c.number for c in caught.value.attestation.failures]


def test_a_saved_bundle_verifies_years_later(tmp_path, monkeypatch):
    bundle, now = new_bundle(), time.time()
    bundle.save(tmp_path / "r.json")
    later = now + 5 * 365 * 86400
    assert examine(bundle.evidence, bundle.collateral, int(later)).revocation.outcome == "failed"
    monkeypatch.setattr(time, "time", lambda: later)
    assert check(tmp_path / "r.json").credits == 5000
    assert (tmp_path / "r.json").stat().st_mode & 0o077 == 0


def test_evidence_must_have_been_good_at_the_time_of_the_call():
    now = int(time.time())
    assert failures(new_bundle(time=now + 40 * 86400)) == [3]
    assert failures(new_bundle(time=now - 10 * 86400)) == [4]
    assert check(new_bundle(time=now - 40 * 3600))  # replayed, with collateral issued since


@pytest.mark.parametrize("name", [field.name for field in fields(Receipt)])
def test_any_altered_field_of_the_receipt_fails(name):
    bundle = new_bundle()
    header, payload, signature = bundle.receipt.split(".")
    document = json.loads(base64.urlsafe_b64decode(payload + "=="))
    value = document.get(name, "added")
    document[name] = value + 1 if isinstance(value, int) else value[:-2] + "00"
    forged = f"{header}.{b64u(msgspec.json.encode(document))}.{signature}"
    with pytest.raises(ReceiptError, match="altered"):
        check(changed(bundle, receipt=forged))


def test_any_altered_part_of_the_bundle_fails_without_help_from_its_checksum():
    bundle = new_bundle()
    session, exchange = bundle.session, bundle.exchange
    for forged in (
        changed(bundle, receipt=bundle.receipt[:-1] + chr(ord(bundle.receipt[-1]) + 1)),
        changed(bundle, evidence=ENCLAVE.provider.quote(bytes(64))),
        changed(bundle, evidence=b""),
        changed(bundle, collateral=None),
        changed(bundle, collateral=b"{}"),
        changed(bundle, manifest=bundle.manifest.replace(b"5000", b"4000")),
        *(
            changed(bundle, session=changed(session, **change))
            for change in (
                {"key": b"junk"},
                {"context": b"d" * 32},
                {"context": b"c" * 31, "exported": b"c" + b"e" * 32},
                {"exported": b"f" * 32},
                {"proof": None},
                {"proof": session.proof[::-1]},
            )
        ),
        *(
            changed(bundle, exchange=changed(exchange, **change))
            for change in (
                {"method": "PUT"},
                {"target": "/browse"},
                {"request_body": b"other"},
                {"target": "/browse?a=1\nask", "request_body": b"ing"},
                {"status": 201},
                {"response_body": b"other"},
            )
        ),
    ):
        with pytest.raises(TollhouseError):
            check(forged)


def test_a_changed_character_anywhere_in_the_file_fails(tmp_path):
    text = new_bundle().to_json().decode()
    for place in [n for n, c in enumerate(text) if c.isalnum()][::61]:
        other = "B" if text[place] == "A" else "A"
        (tmp_path / "r").write_text(text[:place] + other + text[place + 1 :])
        with pytest.raises(TollhouseError):
            check(tmp_path / "r")


def test_the_holder_of_the_ca_key_cannot_forge_a_receipt():
    """They can issue a perfect leaf for a key of their own, but no evidence names that key."""
    key = certificates.new_key()
    ENCLAVE.issue(key=key).verify_directly_issued_by(ENCLAVE.authority.certificate)
    bundle = changed(new_bundle(), receipt=sign_receipt(new_receipt(credits=9999), key))
    with pytest.raises(ReceiptError, match="did not sign"):
        check(bundle)
    session = changed(bundle.session, key=spki(key.public_key()))
    assert failures(changed(bundle, session=session)) == [7]


def test_a_reissued_leaf_cannot_change_what_a_receipt_says(tmp_path):
    """They can also reissue the attested key's leaf for another image. No leaf is believed."""
    reissued = certificates.pem(ENCLAVE.issue(digest=bytes(32), profile="production"))
    bundle = new_bundle()
    assert failures(bundle, policy=Policy(image_digests=("sha256:" + "0" * 64,))) == [9]
    document = json.loads(bundle.to_json()) | {"leaf": reissued.decode()}
    (tmp_path / "r").write_text(json.dumps(document))
    with pytest.raises(ReceiptError, match="unknown field `leaf`"):
        check(tmp_path / "r")


def test_nothing_else_that_the_key_signs_is_a_receipt():
    payload = msgspec.json.encode(new_receipt().document())
    for other in (
        jwt.api_jws.encode(payload, ENCLAVE.key, "ES256"),
        jwt.api_jws.encode(payload, None, "none", headers={"typ": "tollhouse-receipt-v1"}),
        "",
    ):
        with pytest.raises(ReceiptError):
            read_receipt(other, ENCLAVE.key.public_key())


def test_hardware_receipts_need_pins_and_the_production_profile(monkeypatch):
    enclave = Enclave()
    hardware.pin_as_intel(monkeypatch, enclave.provider)
    bundle = new_bundle(enclave, profile="production")
    with pytest.raises(VerificationError, match="pins no tdx") as caught:
        verify_bundle(bundle)
    policy = caught.value.attestation.as_policy(Policy())
    assert verify_bundle(bundle, policy=policy).profile == "production"
    assert failures(new_bundle(enclave), policy=policy) == [8]


def test_the_command(tmp_path):
    def run(*options):
        arguments = ["receipt", "verify", str(tmp_path / "r"), *options]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    changed(new_bundle(payer="payer\x1b[2J"), exchange=None).save(tmp_path / "r")
    refused, shown = run(), run("--allow-simulated")
    assert (refused.exit_code, shown.exit_code) == (1, 0)
    assert "--allow-simulated" in refused.stderr
    for words in ("5000 (£0.005)", "payer\\x1b[2J", "not in the bundle"):
        assert words in shown.stdout
    assert json.loads(run("--allow-simulated", "--json").stdout)["receipt"]["tool"] == "browse"
    for content, words in (('{"version": 2}', "version is 2"), ("[", "not a receipt bundle")):
        (tmp_path / "r").write_text(content)
        assert words in run().stderr


def test_a_bundle_saved_over_a_readable_file_is_private_too(tmp_path):
    path, bundle = tmp_path / "r.json", new_bundle()
    path.write_text("x" * 100_000)
    path.chmod(0o644)
    bundle.save(path)
    assert (path.stat().st_mode & 0o777, Bundle.load(path)) == (0o600, bundle)
